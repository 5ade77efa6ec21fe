//! The conformance kit: it runs seeded [`cases`] on a device and holds the results against an f64
//! [`oracle`].
//!
//! ```no_run
//! # fn main() -> opdock::Result<()> {
//! use opdock_check::{Target, Verdict, cases};
//!
//! let registry = opdock::Registry::builder().plugin("libmy_plugin.so").build()?;
//! let target = Target::new(&registry, "mine:0", Vec::new());
//! for case in cases::all(0, false).iter().filter(|case| case.tests("mul_mat")) {
//!     if let Verdict::Failed(failure) = target.check(case, || ()) {
//!         panic!("{case}: {}", failure.error);
//!     }
//! }
//! # Ok(()) }
//! ```
#![forbid(unsafe_code)]

mod case;
pub mod cases;
mod compare;
mod judge;
mod layout;
pub mod oracle;
mod target;
mod tolerance;
mod values;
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
