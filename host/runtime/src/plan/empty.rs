//! Bounds the empty inputs of a node that has work to do.
//!
//! Memory bounds the time that a kernel spends on any other tensor. But `f32[2^46, 0]` takes none, and
//! a kernel that visits each of its rows would never end.

use opdock_ops::{Dims, TensorType};
use opdock_sdk::{Node, Tensor};

use crate::Result;
use crate::error::invalid;

/// An empty input may always have this [`reach`].
const FREE_REACH: usize = 1 << 16;

/// The number of values, with each empty axis counted as 1.
fn reach(ty: &TensorType) -> usize {
    ty.shape.iter().map(|&extent| extent.max(1)).product()
}

/// Ensures that no empty input reaches further than the node's largest tensor, or than [`FREE_REACH`].
pub fn bound(node: &mut Node) -> Result<()> {
    if !node.inputs.iter().flatten().any(|input| input.is_empty()) {
        return Ok(());
    }
    let tensors = node.inputs.iter().flatten().chain(&node.outputs);
    let most = tensors.map(|tensor| tensor.len()).fold(FREE_REACH, usize::max);
    for input in node.inputs.iter_mut().flatten().filter(|input| reach(input) > most) {
        let Some(shape) = least_shape(&node.op, &input.shape, &node.outputs[0].shape) else {
            return Err(invalid!(
                "{} {:?}: the other axes of its empty input {} multiply to {}; the limit is {most}",
                node.op,
                node.name,
                input.ty,
                reach(input)
            ));
        };
        let small = Tensor::dense(TensorType::new(input.dtype, shape), input.storage);
        *input = Tensor { role: input.role, ..small };
    }
    Ok(())
}

/// For the sums that an empty batch of large items meets: a small input with the same result.
fn least_shape(op: &str, input: &[usize], result: &[usize]) -> Option<Dims> {
    match op {
        "sum" => Some([0].into()),
        "cross_entropy_loss" => Some([input[0], 1].into()),
        "repeat_back" => {
            let tile = std::iter::repeat_n(&1, input.len() - result.len()).chain(result);
            let extent = |(&whole, &part): (&usize, &usize)| whole.min(part);
            Some(Vec::from_iter(input.iter().zip(tile).map(extent)).into())
        }
        _ => None,
    }
}
