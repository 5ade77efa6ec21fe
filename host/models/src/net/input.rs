//! The inputs of a step, and their values for the tokens that it feeds.

/// The fixed sizes of one step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Bucket {
    /// Tokens fed, padding included.
    pub(crate) tokens: usize,
    /// Logits are wanted for the last real token, and not for all.
    pub(crate) one_row: bool,
}

/// A token with its place.
#[derive(Clone, Copy)]
pub(crate) struct Placed {
    pub(crate) token: u32,
    pub(crate) sequence: usize,
    pub(crate) position: usize,
    /// Its row in the cache.
    pub(crate) slot: usize,
}

/// An i32 input of a step. `T` is the bucket's number of tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Input {
    /// `[T]`: the token ids.
    Tokens,
    /// `[T]`: each token's place in its sequence.
    Positions,
    /// `[T]`: the cache row that takes each token's key and value; −1 for padding.
    Slots,
    /// `[T, 2]`: the cache rows that each token sees, at most `window` of them; none for padding.
    Ranges { window: usize },
    /// `[1]`: the index of the last real token.
    LastToken,
    /// `[1]`: the number of real tokens.
    Length,
    /// `[count]`: 0, 1, 2 and so on.
    FirstRows { count: usize },
    /// `[count]`: where `count` older rows stand before the tokens' rows, the last `count` real ones.
    LastRows { count: usize },
}

impl Input {
    /// Its name and its shape.
    pub(super) fn describe(self, bucket: Bucket) -> (&'static str, Vec<usize>) {
        match self {
            Self::Tokens => ("tokens", vec![bucket.tokens]),
            Self::Positions => ("positions", vec![bucket.tokens]),
            Self::Slots => ("slots", vec![bucket.tokens]),
            Self::Ranges { window: usize::MAX } => ("ranges", vec![bucket.tokens, 2]),
            Self::Ranges { .. } => ("window_ranges", vec![bucket.tokens, 2]),
            Self::LastToken => ("last_token", vec![1]),
            Self::Length => ("length", vec![1]),
            Self::FirstRows { count } => ("first_rows", vec![count]),
            Self::LastRows { count } => ("last_rows", vec![count]),
        }
    }

    /// Sets `values` to this input for a step that feeds `real`, and padding.
    pub(crate) fn fill(self, values: &mut Vec<i32>, real: &[Placed], bucket: Bucket) {
        let mut set = |given: &mut dyn Iterator<Item = usize>, len, padding| {
            values.clear();
            values.extend(given.map(|value| value as i32));
            values.resize(len, padding);
        };
        let (each, tokens) = (real.iter(), bucket.tokens);
        match self {
            Self::Tokens => set(&mut each.map(|placed| placed.token as usize), tokens, 0),
            Self::Positions => set(&mut each.map(|placed| placed.position), tokens, 0),
            Self::Slots => set(&mut each.map(|placed| placed.slot), tokens, -1),
            Self::Ranges { window } => {
                let range = |placed: &Placed| {
                    [placed.slot - placed.position.min(window - 1), placed.slot + 1]
                };
                set(&mut each.flat_map(range), 2 * tokens, 0);
            }
            Self::LastToken => set(&mut (real.len() - 1..real.len()), 1, 0),
            Self::Length => set(&mut (real.len()..=real.len()), 1, 0),
            Self::FirstRows { count } => set(&mut (0..count), count, 0),
            Self::LastRows { count } => set(&mut (real.len()..real.len() + count), count, 0),
        }
    }
}
