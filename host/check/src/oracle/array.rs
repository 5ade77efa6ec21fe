//! A dense tensor in host memory, and the conversions between its bytes and f64 values.

use std::ops::Deref;

use opdock_ops::{DType, TensorType};

use super::{blocks, floats};

/// A dense, row-major tensor, stored as a device would store it. It derefs to its type.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Array {
    /// The dtype and the shape.
    pub ty: TensorType,
    /// The little-endian values or blocks.
    pub bytes: Vec<u8>,
}

impl Deref for Array {
    type Target = TensorType;

    fn deref(&self) -> &TensorType {
        &self.ty
    }
}

impl Array {
    /// Stores `values`. Floats round to nearest even; integers truncate and saturate.
    pub fn from_values(ty: TensorType, values: &[f64]) -> Self {
        let mut bytes = Vec::with_capacity(ty.bytes());
        for block in values.chunks(ty.dtype.block_len()) {
            match ty.dtype {
                DType::F32 => bytes.extend((block[0] as f32).to_le_bytes()),
                DType::F16 => bytes.extend(floats::to_f16(block[0]).to_le_bytes()),
                DType::BF16 => bytes.extend(floats::to_bf16(block[0]).to_le_bytes()),
                DType::I32 => bytes.extend((block[0] as i32).to_le_bytes()),
                DType::I64 => bytes.extend((block[0] as i64).to_le_bytes()),
                dtype => bytes.extend(blocks::encode(dtype, block)),
            }
        }
        Self { ty, bytes }
    }

    /// Every value, in row-major order.
    pub fn values(&self) -> Vec<f64> {
        decode(self.dtype, &self.bytes)
    }

    /// The values of one row; rows count through all the outer axes.
    pub fn row(&self, row: usize) -> Vec<f64> {
        let len = self.dtype.row_bytes(self.row_len());
        decode(self.dtype, &self.bytes[row * len..][..len])
    }

    /// The values of an integer tensor, which an f64 cannot always hold.
    pub(crate) fn integers(&self) -> Vec<i64> {
        match self.dtype {
            DType::I32 => words(&self.bytes, |word| i32::from_le_bytes(word).into()),
            _ => words(&self.bytes, i64::from_le_bytes),
        }
    }

    /// The extents of a tensor of rank `N`.
    pub(crate) fn extents<const N: usize>(&self) -> [usize; N] {
        self.shape[..].try_into().expect("the op is valid")
    }
}

fn words<const N: usize, T>(bytes: &[u8], read: impl Fn([u8; N]) -> T) -> Vec<T> {
    bytes.as_chunks().0.iter().map(|&word| read(word)).collect()
}

fn decode(dtype: DType, bytes: &[u8]) -> Vec<f64> {
    match dtype {
        DType::F32 => words(bytes, |word| f32::from_le_bytes(word).into()),
        DType::F16 => words(bytes, |word| floats::from_f16(u16::from_le_bytes(word))),
        DType::BF16 => words(bytes, |word| floats::from_bf16(u16::from_le_bytes(word))),
        DType::I32 => words(bytes, |word| i32::from_le_bytes(word).into()),
        DType::I64 => words(bytes, |word| i64::from_le_bytes(word) as f64),
        _ => {
            let mut values = Vec::new();
            for block in bytes.chunks(dtype.block_bytes()) {
                blocks::decode(dtype, block, &mut values);
            }
            values
        }
    }
}

/// Visits every index of `shape` in row-major order.
pub(crate) fn each_index(shape: &[usize], mut visit: impl FnMut(&[usize])) {
    let mut index = vec![0; shape.len()];
    for _ in 0..shape.iter().product() {
        visit(&index);
        for axis in (0..shape.len()).rev() {
            index[axis] += 1;
            if index[axis] < shape[axis] {
                break;
            }
            index[axis] = 0;
        }
    }
}

/// A value for every index of `shape`, in row-major order.
pub(super) fn tabulate<const N: usize>(
    shape: &[usize],
    mut value: impl FnMut([usize; N]) -> f64,
) -> Vec<f64> {
    let mut values = Vec::new();
    each_index(shape, |index| values.push(value(index.try_into().expect("the op is valid"))));
    values
}

/// The row-major position of an index.
pub(super) fn position(shape: &[usize], index: impl IntoIterator<Item = usize>) -> usize {
    shape.iter().zip(index).fold(0, |position, (extent, at)| position * extent + at)
}
