//! Chooses the kernel for a node. This is also the answer to `supports_op`.

use opdock_sdk::{Node, Op, Refusal};

use crate::dispatch::Selection;
use crate::driver::adapter::Caps;
use crate::kernels::*;

pub fn select(node: &Node, caps: &Caps) -> Selection {
    let op = node.op()?;
    let reads_packed = matches!(op, Op::MulMat { .. } | Op::MulMatId { .. } | Op::GetRows { .. });
    if !reads_packed && node.tensors().any(|tensor| tensor.layout != 0) {
        return Err(Refusal::because("only products and get_rows read packed weights"));
    }
    let out = node.output();
    let selection: Selection = match op {
        _ => Err(Refusal::NoKernel),
    };
    selection?.checked()
}
