//! Holds one tensor from a device against the oracle's answer.

use opdock_ops::DType;

use crate::POISON;
use crate::oracle::{Answer, Array, floats};
use crate::tolerance::{CEILING, Scale, Tolerance, rms};

/// One value's squared error may be this many times the limit on the mean.
const PEAK: f64 = 64.0;

/// Says what is wrong with `got`, if anything.
pub(crate) fn compare(got: &Array, want: &Answer, tolerance: &Tolerance) -> Result<(), String> {
    if got.bytes == want.stored.bytes {
        return Ok(());
    }
    let values = got.values();
    let decoded = want.unrounded.is_none().then(|| want.stored.values());
    let ideal = want.unrounded.as_ref().or(decoded.as_ref()).expect("one of the two is there");
    match tolerance {
        Tolerance::Bits => same_bits(got, &values, &want.stored),
        Tolerance::Exact => {
            let stored = |i: usize| floats::round(got.dtype, floats::round(DType::F32, ideal[i]));
            let flushed = |i: usize| values[i] == 0.0 && ideal[i].abs() < f32::MIN_POSITIVE.into();
            let same = |i: usize| values[i] == stored(i) || values[i].is_nan() && ideal[i].is_nan();
            let wrong = (0..got.len()).filter(|&i| !same(i) && !flushed(i));
            none_of(wrong, got, |i| format!("{:?}, not exactly {:?}", values[i], stored(i)))
        }
        Tolerance::Within(limit, scale) => {
            // The mean of a few errors says less than that of many.
            let mut limit = (limit * (1.0 + 4.0 / got.len() as f64)).min(CEILING);
            let mut peak = PEAK * limit;
            if got.dtype.is_block() {
                // A value that is a little off may be stored a level away from the oracle's.
                let own = squared_errors(got, &want.stored.values(), ideal, scale);
                limit += 2.0 * mean(&own);
                peak += 4.0 * own.into_iter().fold(0.0, f64::max);
            }
            let errors = squared_errors(got, &values, ideal, scale);
            let describe = |i: usize| format!("{:?}, not {:?}", values[i] as f32, ideal[i] as f32);
            none_of((0..got.len()).filter(|&i| errors[i] > peak), got, describe)?;
            let worst = (0..got.len()).max_by(|&a, &b| errors[a].total_cmp(&errors[b]));
            match worst.filter(|_| mean(&errors) > limit) {
                None => Ok(()),
                Some(worst) => Err(format!(
                    "the mean squared error is {:.1e}, over the limit of {limit:.1e}; at worst {:?} is {}",
                    mean(&errors),
                    index_of(worst, &got.shape),
                    describe(worst)
                )),
            }
        }
    }
}

fn mean(errors: &[f64]) -> f64 {
    errors.iter().sum::<f64>() / errors.len() as f64
}

fn same_bits(got: &Array, values: &[f64], want: &Array) -> Result<(), String> {
    let (dtype, wanted) = (got.dtype, want.values());
    let differs = |&i: &usize| {
        cell(got, i) != cell(want, i)
            && !(dtype.is_float() && values[i].is_nan() && wanted[i].is_nan())
    };
    let describe = |i: usize| {
        let bytes = format!("bytes {:02x?}, not {:02x?}", cell(got, i), cell(want, i));
        format!("{:?}, not {:?} ({bytes})", values[i], wanted[i])
    };
    none_of((0..got.len()).step_by(dtype.block_len()).filter(differs), got, describe)
}

/// The bytes of value `i`, or of its block.
fn cell(x: &Array, i: usize) -> &[u8] {
    &x.bytes[x.dtype.row_bytes(i)..][..x.dtype.block_bytes()]
}

/// Fails with the first of the `wrong` values, and their number.
fn none_of(
    mut wrong: impl Iterator<Item = usize>,
    got: &Array,
    describe: impl Fn(usize) -> String,
) -> Result<(), String> {
    let Some(first) = wrong.next() else { return Ok(()) };
    let is_poison = cell(got, first).iter().all(|&byte| byte == POISON);
    Err(format!(
        "{:?} is {}{}; {} of {} are wrong",
        index_of(first, &got.shape),
        describe(first),
        if is_poison {
            ", which is poison: never written, or read from outside an input"
        } else {
            ""
        },
        wrong.count() + 1,
        got.len()
    ))
}

