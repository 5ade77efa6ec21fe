//! The conformance kit: it runs seeded [`cases`] on a device and holds the results against an f64
//! oracle.
//!
//! ```
//! # fn main() -> opdock::Result<()> {
//! use opdock_check::{Target, Verdict, cases};
//!
//! // For a plugin of your own, `Registry::builder().plugin("libmine.so")`.
//! let registry = opdock::Registry::discover()?;
//! let target = Target::new(&registry, "cpu:0");
//! for case in cases::all(0, false).iter().filter(|case| case.group == "relu") {
//!     assert_eq!(target.check(case), Verdict::Passed, "{case}");
//! }
//! # Ok(()) }
//! ```
#![forbid(unsafe_code)]

mod case;
pub mod cases;
mod compare;
mod judge;
mod layout;
#[doc(hidden)]
pub mod oracle;
mod target;
mod tolerance;
mod values;
#[doc(hidden)]
pub mod workers;

pub use case::{Case, Id, Node};
use serde::{Deserialize, Serialize};
pub use target::Target;

/// The byte that fills whatever no one has written. It makes NaN of a float, and −1 of an integer.
const POISON: u8 = 0xff;

/// What became of a case on a device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verdict {
    /// Every output was within its tolerance, and every guard intact.
    Passed,
    /// The device declined the case, for this reason.
    Unsupported(String),
    /// The device took the case and got it wrong.
    Failed(Failure),
}

/// How a device got a case wrong.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Failure {
    /// The op at fault, or else the case's group.
    pub op: String,
    /// One line for the user.
    pub error: String,
}

impl Verdict {
    /// A failure that cannot be pinned on one node.
    fn failed(case: &Case, error: impl ToString) -> Self {
        Self::Failed(Failure { op: case.group.to_owned(), error: error.to_string() })
    }
}
