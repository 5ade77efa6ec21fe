//! The ops that copy, convert and create values.

use half::{bf16, f16};
use opdock_sdk::ops::axis_index;
use opdock_sdk::{DType, Refusal, Tensor, TensorType};

use super::elementwise::affine;
use crate::builder::{Builder, fold, sliced};
use crate::library::{RawTensor, Shape};
use crate::tables::Table;

/// f32 counts exactly up to here.
const MAX_COUNT: usize = 1 << 24;

/// Four axes for a shape, and for shapes that tile it.
pub fn tiling<const N: usize>(
    whole: &[usize],
    parts: [&[usize]; N],
) -> Result<(Shape, [Shape; N]), Refusal> {
    let axis = |axis: usize| {
        let own =
            |part: &[usize]| (axis + part.len()).checked_sub(whole.len()).map_or(1, |at| part[at]);
        (whole[axis], parts.map(own))
    };
    // Two axes tile as one where the outer is a mere repetition, or the inner is not repeated.
    let axes = fold((0..whole.len()).map(axis), (1, [1; N]), |(outer, ours), (inner, theirs)| {
        let fits = (0..N).all(|part| ours[part] == 1 || theirs[part] == inner);
        fits.then(|| (outer * inner, std::array::from_fn(|part| ours[part] * theirs[part])))
    })?;
    Ok((axes.map(|axis| axis.0), std::array::from_fn(|part| axes.map(|axis| axis.1[part]))))
}

/// Repeats `x` up to the shape.
pub fn tile(b: &mut Builder, x: RawTensor, shape: Shape) -> Result<RawTensor, Refusal> {
    if x.shape() == shape {
        return Ok(x);
    }
    let like = b.pattern(shape);
    b.repeat(x, like)
}

/// The same bytes in a dtype that ggml can move: an i64 or a block becomes one more axis, of
/// integers or of halves.
fn movable(x: &Tensor) -> Result<Tensor, Refusal> {
    let bytes = x.dtype.block_bytes();
    let dtype = match x.dtype {
        _ if x.layout != 0 => return Err(Refusal::DType(x.dtype)),
        DType::F32 | DType::F16 | DType::BF16 | DType::I32 => return Ok(x.clone()),
        _ if bytes.is_multiple_of(4) => DType::I32,
        _ if bytes.is_multiple_of(2) => DType::F16,
        dtype => return Err(Refusal::DType(dtype)),
    };
    let steps = (0..x.rank()).map(|axis| x.steps(axis));
    let shape = Vec::from_iter(steps.chain([bytes / dtype.block_bytes()]));
    let strides = x.strides.iter().copied().chain([dtype.block_bytes()]).collect();
    Ok(Tensor { ty: TensorType::new(dtype, shape), strides, ..x.clone() })
}

fn move_bits(b: &mut Builder, from: &Tensor, to: &Tensor) -> Result<(), Refusal> {
    b.copy(&movable(from)?, &movable(to)?)
}

pub fn cast(b: &mut Builder, x: &Tensor, out: &Tensor) -> Result<(), Refusal> {
    match (x.dtype, out.dtype) {
        (from, to) if from == to => move_bits(b, x, out),
        // ggml's casts to integers neither saturate nor know NaN.
        (_, to) if to.is_int() => Err(Refusal::DType(to)),
        (DType::I32, DType::F32) if !b.adapter.ggml.version.is_early() => b.copy(x, out),
        (DType::F32, DType::F16 | DType::BF16) | (DType::F16 | DType::BF16, DType::F32) => {
            b.copy(x, out)
        }
        _ => {
            let floats = b.matrix(x)?;
            b.store(floats, out)
        }
    }
}

pub fn concat(
    b: &mut Builder,
    parts: [&Tensor; 2],
    axis: i64,
    out: &Tensor,
) -> Result<(), Refusal> {
    let axis = axis_index(axis, out.rank())?;
    let middle = parts[0].shape[axis];
    move_bits(b, parts[0], &sliced(out, axis, 0..middle))?;
    move_bits(b, parts[1], &sliced(out, axis, middle..out.shape[axis]))
}

pub fn repeat(b: &mut Builder, x: &Tensor, out: &Tensor) -> Result<(), Refusal> {
    let (x, out) = (movable(x)?, movable(out)?);
    let (whole, [part]) = tiling(&out.shape, [&x.shape])?;
    let x = b.dense(&x, part)?;
    let tiled = tile(b, x, whole)?;
    b.store(tiled, &out)
}

pub fn pad(b: &mut Builder, x: &Tensor, before: &[usize], out: &Tensor) -> Result<(), Refusal> {
    fill(b, 0.0, out)?;
    let inside = (0..x.rank()).fold(out.clone(), |part, axis| {
        sliced(&part, axis, before[axis]..before[axis] + x.shape[axis])
    });
    move_bits(b, x, &inside)
}

pub fn fill(b: &mut Builder, value: f64, out: &Tensor) -> Result<(), Refusal> {
    let bytes = match out.dtype {
        DType::F16 => f16::from_f32(value as f32).to_le_bytes().to_vec(),
        DType::BF16 => bf16::from_f32(value as f32).to_le_bytes().to_vec(),
        DType::I32 => (value as i32).to_le_bytes().to_vec(),
        DType::I64 => (value as i64).to_le_bytes().to_vec(),
        _ => (value as f32).to_le_bytes().to_vec(),
    };
    let (count, out) = (out.len(), movable(out)?);
    let words = out.len() / count;
    let one = b.table(&Table::Literal(out.dtype, bytes), [1, 1, 1, words]);
    let all = tile(b, one, [1, 1, 1, count * words])?;
    b.store(all, &out)
}

/// ggml works the length out again in f32, and asserts that it agrees. It does for whole numbers.
pub fn arange(b: &mut Builder, start: f64, step: f64, len: usize) -> Result<RawTensor, Refusal> {
    if len > MAX_COUNT {
        return Err(Refusal::because("ggml counts in f32"));
    }
    let counts = b.arange(0.0, len as f32, 1.0)?;
    affine(b, counts, step as f32, start as f32)
}

pub fn get_rows(b: &mut Builder, table: &Tensor, ids: &Tensor) -> Result<RawTensor, Refusal> {
    let (batches, rows) = (ids.rows(), table.shape[table.rank() - 2]);
    let table = b.weight(table, [1, batches, rows, table.row_len()])?;
    let ids = b.ids(ids, rows, [1, 1, batches, ids.row_len()]);
    b.get_rows(table, ids)
}

pub fn set_rows(b: &mut Builder, src: &Tensor, ids: &Tensor, dst: &Tensor) -> Result<(), Refusal> {
    let rows = b.matrix(src)?;
    scatter(b, rows, ids, dst)
}

/// Writes the f32 matrix's rows into those of the dense `dst`, but for those whose id is −1.
pub fn scatter(
    b: &mut Builder,
    mut rows: RawTensor,
    ids: &Tensor,
    dst: &Tensor,
) -> Result<(), Refusal> {
    let (count, len) = (dst.shape[0], rows.shape()[3]);
    let targets = Table::Targets { ids: ids.clone(), count };
    let form = b.form(&targets);
    if form.span.is_empty() {
        return Ok(());
    }
    let kept = [1, 1, 1, form.span.len()];
    if form.irregular {
        let sources = b.table(&Table::Sources { ids: ids.clone() }, kept);
        rows = b.get_rows(rows, sources)?;
    }
    let (dst, targets) = (b.in_place(dst, [1, 1, count, len])?, b.table(&targets, kept));
    b.set_rows(dst, rows, targets).map(drop)
}
