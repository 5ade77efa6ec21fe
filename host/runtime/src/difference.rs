//! How far apart two devices' results are.

use std::fmt;

use half::{bf16, f16};
use opdock_ops::blocks;

use crate::error::invalid;
use crate::{Array, DType, Data, Result};

/// One value's squared error may be this many times the limit on the mean.
const PEAK_ALLOWANCE: f64 = 100.0;

/// How an array differs from the one that was expected.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
#[doc(hidden)]
pub struct Difference {
    /// The squared errors' sum over the expected values' squares' sum. It is infinite where integers
    /// differ, and where a NaN or an infinity meets anything else.
    pub error: f64,
    /// The position of the worst value, as if the array had one axis.
    pub index: usize,
    /// That value.
    pub actual: f64,
    /// What was expected there.
    pub expected: f64,
    /// Its squared error, over the largest of its own square and the mean squares of its row and of all.
    peak: f64,
}

impl Difference {
    /// The two must have one dtype and shape.
    pub fn between(actual: &Array, expected: &Array) -> Result<Self> {
        if actual.ty() != expected.ty() {
            return Err(invalid!("{} cannot be compared with {}", actual.ty(), expected.ty()));
        }
        let (is_exact, row_len) = (expected.dtype.is_int(), expected.row_len().max(1));
        let (actual, expected) = (actual.to_f64(), expected.to_f64());
        let (mut worst, mut sum, typical) = (Self::default(), 0.0, mean_square(&expected));
        for (row, values) in expected.chunks(row_len).enumerate() {
            let scale = mean_square(values).max(typical).max(f64::MIN_POSITIVE);
            for (index, &expected) in (row * row_len..).zip(values) {
                let actual = actual[index];
                if actual == expected || (actual.is_nan() && expected.is_nan()) {
                    continue;
                }
                let (square, peak) = match (actual - expected).powi(2) {
                    square if is_exact || !square.is_finite() => (f64::INFINITY, f64::INFINITY),
                    square => (square, square / scale.max(expected * expected)),
                };
                sum += square;
                if peak > worst.peak {
                    worst = Self { error: 0.0, index, actual, expected, peak };
                }
            }
        }
        Ok(Self {
            error: if sum > 0.0 { sum / (typical * expected.len() as f64) } else { 0.0 },
            ..worst
        })
    }

    /// Whether the error is above this, or one value is ten times as far off as that allows all to be.
    pub fn exceeds(&self, tolerance: f64) -> bool {
        self.error > tolerance || self.peak > PEAK_ALLOWANCE * tolerance
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.error == 0.0 {
            return f.write_str("identical");
        }
        let Self { error, index, actual, expected, .. } = *self;
        write!(
            f,
            "error {error:.1e}; value {index} is {:?}, not {:?}",
            actual as f32, expected as f32
        )
    }
}

/// Infinities and NaN count as zeros.
fn mean_square(values: &[f64]) -> f64 {
    let squares = values.iter().filter(|value| value.is_finite()).map(|value| value * value);
    squares.sum::<f64>() / values.len().max(1) as f64
}

impl Array {
    /// The values of any dtype, decoded. An `i64` past 2⁵³ is rounded.
    pub fn to_f64(&self) -> Vec<f64> {
        fn each<T: bytemuck::Pod>(bytes: &[u8], widen: fn(T) -> f64) -> Vec<f64> {
            bytes
                .chunks_exact(size_of::<T>())
                .map(bytemuck::pod_read_unaligned)
                .map(widen)
                .collect()
        }

        match (self.dtype, self.as_bytes()) {
            (DType::F32, bytes) => each::<f32>(bytes, f64::from),
            (DType::F16, bytes) => each(bytes, f16::to_f64),
            (DType::BF16, bytes) => each(bytes, bf16::to_f64),
            (DType::I32, bytes) => each::<i32>(bytes, f64::from),
            (DType::I64, bytes) => each(bytes, |value: i64| value as f64),
            (dtype, bytes) => {
                let mut values = vec![0.0; self.len()];
                blocks::decode(dtype, bytes, &mut values);
                values.into_iter().map(f64::from).collect()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn between(actual: &[f32], expected: &[f32]) -> Difference {
        let [actual, expected] =
            [actual, expected].map(|values| Array::new([values.len()], values));
        Difference::between(&actual.unwrap(), &expected.unwrap()).unwrap()
    }

    #[test]
    fn the_error_is_relative_and_names_the_worst_value() {
        let difference = between(&[3.0, 4.5], &[3.0, 4.0]);
        assert_eq!(difference.to_string(), "error 1.0e-2; value 1 is 4.5, not 4.0");
        assert!(difference.exceeds(0.009) && !difference.exceeds(0.011));
    }

    #[test]
    fn one_wild_value_among_many_is_not_averaged_away() {
        let (mut actual, expected) = (vec![1.0; 100_000], vec![1.0; 100_000]);
        actual[7] = 0.0;
        let difference = between(&actual, &expected);
        assert!(difference.error < 2e-5 && difference.exceeds(1e-3) && difference.index == 7);
    }

    #[test]
    fn what_is_not_finite_must_match_and_so_must_integers() {
        let odd = [f32::NAN, f32::NEG_INFINITY, 0.0];
        assert_eq!(between(&odd, &odd).error, 0.0);
        for actual in [[0.0, odd[1], 0.0], [odd[0], f32::INFINITY, 0.0], [odd[0], odd[1], odd[0]]] {
            assert_eq!(between(&actual, &odd).error, f64::INFINITY);
        }
        assert!(between(&[1e-20], &[0.0]).exceeds(1.0));
        let [a, b] = [1_000_000, 1_000_001].map(|id| Array::new([1], &[id]).unwrap());
        assert!(Difference::between(&a, &b).unwrap().exceeds(1.0));
    }
}
