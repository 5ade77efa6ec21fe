//! A model on its devices, with the cache of the tokens that it has seen.
//!
//! A plan has fixed shapes, so tokens are fed in buckets: a count is rounded up, and the padding
//! writes no cache row and sees none. Each bucket is compiled when it is first needed. Sequence `s`
//! owns the cache rows from `s · length`.

use std::collections::HashMap;
use std::collections::hash_map::Entry::Vacant;

use opdock::{DType, Graph, Plan, Progress, Session, Value, Workspace};

use crate::error::{Error, Result};
use crate::model::{Model, StepBuilder, StepGraph};
use crate::net::{Bucket, Cache, Input, Placed};

/// The sizes of a [`Context`].
#[derive(Clone, Copy, Debug)]
pub struct ContextOptions {
    /// The most tokens in one sequence. The default is 4,096, or the trained context if that is less.
    pub length: Option<usize>,
    /// The dtypes of the cached keys and values.
    pub kv_types: [DType; 2],
    /// Independent sequences, each with its own part of the cache.
    pub sequences: usize,
    /// The most tokens in one step.
    pub batch: usize,
    /// Leave room for the logits of a whole batch, and not just of one token for each sequence.
    pub all_logits: bool,
}

impl ContextOptions {
    /// The length of a context, unless one is given or the model was trained on less.
    pub const DEFAULT_LENGTH: usize = 4096;
}

impl Default for ContextOptions {
    fn default() -> Self {
        Self {
            length: None,
            kv_types: [DType::F16; 2],
            sequences: 1,
            batch: 512,
            all_logits: false,
        }
    }
}

/// A token to append to a sequence.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    /// The sequence's index.
    pub sequence: usize,
    /// The token's id.
    pub token: u32,
}

/// A compiled bucket.
struct Step {
    session: Session,
    inputs: Vec<(Input, Value)>,
    logits: Value,
}

/// A running model.
pub struct Context {
    builder: StepBuilder,
    workspace: Workspace,
    /// The plan of the largest step. It holds the working memory that all steps share.
    placement: Plan,
    steps: HashMap<Bucket, Step>,
    batch: usize,
    vocabulary: usize,
    /// The tokens in each sequence's cache.
    sequences: Vec<Vec<u32>>,
    /// The current step's tokens, one of its inputs, and its result.
    pending: Vec<Placed>,
    staging: Vec<i32>,
    logits: Vec<f32>,
}

impl Context {
    pub(crate) fn new(
        model: &Model,
        workspace: Workspace,
        options: ContextOptions,
    ) -> Result<Self> {
        const MAX_SEQUENCES: usize = 1 << 12;

        let ContextOptions { length, kv_types, sequences, batch, all_logits } = options;
        let config = model.config();
        let length = length.unwrap_or(config.trained_context.min(ContextOptions::DEFAULT_LENGTH));
        if batch == 0 || !(1..=MAX_SEQUENCES).contains(&sequences) {
            return Err(Error::Invalid(format!(
                "a context needs a batch above 0, and 1 to {MAX_SEQUENCES} sequences"
            )));
        }
        if sequences > 1 && model.is_recurrent() {
            return Err(Error::Invalid(format!(
                "{} runs one sequence at a time",
                model.architecture()
            )));
        }
        let rows = length.saturating_mul(sequences);
        if !(1..=i32::MAX as usize).contains(&rows) {
            return Err(Error::Invalid(format!(
                "a cache holds 1 to {} tokens, not {rows}",
                i32::MAX
            )));
        }
        for dtype in kv_types {
            if !dtype.is_float() && !dtype.is_encodable() {
                let usable =
                    DType::ALL.iter().filter(|dtype| dtype.is_float() || dtype.is_encodable());
                let usable = usable.map(|dtype| dtype.name()).collect::<Vec<_>>().join(", ");
                return Err(Error::Invalid(format!(
                    "a cache cannot be {dtype}; it can be {usable}"
                )));
            }
            if !config.head_size.is_multiple_of(dtype.block_len()) {
                let (size, block) = (config.head_size, dtype.block_len());
                return Err(Error::Invalid(format!(
                    "heads of {size} values are not whole {dtype} blocks of {block}"
                )));
            }
        }

        let mut builder =
            StepBuilder::new(model, Cache { length, rows, dtypes: kv_types, layers: Vec::new() });
        let batch = batch.min(rows);
        let largest = builder.build(Bucket { tokens: batch, one_row: !all_logits && batch > 1 })?;
        // The first plan decides where the weights live. Decoding runs most, so it chooses, in the
        // room that the largest step leaves.
        let decode = builder.build(Bucket { tokens: 1, one_row: false })?;
        workspace.reserve(&largest.graph, [largest.logits])?;
        let _first = workspace.plan(&decode.graph, [decode.logits])?;
        let placement = workspace.plan(&largest.graph, [largest.logits])?;
        let vocabulary = largest.graph.ty(largest.logits)?.row_len();
        let (steps, pending, staging, logits) = Default::default();
        let sequences = vec![Vec::new(); sequences];
        Ok(Self {
            builder,
            workspace,
            placement,
            steps,
            batch,
            vocabulary,
            sequences,
            pending,
            staging,
            logits,
        })
    }

