//! Files, names and sizes that no one should send, and that must still end in an answer or an error.

mod empty;
mod limits;
mod names;
mod properties;
mod sizes;
mod templates;

use std::fmt::{Debug, Display};

/// Checks that there is an error, and that it holds `words`.
#[track_caller]
fn assert_refused<T, E: Display + Debug>(outcome: Result<T, E>, words: &str) {
    let error = outcome.map(drop).expect_err(words).to_string();
    assert!(error.contains(words), "expected {words:?} in: {error:.500}");
}
