//! Seeded arrays of any float or block dtype.

use fastrand::Rng;
use half::{bf16, f16};
use opdock_ops::blocks;

use crate::error::invalid;
use crate::{Array, DType, Result, TensorType};

/// Distinct blocks that a quantised tensor is drawn from.
const BLOCK_POOL: usize = 256;

impl Array {
    /// Floats between −1 and 1, or quantised values between −2 and 2, that depend only on the seed.
    #[doc(hidden)]
    pub fn random(ty: TensorType, seed: u64) -> Result<Self> {
        let (dtype, mut random) = (ty.dtype, Rng::with_seed(seed));
        let mut array = Self::zeros(ty)?;
        let elements = array.as_bytes_mut().chunks_exact_mut(dtype.block_bytes());
        let mut float = || 2.0 * random.f32() - 1.0;
        match dtype {
            DType::F32 => elements.for_each(|bytes| bytes.copy_from_slice(&float().to_le_bytes())),
            DType::F16 => elements
                .for_each(|bytes| bytes.copy_from_slice(&f16::from_f32(float()).to_le_bytes())),
            DType::BF16 => elements
                .for_each(|bytes| bytes.copy_from_slice(&bf16::from_f32(float()).to_le_bytes())),
            _ if dtype.is_block() => {
                let pool = (0..BLOCK_POOL.min(elements.len())).map(|_| block(dtype, &mut random));
                let pool: Vec<_> = pool.collect();
                elements.for_each(|bytes| bytes.copy_from_slice(&pool[random.usize(..pool.len())]));
            }
            _ => return Err(invalid!("{dtype} values index something, so they cannot be random")),
        }
        Ok(array)
    }
}

/// Random bytes, drawn again until their scales give values of about unit size. That needs no
/// encoder, which most block formats lack.
fn block(dtype: DType, random: &mut Rng) -> Vec<u8> {
    let (mut bytes, mut values) = (vec![0; dtype.block_bytes()], vec![0.0f32; dtype.block_len()]);
    while !(values.iter().all(|value| value.abs() <= 2.0)
        && values.iter().any(|value| value.abs() > 0.25))
    {
        random.fill(&mut bytes);
        blocks::decode(dtype, &bytes, &mut values);
    }
    bytes
}
