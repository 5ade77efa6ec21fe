//! Extensions: optional tables that are found by name. A changed table takes a new name.

mod ops;
mod planning;
mod running;

pub use ops::*;
pub use planning::*;
pub use running::*;

/// A table that `extension` can return.
pub trait Extension: abi_stable::StableAbi {
    /// The name to ask for.
    const NAME: &'static str;
}
