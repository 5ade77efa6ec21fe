//! Views, copies and conversions. The copies move whole cells, a cell being one value or one
//! block, and never look inside them.

use std::ops::Range;

use opdock_ops::{DType, TensorType};

use super::array::position;
use super::{Answer, Array, BadIndex, each_index, index_below};

/// Builds a tensor cell by cell. `source` gets the index of the cell's first value.
fn assemble<'a>(ty: TensorType, mut source: impl FnMut(&mut [usize]) -> &'a [u8]) -> Array {
    let steps: Vec<_> = (0..ty.rank()).map(|axis| ty.steps(axis)).collect();
    let (mut bytes, mut first) = (Vec::with_capacity(ty.bytes()), steps.clone());
    each_index(&steps, |index| {
        first.copy_from_slice(index);
        if let Some(column) = first.last_mut() {
            *column *= ty.dtype.block_len();
        }
        bytes.extend(source(&mut first));
    });
    Array { ty, bytes }
}

/// The cell that holds the value at `index`.
fn cell(x: &Array, index: impl IntoIterator<Item = usize>) -> &[u8] {
    &x.bytes[x.dtype.row_bytes(position(&x.shape, index))..][..x.dtype.block_bytes()]
}

/// The permutation that undoes `axes`.
pub(crate) fn inverse(axes: &[usize]) -> Vec<usize> {
    let mut inverse: Vec<_> = (0..axes.len()).collect();
    inverse.sort_by_key(|&i| axes[i]);
    inverse
}

pub(crate) fn permute(x: &Array, axes: &[usize]) -> Array {
    let shape: Vec<_> = axes.iter().map(|&axis| x.shape[axis]).collect();
    let inverse = inverse(axes);
    assemble(TensorType::new(x.dtype, shape), |index| cell(x, inverse.iter().map(|&i| index[i])))
}

pub(super) fn slice(x: &Array, axis: usize, range: Range<usize>) -> Array {
    let mut ty = x.ty.clone();
    ty.shape[axis] = range.len();
    assemble(ty, |index| {
        index[axis] += range.start;
        cell(x, index.iter().copied())
    })
}

pub(super) fn concat(a: &Array, b: &Array, axis: usize, ty: &TensorType) -> Array {
    assemble(ty.clone(), |index| {
        if index[axis] < a.shape[axis] {
            return cell(a, index.iter().copied());
        }
        index[axis] -= a.shape[axis];
        cell(b, index.iter().copied())
    })
}

pub(super) fn repeat(x: &Array, ty: &TensorType) -> Array {
    assemble(ty.clone(), |index| {
        let own = index[ty.rank() - x.rank()..].iter().zip(&x.shape);
        cell(x, own.map(|(at, extent)| at % extent))
    })
}

/// Surrounds `x` with cells that are all `byte`.
pub(crate) fn pad(x: &Array, before: &[usize], ty: &TensorType, byte: u8) -> Array {
    let padding = vec![byte; x.dtype.block_bytes()];
    assemble(ty.clone(), |index| {
        let own = || index.iter().zip(before).map(|(at, &before)| at.wrapping_sub(before));
        let inside = own().zip(&x.shape).all(|(at, &extent)| at < extent);
        if inside { cell(x, own()) } else { &padding }
    })
}

/// An integer becomes a float by way of f32, as in PyTorch.
pub(super) fn cast(x: &Array, dtype: DType) -> Array {
    let ty = TensorType::new(dtype, x.shape.clone());
    if dtype == x.dtype {
        x.clone()
    } else if x.dtype.is_int() && dtype.is_float() {
        Array::from_values(ty, &Vec::from_iter(x.integers().iter().map(|&n| (n as f32).into())))
    } else {
        Array::from_values(ty, &x.values())
    }
}

pub(super) fn get_rows(table: &Array, ids: &Array) -> Result<Vec<f64>, BadIndex> {
    let rows = table.shape[table.rank() - 2];
    let mut out = Vec::new();
    for (i, id) in ids.values().into_iter().enumerate() {
        let batch = i / ids.row_len();
        out.extend(table.row(batch * rows + index_below(id, rows)?));
    }
    Ok(out)
}

pub(super) fn set_rows(dst: &Array, src: &Array, ids: &Array) -> Result<Answer, BadIndex> {
    let [rows, columns] = dst.extents();
    let (converted, len) = (cast(src, dst.dtype), dst.dtype.row_bytes(columns));
    let (mut stored, mut unrounded) = (dst.clone(), dst.values());
    for (i, id) in ids.values().into_iter().enumerate().filter(|&(_, id)| id != -1.0) {
        let row = index_below(id, rows)?;
        stored.bytes[row * len..][..len].copy_from_slice(&converted.bytes[i * len..][..len]);
        unrounded[row * columns..][..columns].copy_from_slice(&src.row(i));
    }
    Ok(Answer { stored, unrounded: Some(unrounded) })
}