    /// The most tokens that one sequence holds.
    pub fn length(&self) -> usize {
        self.builder.cache.length
    }

    /// The most tokens in one step.
    pub fn batch(&self) -> usize {
        self.batch
    }

    /// The number of logits for one token.
    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// The plan of the largest step: where the weights and the cache live, and the memory needed.
    pub fn placement(&self) -> &Plan {
        &self.placement
    }

    /// The tokens in a sequence's cache.
    pub fn tokens(&self, sequence: usize) -> &[u32] {
        self.sequences.get(sequence).map_or(&[], Vec::as_slice)
    }

    /// Forgets all but the first `len` tokens of a sequence. A recurrent model cannot step back, so
    /// it starts again and is fed those tokens.
    pub fn truncate(&mut self, sequence: usize, len: usize) -> Result<()> {
        let Some(tokens) = self.sequences.get_mut(sequence).filter(|tokens| tokens.len() > len)
        else {
            return Ok(());
        };
        tokens.truncate(len);
        if self.builder.model.is_recurrent() {
            let kept = std::mem::take(tokens);
            self.builder
                .cache
                .layers
                .iter()
                .flatten()
                .try_for_each(|state| self.workspace.reset(state))?;
            if !kept.is_empty() {
                self.feed(sequence, &kept)?;
            }
        }
        Ok(())
    }

    /// The graph and plan of the step that feeds `tokens` tokens, at most a batch, and gives the last one's logits.
    pub fn plan(&mut self, tokens: usize) -> Result<(Graph, Plan)> {
        let step = self.builder.build(self.bucket(tokens, true))?;
        let plan = self.workspace.plan(&step.graph, [step.logits])?;
        Ok((step.graph, plan))
    }

    /// Loads the weights, and compiles what [`Self::feed`] needs for this many tokens, ahead of time.
    pub fn prepare(&mut self, tokens: usize, mut progress: impl FnMut(Progress)) -> Result<()> {
        for count in [tokens.min(self.batch), tokens % self.batch] {
            if count > 0 {
                self.compile(self.bucket(count, true), &mut progress)?;
            }
        }
        Ok(())
    }

    /// Appends tokens to a sequence, and gives the logits of the token that follows them.
    pub fn feed(&mut self, sequence: usize, tokens: &[u32]) -> Result<&[f32]> {
        if tokens.is_empty() {
            return Err(Error::Invalid("the prompt has no tokens".into()));
        }
        self.check_room(self.tokens(sequence).len() + tokens.len())?;
        self.check_tokens(tokens)?;
        for chunk in tokens.chunks(self.batch) {
            self.step(chunk.iter().map(|&token| Entry { sequence, token }), true)?;
        }
        Ok(&self.logits)
    }

    /// Keeps what a sequence shares with the start of `tokens`, and gives its length: the rest is
    /// left to feed. That includes the last token, whose logits are not cached.
    pub fn keep_prefix(&mut self, sequence: usize, tokens: &[u32]) -> Result<usize> {
        let shared =
            self.tokens(sequence).iter().zip(tokens).take_while(|(old, new)| old == new).count();
        let kept = shared.min(tokens.len().saturating_sub(1));
        self.truncate(sequence, kept)?;
        Ok(kept)
    }

