//! The relative error of the transcendentals, far into their tails, at every level. `opdock check`
//! has to allow for GPUs there, and holds small results only to an absolute error.

use opdock_sdk::Unary;

use super::Function;
use crate::simd::{Level, Simd, WithSimd};

struct Apply<'a>(Unary, &'a [f32]);

impl WithSimd for Apply<'_> {
    type Output = Vec<f32>;

    fn with<S: Simd>(self, s: S) -> Vec<f32> {
        let mut out = vec![0.0; self.1.len()];
        self.0.apply(s, [self.1], &mut out);
        out
    }
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// By Taylor's series near zero, and by Laplace's continued fraction in the tails.
fn normal_cdf(x: f64) -> f64 {
    let density = (-x * x / 2.0).exp() / std::f64::consts::TAU.sqrt();
    if x.abs() < 3.0 {
        let series = (1..60).rev().fold(1.0, |rest, n| 1.0 + rest * x * x / f64::from(2 * n + 1));
        return 0.5 + density * x * series;
    }
    let tail = density / (1..60).rev().fold(x.abs(), |rest, n| x.abs() + f64::from(n) / rest);
    if x < 0.0 { tail } else { 1.0 - tail }
}

#[test]
fn every_result_is_within_a_few_ulps() {
    type Formula = fn(f64) -> f64;
    let gelu = |x: f64| x * sigmoid(1.595_769_121_605_730_8 * (x + 0.044_715 * x.powi(3)));
    // The limit is in ulps. An exponent that is itself computed in f32 may be as large as 70, and
    // its rounding comes through in proportion.
    let formulas: [(Unary, Formula, f64); 12] = [
        (Unary::Exp, f64::exp, 2.0),
        (Unary::Log, f64::ln, 3.0),
        (Unary::Sin, f64::sin, 2.0),
        (Unary::Cos, f64::cos, 2.0),
        (Unary::Tanh, f64::tanh, 4.0),
        (Unary::Round, f64::round, 0.0),
        (Unary::Sigmoid, sigmoid, 3.0),
        (Unary::Silu, |x| x * sigmoid(x), 3.0),
        (Unary::Elu, |x| if x > 0.0 { x } else { x.exp_m1() }, 3.0),
        (Unary::Softplus, |x| x.max(0.0) + (-x.abs()).exp().ln_1p(), 3.0),
        (Unary::Gelu, gelu, 140.0),
        (Unary::GeluErf, |x| x * normal_cdf(x), 40.0),
    ];
    let edges = [f32::INFINITY, f32::NEG_INFINITY, f32::MAX, f32::MIN, 0.5f32.next_down(), 1.0];
    let inputs = Vec::from_iter((0..=u32::MAX).step_by(16_411).map(f32::from_bits).chain(edges));
    for (f, formula, ulps) in formulas {
        let wanted = Vec::from_iter(inputs.iter().map(|&x| formula(x.into())));
        for (name, level) in Level::ALL.iter().map(|(name, detect)| (name, detect())) {
            let Some(level) = level else { continue };
            let results = level.dispatch(Apply(f, &inputs));
            for ((x, got), &want) in inputs.iter().zip(results).zip(&wanted) {
                let allowed = ulps * f64::from(f32::EPSILON) * want.abs().max(1e-29);
                let is_right = match want as f32 {
                    want if want.is_nan() => got.is_nan(),
                    want if want.is_infinite() => got == want,
                    _ => (f64::from(got) - want).abs() <= allowed,
                };
                assert!(is_right, "{name}: {f:?} of {x:e} is {got:e}, not {want:e}");
            }
        }
    }
}
