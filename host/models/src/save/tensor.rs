//! One tensor of an exported file. It is merged, reordered and encoded a row at a time.

use std::io::{self, Write};

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use opdock::{Constant, DType, Data, TensorType};

use crate::adapter::LowRank;
use crate::model::Model;
use crate::weights::{Name, Order, decode, to_f32};

/// Bytes that are copied between two reports of progress.
const COPY_BYTES: usize = 1 << 22;

/// A tensor that is to be written.
pub(super) struct Tensor<'a> {
    pub(super) name: String,
    pub(super) ty: TensorType,
    pub(super) source: Constant,
    pub(super) update: Option<&'a LowRank>,
    /// The source's name, if it is in the order of transformers.
    pub(super) unordered: Option<Name>,
    /// Which half of each expert's rows it takes, if the source holds two tensors.
    pub(super) half: Option<usize>,
}

impl Tensor<'_> {
    /// Whether its values stay as they are.
    pub(super) fn is_untouched(&self) -> bool {
        self.update.is_none() && self.ty.dtype == self.source.dtype
    }

    /// Writes its bytes, and reports the length of each piece.
    pub(super) fn write(
        self,
        model: &Model,
        out: &mut impl Write,
        mut report: impl FnMut(usize),
    ) -> io::Result<()> {
        let mut put = |bytes: &[u8]| out.write_all(bytes).map(|()| report(bytes.len()));
        let (source, len) = (&self.source, self.ty.row_len());
        if self.is_untouched() && self.unordered.is_none() {
            return source.as_bytes().chunks(COPY_BYTES).try_for_each(put);
        }
        let (rows, columns) = self.orders(model);
        let update = self.update.map(|x| (to_f32(&x.down), to_f32(&x.up), x.down.rows(), x.scale));
        let stride = source.dtype.row_bytes(len);
        let (mut values, mut bytes) = (vec![0.0; len], vec![0; self.ty.dtype.row_bytes(len)]);
        for row in rows {
            let stored = &source.as_bytes()[row * stride..][..stride];
            if self.is_untouched() && columns.is_none() {
                put(stored)?;
                continue;
            }
            decode(source.dtype, stored, &mut values);
            if let Some((down, up, rank, scale)) = &update {
                for (down, up) in down.chunks(len).zip(&up[row * rank..]) {
                    let share = scale * up;
                    values.iter_mut().zip(down).for_each(|(value, down)| *value += share * down);
                }
            }
            if let Some(columns) = &columns {
                values = columns.to_gguf(&values, 1);
            }
            encode(self.ty.dtype, &values, &mut bytes)
                .map_err(|fault| io::Error::other(format!("tensor {} {fault}", self.name)))?;
            put(&bytes)?;
        }
        Ok(())
    }

    /// The source's row for each of its own, and the order within a row if that changes.
    fn orders(&self, model: &Model) -> (Vec<usize>, Option<Order>) {
        let all = 0..self.ty.rows();
        let (rows, columns) = match (self.unordered, &self.ty.shape[..], self.half) {
            (_, &[_, rows, _], Some(half)) => {
                (all.map(|row| row + (row / rows + half) * rows).collect(), None)
            }
            (Some(name), &[len], _) => (vec![0], Some(Order::of_rows(model, name, len))),
            (Some(name), &[rows, len], _) => (
                Order::of_rows(model, name, rows).to_gguf(&Vec::from_iter(all), 1),
                Some(Order::of_columns(model, name, len)),
            ),
            _ => (all.collect(), None),
        };
        (rows, columns.filter(|order| !order.is_same()))
    }
}

/// Refuses values that would not come out finite.
fn encode(dtype: DType, values: &[f32], bytes: &mut [u8]) -> Result<(), String> {
    let has_any_above = |most: f32| values.iter().fold(false, |any, x| any | (x.abs() > most));
    if values.iter().fold(false, |any, value| any | !value.is_finite()) {
        return Err("has a value that is not finite".into());
    }
    if !matches!(dtype, DType::F32 | DType::BF16) && has_any_above(f16::MAX.into()) {
        return Err(format!("has a value too large for {dtype}; use --type bf16 or f32"));
    }
    match dtype {
        DType::F32 => bytes.copy_from_slice(bytemuck::cast_slice(values)),
        DType::F16 => {
            let mut halves = vec![f16::ZERO; values.len()];
            halves.convert_from_f32_slice(values);
            bytes.copy_from_slice(bytemuck::cast_slice(&halves));
        }
        DType::BF16 => {
            let places = bytes.as_chunks_mut().0.iter_mut().zip(values);
            places.for_each(|(place, &value)| *place = bf16::from_f32(value).to_le_bytes());
        }
        block => opdock::ops::blocks::encode(block, values, bytes),
    }
    Ok(())
}
