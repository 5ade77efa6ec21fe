//! Recipes for a tensor's values, so that a case stays small until it runs.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};

use fastrand::Rng;
use opdock_ops::{DType, TensorType};

use crate::POISON;
use crate::oracle::{Array, floats};

/// How to fill a tensor. For a block format, `Uniform` gives only the size of the values and
/// `Integers` only their kind: the levels and the groups' scales are random bits.
#[derive(Clone, Debug)]
pub(crate) enum Values {
    /// Evenly spread from the first number to the second.
    Uniform(f64, f64),
    /// Integers up to this magnitude.
    Integers(i64),
    /// Small integers but never 0, and ±127 in every sixteen, so that 8 bits hold them exactly.
    EightBit,
    /// Each is one of these.
    Among(&'static [f64]),
    /// In ±1, but for about one value in every other row, which is one of these.
    Spiked(&'static [f64]),
    /// Each row is a shuffle of evenly spaced values in ±2.
    Distinct,
    /// These, over and over.
    List(Vec<f64>),
    /// Any bit pattern. A block's scales are finite.
    Bits,
    /// In ±1, but these rows of each matrix are this number, or poison in a block format.
    Spoiled(Vec<usize>, f64),
    /// Zero bytes, but for this many rows at the end, which are in ±1.
    Tail(usize),
}

/// Evenly spread in ±`bound`.
pub(crate) const fn within(bound: f64) -> Values {
    Values::Uniform(-bound, bound)
}

impl Values {
    /// A list of indices.
    pub fn indices(list: impl IntoIterator<Item = usize>) -> Self {
        Self::List(list.into_iter().map(|index| index as f64).collect())
    }

    pub fn generate(&self, ty: &TensorType, rng: &mut Rng) -> Array {
        let (dtype, row_bytes) = (ty.dtype, ty.dtype.row_bytes(ty.row_len()));
        let bytes = match self {
            Self::Spoiled(rows, value) => {
                let spoiled = match dtype.is_block() {
                    true => vec![POISON; row_bytes],
                    false => Self::List(vec![*value]).generate(&rows_of(ty, 1), rng).bytes,
                };
                let mut bytes = within(1.0).generate(ty, rng).bytes;
                for row in
                    (0..ty.rows()).filter(|row| rows.contains(&(row % ty.shape[ty.rank() - 2])))
                {
                    bytes[row * row_bytes..][..row_bytes].copy_from_slice(&spoiled);
                }
                bytes
            }
            Self::Tail(rows) => {
                // The system hands out zeroed pages only as they are touched.
                let mut bytes = vec![0; ty.bytes()];
                let tail = within(1.0).generate(&rows_of(ty, *rows), rng).bytes;
                bytes[ty.bytes() - tail.len()..].copy_from_slice(&tail);
                bytes
            }
            Self::Bits | Self::Uniform(..) | Self::Integers(_) if dtype.is_block() => {
                let mut bytes = random_bytes(ty.bytes(), rng);
                for block in bytes.chunks_mut(dtype.block_bytes()) {
                    self.set_scales(dtype, block, rng);
                }
                bytes
            }
            Self::Bits => random_bytes(ty.bytes(), rng),
            _ => return Array::from_values(ty.clone(), &self.numbers(ty, rng)),
        };
        Array { ty: ty.clone(), bytes }
    }

    fn numbers(&self, ty: &TensorType, rng: &mut Rng) -> Vec<f64> {
        let row = ty.row_len();
        let number = |i: usize| match self {
            Self::Uniform(low, high) => low + (high - low) * rng.f64_inclusive(),
            Self::Integers(bound) => rng.i64(-bound..=*bound) as f64,
            Self::EightBit if i % 16 == 5 => [-127.0, 127.0][rng.usize(..2)],
            Self::EightBit => [-3.0, -2.0, -1.0, 1.0, 2.0, 3.0][rng.usize(..6)],
            Self::Among(pool) => pool[rng.usize(..pool.len())],
            Self::Spiked(pool) if rng.usize(..2 * row) == 0 => pool[rng.usize(..pool.len())],
            Self::Distinct => 4.0 * (i % row) as f64 / row as f64 - 2.0,
            Self::List(list) => list[i % list.len()],
            _ => 2.0 * rng.f64_inclusive() - 1.0,
        };
        let mut numbers: Vec<f64> = (0..ty.len()).map(number).collect();
        if let Self::Distinct = self {
            numbers.chunks_mut(row.max(1)).for_each(|row| rng.shuffle(row));
        }
        numbers
    }

    /// Replaces the random scales of a block with ones that suit the recipe.
    fn set_scales(&self, dtype: DType, block: &mut [u8], rng: &mut Rng) {
        if dtype == DType::MXFP4 {
            block[0] = match self {
                Self::Uniform(_, bound) => (123.0 + bound.log2()) as u8 + rng.u8(..3),
                Self::Integers(_) => 128,
                _ => rng.u8(8..=250),
            };
            return;
        }
        let (d_at, minimum, spread) = scale_fields(dtype);
        let sign = if rng.bool() { 1.0 } else { -1.0 };
        for (at, ratio) in [(d_at, 1.0)].into_iter().chain(minimum) {
            let bits = match self {
                Self::Uniform(_, bound) => floats::to_f16(
                    sign * ratio * bound / spread * (0.75 + rng.f64_inclusive() / 2.0),
                ),
                Self::Integers(_) => floats::to_f16(sign * ratio),
                _ => rng.u16(..0x7c00) | u16::from(rng.bool()) << 15,
            };
            block[at..at + 2].copy_from_slice(&bits.to_le_bytes());
        }
        // Smaller group scales keep integers below 2,048, where f16 holds them all.
        match (self, dtype) {
            (Self::Integers(_), DType::Q6_K) => block[192..208].fill_with(|| rng.i8(-8..8) as u8),
            (Self::Integers(_), DType::IQ4_XS) => block[2..4].fill(0xaa),
            _ => {}
        }
    }
}

/// Where a block's `d` is; where its minimum's scale is, with the ratio to `d` that centres the
/// values; and the bound of a uniform spread as wide as its values are when `d` is 1.
fn scale_fields(dtype: DType) -> (usize, Option<(usize, f64)>, f64) {
    match dtype {
        DType::Q4_0 => (0, None, 8.0),
        DType::Q4_1 => (0, Some((2, -8.0)), 8.0),
        DType::Q5_0 => (0, None, 16.0),
        DType::Q5_1 => (0, Some((2, -16.0)), 16.0),
        DType::Q8_0 | DType::IQ4_NL => (0, None, 128.0),
        DType::Q2_K => (80, Some((82, 2.0)), 28.0),
        DType::Q3_K => (108, None, 75.0),
        DType::Q4_K => (0, Some((2, 8.0)), 450.0),
        DType::Q5_K => (0, Some((2, 16.0)), 900.0),
        DType::Q6_K => (208, None, 2400.0),
        DType::IQ4_XS => (0, None, 2200.0),
        DType::Q1_0 => (0, None, 1.7),
        _ => panic!("the kit cannot make blocks of {dtype}"),
    }
}

fn rows_of(ty: &TensorType, rows: usize) -> TensorType {
    TensorType::new(ty.dtype, [rows, ty.row_len()])
}

fn random_bytes(len: usize, rng: &mut Rng) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rng.fill(&mut bytes);
    bytes
}

/// Writes a short list whole, and a long one as its start and a digest.
fn write_list(f: &mut fmt::Formatter<'_>, list: &[f64]) -> fmt::Result {
    const SHOWN: usize = 8;
    let shown: Vec<_> = list.iter().take(SHOWN).map(|&x| format!("{x:?}")).collect();
    write!(f, "[{}", shown.join(", "))?;
    if list.len() > SHOWN {
        let mut digest = DefaultHasher::new();
        list.iter().for_each(|x| x.to_bits().hash(&mut digest));
        write!(f, ", … #{:04x}", digest.finish() as u16)?;
    }
    f.write_str("]")
}

impl fmt::Display for Values {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Uniform(low, high) => write!(f, "in {:?}..{:?}", *low as f32, *high as f32),
            Self::Integers(bound) => write!(f, "of integers to ±{bound}"),
            Self::EightBit => f.write_str("of 8-bit integers"),
            Self::Among(pool) => f.write_str("among ").and(write_list(f, pool)),
            Self::Spiked(pool) => f.write_str("with a few of ").and(write_list(f, pool)),
            Self::Distinct => f.write_str("of distinct values"),
            Self::List(list) => write_list(f, list),
            Self::Bits => f.write_str("of random bits"),
            Self::Spoiled(rows, value) => write!(f, "with {value} in {} rows", rows.len()),
            Self::Tail(rows) => write!(f, "of zeros but for the last {rows} rows"),
        }
    }
}