fn index_of(mut position: usize, shape: &[usize]) -> Vec<usize> {
    let mut index = shape.to_vec();
    for at in index.iter_mut().rev() {
        (*at, position) = (position % *at, position / *at);
    }
    index
}

fn squared_errors(got: &Array, values: &[f64], ideal: &[f64], scale: &Scale) -> Vec<f64> {
    let mut errors = Vec::with_capacity(ideal.len());
    for row in ideal.chunks(got.row_len()) {
        let row_size = rms(row);
        for &want in row {
            let least = match scale {
                Scale::Each(scales) => scales[errors.len()],
                Scale::Row(least) => least.max(row_size),
            };
            let error = excess(got.dtype, values[errors.len()], want);
            errors.push(match error == 0.0 || error.is_infinite() {
                true => error,
                false => (error / want.abs().max(least)).powi(2),
            });
        }
    }
    errors
}

/// How much further `got` is from `want` than a store that rounds to nearest explains.
fn excess(dtype: DType, got: f64, want: f64) -> f64 {
    if !want.is_finite() || got.is_nan() {
        return if got == want || got.is_nan() && want.is_nan() { 0.0 } else { f64::INFINITY };
    }
    let top = floats::overflow(dtype);
    let distance = (got.clamp(-top, top) - want.clamp(-top, top)).abs();
    // GPUs flush results below f32's normal range to zero.
    (distance - floats::spacing(dtype, want) / 2.0 - f64::from(f32::MIN_POSITIVE)).max(0.0)
}

#[cfg(test)]
mod tests {
    use opdock_ops::TensorType;

    use super::*;

    fn verdict(
        dtype: DType,
        got: &[f64],
        want: &[f64],
        tolerance: Tolerance,
    ) -> Result<(), String> {
        let array = |values| Array::from_values(TensorType::new(dtype, [want.len()]), values);
        let answer = Answer { stored: array(want), unrounded: Some(want.to_vec()) };
        compare(&array(got), &answer, &tolerance)
    }

    fn within(limit: f64) -> Tolerance {
        Tolerance::Within(limit, Scale::Row(0.0))
    }

    #[test]
    fn a_store_may_round_either_way_only_at_a_tie() {
        assert_eq!(verdict(DType::F16, &[2048.0], &[2049.0001], within(1e-12)), Ok(()));
        assert!(verdict(DType::F16, &[2048.0], &[2049.1], within(1e-12)).is_err());
        assert!(verdict(DType::F16, &[2050.0], &[2049.0], Tolerance::Exact).is_err());
    }

    #[test]
    fn one_wrong_value_does_not_hide_among_many() {
        let mut got = vec![1.0; 100_000];
        got[70] = 1.5;
        let error = verdict(DType::F32, &got, &vec![1.0; 100_000], within(1e-4)).unwrap_err();
        assert_eq!(error, "[70] is 1.5, not 1.0; 1 of 100000 are wrong");
    }

    #[test]
    fn infinities_and_nan_must_match() {
        let specials = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 1.0];
        for (i, j) in (0..4).flat_map(|i| (0..4).map(move |j| (i, j))) {
            for tolerance in [Tolerance::Bits, Tolerance::Exact, within(5e-4)] {
                assert_eq!(
                    verdict(DType::F32, &[specials[i]], &[specials[j]], tolerance).is_ok(),
                    i == j
                );
            }
        }
    }

    #[test]
    fn only_movement_minds_the_sign_of_zero() {
        assert!(verdict(DType::F32, &[0.0], &[-0.0], Tolerance::Bits).is_err());
        assert_eq!(verdict(DType::F32, &[0.0], &[-0.0], Tolerance::Exact), Ok(()));
    }
}
