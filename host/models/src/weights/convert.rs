//! Copies of stored tensors in another form, for those that cannot be used as they lie.

use half::{bf16, f16};
use opdock::{Array, DType, TensorType};

use crate::error::{Error, Result};
use crate::files::StoredTensor;

/// `change` of each value of a float tensor, as f32.
pub(crate) fn floats(tensor: &StoredTensor, change: impl Fn(f32) -> f32) -> Result<Array> {
    let widen: fn(&[u8]) -> f32 = match tensor.dtype {
        DType::F16 => |bytes| bytemuck::pod_read_unaligned::<f16>(bytes).to_f32(),
        DType::BF16 => |bytes| bytemuck::pod_read_unaligned::<bf16>(bytes).to_f32(),
        DType::F32 => bytemuck::pod_read_unaligned,
        other => return Err(Error::Invalid(format!("it is {other}, and must be a float"))),
    };
    let values = tensor.bytes().chunks_exact(tensor.dtype.block_bytes()).map(widen).map(change);
    Ok(Array::new(tensor.shape.clone(), &values.collect::<Vec<_>>())?)
}

/// Every `step`th column of a float tensor, from `first`.
pub(crate) fn columns(tensor: Array, first: usize, step: usize) -> Result<Array> {
    let shape = [tensor.outer_shape(), &[tensor.row_len() / step]].concat();
    let (ty, size) = (TensorType::new(tensor.dtype, shape), tensor.dtype.block_bytes());
    let bytes = tensor.into_bytes();
    Ok(Array::from_bytes(
        ty,
        bytes.chunks_exact(size).skip(first).step_by(step).flatten().copied().collect(),
    )?)
}

/// A float tensor with its last two axes swapped.
pub(crate) fn transposed(tensor: Array) -> Result<Array> {
    let [ref outer @ .., rows, columns] = tensor.shape[..] else { return Ok(tensor) };
    let ty = TensorType::new(tensor.dtype, [outer, &[columns, rows]].concat());
    let (size, bytes) = (tensor.dtype.block_bytes(), tensor.into_bytes());
    let mut swapped = vec![0; bytes.len()];
    for (index, element) in bytes.chunks_exact(size).enumerate() {
        let (matrix, row, column) =
            (index / columns / rows, index / columns % rows, index % columns);
        swapped[((matrix * columns + column) * rows + row) * size..][..size]
            .copy_from_slice(element);
    }
    Ok(Array::from_bytes(ty, swapped)?)
}

/// The tensor as it is.
pub(crate) fn copied(tensor: &StoredTensor) -> Result<Array> {
    Ok(Array::from_bytes(
        TensorType::new(tensor.dtype, tensor.shape.clone()),
        tensor.bytes().to_vec(),
    )?)
}
