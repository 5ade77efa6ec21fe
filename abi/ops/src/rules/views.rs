//! Rules for the ops that the host does with strides.

use super::*;
use crate::{axis_index, slice_range};

pub(crate) fn reshape(x: &TensorType, shape: &[i64]) -> Results {
    let open = shape.iter().filter(|&&extent| extent == -1).count();
    ensure!(
        open <= 1 && shape.iter().all(|&extent| extent >= -1),
        "the shape {shape:?} may hold one -1, and no other negative extent"
    );
    let known =
        shape.iter().fold(1usize, |n, extent| n.saturating_mul(extent.unsigned_abs() as usize));
    let fits = if open == 1 { known > 0 && tiles(known, x.len()) } else { known == x.len() };
    ensure!(fits, "{}, whose {} values cannot take the shape {shape:?}", Input("x", x), x.len());
    let extent = |&extent: &i64| usize::try_from(extent).unwrap_or_else(|_| x.len() / known);
    one(x.dtype, shape.iter().map(extent).collect::<Vec<_>>())
}

pub(crate) fn permute(x: &TensorType, axes: &[i64]) -> Results {
    let rank = x.rank();
    let order = axes.iter().map(|&axis| axis_index(axis, rank)).collect::<Checked<Vec<_>>>()?;
    ensure!(
        order.len() == rank && (0..rank).all(|axis| order.contains(&axis)),
        "{}, so axes must name each of {rank} axes once, but is {axes:?}",
        Input("x", x)
    );
    ensure!(
        !x.dtype.is_block() || order.last() == Some(&(rank - 1)),
        "the last axis of a {} tensor must stay last, to keep its blocks whole",
        x.dtype
    );
    one(x.dtype, order.iter().map(|&axis| x.shape[axis]).collect::<Vec<_>>())
}

pub(crate) fn slice(x: &TensorType, axis: i64, start: i64, stop: i64) -> Results {
    let axis = axis_index(axis, x.rank())?;
    let range = slice_range(start, stop, x.shape[axis]);
    let block = if axis + 1 == x.rank() { x.dtype.block_len() } else { 1 };
    ensure!(
        tiles(block, range.start) && tiles(block, range.end),
        "{range:?} cuts through {}'s blocks of {block} values",
        x.dtype
    );
    let mut shape = x.shape.clone();
    shape[axis] = range.len();
    one(x.dtype, shape)
}
