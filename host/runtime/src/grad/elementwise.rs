//! The gradients of the unary and binary ops. At a kink they are PyTorch's.

use std::f32::consts::TAU;

use super::{IS_FLAT, IS_GRADIENT, Rule, Tape};
use crate::{Binary, DType, Op, Result, Unary, Value};

pub fn unary(t: &mut Tape, f: Unary, x: Value, y: Value, g: Value) -> Result<Rule> {
    use Unary::*;
    let gradient = match f {
        Sgn | Step | Floor | Ceil | Round | Trunc => return Ok(IS_FLAT),
        Gelu | GeluQuick | Hardswish => return gated(t, f, x),
        Neg => t.neg(g)?,
        Scale { scale, .. } => t.scale(g, scale)?,
        Silu => t.forward(x).and_then(|x| t.silu_back(g, x))?,
        Log => t.forward(x).and_then(|x| t.div(g, x))?,
        Sqrt => t.wide(y).and_then(|y| t.scale(y, 2.0)).and_then(|twice| t.div(g, twice))?,
        _ => match slope(t, f, x, y)? {
            Some(slope) => t.mul(g, slope)?,
            None => return Ok(Rule::Refused("no rule is written for it")),
        },
    };
    t.give(x, |_| Ok(gradient)).map(|()| Rule::Given)
}

/// The functions that are x times a gate.
fn gated(t: &mut Tape, f: Unary, x: Value) -> Result<Rule> {
    let x = t.converted(x, DType::F32)?;
    let gate = match f {
        Unary::Hardswish => t.hardsigmoid(x)?,
        Unary::GeluQuick => t.scale(x, 1.702).and_then(|u| t.sigmoid(u))?,
        // 1 + tanh(u) is 2·sigmoid(2u).
        _ => {
            let twice = 2.0 * (4.0 / TAU).sqrt();
            let factor = t.sqr(x).and_then(|square| t.affine(square, twice * 0.044715, twice))?;
            t.mul(x, factor).and_then(|u| t.sigmoid(u))?
        }
    };
    Ok(Rule::StandIn(vec![t.mul(x, gate)?]))
}

/// dy/dx.
fn slope(t: &mut Tape, f: Unary, x: Value, y: Value) -> Result<Option<Value>> {
    use Unary::*;
    let (x, y) = (|t: &mut Tape| t.wide(x), |t: &mut Tape| t.wide(y));
    let slope = match f {
        Abs => x(t).and_then(|x| t.sgn(x)),
        Relu => y(t).and_then(|y| t.step(y)),
        Elu => x(t).and_then(|x| t.clamp(x, f32::NEG_INFINITY, 0.0)).and_then(|x| t.exp(x)),
        Tanh => y(t).and_then(|y| t.sqr(y)).and_then(|square| t.affine(square, -1.0, 1.0)),
        Sigmoid => y(t).and_then(|y| t.affine(y, -1.0, 1.0).and_then(|rest| t.mul(y, rest))),
        Softplus => x(t).and_then(|x| t.sigmoid(x)),
        Exp => y(t),
        Sqr => x(t).and_then(|x| t.scale(x, 2.0)),
        Sin => x(t).and_then(|x| t.cos(x)),
        Cos => x(t).and_then(|x| t.sin(x)).and_then(|sine| t.neg(sine)),
        GeluErf => x(t).and_then(|x| exact_gelu_slope(t, x)),
        Hardsigmoid => {
            let margin = x(t).and_then(|x| t.abs(x)).and_then(|size| t.affine(size, -1.0, 3.0))?;
            t.step(margin).and_then(|inside| t.scale(inside, 1.0 / 6.0))
        }
        LeakyRelu { slope } => {
            x(t).and_then(|x| t.step(x)).and_then(|above| t.affine(above, 1.0 - slope, slope))
        }
        Clamp { min, max } => {
            let x = x(t)?;
            let moved = t.clamp(x, min, max).and_then(|y| t.sub(x, y)).and_then(|by| t.abs(by))?;
            t.step(moved).and_then(|outside| t.affine(outside, -1.0, 1.0))
        }
        _ => return Ok(None),
    };
    slope.map(Some)
}

/// Φ(x) + x·φ(x). No op gives Φ, so it is gelu(x) / x, with x kept away from zero.
fn exact_gelu_slope(t: &mut Tape, x: Value) -> Result<Value> {
    let sign = t.step(x).and_then(|above| t.affine(above, 2.0, -1.0))?;
    let size = t.abs(x).and_then(|size| t.clamp(size, 1e-10, 20.0))?;
    let x = t.mul(size, sign)?;
    let below = t.gelu_erf(x).and_then(|y| t.div(y, x))?;
    let exponent = t.sqr(x).and_then(|square| t.affine(square, -0.5, -0.5 * TAU.ln()))?;
    let rise = t.exp(exponent).and_then(|density| t.mul(density, x))?;
    t.add(below, rise)
}

pub fn binary(t: &mut Tape, f: Binary, [a, b]: [Value; 2], y: Value, g: Value) -> Result<Rule> {
    let times = |other| move |t: &mut Tape| t.forward(other).and_then(|other| t.mul(g, other));
    match f {
        Binary::Add => t.give_summed(a, |_| Ok(g)).and(t.give_summed(b, |_| Ok(g)))?,
        Binary::Sub => t.give_summed(a, |_| Ok(g)).and(t.give_summed(b, |t| t.neg(g)))?,
        Binary::Mul => t.give_summed(a, times(b)).and(t.give_summed(b, times(a)))?,
        Binary::Div => {
            let share = t.forward(b).and_then(|b| t.div(g, b))?;
            t.give_summed(a, |_| Ok(share))?;
            t.give_summed(b, |t| {
                t.forward(y).and_then(|y| t.mul(share, y)).and_then(|term| t.neg(term))
            })?;
        }
        Binary::Maximum => {
            let [wide_a, wide_b] = [t.wide(a)?, t.wide(b)?];
            let order = t.sub(wide_a, wide_b).and_then(|difference| t.sgn(difference))?;
            for (input, half) in [(a, 0.5), (b, -0.5)] {
                t.give_summed(input, |t| t.affine(order, half, 0.5).and_then(|own| t.mul(g, own)))?;
            }
        }
        Binary::Swiglu => {
            t.give_summed(b, |t| t.wide(a).and_then(|gate| t.swiglu(gate, g)))?;
            t.give_summed(a, |t| {
                let (pull, gate) = (times(b)(t)?, t.forward(a)?);
                t.silu_back(pull, gate)
            })?;
        }
        Binary::Geglu | Binary::Reglu => {
            let activation = if f == Binary::Geglu { Unary::Gelu } else { Unary::Relu };
            let x = t.converted(a, DType::F32)?;
            let gate = t.op(Op::Unary { f: activation, x })?;
            return Ok(Rule::StandIn(vec![t.mul(gate, b)?]));
        }
        _ => return Ok(IS_GRADIENT),
    }
    Ok(Rule::Given)
}
