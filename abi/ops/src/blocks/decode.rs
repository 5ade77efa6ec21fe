//! One decoder for each block format. Its comment lists the block's fields in order.
//!
//! `d` and `m` are little-endian f16 numbers. "4 bits × 16" describes integers as [`fields`] reads
//! them. The order of the floating-point operations is part of the result, and none is fused.

use half::f16;

use super::assert_whole_blocks;
use crate::DType;

/// The value of each 4-bit index in `iq4_nl` and `iq4_xs`.
pub const IQ4_LEVELS: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// Twice the value of each 4-bit float in `mxfp4`.
pub const MXFP4_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// Expands whole blocks, at any alignment, into `values`.
///
/// # Panics
/// If `dtype` is no block format, or the two slices are not the same whole number of blocks.
pub fn decode(dtype: DType, bytes: &[u8], values: &mut [f32]) {
    decode_inlined(dtype, bytes, values);
}

/// [`decode`], compiled into its caller so that it uses the caller's vector instructions. It is
/// large: call it in one place for each instruction set.
#[inline(always)]
#[doc(hidden)]
pub fn decode_inlined(dtype: DType, bytes: &[u8], values: &mut [f32]) {
    assert_whole_blocks(dtype, bytes.len(), values.len());
    macro_rules! each_block {
        ($decoder:ident) => {
            for (block, values) in bytes.as_chunks().0.iter().zip(values.as_chunks_mut().0) {
                $decoder(block, values);
            }
        };
    }
    match dtype {
        DType::Q4_0 => each_block!(q4_0),
        DType::Q4_1 => each_block!(q4_1),
        DType::Q5_0 => each_block!(q5_0),
        DType::Q5_1 => each_block!(q5_1),
        DType::Q8_0 => each_block!(q8_0),
        DType::Q2_K => each_block!(q2_k),
        DType::Q3_K => each_block!(q3_k),
        DType::Q4_K => each_block!(q4_k),
        DType::Q5_K => each_block!(q5_k),
        DType::Q6_K => each_block!(q6_k),
        DType::IQ4_NL => each_block!(iq4_nl),
        DType::IQ4_XS => each_block!(iq4_xs),
        DType::MXFP4 => each_block!(mxfp4),
        DType::Q1_0 => each_block!(q1_0),
        DType::F32 | DType::F16 | DType::BF16 | DType::I32 | DType::I64 => {
            panic!("{dtype} is no block format")
        }
    }
}

/// The f16 that starts at byte `at`.
#[inline(always)]
fn half_at(block: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([block[at], block[at + 1]]).to_f32()
}

/// Unpacks `N` integers of `BITS` bits. Each run of `RUN` bytes gives its bytes' lowest fields,
/// then their next lowest, and so on.
#[inline(always)]
fn fields<const N: usize, const BITS: usize, const RUN: usize>(bytes: &[u8]) -> [u8; N] {
    let per_byte = 8 / BITS;
    let runs = bytes[..N / per_byte].as_chunks::<RUN>().0;
    let mut unpacked = [0; N];
    for (i, plane) in unpacked.as_chunks_mut::<RUN>().0.iter_mut().enumerate() {
        for (field, byte) in plane.iter_mut().zip(runs[i / per_byte]) {
            *field = (byte >> (i % per_byte * BITS)) & (u8::MAX >> (8 - BITS));
        }
    }
    unpacked
}

/// Puts `high` above the `low_bits` bits of `low`.
#[inline(always)]
fn joined<const N: usize>(mut low: [u8; N], low_bits: u32, high: [u8; N]) -> [u8; N] {
    for (low, high) in low.iter_mut().zip(high) {
        *low |= high << low_bits;
    }
    low
}

/// A code that is stored with `zero` added to it.
#[inline(always)]
fn centred(code: u8, zero: i32) -> f32 {
    (i32::from(code) - zero) as f32
}

/// Writes each code's value.
#[inline(always)]
fn expand(codes: &[u8], values: &mut [f32], value_of: impl Fn(u8) -> f32) {
    for (value, &code) in values.iter_mut().zip(codes) {
        *value = value_of(code);
    }
}

