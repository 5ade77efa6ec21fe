//! What a recurrent model needs besides: its state cannot step back, so it is saved and restored;
//! and a step holds either one sequence's tokens or one token of each of several.

use opdock::State;

use super::Entry;
use super::steps::Steps;
use crate::error::Result;

/// One sequence's part of every recurrent state, after its first `len` tokens.
#[derive(Clone)]
pub(super) struct Mark {
    pub(super) len: usize,
    parts: Vec<Vec<u8>>,
}

impl Steps {
    pub(super) fn save(&self, sequence: usize, len: usize) -> Result<Mark> {
        let part = |state| {
            let bytes = self.workspace.read_state(state)?.into_bytes();
            let size = bytes.len() / self.builder.cache.sequences;
            Ok(bytes[sequence * size..][..size].to_vec())
        };
        Ok(Mark { len, parts: self.recurrent_states().map(part).collect::<Result<_>>()? })
    }

    /// Takes a sequence back to a mark, or else to its start.
    pub(super) fn restore(&self, sequence: usize, mark: Option<&Mark>) -> Result<()> {
        for (index, state) in self.recurrent_states().enumerate() {
            let mut whole = self.workspace.read_state(state)?;
            let bytes = whole.as_bytes_mut();
            let size = bytes.len() / self.builder.cache.sequences;
            let part = &mut bytes[sequence * size..][..size];
            match mark {
                Some(mark) => part.copy_from_slice(&mark.parts[index]),
                None => part.fill(0),
            }
            self.workspace.write_state(state, &whole)?;
        }
        Ok(())
    }

    fn recurrent_states(&self) -> impl Iterator<Item = &State> {
        let sizes = self.builder.model.config().delta_net.as_ref();
        let layers = self.builder.cache.layers.iter().enumerate();
        layers
            .filter(move |&(layer, _)| sizes.is_some_and(|sizes| sizes.layers.has(Some(layer))))
            .flat_map(|(_, states)| states)
    }
}

/// How many of the first entries one step can take.
pub(super) fn step_len(entries: &[Entry]) -> usize {
    let of_one = entries.iter().take_while(|entry| entry.sequence == entries[0].sequence).count();
    let is_new = |&index: &usize| {
        entries[..index].iter().all(|earlier| earlier.sequence != entries[index].sequence)
    };
    of_one.max((0..entries.len()).take_while(is_new).count())
}