    /// Appends up to a batch of tokens, of any sequences, in one step. Gives the logits after each,
    /// `[entries, vocabulary]`.
    pub fn feed_batch(&mut self, entries: &[Entry]) -> Result<&[f32]> {
        if !(1..=self.batch).contains(&entries.len()) {
            return Err(Error::Invalid(format!(
                "a step takes 1 to {} tokens, not {}",
                self.batch,
                entries.len()
            )));
        }
        self.step(entries.iter().copied(), false)?;
        Ok(&self.logits[..entries.len() * self.vocabulary])
    }

    /// Refuses an id that the model has no embedding for, as feeding it would.
    pub fn check_tokens(&self, tokens: &[u32]) -> Result<()> {
        match tokens.iter().find(|&&token| token as usize >= self.vocabulary) {
            Some(token) => Err(Error::Invalid(format!(
                "token {token} is outside the vocabulary of {}",
                self.vocabulary
            ))),
            None => Ok(()),
        }
    }

    fn check_room(&self, tokens: usize) -> Result<()> {
        if tokens > self.length() {
            Err(Error::ContextFull { tokens, context: self.length() })
        } else {
            Ok(())
        }
    }

    fn bucket(&self, tokens: usize, last_only: bool) -> Bucket {
        let tokens = round_up(tokens.clamp(1, self.batch)).min(self.batch);
        Bucket { tokens, one_row: last_only && tokens > 1 }
    }

    /// Runs one step. If it fails, the sequences are as they were.
    fn step(&mut self, mut entries: impl Iterator<Item = Entry>, last_only: bool) -> Result<()> {
        self.pending.clear();
        let result = entries.try_for_each(|entry| self.append(entry));
        let result = result.and_then(|()| self.execute(self.bucket(self.pending.len(), last_only)));
        if result.is_err() {
            for placed in &self.pending {
                self.sequences[placed.sequence].truncate(placed.position);
            }
        }
        result
    }

    fn append(&mut self, entry: Entry) -> Result<()> {
        let Entry { sequence, token } = entry;
        if sequence >= self.sequences.len() {
            return Err(Error::Invalid(format!(
                "there is no sequence {sequence} among {}",
                self.sequences.len()
            )));
        }
        self.check_tokens(&[token])?;
        let position = self.sequences[sequence].len();
        self.check_room(position + 1)?;
        self.sequences[sequence].push(token);
        let slot = sequence * self.length() + position;
        self.pending.push(Placed { token, sequence, position, slot });
        Ok(())
    }

    fn compile(&mut self, bucket: Bucket, progress: impl FnMut(Progress)) -> Result<()> {
        if let Vacant(slot) = self.steps.entry(bucket) {
            let StepGraph { graph, inputs, logits } = self.builder.build(bucket)?;
            slot.insert(Step {
                session: self.workspace.plan(&graph, [logits])?.compile_with(progress)?,
                inputs,
                logits,
            });
        }
        Ok(())
    }

    fn execute(&mut self, bucket: Bucket) -> Result<()> {
        self.compile(bucket, |_| ())?;
        let step = self.steps.get_mut(&bucket).expect("it was just compiled");
        let mut run = step.session.start();
        for &(input, value) in &step.inputs {
            input.fill(&mut self.staging, &self.pending, bucket);
            run.write(value, &self.staging)?;
        }
        run.execute()?;
        self.logits.resize(if bucket.one_row { 1 } else { bucket.tokens } * self.vocabulary, 0.0);
        Ok(run.read(step.logits, &mut self.logits)?)
    }
}

/// The bucket for a number of tokens: exact up to 8, then four sizes to each doubling, so that
/// padding is under a fifth of a step.
fn round_up(tokens: usize) -> usize {
    tokens.next_multiple_of((tokens.next_power_of_two() / 8).max(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_waste_little() {
        assert_eq!([1, 7, 9, 37, 300, 512].map(round_up), [1, 7, 10, 40, 320, 512]);
        assert!(
            (1..5000)
                .all(|tokens| (tokens..=tokens + round_up(tokens) / 5).contains(&round_up(tokens)))
        );
    }
}
