//! The vector functions behind the unary ops, built on [`exp`].
//!
//! Each is within a few ulps, keeps NaN, and avoids the cancellation that would spoil its tail.

use std::f32::consts::{FRAC_1_SQRT_2, LN_2};

use super::math::exp;
use super::{Floats, Ints, LANES, Simd};

/// Horner's rule; the highest power's coefficient comes first.
#[inline(always)]
fn polynomial<S: Simd, const N: usize>(s: S, x: S::F, coefficients: [f32; N]) -> S::F {
    let mut sum = s.splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = sum.mul_add(x, s.splat(coefficient));
    }
    sum
}

/// −x where the sign bit of `sign` is set, else x.
#[inline(always)]
pub fn flip_sign<S: Simd>(s: S, x: S::F, sign: S::F) -> S::F {
    (x.to_bits() ^ (sign.to_bits() & s.splat_int(i32::MIN))).as_floats()
}

/// The nearest integer, halves away from zero.
#[inline(always)]
pub fn round<S: Simd>(s: S, x: S::F) -> S::F {
    // Adding ½ itself would also carry the number just below ½.
    (x + flip_sign(s, s.splat(0.5f32.next_down()), x)).trunc()
}

/// eˣ − 1.
#[inline(always)]
pub fn exp_minus_one<S: Simd>(s: S, x: S::F) -> S::F {
    const TAYLOR: [f32; 7] =
        [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0];
    x.abs().if_less(s.splat(0.35), x * polynomial(s, x, TAYLOR), exp(s, x) - s.splat(1.0))
}

/// sigmoid(x), and 1 − sigmoid(x).
#[inline(always)]
pub fn sigmoids<S: Simd>(s: S, x: S::F) -> (S::F, S::F) {
    let decay = exp(s, s.zero() - x.abs());
    let upper = s.splat(1.0) / (s.splat(1.0) + decay);
    let lower = decay * upper;
    (x.if_less(s.zero(), lower, upper), x.if_less(s.zero(), upper, lower))
}

/// The tanh form of GELU, which equals x·sigmoid(2·√(2/π)·(x + 0.044715x³)).
#[inline(always)]
pub fn gelu<S: Simd>(s: S, x: S::F) -> S::F {
    const LINEAR: f32 = 1.595_769_2;
    x * sigmoids(s, x * polynomial(s, x * x, [LINEAR * 0.044_715, LINEAR])).0
}

/// The standard normal distribution's function, (1 + erf(x/√2))/2.
#[inline(always)]
pub fn normal_cdf<S: Simd>(s: S, x: S::F) -> S::F {
    // With t = 1/(1 + |x|/4), the tail beyond |x| is exp(−x²/2)·t·P(t − ½). P is a least-squares
    // fit for |x| up to 14.5, where the tail underflows; its relative error is below 7e-8.
    const P: [f32; 10] = [
        0.018_981_19,
        0.010_009_762,
        -0.050_467_83,
        -0.055_922_333,
        0.060_205_314,
        0.241_598_11,
        0.373_047,
        0.387_137_26,
        0.303_948_28,
        0.188_821_29,
    ];
    let one = s.splat(1.0);
    let t = one / x.abs().mul_add(s.splat(0.25), one);
    let tail = exp(s, x * x * s.splat(-0.5)) * (t * polynomial(s, t - s.splat(0.5), P));
    x.if_less(s.zero(), tail, one - tail)
}

/// log(1 + x) for x from −½ to 1, as 2·atanh(x/(2 + x)).
#[inline(always)]
fn log_near_one<S: Simd>(s: S, x: S::F) -> S::F {
    const ATANH: [f32; 7] =
        [1.0 / 13.0, 1.0 / 11.0, 1.0 / 9.0, 1.0 / 7.0, 1.0 / 5.0, 1.0 / 3.0, 1.0];
    let twice = x / x.mul_add(s.splat(0.5), s.splat(1.0));
    twice * polynomial(s, twice * twice * s.splat(0.25), ATANH)
}

/// log(1 + eˣ).
#[inline(always)]
pub fn softplus<S: Simd>(s: S, x: S::F) -> S::F {
    s.zero().max(x) + log_near_one(s, exp(s, s.zero() - x.abs()))
}

