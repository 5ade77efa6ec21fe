//! Extensions: optional tables that are found by name. A changed table takes a new name.

mod planning;
mod running;

pub use planning::*;
pub use running::*;

/// A table that `extension` can return.
pub trait Extension: abi_stable::StableAbi {
    /// The name to ask for.
    const NAME: &'static str;
}
