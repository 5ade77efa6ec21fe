//! The unary and binary families.

use std::f64::consts::{PI, SQRT_2};

use opdock_ops::{Binary, Unary};

use super::array::position;
use super::{Array, each_index, maximum};

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

pub(super) fn unary(f: Unary, x: f64) -> f64 {
    match f {
        _ if x.is_nan() => x,
        Unary::Abs => x.abs(),
        Unary::Sgn => f64::from(x > 0.0) - f64::from(x < 0.0),
        Unary::Neg => -x,
        Unary::Step => f64::from(x > 0.0),
        Unary::Relu => x.max(0.0),
        Unary::Elu | Unary::LeakyRelu { .. } if x > 0.0 => x,
        Unary::Elu => x.exp_m1(),
        Unary::LeakyRelu { slope } => f64::from(slope) * x,
        Unary::Tanh => x.tanh(),
        Unary::Sigmoid => sigmoid(x),
        Unary::Silu => x * sigmoid(x),
        Unary::Softplus => x.max(0.0) + (-x.abs()).exp().ln_1p(),
        Unary::Exp => x.exp(),
        Unary::Log => x.ln(),
        Unary::Sqr => x * x,
        Unary::Sqrt => x.sqrt(),
        Unary::Sin => x.sin(),
        Unary::Cos => x.cos(),
        Unary::Floor => x.floor(),
        Unary::Ceil => x.ceil(),
        Unary::Round => x.round(),
        Unary::Trunc => x.trunc(),
        Unary::Gelu => x / 2.0 * (1.0 + ((2.0 / PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh()),
        Unary::GeluErf => x / 2.0 * (1.0 + libm::erf(x / SQRT_2)),
        Unary::GeluQuick => x * sigmoid(1.702 * x),
        Unary::Hardsigmoid => ((x + 3.0) / 6.0).clamp(0.0, 1.0),
        Unary::Hardswish => x * unary(Unary::Hardsigmoid, x),
        Unary::Clamp { min, max } => x.max(min.into()).min(max.into()),
        Unary::Scale { scale, bias } => x * f64::from(scale) + f64::from(bias),
        _ => panic!("the oracle lacks {f:?}"),
    }
}

pub(super) fn binary(f: Binary, a: f64, b: f64) -> f64 {
    match f {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a * b,
        Binary::Div => a / b,
        Binary::Maximum => maximum(a, b),
        Binary::Swiglu => unary(Unary::Silu, a) * b,
        Binary::Geglu => unary(Unary::Gelu, a) * b,
        Binary::Reglu => unary(Unary::Relu, a) * b,
        Binary::SiluBack => a * sigmoid(b) * (1.0 + b * (1.0 - sigmoid(b))),
        _ => panic!("the oracle lacks {f:?}"),
    }
}

/// `f` of each pair of values, with both tensors broadcast to `shape` as NumPy does it.
pub(crate) fn broadcast(
    a: &Array,
    b: &Array,
    shape: &[usize],
    f: impl Fn(f64, f64) -> f64,
) -> Vec<f64> {
    let source = |x: &Array, index: &[usize]| {
        let own = index[index.len() - x.rank()..].iter().zip(&x.shape);
        position(&x.shape, own.map(|(&at, &extent)| if extent == 1 { 0 } else { at }))
    };
    let (left, right, mut out) = (a.values(), b.values(), Vec::new());
    each_index(shape, |index| out.push(f(left[source(a, index)], right[source(b, index)])));
    out
}
