//! The unary and binary families.

use opdock_sdk::{Binary, Refusal, Tensor, Unary};

use super::movement::{tile, tiling};
use crate::builder::Builder;
use crate::library::RawTensor;

pub fn unary(b: &mut Builder, f: Unary, x: &Tensor) -> Result<RawTensor, Refusal> {
    use Unary::*;
    match f {
        Abs | Sgn | Neg | Step | Relu | Sqr | Floor | Ceil | Round | Trunc => {}
        LeakyRelu { .. } | Clamp { .. } | Scale { .. } => {}
        _ => b.reduce_precision_off_cpu(),
    }
    let x = b.matrix(x)?;
    match f {
        Abs => b.abs(x),
        Sgn => b.sgn(x),
        Neg => b.neg(x),
        Step if b.is_cpu() => b.step(x),
        // Vulkan's is 1 at 0.
        Step => b.sgn(x).and_then(|sign| b.relu(sign)),
        Relu => b.relu(x),
        Elu => b.elu(x),
        Tanh => b.tanh(x),
        Sigmoid => b.sigmoid(x),
        Silu => b.silu(x),
        Softplus => b.softplus(x),
        Exp => b.exp(x),
        Log => b.log(x),
        Sqr => b.sqr(x),
        Sqrt => b.sqrt(x),
        Sin => b.sin(x),
        Cos => b.cos(x),
        Floor => b.floor(x),
        Ceil => b.ceil(x),
        Round if b.is_cpu() => b.round(x),
        // Vulkan's adds a whole half, which takes the last f32 below 0.5 up to 1.
        Round => {
            let sign = b.sgn(x)?;
            let nudge = b.scale_bias(sign, 0.5f32.next_down(), 0.0)?;
            let nudged = b.add(x, nudge)?;
            b.trunc(nudged)
        }
        Trunc => b.trunc(x),
        Gelu => gelu(b, x),
        GeluErf => b.gelu_erf(x),
        GeluQuick => {
            let argument = b.scale_bias(x, 1.702, 0.0)?;
            times_sigmoid(b, x, argument)
        }
        Hardsigmoid => b.hardsigmoid(x),
        Hardswish => b.hardswish(x),
        LeakyRelu { slope } => b.leaky_relu(x, slope, false),
        Scale { scale, bias } => affine(b, x, scale, bias),
        Clamp { min, max } => {
            // Before 1.0, ggml clamps in place. Where the bounds cross, ours gives the upper one.
            let copy = b.cont(x)?;
            b.clamp(copy, min.min(max), max)
        }
        _ => Err(Refusal::NoKernel),
    }
}

/// x·scale + bias. Early versions built without AVX add the bias first.
pub fn affine(b: &mut Builder, x: RawTensor, scale: f32, bias: f32) -> Result<RawTensor, Refusal> {
    if bias == 0.0 || !b.adapter.ggml.version.is_early() {
        return b.scale_bias(x, scale, bias);
    }
    let (scaled, bias) = (b.scale_bias(x, scale, 0.0)?, b.literal(bias));
    b.add(scaled, bias)
}

/// The tanh form, as x·sigmoid(2√(2/π)·(x + 0.044715x³)). ggml's own, and its quick form, are
/// looked up by the f16 value of x on its CPU.
fn gelu(b: &mut Builder, x: RawTensor) -> Result<RawTensor, Refusal> {
    const SLOPE: f32 = std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::SQRT_2;

    let square = b.sqr(x)?;
    let factor = affine(b, square, SLOPE * 0.044715, SLOPE)?;
    let argument = b.mul(x, factor)?;
    times_sigmoid(b, x, argument)
}

fn times_sigmoid(b: &mut Builder, x: RawTensor, argument: RawTensor) -> Result<RawTensor, Refusal> {
    let share = b.sigmoid(argument)?;
    b.mul(x, share)
}

fn geglu(b: &mut Builder, gate: RawTensor, up: RawTensor) -> Result<RawTensor, Refusal> {
    if !b.is_cpu() {
        return b.geglu_split(gate, up);
    }
    let gate = gelu(b, gate)?;
    b.mul(gate, up)
}

/// ggml repeats only the second operand, and only in its four arithmetic ops.
pub fn binary<'a>(
    b: &mut Builder<'a>,
    f: Binary,
    mut operands: [&Tensor; 2],
    out: &Tensor,
) -> Result<RawTensor, Refusal> {
    let (op, repeats): (fn(&mut Builder<'a>, _, _) -> _, _) = match f {
        Binary::Add => (Builder::add, true),
        Binary::Sub => (Builder::sub, true),
        Binary::Mul => (Builder::mul, true),
        Binary::Div => (Builder::div, true),
        Binary::Swiglu => (Builder::swiglu_split, false),
        Binary::Geglu => (geglu, false),
        Binary::Reglu => (Builder::reglu_split, false),
        Binary::SiluBack => (Builder::silu_back, false),
        _ => return Err(Refusal::NoKernel),
    };
    match f {
        Binary::Div | Binary::Swiglu | Binary::Geglu | Binary::SiluBack => {
            b.reduce_precision_off_cpu()
        }
        Binary::Add | Binary::Mul if operands[0].len() < out.len() => operands.reverse(),
        _ => {}
    }
    let (whole, [left_shape, right_shape]) = tiling(&out.shape, operands.map(|x| &x.shape[..]))?;
    let (left, right) = (b.floats(operands[0], left_shape)?, b.floats(operands[1], right_shape)?);
    let left = tile(b, left, whole)?;
    let right = if repeats { right } else { tile(b, right, whole)? };
    op(b, left, right)
}
