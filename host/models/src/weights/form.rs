//! The ways in which safetensors hold a tensor differently from GGUF, and how to go there and back.

use std::convert::identity;

use super::Converted;
use crate::error::Result;
use crate::files::StoredTensor;

/// How safetensors hold a tensor.
#[derive(Clone, Copy)]
pub(crate) enum Form {
    /// As GGUF does.
    Same,
    /// A gain, as what is added to 1.
    FromZero,
    /// A negative number, as the logarithm of its size.
    Logarithm,
    /// With one more axis, of one place, at this index.
    ExtraAxis(usize),
    /// Matrices as `[inputs, outputs]` unless they are quantised, and only every `step`th output
    /// from `first` is this tensor's.
    Transposed { first: usize, step: usize },
    /// Biases, of which every `step`th from `first` is this tensor's.
    Strided { first: usize, step: usize },
}

impl Form {
    /// The values as GGUF would hold them, if they differ.
    pub(super) fn read(self, tensor: &StoredTensor) -> Option<Result<Converted>> {
        let floats = |change| Converted::floats(tensor, change);
        Some(match self {
            Self::FromZero => floats(|gain| gain + 1.0),
            Self::Logarithm => floats(|logarithm| -logarithm.exp()),
            Self::ExtraAxis(axis) if tensor.shape.get(axis) == Some(&1) => {
                let shape = [&tensor.shape[..axis], &tensor.shape[axis + 1..]].concat();
                floats(identity).map(|whole| whole.reshaped(&shape))
            }
            Self::Same | Self::ExtraAxis(_) => return None,
            Self::Transposed { first, step } => match Converted::mxfp4_rows(tensor, first, step) {
                Some(blocks) => Ok(blocks),
                None => Converted::copied(tensor).map(|x| x.columns(first, step).transposed()),
            },
            Self::Strided { first, step } => floats(identity).map(|x| x.columns(first, step)),
        })
    }

    /// The shape of the float tensor that holds one of this shape.
    pub(crate) fn stored_shape(self, shape: &[usize]) -> Vec<usize> {
        match (self, shape) {
            (Self::ExtraAxis(axis), _) => [&shape[..axis], &[1], &shape[axis..]].concat(),
            (Self::Transposed { step, .. }, [outer @ .., outputs, inputs]) => {
                [outer, &[*inputs, outputs * step]].concat()
            }
            (Self::Strided { step, .. }, [outer @ .., outputs]) => {
                [outer, &[outputs * step]].concat()
            }
            _ => shape.to_vec(),
        }
    }

    /// Undoes [`Self::read`]: puts `values`, of this shape, in their places in the stored tensor.
    pub(crate) fn write(self, values: &[f32], shape: &[usize], stored: &mut [f32]) {
        let change: fn(f32) -> f32 = match self {
            Self::FromZero => |gain| gain - 1.0,
            // One that training has carried past zero becomes the nearest that can be stored.
            Self::Logarithm => |value| (-value).max(f32::MIN_POSITIVE).ln(),
            _ => identity,
        };
        match (self, shape) {
            (Self::Same, _) => stored.copy_from_slice(values),
            (Self::Transposed { first, step }, &[.., outputs, inputs]) => {
                for (row, values) in values.chunks(inputs).enumerate() {
                    let start = (row / outputs * outputs * inputs + row % outputs) * step + first;
                    let places = stored[start..].iter_mut().step_by(outputs * step);
                    places.zip(values).for_each(|(place, &value)| *place = value);
                }
            }
            (Self::Strided { first, step }, _) => {
                let places = stored[first..].iter_mut().step_by(step);
                places.zip(values).for_each(|(place, &value)| *place = value);
            }
            _ => stored.iter_mut().zip(values).for_each(|(place, &value)| *place = change(value)),
        }
    }
}
