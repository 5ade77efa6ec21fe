//! The inputs of a step, and their values for the tokens that it feeds.

/// The fixed sizes of one step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Bucket {
    /// Tokens fed, padding included.
    pub(crate) tokens: usize,
    /// Logits are wanted for the last real token, and not for all.
    pub(crate) one_row: bool,
    /// For recurrent layers: another sequence starts after every so many tokens.
    pub(crate) run_len: Option<usize>,
    /// The logits that each row keeps; 0 is all.
    pub(crate) top_k: usize,
}

impl Bucket {
    /// So many tokens of one sequence, with all the logits of each.
    pub(crate) fn of(tokens: usize) -> Self {
        Self { tokens, one_row: false, run_len: None, top_k: 0 }
    }

    /// The runs of one sequence's tokens that a recurrent layer sees, and the length of each.
    pub(super) fn runs(self) -> (usize, usize) {
        self.run_len.map_or((1, self.tokens), |len| (self.tokens / len, len))
    }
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

/// An i32 input of a step. `T` is the bucket's number of tokens, and `B` its number of runs.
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
    /// `[B]`: each run's sequence; −1 for padding.
    Sequences,
    /// `[B]`: the real tokens in each run.
    Lengths,
    /// `[B · count]`: each run's rows in a state that holds `count` for each sequence; `padding`
    /// for a run that is padding.
    HeldRows { count: usize, padding: i32 },
    /// `[B · count]`: where `count` older rows stand before each run's, its last `count` real ones.
    LastRows { count: usize },
    /// `[T]`: where `count` older rows stand before each run's, the first that each token reads.
    FirstRows { count: usize },
}

impl Input {
    /// Its name and its shape.
    pub(super) fn describe(self, bucket: Bucket) -> (&'static str, Vec<usize>) {
        let (runs, _) = bucket.runs();
        match self {
            Self::Tokens => ("tokens", vec![bucket.tokens]),
            Self::Positions => ("positions", vec![bucket.tokens]),
            Self::Slots => ("slots", vec![bucket.tokens]),
            Self::Ranges { window: usize::MAX } => ("ranges", vec![bucket.tokens, 2]),
            Self::Ranges { .. } => ("window_ranges", vec![bucket.tokens, 2]),
            Self::LastToken => ("last_token", vec![1]),
            Self::Sequences => ("sequences", vec![runs]),
            Self::Lengths => ("lengths", vec![runs]),
            Self::HeldRows { count, padding: 0 } => ("held_rows", vec![runs * count]),
            Self::HeldRows { count, .. } => ("updated_rows", vec![runs * count]),
            Self::LastRows { count } => ("last_rows", vec![runs * count]),
            Self::FirstRows { .. } => ("first_rows", vec![bucket.tokens]),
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
        let (runs, run_len) = bucket.runs();
        let real_runs = real.chunks(run_len);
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
            Self::Sequences => set(&mut real_runs.map(|run| run[0].sequence), runs, -1),
            Self::Lengths => set(&mut real_runs.map(<[_]>::len), runs, 0),
            Self::HeldRows { count, padding } => {
                let rows = |run: &[Placed]| (run[0].sequence * count..).take(count);
                set(&mut real_runs.flat_map(rows), runs * count, padding);
            }
            Self::LastRows { count } => {
                let rows = |(index, run): (usize, &[Placed])| {
                    (index * (count + run_len) + run.len()..).take(count)
                };
                set(&mut real_runs.enumerate().flat_map(rows), runs * count, 0);
            }
            Self::FirstRows { count } => {
                set(&mut (0..tokens).map(|token| token + token / run_len * count), tokens, 0);
            }
        }
    }
}
