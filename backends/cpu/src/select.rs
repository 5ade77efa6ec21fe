//! Chooses each node's kernel. `supports_op`, `prepare` and `compile` all come through here.

use opdock_sdk::{Node, Op, Refusal};

use crate::program::Program;

/// Adds the node's steps to `program`, or says why there are none.
pub fn select(node: &Node, program: &mut Program) -> Result<(), Refusal> {
    let out = node.output();
    match node.op()? {
        _ => Err(Refusal::NoKernel),
    }
}