/// Applies `rescale` to each run of 16 values, with its scale. The codes are expanded first, in one
/// long loop: the compiler does not vectorise that work in runs as short as these.
#[inline(always)]
fn rescale_runs(values: &mut [f32; 256], scales: &[u8], rescale: impl Fn(f32, u8) -> f32) {
    for (values, &scale) in values.as_chunks_mut::<16>().0.iter_mut().zip(scales) {
        // Without the hint, AVX-512 code puts a different run in each lane, and gathers.
        for value in std::hint::black_box(values) {
            *value = rescale(*value, scale);
        }
    }
}

/// The runs of codes that share a scale, with their values.
#[inline(always)]
fn groups<'a, const LEN: usize>(
    codes: &'a [u8; 256],
    values: &'a mut [f32; 256],
) -> impl Iterator<Item = (&'a [u8; LEN], &'a mut [f32; LEN])> {
    codes.as_chunks().0.iter().zip(values.as_chunks_mut().0)
}

/// `d`; 4 bits × 16. A value is d·(code − 8).
#[inline(always)]
fn q4_0(block: &[u8; 18], values: &mut [f32; 32]) {
    let d = half_at(block, 0);
    expand(&fields::<32, 4, 16>(&block[2..]), values, |code| d * centred(code, 8));
}

/// `d`; `m`; 4 bits × 16. A value is d·code + m.
#[inline(always)]
fn q4_1(block: &[u8; 20], values: &mut [f32; 32]) {
    let (d, m) = (half_at(block, 0), half_at(block, 2));
    expand(&fields::<32, 4, 16>(&block[4..]), values, |code| d * f32::from(code) + m);
}

/// The top bits, 1 bit × 1; the low 4 bits × 16.
#[inline(always)]
fn five_bit_codes(bytes: &[u8]) -> [u8; 32] {
    joined(fields::<32, 4, 16>(&bytes[4..]), 4, fields::<32, 1, 1>(bytes))
}

/// `d`; [`five_bit_codes`]. A value is d·(code − 16).
#[inline(always)]
fn q5_0(block: &[u8; 22], values: &mut [f32; 32]) {
    let d = half_at(block, 0);
    expand(&five_bit_codes(&block[2..]), values, |code| d * centred(code, 16));
}

/// `d`; `m`; [`five_bit_codes`]. A value is d·code + m.
#[inline(always)]
fn q5_1(block: &[u8; 24], values: &mut [f32; 32]) {
    let (d, m) = (half_at(block, 0), half_at(block, 2));
    expand(&five_bit_codes(&block[4..]), values, |code| d * f32::from(code) + m);
}

/// `d`; signed bytes. A value is d·code.
#[inline(always)]
fn q8_0(block: &[u8; 34], values: &mut [f32; 32]) {
    let d = half_at(block, 0);
    expand(&fields::<32, 8, 32>(&block[2..]), values, |code| d * f32::from(code as i8));
}

/// A byte for every 16 values, its scale below its minimum; 2 bits × 32; `d`; `m`. A value is
/// d·scale·code − m·minimum.
#[inline(always)]
fn q2_k(block: &[u8; 84], values: &mut [f32; 256]) {
    let (d, m) = (half_at(block, 80), half_at(block, 82));
    expand(&fields::<256, 2, 32>(&block[16..]), values, f32::from);
    rescale_runs(values, block, |code, byte| {
        d * f32::from(byte & 15) * code - m * f32::from(byte >> 4)
    });
}

/// The codes' top bits, 1 bit × 32; their low 2 bits × 32; the scales' low 4 bits × 8; their top
/// 2 bits × 4; `d`. A value is d·(scale − 32)·(code − 4).
#[inline(always)]
fn q3_k(block: &[u8; 110], values: &mut [f32; 256]) {
    let d = half_at(block, 108);
    let codes = joined(fields::<256, 2, 32>(&block[32..]), 2, fields::<256, 1, 32>(block));
    let scales = joined(fields::<16, 4, 8>(&block[96..]), 4, fields::<16, 2, 4>(&block[104..]));
    expand(&codes, values, |code| centred(code, 4));
    rescale_runs(values, &scales, |code, scale| d * centred(scale, 32) * code);
}

