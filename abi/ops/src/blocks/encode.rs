//! Quantisers for the formats that have one scale a block. `decode.rs` gives the layouts.
//!
//! Codes come from the f32 step, before it is rounded to f16. A NaN in a block makes its step NaN,
//! and a code that does not come out finite is 0.

use half::f16;

use super::assert_whole_blocks;
use crate::DType;

/// Quantises `values` into whole blocks, at any alignment.
///
/// # Panics
/// Unless `dtype` [is encodable](DType::is_encodable), and the two slices are the same whole
/// number of blocks.
pub fn encode(dtype: DType, values: &[f32], bytes: &mut [u8]) {
    encode_inlined(dtype, values, bytes);
}

/// [`encode`], compiled into its caller so that it uses the caller's vector instructions.
#[inline(always)]
#[doc(hidden)]
pub fn encode_inlined(dtype: DType, values: &[f32], bytes: &mut [u8]) {
    assert_whole_blocks(dtype, bytes.len(), values.len());
    assert!(dtype.is_encodable(), "{dtype} cannot be written");
    if dtype == DType::Q1_0 {
        for (values, block) in values.as_chunks().0.iter().zip(bytes.as_chunks_mut().0) {
            q1_0(values, block);
        }
        return;
    }
    let blocks = bytes.chunks_exact_mut(dtype.block_bytes());
    for (values, block) in values.as_chunks().0.iter().zip(blocks) {
        match dtype {
            DType::Q4_0 => pack_low_bits(symmetric(values, 8, block), &mut block[2..]),
            DType::Q4_1 => pack_low_bits(from_minimum(values, 15, block), &mut block[4..]),
            DType::Q5_0 => pack_five_bits(symmetric(values, 16, block), &mut block[2..]),
            DType::Q5_1 => pack_five_bits(from_minimum(values, 31, block), &mut block[4..]),
            _ => q8_0(values, block),
        }
    }
}

#[inline(always)]
fn put_half(block: &mut [u8], at: usize, value: f32) {
    block[at..at + 2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
}

#[inline(always)]
fn reciprocal(step: f32) -> f32 {
    if step == 0.0 { 0.0 } else { 1.0 / step }
}

/// Magnitudes order as their bits do, and NaN comes last.
#[inline(always)]
fn largest_magnitude(values: &[f32; 32]) -> f32 {
    f32::from_bits(values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest)))
}

/// The low byte of a small number's whole part. Unlike `as`, this vectorises.
#[inline(always)]
fn whole_part(level: f32) -> u8 {
    /// Adding this leaves a small integer in the low bits.
    const ALIGNER: f32 = (3 << 22) as f32;
    let finite = if level.is_finite() { level } else { 0.0 };
    (finite.trunc() + ALIGNER).to_bits() as u8
}

/// The whole part of each value's `level`, up to `top`.
#[inline(always)]
fn codes(values: &[f32; 32], top: u8, level: impl Fn(f32) -> f32) -> [u8; 32] {
    let mut codes = [0; 32];
    for (code, &value) in codes.iter_mut().zip(values) {
        *code = whole_part(level(value)).min(top);
    }
    codes
}

/// Writes `d`, such that the first value of the largest magnitude has code 0, and 0 has `zero`.
#[inline(always)]
fn symmetric(values: &[f32; 32], zero: u8, block: &mut [u8]) -> [u8; 32] {
    let largest = largest_magnitude(values);
    let extreme = values.iter().copied().find(|value| value.abs() == largest || value.is_nan());
    let step = extreme.unwrap_or(largest) / -f32::from(zero);
    put_half(block, 0, step);
    let (per_step, shift) = (reciprocal(step), f32::from(zero) + 0.5);
    codes(values, 2 * zero - 1, |value| value * per_step + shift)
}

/// Writes `d` and `m`, such that the least value has code 0 and the greatest has `top`.
#[inline(always)]
fn from_minimum(values: &[f32; 32], top: u8, block: &mut [u8]) -> [u8; 32] {
    let (mut least, mut greatest) = (values[0], values[0]);
    for &value in values {
        least = if value < least || value.is_nan() { value } else { least };
        greatest = if value > greatest { value } else { greatest };
    }
    let step = (greatest - least) / f32::from(top);
    put_half(block, 0, step);
    put_half(block, 2, least);
    let per_step = reciprocal(step);
    codes(values, top, |value| (value - least) * per_step + 0.5)
}

#[inline(always)]
fn pack_low_bits(codes: [u8; 32], bytes: &mut [u8]) {
    for (i, byte) in bytes[..16].iter_mut().enumerate() {
        *byte = (codes[i] & 15) | (codes[i + 16] << 4);
    }
}

#[inline(always)]
fn pack_five_bits(codes: [u8; 32], bytes: &mut [u8]) {
    let top_bits = (0..32).fold(0, |bits, i| bits | (u32::from(codes[i] >> 4) << i));
    bytes[..4].copy_from_slice(&top_bits.to_le_bytes());
    pack_low_bits(codes, &mut bytes[4..]);
}

#[inline(always)]
fn q8_0(values: &[f32; 32], block: &mut [u8]) {
    /// Adding this and truncating takes halves away from zero; ½ itself would also carry the
    /// number just below ½.
    const NEARLY_HALF: f32 = 0.5f32.next_down();
    let step = largest_magnitude(values) / 127.0;
    put_half(block, 0, step);
    let per_step = reciprocal(step);
    for (byte, value) in block[2..34].iter_mut().zip(values) {
        let level = value * per_step;
        *byte = whole_part(level + NEARLY_HALF.copysign(level));
    }
}

#[inline(always)]
fn q1_0(values: &[f32; 128], block: &mut [u8; 18]) {
    let total: f64 = values.iter().map(|value| f64::from(value.abs())).sum();
    put_half(block, 0, (total / 128.0) as f32);
    for (byte, values) in block[2..].iter_mut().zip(values.as_chunks::<8>().0) {
        *byte = (0..8).fold(0, |bits, i| bits | (u8::from(values[i] >= 0.0) << i));
    }
}
