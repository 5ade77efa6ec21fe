//! What the targets in `fuzz/` and the property tests in `tests/hostile` do with an input.
//!
//! Each target has `seeds`, its first inputs, and `check`, which panics if opdock does, or if what
//! opdock accepted breaks a promise.

mod choices;
mod exercise;
pub mod gguf;
pub mod graph_file;
pub mod validator;

use opdock::{Builder, Policy, Registry};

/// How far an input got before it was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Depth {
    /// It could not be read.
    Refused,
    /// It was read.
    Read,
    /// It made a graph or a model.
    Built,
    /// That was planned.
    Planned,
    /// That was small enough to run, and ran.
    Ran,
}

/// A registry that starts quickly, and keeps nothing on disk.
pub fn builder() -> Builder {
    Registry::builder().cache_dir(None).threads(1).self_test(false)
}

fn on(device: &str) -> Policy {
    Policy::default().with_devices([device])
}
