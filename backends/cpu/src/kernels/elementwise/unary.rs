//! The formula of each unary op.

use opdock_sdk::Unary;

use super::Function;
use crate::simd::{Element, Floats, LANES, Simd, functions, math};

impl Function<1> for Unary {
    #[inline(always)]
    fn apply_vectors<S: Simd, E: Element>(
        self,
        s: S,
        [input]: [&[[E; LANES]]; 1],
        out: &mut [[E; LANES]],
    ) -> bool {
        s.vectorize(
            #[inline(always)]
            || apply(s, self, input, out),
        )
    }
}

/// `max` and `min` give their argument on a NaN, so `x` always goes there.
#[inline(always)]
fn apply<S: Simd, E: Element>(
    s: S,
    f: Unary,
    input: &[[E; LANES]],
    out: &mut [[E; LANES]],
) -> bool {
    macro_rules! map {
        (|$x:ident| $formula:expr) => {
            for (out, values) in out.iter_mut().zip(input) {
                let $x = E::load(s, values);
                *out = E::narrow(s, $formula);
            }
        };
    }
    let (zero, one) = (s.zero(), s.splat(1.0));
    match f {
        Unary::Abs => map!(|x| x.abs()),
        Unary::Sgn => map!(|x| zero.if_less(x, one, x.if_less(zero, zero - one, x.abs()))),
        Unary::Neg => map!(|x| functions::flip_sign(s, x, s.splat(-0.0))),
        Unary::Step => map!(|x| zero.if_less(x, one, x.if_equal(x, zero, x))),
        Unary::Relu => map!(|x| zero.max(x)),
        Unary::Elu => map!(|x| zero.if_less(x, x, functions::exp_minus_one(s, x))),
        Unary::Tanh => map!(|x| math::tanh(s, x)),
        Unary::Sigmoid => map!(|x| functions::sigmoids(s, x).0),
        Unary::Silu => map!(|x| math::silu(s, x)),
        Unary::Softplus => map!(|x| functions::softplus(s, x)),
        Unary::Exp => map!(|x| math::exp(s, x)),
        Unary::Log => map!(|x| functions::log(s, x)),
        Unary::Sqr => map!(|x| x * x),
        Unary::Sqrt => map!(|x| x.sqrt()),
        Unary::Sin => map!(|x| functions::sin_cos(s, functions::widen(x)).0),
        Unary::Cos => map!(|x| functions::sin_cos(s, functions::widen(x)).1),
        Unary::Floor => map!(|x| x.floor()),
        Unary::Ceil => map!(|x| x.ceil()),
        Unary::Round => map!(|x| functions::round(s, x)),
        Unary::Trunc => map!(|x| x.trunc()),
        Unary::Gelu => map!(|x| functions::gelu(s, x)),
        Unary::GeluErf => map!(|x| x * functions::normal_cdf(s, x)),
        Unary::GeluQuick => map!(|x| x * functions::sigmoids(s, x * s.splat(1.702)).0),
        Unary::Hardsigmoid => map!(|x| hard_sigmoid(s, x)),
        Unary::Hardswish => map!(|x| x * hard_sigmoid(s, x)),
        Unary::LeakyRelu { slope } => map!(|x| zero.if_less(x, x, x * s.splat(slope))),
        Unary::Clamp { min, max } => map!(|x| s.splat(max).min(s.splat(min).max(x))),
        Unary::Scale { scale, bias } => map!(|x| x.mul_add(s.splat(scale), s.splat(bias))),
        _ => return false,
    }
    true
}

#[inline(always)]
fn hard_sigmoid<S: Simd>(s: S, x: S::F) -> S::F {
    s.splat(1.0).min(s.zero().max((x + s.splat(3.0)) / s.splat(6.0)))
}
