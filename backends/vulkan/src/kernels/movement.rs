//! The ops that move bytes without reading them as numbers, and those that make values.

use std::ops::Range;

use half::{bf16, f16};
use opdock_sdk::ops::axis_index;
use opdock_sdk::{DType, Tensor};
use opdock_shaders as shaders;

use super::rope::twofold;
use super::walk::{Operand, WIDEST, Walk};
use crate::dispatch::{Dispatch, Kernel, Selection};

/// The extents of a tensor in blocks.
fn steps(tensor: &Tensor) -> Vec<usize> {
    (0..tensor.rank()).map(|axis| tensor.steps(axis)).collect()
}

/// The values in `range` along one axis.
fn slice(tensor: &Tensor, axis: usize, range: Range<usize>) -> Tensor {
    let mut part = tensor.clone();
    part.ty.shape[axis] = range.start;
    part.offset += part.steps(axis) * part.strides[axis];
    part.ty.shape[axis] = range.len();
    part
}

/// Writes a block at each of the `steps` of `target`: that of `source`, or else `pattern`'s bytes.
fn write_blocks(
    dtype: DType,
    steps: &[usize],
    source: Option<Operand>,
    mut target: Operand,
    pattern: u64,
) -> Vec<Dispatch> {
    // The bytes of a block are one more axis.
    let (fills, shape) = (source.is_none(), [steps, &[dtype.block_bytes()]].concat());
    let mut source = source.unwrap_or(Operand::absent(steps.len()));
    let sizes = [usize::from(!fills), 1];
    source.strides.push(sizes[0]);
    target.strides.push(sizes[1]);
    let walk = Walk::new(&shape, [source, target]);
    let widened = |bytes| walk.widened(bytes, sizes).map(|walk| (walk, bytes));
    let (walk, bytes) = [WIDEST, 8, 4, 2].into_iter().find_map(widened).unwrap_or((walk, 1));
    let words = [pattern as u32 as usize, (pattern >> 32) as usize];
    let constants = [bytes as u32, fills.into()];
    let boxes = walk.boxes().into_iter();
    boxes
        .map(|part| part.dispatch(&shaders::MOVEMENT_COPY).constants(constants).uints(words))
        .collect()
}

/// Copies between tensors of one dtype and shape.
pub fn copy(source: &Tensor, target: &Tensor) -> Vec<Dispatch> {
    write_blocks(target.dtype, &steps(target), Some(source.into()), target.into(), 0)
}

/// Repeats eight bytes, which hold whole values, all over `target`.
fn fill_with(target: &Tensor, pattern: u64) -> Vec<Dispatch> {
    write_blocks(target.dtype, &target.shape, None, target.into(), pattern)
}

pub fn cont(x: &Tensor, out: &Tensor) -> Selection {
    Ok(copy(x, out).into_iter().collect())
}

pub fn concat(a: &Tensor, b: &Tensor, axis: i64, out: &Tensor) -> Selection {
    let axis = axis_index(axis, out.rank())?;
    let (seam, end) = (a.shape[axis], out.shape[axis]);
    let halves = [copy(a, &slice(out, axis, 0..seam)), copy(b, &slice(out, axis, seam..end))];
    Ok(halves.into_iter().flatten().collect())
}

pub fn repeat(x: &Tensor, out: &Tensor) -> Selection {
    // Each axis of the result becomes two: which copy, and where in it.
    let own_steps = [vec![1; out.rank() - x.rank()], steps(x)].concat();
    let own_strides = x.broadcast_strides(&out.shape);
    let (mut shape, mut from, mut to) = (Vec::new(), Vec::new(), Vec::new());
    for (axis, own) in own_steps.into_iter().enumerate() {
        shape.extend([out.steps(axis) / own, own]);
        from.extend([0, own_strides[axis]]);
        to.extend([own * out.strides[axis], out.strides[axis]]);
    }
    let (source, target) = (Operand::new(x, from), Operand::new(out, to));
    Ok(write_blocks(x.dtype, &shape, Some(source), target, 0).into_iter().collect())
}

pub fn pad(x: &Tensor, before: &[usize], out: &Tensor) -> Selection {
    // Peels the zeros off one axis after another, until the place of x is left.
    let (mut dispatches, mut inside) = (Vec::new(), out.clone());
    for (axis, &start) in before.iter().enumerate() {
        let end = start + x.shape[axis];
        for margin in [0..start, end..out.shape[axis]] {
            dispatches.extend(fill_with(&slice(&inside, axis, margin), 0));
        }
        inside = slice(&inside, axis, start..end);
    }
    Ok(dispatches.into_iter().chain(copy(x, &inside)).collect())
}

pub fn fill(value: f64, out: &Tensor) -> Selection {
    let (twice, four_times) = (0x1_0000_0001, 0x1_0001_0001_0001);
    let pattern = match out.dtype {
        DType::F32 => u64::from((value as f32).to_bits()) * twice,
        DType::F16 => u64::from(f16::from_f32(value as f32).to_bits()) * four_times,
        DType::BF16 => u64::from(bf16::from_f32(value as f32).to_bits()) * four_times,
        DType::I32 => u64::from(value as i32 as u32) * twice,
        _ => value as i64 as u64,
    };
    Ok(fill_with(out, pattern).into_iter().collect())
}

pub fn arange(start: f64, step: f64, out: &Tensor) -> Selection {
    let groups = out.len().div_ceil(Dispatch::THREADS);
    let dispatch = Dispatch::new(&shaders::MOVEMENT_ARANGE, groups).write(out).size(out.len());
    let numbers = [start, step].into_iter().flat_map(twofold);
    Ok(Kernel::from(numbers.fold(dispatch, Dispatch::float)))
}
