//! What is reported while a plan is made ready to run.

/// A part of the work of making a plan ready, in the order in which they come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// Counts bytes of weights, without those that an earlier plan loaded.
    Load,
    /// Counts subgraphs and copies.
    Compile,
}

impl Stage {
    /// `load` or `compile`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Load => "load",
            Self::Compile => "compile",
        }
    }
}

/// How far a plan is from running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// What is being done.
    pub stage: Stage,
    /// How much of that is done.
    pub done: usize,
    /// Of so much.
    pub total: usize,
}