/// The natural logarithm.
#[inline(always)]
pub fn log<S: Simd>(s: S, x: S::F) -> S::F {
    let (zero, infinity) = (s.zero(), s.splat(f32::INFINITY));
    let least_normal = s.splat(f32::MIN_POSITIVE);
    let normal = x.if_less(least_normal, x * s.splat(16_777_216.0), x).to_bits();
    // normal = m·2ⁿ, with m from √½ to √2.
    let n = (normal - s.splat(FRAC_1_SQRT_2).to_bits()).shr_signed(23);
    let m = (normal - (n << 23)).as_floats();
    let exponent = n.to_floats() - x.if_less(least_normal, s.splat(24.0), zero);
    let regular = exponent.mul_add(s.splat(LN_2), log_near_one(s, m - s.splat(1.0)));
    let not_positive = x.if_equal(zero, zero - infinity, s.splat(f32::NAN));
    zero.if_less(x, x.if_less(infinity, regular, x), not_positive)
}

/// The lanes as `f64`.
#[inline(always)]
pub fn widen(x: impl Floats) -> [f64; LANES] {
    let mut wide = [0.0; LANES];
    for (wide, lane) in wide.iter_mut().zip(x.to_array()) {
        *wide = lane.into();
    }
    wide
}

/// The sines and cosines of angles in radians, which are reduced in `f64` so that large ones
/// lose nothing.
#[inline(always)]
pub fn sin_cos<S: Simd>(s: S, angles: [f64; LANES]) -> (S::F, S::F) {
    /// Adding this rounds to an integer, which the low bits then hold.
    const ROUNDER: f64 = 1.5 * (1u64 << 52) as f64;
    /// π/2 in two parts. The first has 31 bits, so its multiples are exact up to [`LIMIT`].
    const QUARTER_TURN: [f64; 2] = [1.570_796_326_734_125_6, 6.077_100_506_506_192e-11];
    const LIMIT: f64 = 6e6;
    const SINE: [f32; 5] = [1.0 / 362_880.0, -1.0 / 5040.0, 1.0 / 120.0, -1.0 / 6.0, 1.0];
    const COSINE: [f32; 6] =
        [-1.0 / 3_628_800.0, 1.0 / 40_320.0, -1.0 / 720.0, 1.0 / 24.0, -0.5, 1.0];

    let (mut rests, mut quarters, mut is_far) = ([0.0f32; LANES], [0u32; LANES], false);
    for lane in 0..LANES {
        let shifted = angles[lane] * std::f64::consts::FRAC_2_PI + ROUNDER;
        let whole = shifted - ROUNDER;
        rests[lane] = (angles[lane] - whole * QUARTER_TURN[0] - whole * QUARTER_TURN[1]) as f32;
        quarters[lane] = shifted.to_bits() as u32;
        is_far |= angles[lane].abs() > LIMIT;
    }
    let (rest, quarter) = (s.load(&rests), s.load_words(bytemuck::cast_ref(&quarters)));
    let sine = rest * polynomial(s, rest * rest, SINE);
    let cosine = polynomial(s, rest * rest, COSINE);
    // A quarter turn takes (sin, cos) to (cos, −sin).
    let (one, zero) = (s.splat_int(1), s.zero());
    let odd = (quarter & one).to_floats();
    let sines = flip_sign(s, odd.if_equal(zero, sine, cosine), (quarter << 30).as_floats());
    let cosines =
        flip_sign(s, odd.if_equal(zero, cosine, sine), ((quarter + one) << 30).as_floats());
    if !is_far {
        return (sines, cosines);
    }
    let (mut sines, mut cosines) = (sines.to_array(), cosines.to_array());
    for lane in (0..LANES).filter(|&lane| angles[lane].abs() > LIMIT) {
        (sines[lane], cosines[lane]) = far_sin_cos(angles[lane]);
    }
    (s.load(&sines), s.load(&cosines))
}

#[cold]
fn far_sin_cos(angle: f64) -> (f32, f32) {
    (angle.sin() as f32, angle.cos() as f32)
}
