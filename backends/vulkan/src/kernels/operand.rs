//! How shaders/vulkan/include/operand.glsl reads the rows of a tensor.

use opdock_sdk::{DType, Refusal, Tensor};

use crate::pack;

/// The dtype code of an optional tensor that is left out.
const ABSENT: u32 = 255;

/// In place of a dtype's code among the constants: a parameter gives it.
pub const ANY: u32 = 254;

/// The constants of an operand whose dtype and access are in its [form](Operand::form).
pub const ANY_FORM: [u32; 2] = [ANY, Access::Strided as u32];
pub const F32_VECTORS: [u32; 2] = [DType::F32.code(), Access::Vectors as u32];
pub const F16_VECTORS: [u32; 2] = [DType::F16.code(), Access::Vectors as u32];

pub fn dtype_code(tensor: Option<&Tensor>) -> u32 {
    tensor.map_or(ABSENT, |tensor| tensor.dtype.code())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Floats a step apart, or GGUF blocks.
    Strided,
    /// Floats, in aligned runs of 8.
    Vectors,
    Packed,
}

/// The stride of the axis that is `back` before the last, or 0 where there is no step to take.
pub fn stride(tensor: &Tensor, back: usize) -> usize {
    match tensor.rank().checked_sub(back + 1) {
        Some(axis) if tensor.shape[axis] > 1 => tensor.strides[axis],
        _ => 0,
    }
}

/// A tensor whose rows a shader reads.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    pub tensor: &'a Tensor,
    pub access: Access,
}

impl<'a> Operand<'a> {
    pub fn new(tensor: &'a Tensor) -> Result<Self, Refusal> {
        let aligned = || {
            (1..tensor.rank())
                .map(|back| stride(tensor, back))
                .chain([tensor.offset])
                .all(|bytes| bytes % 16 == 0)
        };
        let access = match (tensor.dtype.is_block(), tensor.has_contiguous_rows()) {
            _ if tensor.layout == pack::BANDS => Access::Packed,
            (true, false) => return Err(Refusal::Strides),
            (false, true) if tensor.row_len().is_multiple_of(8) && aligned() => Access::Vectors,
            _ => Access::Strided,
        };
        Ok(Self { tensor, access })
    }

    /// The dtype and the access, as specialisation constants.
    pub fn constants(&self) -> [u32; 2] {
        [self.tensor.dtype.code(), self.access as u32]
    }

    /// The same for activations. All but the usual kind share one slower pipeline.
    pub fn activation_constants(&self) -> [u32; 2] {
        if self.constants() == F32_VECTORS { F32_VECTORS } else { ANY_FORM }
    }

    /// The dtype and the access, as a parameter.
    pub fn form(&self) -> usize {
        self.tensor.dtype.code() as usize + 64 * usize::from(self.access == Access::Vectors)
    }

    /// The bytes between rows, or between bands if it is packed.
    pub fn pitch(&self) -> usize {
        match self.access {
            Access::Packed => pack::band_bytes(self.tensor),
            _ => stride(self.tensor, 1),
        }
    }

    /// The bytes between the floats of a row.
    pub fn step(&self) -> usize {
        stride(self.tensor, 0)
    }

    /// The bytes between matrices, along the axis that is `back` before the last.
    pub fn matrix_pitch(&self, back: usize) -> usize {
        let (tensor, plain) = (self.tensor, stride(self.tensor, back));
        match self.access {
            Access::Packed => {
                plain / tensor.dtype.row_bytes(tensor.row_len()) / pack::BAND_ROWS * self.pitch()
            }
            _ => plain,
        }
    }
}
