//! The float formats, from their definitions.

use opdock_ops::DType;

/// 2ⁿ, for n in f64's normal range.
pub(crate) fn power_of_two(n: i32) -> f64 {
    f64::from_bits(((n + 1023) as u64) << 52)
}

/// A float dtype's fraction bits, and the exponent of its largest values.
fn format(dtype: DType) -> (i32, i32) {
    match dtype {
        DType::F16 => (10, 15),
        DType::BF16 => (7, 127),
        _ => (23, 127),
    }
}

/// The distance between neighbouring values of `dtype` around `x`.
pub(crate) fn spacing(dtype: DType, x: f64) -> f64 {
    let (fraction, top) = format(dtype);
    let exponent = (x.abs().to_bits() >> 52) as i32 - 1023;
    power_of_two(exponent.clamp(1 - top, top) - fraction)
}

/// The power of two that an infinity of `dtype` takes the place of.
pub(crate) fn overflow(dtype: DType) -> f64 {
    power_of_two(format(dtype).1 + 1)
}

/// The nearest value of `dtype`, ties to even.
pub(crate) fn round(dtype: DType, x: f64) -> f64 {
    let step = spacing(dtype, x);
    let nearest = (x / step).round_ties_even() * step;
    if nearest.abs() >= overflow(dtype) { f64::INFINITY.copysign(x) } else { nearest }
}

pub(crate) fn to_f16(x: f64) -> u16 {
    let magnitude = round(DType::F16, x).abs();
    let bits = if x.is_nan() {
        0x7e00
    } else if magnitude.is_infinite() {
        0x7c00
    } else if magnitude < power_of_two(-14) {
        (magnitude * power_of_two(24)) as u64
    } else {
        (magnitude.to_bits() >> 42) - ((1023 - 15) << 10)
    };
    bits as u16 | u16::from(x.is_sign_negative()) << 15
}

pub(crate) fn from_f16(bits: u16) -> f64 {
    let fraction = f64::from(bits & 0x3ff);
    let magnitude = match i32::from(bits >> 10 & 31) {
        0 => fraction * power_of_two(-24),
        31 if fraction == 0.0 => f64::INFINITY,
        31 => f64::NAN,
        exponent => (1024.0 + fraction) * power_of_two(exponent - 25),
    };
    f64::from_bits(magnitude.to_bits() | u64::from(bits >> 15) << 63)
}

pub(crate) fn to_bf16(x: f64) -> u16 {
    ((round(DType::BF16, x) as f32).to_bits() >> 16) as u16
}

pub(crate) fn from_bf16(bits: u16) -> f64 {
    f32::from_bits(u32::from(bits) << 16).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_half_float_survives_a_round_trip() {
        for bits in 0..=u16::MAX {
            assert!(from_f16(bits).is_nan() || to_f16(from_f16(bits)) == bits);
            assert!(from_bf16(bits).is_nan() || to_bf16(from_bf16(bits)) == bits);
        }
    }

    #[test]
    fn ties_go_to_even_and_past_the_limit_is_infinite() {
        let rounded = [2049.0, 2051.0, 65519.0, 65520.0, power_of_two(-25)];
        let rounded = rounded.map(|x| from_f16(to_f16(x)));
        assert_eq!(rounded, [2048.0, 2052.0, 65504.0, f64::INFINITY, 0.0]);
        assert_eq!([257.0, 259.0].map(|x| from_bf16(to_bf16(x))), [256.0, 260.0]);
    }
}
