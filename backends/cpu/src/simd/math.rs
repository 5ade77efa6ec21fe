//! Vector functions that several kernel families share.

use super::{Floats, Ints, Simd};

/// Adding this to a float below 2²² rounds it to an integer, which its low bits then hold.
const ROUNDER: f32 = 12_582_912.0;

/// Splits eˣ into 2ⁿ·m. Gives `n + ROUNDER` and `m`, which is within about one ulp.
#[inline(always)]
fn exp_parts<S: Simd>(s: S, x: S::F) -> (S::F, S::F) {
    // ln 2 in two parts, the first short enough that its product with n is exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let shifted = x.mul_add(s.splat(std::f32::consts::LOG2_E), s.splat(ROUNDER));
    let n = shifted - s.splat(ROUNDER);
    let r = n.mul_add(s.splat(-LN_2[1]), n.mul_add(s.splat(-LN_2[0]), x));
    // Taylor's series: with |r| ≤ ln 2 / 2 the first term left out is below 6e-9.
    let mut m = s.splat(1.0 / 5040.0);
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        m = m.mul_add(r, s.splat(1.0 / factorial));
    }
    (shifted, m)
}

/// eˣ over the whole range: it overflows to ∞, underflows through the subnormals, and keeps NaN.
#[inline(always)]
pub fn exp<S: Simd>(s: S, x: S::F) -> S::F {
    let (shifted, m) = exp_parts(s, s.splat(-105.0).max(s.splat(89.0).min(x)));
    // 2ⁿ in two factors, since n may lie outside a float's exponents.
    let n = shifted.to_bits() - s.splat(ROUNDER).to_bits();
    let (half, bias) = (n.shr_signed(1), s.splat_int(127));
    m * ((half + bias) << 23).as_floats() * ((n - half + bias) << 23).as_floats()
}

/// eˣ for x ≤ 0, as a softmax needs it: within two ulps, and 0 below e⁻⁶⁴, so that no later product
/// is a slow subnormal. Keeps NaN.
#[inline(always)]
pub fn exp_weight<S: Simd>(s: S, x: S::F) -> S::F {
    let log2_e = s.splat(std::f32::consts::LOG2_E);
    let shifted = x.mul_add(log2_e, s.splat(ROUNDER));
    let fraction = x.mul_add(log2_e, s.splat(ROUNDER) - shifted);
    // A minimax fit of 2^fraction on ±½, with a relative error of 9e-8.
    let mut m = s.splat(0.001_326_472_7);
    #[allow(clippy::approx_constant)]
    for term in [0.009_671_513, 0.055_507_336, 0.240_222_42, 0.693_147, 1.0] {
        m = m.mul_add(fraction, s.splat(term));
    }
    let power = ((shifted.to_bits() << 23) + s.splat(1.0).to_bits()).as_floats();
    x.if_less(s.splat(-64.0), s.zero(), m * power)
}

/// x / (1 + e⁻ˣ).
#[inline(always)]
pub fn silu<S: Simd>(s: S, x: S::F) -> S::F {
    x / (s.splat(1.0) + exp(s, s.zero() - x))
}

/// The hyperbolic tangent, accurate near zero too.
#[inline(always)]
pub fn tanh<S: Simd>(s: S, x: S::F) -> S::F {
    let (one, magnitude, square) = (s.splat(1.0), x.abs(), x * x);
    let far = one - s.splat(2.0) / (exp(s, magnitude + magnitude) + one);
    // That cancels near zero, where Taylor's series converges fast.
    let mut series = s.splat(21844.0 / 6_081_075.0);
    for term in [-1382.0 / 155_925.0, 62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0] {
        series = series.mul_add(square, s.splat(term));
    }
    let result = magnitude.if_less(s.splat(0.4), series * magnitude, far);
    (result.to_bits() | (x.to_bits() ^ magnitude.to_bits())).as_floats()
}
