//! Rounds activations to 8 bits, in blocks of 32 with what their product needs precomputed.

use bytemuck::{Pod, Zeroable};

use crate::simd::{ByteDot, Floats, Ints, LANES, Simd};

/// Values in a [`Quantized`] block.
pub const BLOCK: usize = 32;

/// What a weight format needs to know about the activations, besides their codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rounding {
    /// The bias of the weights' codes.
    pub offset: i32,
    /// Whether the weights have a scale for every 16 values, not 32.
    pub short_groups: bool,
    /// Whether the weights have minimums.
    pub has_minimum: bool,
}

impl Rounding {
    /// Steps of four values in a group of the weights.
    #[inline(always)]
    pub const fn steps(self) -> usize {
        if self.short_groups { 4 } else { 8 }
    }

    /// The lines of an unpacked group: its steps, its scales, and any minimums.
    #[inline(always)]
    pub const fn group_lines(self) -> usize {
        self.steps() + 1 + self.has_minimum as usize
    }
}

/// Thirty-two activations.
///
/// A group's *start* is −offset·Σ code: an integer sum that begins there cancels the weights'
/// bias for free. Its *total* is scale·Σ code, which multiplies the weights' minimum.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Quantized {
    /// From −127 to 127, four to a word.
    pub codes: [i32; BLOCK / 4],
    pub scale: f32,
    /// For one group, its start and total. For two, the total of each if the weights have
    /// minimums, else the start of each.
    extras: [i32; 2],
}

impl Quantized {
    #[inline(always)]
    pub fn start(&self, rounding: Rounding, group: usize) -> i32 {
        let absent = rounding.offset == 0 || (rounding.short_groups && rounding.has_minimum);
        if absent { 0 } else { self.extras[group] }
    }

    #[inline(always)]
    pub fn total(&self, rounding: Rounding, group: usize) -> f32 {
        f32::from_bits(self.extras[if rounding.short_groups { group } else { 1 }] as u32)
    }
}

/// Rounds up to [`LANES`] blocks. Their reductions are done together, a block in each lane.
#[inline(always)]
pub fn quantize<S: Simd>(s: S, rounding: Rounding, values: &[f32], out: &mut [Quantized]) {
    let blocks = values.as_chunks::<BLOCK>().0;
    let mut peaks = [s.zero(); LANES];
    for (peak, block) in peaks.iter_mut().zip(blocks) {
        *peak = s.load(block).abs().max(s.load(&block[LANES..]).abs());
    }
    let peaks = Floats::reduce_each(peaks, Floats::max);
    // The inverse of a peak below this would overflow.
    let inverses = peaks.if_less(s.splat(1e-36), s.zero(), s.splat(127.0) / peaks).to_array();

    // Sums are kept as floats, which are exact here and carry a NaN through to the scale.
    let mut groups = [[s.zero(); LANES]; 2];
    let rounder = s.splat(12_582_912.0);
    for (index, (block, out)) in blocks.iter().zip(&mut *out).enumerate().take(LANES) {
        let codes: &mut [[i8; LANES]; 2] = bytemuck::cast_mut(&mut out.codes);
        let mut rounded = [s.zero(); 2];
        for half in 0..2 {
            let scaled = s.load(&block[half * LANES..]).mul_add(s.splat(inverses[index]), rounder);
            codes[half] = (scaled.to_bits() - rounder.to_bits()).to_i8();
            rounded[half] = scaled - rounder;
        }
        if rounding.short_groups {
            (groups[0][index], groups[1][index]) = (rounded[0], rounded[1]);
        } else {
            groups[0][index] = rounded[0] + rounded[1];
        }
    }

    let (mut scales, mut extras) = (peaks / s.splat(127.0), [s.zero(); 2]);
    for (group, codes) in groups.iter().enumerate().take(1 + usize::from(rounding.short_groups)) {
        let sums = Floats::reduce_each(*codes, std::ops::Add::add);
        scales = sums.mul_add(s.zero(), scales);
        if rounding.short_groups && rounding.has_minimum {
            extras[group] = scales * sums;
        } else {
            extras[1] = scales * sums;
            extras[group] = starts(s, rounding.offset, codes, sums).as_floats();
        }
    }
    let scales = scales.to_array();
    let extras: [[i32; LANES]; 2] = bytemuck::cast([extras[0].to_array(), extras[1].to_array()]);
    for (index, out) in out.iter_mut().enumerate().take(LANES) {
        (out.scale, out.extras) = (scales[index], [extras[0][index], extras[1][index]]);
    }
}

/// Each group's start, as [`Ints::dot`] holds its sums.
#[inline(always)]
fn starts<S: Simd>(s: S, offset: i32, codes: &[S::F; LANES], sums: S::F) -> S::I {
    let factor = s.splat(-offset as f32);
    if S::DOT != ByteDot::Halves || offset == 0 {
        return (sums * factor).to_ints();
    }
    let last_two = s.load(&[0.0f32, 0., 1., 1., 0., 0., 1., 1., 0., 0., 1., 1., 0., 0., 1., 1.]);
    let mut masked = *codes;
    for codes in &mut masked {
        *codes = *codes * last_two;
    }
    let high = Floats::reduce_each(masked, std::ops::Add::add);
    let low = ((sums - high) * factor).to_ints() & s.splat_int(0xffff);
    low | ((high * factor).to_ints() << 16)
}
