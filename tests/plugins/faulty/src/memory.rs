//! Buffers, and the faults in reading and writing tensors.

use std::sync::{Arc, Mutex, MutexGuard};

use half::{bf16, f16};
use opdock_sdk::{Buffers, DType, Role, Tensor};

use crate::Fault;

#[derive(Clone, Default)]
pub struct Buffer(Arc<Mutex<Vec<u8>>>);

impl Buffer {
    pub fn new(size: usize) -> Self {
        Self(Arc::new(Mutex::new(vec![0; size])))
    }

    pub fn bytes(&self) -> MutexGuard<'_, Vec<u8>> {
        self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }
}

/// A tensor with its buffer.
pub struct Bound {
    pub tensor: Tensor,
    buffer: Buffer,
    fault: Option<Fault>,
}

impl Bound {
    pub fn new(tensor: &Tensor, buffers: &Buffers<Buffer>, fault: Option<Fault>) -> Self {
        Self {
            tensor: tensor.clone(),
            buffer: buffers.get(tensor.buffer).cloned().unwrap_or_default(),
            fault,
        }
    }

    /// Whether the host reads it after the run.
    pub fn is_read(&self) -> bool {
        self.tensor.role == Role::Output
    }

    /// The values in row-major order.
    pub fn load(&self) -> Vec<f32> {
        self.load_as(&self.tensor.shape)
    }

    /// The same, broadcast to `shape`.
    pub fn load_as(&self, shape: &[usize]) -> Vec<f32> {
        let mut tensor = self.tensor.clone();
        match self.fault {
            Some(Fault::StridesIgnored) => tensor.strides = tensor.dense_strides(),
            Some(Fault::F16ReadAsF32) if tensor.dtype == DType::F16 => tensor.ty.dtype = DType::F32,
            _ => {}
        }
        let (strides, bytes) = (tensor.broadcast_strides(shape), self.buffer.bytes());
        let value = |position: usize| {
            let (mut rest, mut at) = (position, tensor.offset);
            let mut block_len = tensor.dtype.block_len();
            for (extent, stride) in shape.iter().zip(&strides).rev() {
                at += rest % extent / block_len * stride;
                (rest, block_len) = (rest / extent, 1);
            }
            decode(tensor.dtype, &bytes[at..], position % tensor.dtype.block_len())
        };
        (0..shape.iter().product()).map(value).collect()
    }

    pub fn store(&self, mut values: &[f32]) {
        let (range, mut bytes) = (self.tensor.byte_range(), self.buffer.bytes());
        match self.fault {
            Some(Fault::OutputUnwritten) => values = &values[..values.len() - 1],
            Some(Fault::WritePastEnd) => bytes[range.end] = 0,
            _ => {}
        }
        let dtype = self.tensor.dtype;
        for (cell, &value) in bytes[range].chunks_mut(dtype.block_bytes()).zip(values) {
            let value = match (self.fault, dtype) {
                (Some(Fault::TruncatingStore), DType::BF16) => keep_bits(value, 7),
                (Some(Fault::TruncatingStore), DType::F16) | (Some(Fault::LowPrecision), _) => {
                    keep_bits(value, 10)
                }
                _ => value,
            };
            match dtype {
                DType::F16 => cell.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
                DType::BF16 => cell.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
                DType::I32 => cell.copy_from_slice(&(value as i32).to_le_bytes()),
                _ => cell.copy_from_slice(&value.to_le_bytes()),
            }
        }
    }
}

/// Cuts the fraction to this many bits.
fn keep_bits(value: f32, bits: u32) -> f32 {
    f32::from_bits(value.to_bits() & u32::MAX << (23 - bits))
}

/// Value `index` of the block that `bytes` start with.
fn decode(dtype: DType, bytes: &[u8], index: usize) -> f32 {
    let half = [bytes[0], bytes[1]];
    let word = || [bytes[0], bytes[1], bytes[2], bytes[3]];
    match dtype {
        DType::F16 => f16::from_le_bytes(half).to_f32(),
        DType::BF16 => bf16::from_le_bytes(half).to_f32(),
        DType::Q8_0 => f16::from_le_bytes(half).to_f32() * f32::from(bytes[2 + index] as i8),
        DType::I32 => i32::from_le_bytes(word()) as f32,
        _ => f32::from_le_bytes(word()),
    }
}
