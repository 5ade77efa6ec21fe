//! Stored tensors in another form, for those that cannot be used as they lie. The copy is made only
//! when a device loads it, so planning a model reads no weight.

use half::{bf16, f16};
use opdock::{Constant, DType, Data, TensorType};

use crate::error::{Error, Result};
use crate::files::{StoredTensor, mxfp4};

type Fill = dyn Fn(&mut [u8]) + Send + Sync;

/// The values of a float or block tensor.
pub(crate) fn to_f32(tensor: &Constant) -> Vec<f32> {
    let mut values = vec![0.0; tensor.len()];
    decode(tensor.dtype, tensor.as_bytes(), &mut values);
    values
}

/// Widens floats or whole blocks, at any alignment.
pub(crate) fn decode(dtype: DType, bytes: &[u8], values: &mut [f32]) {
    let halves = values.iter_mut().zip(bytes.as_chunks().0);
    match dtype {
        DType::F32 => bytemuck::cast_slice_mut(values).copy_from_slice(bytes),
        DType::F16 => halves.for_each(|(value, &half)| *value = f16::from_ne_bytes(half).into()),
        DType::BF16 => halves.for_each(|(value, &half)| *value = bf16::from_ne_bytes(half).into()),
        block => opdock::ops::blocks::decode(block, bytes, values),
    }
}

/// A tensor's type, and how to write its bytes.
pub(crate) struct Converted {
    ty: TensorType,
    fill: Box<Fill>,
}

impl Converted {
    fn new(
        dtype: DType,
        shape: &[usize],
        fill: impl Fn(&mut [u8]) + Send + Sync + 'static,
    ) -> Self {
        Self { ty: TensorType::new(dtype, shape), fill: Box::new(fill) }
    }

    /// The tensor as it is. Not for MXFP4, which is stored in two parts.
    pub(crate) fn copied(tensor: &StoredTensor) -> Result<Self> {
        Self::stacked(vec![tensor.clone()]).map(|one| one.reshaped(&tensor.shape))
    }

    /// Tensors of one type, along a new first axis.
    pub(crate) fn stacked(parts: Vec<StoredTensor>) -> Result<Self> {
        let (dtype, shape) = (parts[0].dtype, [&[parts.len()], &parts[0].shape[..]].concat());
        if !dtype.is_float()
            || parts.iter().any(|part| part.dtype != dtype || part.shape != shape[1..])
        {
            return Err(Error::Invalid(
                "it must be floats, of one type and shape in every expert".into(),
            ));
        }
        Ok(Self::new(dtype, &shape, move |bytes| {
            let places = bytes.chunks_exact_mut(bytes.len() / parts.len());
            places.zip(&parts).for_each(|(place, part)| place.copy_from_slice(part.bytes()));
        }))
    }

    /// `change` of each value of a float tensor, as f32.
    pub(crate) fn floats(tensor: &StoredTensor, change: fn(f32) -> f32) -> Result<Self> {
        let widen: fn(&[u8]) -> f32 = match tensor.dtype {
            DType::F16 => |bytes| bytemuck::pod_read_unaligned::<f16>(bytes).to_f32(),
            DType::BF16 => |bytes| bytemuck::pod_read_unaligned::<bf16>(bytes).to_f32(),
            DType::F32 => bytemuck::pod_read_unaligned,
            other => return Err(Error::Invalid(format!("it is {other}, and must be a float"))),
        };
        let stored = tensor.clone();
        Ok(Self::new(DType::F32, &tensor.shape, move |bytes| {
            let values = stored.bytes().chunks_exact(stored.dtype.block_bytes()).map(widen);
            for (place, value) in bytes.as_chunks_mut().0.iter_mut().zip(values) {
                *place = change(value).to_ne_bytes();
            }
        }))
    }

    /// Every `step`th row from `first`, if this is an MXFP4 tensor of safetensors.
    pub(crate) fn mxfp4_rows(tensor: &StoredTensor, first: usize, step: usize) -> Option<Self> {
        let ([outer @ .., rows, columns], scales) = (&tensor.shape[..], tensor.scales.clone()?)
        else {
            return None;
        };
        let codes = tensor.clone();
        Some(Self::new(DType::MXFP4, &[outer, &[rows / step, *columns]].concat(), move |bytes| {
            mxfp4::write_rows(&codes, &scales, first, step, bytes);
        }))
    }

    /// The same values in another shape.
    pub(crate) fn reshaped(self, shape: &[usize]) -> Self {
        Self { ty: TensorType::new(self.ty.dtype, shape), ..self }
    }

    /// Every `step`th column of a float tensor, from `first`.
    pub(crate) fn columns(self, first: usize, step: usize) -> Self {
        if step == 1 {
            return self;
        }
        let shape = [self.ty.outer_shape(), &[self.ty.row_len() / step]].concat();
        self.picked(&shape, move |row, column, width| (row * width + column) * step + first)
    }

    /// A float tensor with its last two axes swapped.
    pub(crate) fn transposed(self) -> Self {
        let [ref outer @ .., rows, columns] = self.ty.shape[..] else { return self };
        let shape = [outer, &[columns, rows]].concat();
        self.picked(&shape, move |row, column, _| {
            (row / columns * rows + column) * columns + row % columns
        })
    }

    /// A tensor of this one's values. `source` gives a value's index here, from its row and its
    /// column there, and the length of those rows.
    fn picked(
        self,
        shape: &[usize],
        source: impl Fn(usize, usize, usize) -> usize + Send + Sync + 'static,
    ) -> Self {
        let (size, width) = (self.ty.dtype.block_bytes(), shape[shape.len() - 1]);
        Self::new(self.ty.dtype, shape, move |bytes| {
            let mut whole = vec![0; self.ty.bytes()];
            (self.fill)(&mut whole);
            for (row, line) in bytes.chunks_exact_mut(width * size).enumerate() {
                for (column, place) in line.chunks_exact_mut(size).enumerate() {
                    place.copy_from_slice(&whole[source(row, column, width) * size..][..size]);
                }
            }
        })
    }

    pub(super) fn into_constant(self) -> Result<Constant> {
        Ok(Constant::computed(self.ty, self.fill)?)
    }
}
