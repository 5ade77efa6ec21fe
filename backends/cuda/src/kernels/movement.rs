//! The ops that move bytes without reading them as numbers, and those that make values.

use std::ops::Range;

use half::{bf16, f16};
use opdock_sdk::ops::axis_index;
use opdock_sdk::{DType, Tensor};

use super::walk::{WIDEST, Walk};
use crate::launch::{Launch, Params, Selection};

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

/// Writes a block at each of the `steps`: that of `source`, or else `pattern`'s bytes. Each side is
/// a tensor and its strides along the steps.
fn write_blocks(
    steps: &[usize],
    source: Option<(&Tensor, &[usize])>,
    (target, target_strides): (&Tensor, &[usize]),
    pattern: u64,
) -> Launch {
    // The bytes of a block are one more axis.
    let shape = [steps, &[target.dtype.block_bytes()]].concat();
    let from = source.map_or(Vec::new(), |(_, strides)| [strides, &[1]].concat());
    let walk = Walk::new(&shape, [&from, &[target_strides, &[1]].concat()]);
    let source = source.map(|(tensor, _)| tensor);
    let (sizes, offsets) =
        ([source.is_some().into(), 1], [source.map_or(0, |x| x.offset), target.offset]);
    let words = [(WIDEST, "uint4"), (8, "u64"), (4, "u32"), (2, "u16")];
    let widened = |(bytes, word)| Some((walk.widened(bytes, sizes, offsets)?, word));
    let (walk, word) = words.into_iter().find_map(widened).unwrap_or((walk, "u8"));
    Launch::over("copy", walk.steps())
        .needs_cache()
        .constant("WORD", word)
        .read_optional("source", source)
        .write("out", target)
        .size("pattern", pattern as usize)
        .nested("walk", walk.fields())
}

/// Copies between tensors of one dtype and shape.
pub fn copy(source: &Tensor, target: &Tensor) -> Launch {
    write_blocks(&steps(target), Some((source, &source.strides)), (target, &target.strides), 0)
}

/// Repeats eight bytes, which hold whole values, all over `target`.
fn fill_with(target: &Tensor, pattern: u64) -> Launch {
    write_blocks(&target.shape, None, (target, &target.strides), pattern)
}

pub fn cont(x: &Tensor, out: &Tensor) -> Selection {
    Ok(copy(x, out).into())
}

pub fn concat(a: &Tensor, b: &Tensor, axis: i64, out: &Tensor) -> Selection {
    let axis = axis_index(axis, out.rank())?;
    let (seam, end) = (a.shape[axis], out.shape[axis]);
    let halves = [copy(a, &slice(out, axis, 0..seam)), copy(b, &slice(out, axis, seam..end))];
    Ok(halves.into_iter().collect())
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
    Ok(write_blocks(&shape, Some((x, &from)), (out, &to), 0).into())
}

pub fn pad(x: &Tensor, before: &[usize], out: &Tensor) -> Selection {
    // Peels the zeros off one axis after another, until the place of x is left.
    let (mut launches, mut inside) = (Vec::new(), out.clone());
    for (axis, &start) in before.iter().enumerate() {
        let end = start + x.shape[axis];
        for margin in [0..start, end..out.shape[axis]] {
            launches.push(fill_with(&slice(&inside, axis, margin), 0));
        }
        inside = slice(&inside, axis, start..end);
    }
    Ok(launches.into_iter().chain([copy(x, &inside)]).collect())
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
    Ok(fill_with(out, pattern).into())
}

pub fn arange(start: f64, step: f64, out: &Tensor) -> Selection {
    let launch = Launch::over("arange", out.len()).write("out", out).size("len", out.len());
    Ok(launch.double("start", start).double("step", step).into())
}