/// Applies the 16 bytes that start a `q4_k` or `q5_k` block: `d`; `m`; four scales; four minima;
/// four bytes with the low halves of the other scales and minima, whose top two bits are the top
/// two of the eight bytes before. A value is d·scale·code − m·minimum.
#[inline(always)]
fn expand_with_minima(block: &[u8], codes: &[u8; 256], values: &mut [f32; 256]) {
    let (d, m) = (half_at(block, 0), half_at(block, 2));
    for (group, (codes, values)) in groups::<32>(codes, values).enumerate() {
        let [scale, minimum, halves] = [4, 8, 12].map(|start| block[start + group % 4]);
        let (scale, minimum) = if group < 4 {
            (scale & 63, minimum & 63)
        } else {
            ((scale >> 6 << 4) | (halves & 15), (minimum >> 6 << 4) | (halves >> 4))
        };
        let (step, offset) = (d * f32::from(scale), m * f32::from(minimum));
        expand(codes, values, |code| step * f32::from(code) - offset);
    }
}

/// The header of [`expand_with_minima`]; 4 bits × 32.
#[inline(always)]
fn q4_k(block: &[u8; 144], values: &mut [f32; 256]) {
    expand_with_minima(block, &fields::<256, 4, 32>(&block[16..]), values);
}

/// The header of [`expand_with_minima`]; the top bits, 1 bit × 32; the low 4 bits × 32.
#[inline(always)]
fn q5_k(block: &[u8; 176], values: &mut [f32; 256]) {
    let codes = joined(fields::<256, 4, 32>(&block[48..]), 4, fields::<256, 1, 32>(&block[16..]));
    expand_with_minima(block, &codes, values);
}

/// The low 4 bits × 64; the top 2 bits × 32; 16 signed bytes of scales; `d`. A value is
/// d·scale·(code − 32).
#[inline(always)]
fn q6_k(block: &[u8; 210], values: &mut [f32; 256]) {
    let d = half_at(block, 208);
    let codes = joined(fields::<256, 4, 64>(block), 4, fields::<256, 2, 32>(&block[128..]));
    expand(&codes, values, |code| centred(code, 32));
    rescale_runs(values, &block[192..], |code, scale| d * f32::from(scale as i8) * code);
}

/// Writes step·level for 4-bit indices into `levels`.
#[inline(always)]
fn expand_levels(codes: &[u8; 32], levels: [i8; 16], step: f32, values: &mut [f32; 32]) {
    expand(codes, values, |code| step * f32::from(levels[usize::from(code & 15)]));
}

/// `d`; 4 bits × 16. A value is d·level.
#[inline(always)]
fn iq4_nl(block: &[u8; 18], values: &mut [f32; 32]) {
    expand_levels(&fields::<32, 4, 16>(&block[2..]), IQ4_LEVELS, half_at(block, 0), values);
}

/// `d`; the scales' top 2 bits × 1; their low 4 bits × 1; codes, 4 bits × 16. A value is
/// d·(scale − 32)·level.
#[inline(always)]
fn iq4_xs(block: &[u8; 136], values: &mut [f32; 256]) {
    let d = half_at(block, 0);
    let scales = joined(fields::<8, 4, 1>(&block[4..]), 4, fields::<8, 2, 1>(&block[2..]));
    let codes = fields::<256, 4, 16>(&block[8..]);
    for ((codes, values), scale) in groups::<32>(&codes, values).zip(scales) {
        expand_levels(codes, IQ4_LEVELS, d * centred(scale, 32), values);
    }
}

/// An exponent byte e; 4 bits × 16. A value is 2^(e − 128)·level.
#[inline(always)]
fn mxfp4(block: &[u8; 17], values: &mut [f32; 32]) {
    let step = f32::from_bits(match u32::from(block[0]) {
        subnormal @ (0 | 1) => 1 << (21 + subnormal),
        exponent => (exponent - 1) << 23,
    });
    expand_levels(&fields::<32, 4, 16>(&block[1..]), MXFP4_LEVELS, step, values);
}

/// `d`; 1 bit × 1. A value is d where its bit is set, else −d.
#[inline(always)]
fn q1_0(block: &[u8; 18], values: &mut [f32; 128]) {
    let d = half_at(block, 0);
    expand(&fields::<128, 1, 1>(&block[2..]), values, |bit| if bit == 1 { d } else { -d });
}
