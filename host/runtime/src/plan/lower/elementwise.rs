//! Unary and binary ops, in terms of `add mul div maximum exp sin`.

use std::f32::consts::FRAC_2_PI;

use super::Sketch;
use crate::{Binary, Result, Unary, Value};

pub fn unary(s: &mut Sketch, f: Unary, x: Value) -> Result<Option<Value>> {
    Ok(Some(match f {
        Unary::Scale { scale, bias } => scale_and_shift(s, x, scale, bias)?,
        Unary::Neg => s.scale(x, -1.0)?,
        Unary::Sqr => s.mul(x, x)?,
        Unary::Relu => s.at_least(x, 0.0)?,
        Unary::Abs => {
            let negated = s.neg(x)?;
            s.maximum(x, negated)?
        }
        Unary::Clamp { min, max } => {
            let raised = s.at_least(x, min)?;
            let negated = s.neg(raised)?;
            let lowered = s.at_least(negated, -max)?;
            s.neg(lowered)?
        }
        Unary::LeakyRelu { slope } => {
            let (above, below) = (s.relu(x)?, s.clamp(x, f32::NEG_INFINITY, 0.0)?);
            let below = s.scale(below, slope)?;
            s.add(above, below)?
        }
        Unary::Hardsigmoid => {
            let ramp = s.affine(x, 1.0 / 6.0, 0.5)?;
            s.clamp(ramp, 0.0, 1.0)?
        }
        Unary::Hardswish => {
            let gate = s.hardsigmoid(x)?;
            s.mul(x, gate)?
        }
        Unary::Sigmoid => {
            let one = s.number(1.0)?;
            times_sigmoid(s, one, x, 1.0)?
        }
        Unary::Silu => times_sigmoid(s, x, x, 1.0)?,
        Unary::GeluQuick => times_sigmoid(s, x, x, 1.702)?,
        // (1 + tanh(u)) / 2 is sigmoid(2u).
        Unary::Gelu => {
            let square = s.sqr(x)?;
            let factor = s.affine(square, 0.044715, 1.0)?;
            let inner = s.mul(x, factor)?;
            times_sigmoid(s, x, inner, 2.0 * FRAC_2_PI.sqrt())?
        }
        Unary::Tanh => {
            let two = s.number(2.0)?;
            let shifted = times_sigmoid(s, two, x, 2.0)?;
            s.affine(shifted, 1.0, -1.0)?
        }
        // Halving is exact, where adding π/2 would cost a large angle its last bits.
        Unary::Cos => {
            let half = s.scale(x, 0.5)?;
            let sine = s.sin(half)?;
            let square = s.sqr(sine)?;
            s.affine(square, -2.0, 1.0)?
        }
        _ => return Ok(None),
    }))
}

pub fn binary(s: &mut Sketch, f: Binary, a: Value, b: Value) -> Result<Option<Value>> {
    let factor = match f {
        Binary::Sub => {
            let negated = s.neg(b)?;
            return s.add(a, negated).map(Some);
        }
        Binary::Swiglu => s.silu(a)?,
        Binary::Geglu => s.gelu(a)?,
        Binary::Reglu => s.relu(a)?,
        Binary::SiluBack => {
            let gate = s.sigmoid(b)?;
            let rest = s.affine(gate, -1.0, 1.0)?;
            let slope = s.mul(b, rest)?;
            let slope = s.affine(slope, 1.0, 1.0)?;
            let derivative = s.mul(gate, slope)?;
            return s.mul(a, derivative).map(Some);
        }
        _ => return Ok(None),
    };
    s.mul(factor, b).map(Some)
}

fn scale_and_shift(s: &mut Sketch, mut x: Value, scale: f32, bias: f32) -> Result<Value> {
    if scale != 1.0 || bias == 0.0 {
        let scale = s.number(scale)?;
        x = s.mul(x, scale)?;
    }
    if bias != 0.0 {
        let bias = s.number(bias)?;
        x = s.add(x, bias)?;
    }
    Ok(x)
}

/// y·sigmoid(slope·x).
fn times_sigmoid(s: &mut Sketch, y: Value, x: Value, slope: f32) -> Result<Value> {
    let exponent = s.scale(x, -slope)?;
    let power = s.exp(exponent)?;
    let denominator = s.affine(power, 1.0, 1.0)?;
    s.div(y, denominator)
}
