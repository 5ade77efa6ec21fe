//! Reshape, permute and slice, as arithmetic on strides.

use opdock_ops::{Dims, Op, TensorType, axis_index, slice_range};
use opdock_sdk::Tensor;

use crate::Result;

/// The view of `x` that a view op gives, with the type `ty`; `None` where strides cannot say it.
/// Neither is empty.
pub fn apply<T>(op: &Op<T>, x: &Tensor, ty: &TensorType) -> Result<Option<Tensor>> {
    let (strides, skip) = match *op {
        Op::Permute { ref axes, .. } => {
            let strides = axes.iter().map(|&axis| Ok(x.strides[axis_index(axis, x.rank())?]));
            (Some(strides.collect::<Result<_>>()?), 0)
        }
        Op::Slice { axis, start, stop, .. } => {
            let axis = axis_index(axis, x.rank())?;
            let values_a_step = x.shape[axis] / x.steps(axis);
            let start = slice_range(start, stop, x.shape[axis]).start;
            (Some(x.strides.clone()), start / values_a_step * x.strides[axis])
        }
        _ => (reshaped_strides(x, ty), 0),
    };
    let view = strides.map(|strides| Tensor {
        ty: ty.clone(),
        strides: canonical(ty, strides),
        offset: x.offset + skip,
        ..x.clone()
    });
    Ok(view.filter(|view| !ty.dtype.is_block() || view.has_contiguous_rows()))
}

/// Gives an axis of one step the stride that it would have after its neighbour, so that equal
/// views have equal strides and kernels meet no arbitrary ones.
fn canonical(ty: &TensorType, mut strides: Dims) -> Dims {
    let mut next = ty.dtype.block_bytes();
    for axis in (0..ty.rank()).rev() {
        if ty.steps(axis) == 1 {
            strides[axis] = next;
        }
        next = strides[axis] * ty.steps(axis);
    }
    strides
}

/// Axes that follow each other in memory form a run. A reshape needs no copy if each new axis lies
/// inside one run.
fn reshaped_strides(x: &Tensor, ty: &TensorType) -> Option<Dims> {
    let mut runs: Vec<(usize, usize)> = Vec::new();
    for axis in (0..x.rank()).filter(|&axis| x.steps(axis) > 1) {
        let (steps, stride) = (x.steps(axis), x.strides[axis]);
        match runs.last_mut() {
            Some(outer) if outer.1 == steps * stride => *outer = (outer.0 * steps, stride),
            _ => runs.push((steps, stride)),
        }
    }
    let mut strides = Dims::zeros(ty.rank());
    let (mut left, mut stride) = (1, 0);
    for axis in (0..ty.rank()).rev().filter(|&axis| ty.steps(axis) > 1) {
        if left == 1 {
            (left, stride) = runs.pop()?;
        }
        let steps = ty.steps(axis);
        if !left.is_multiple_of(steps) {
            return None;
        }
        strides[axis] = stride;
        (left, stride) = (left / steps, stride * steps);
    }
    Some(strides)
}
