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
        // Even the CPU looks the first two up by their f16 value, and the others lose digits near 0.
        Gelu | GeluQuick | Elu | Softplus => b.reduce_precision(),
        _ => b.reduce_precision_off_cpu(),
    }
    let x = b.matrix(x)?;
    match f {
        Abs => b.abs(x),
        Sgn => b.sgn(x),
        Neg => b.neg(x),
        Step => b.step(x),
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
        Round => b.round(x),
        Trunc => b.trunc(x),
        Gelu => b.gelu(x),
        GeluErf => b.gelu_erf(x),
        GeluQuick => b.gelu_quick(x),
        Hardsigmoid => b.hardsigmoid(x),
        Hardswish => b.hardswish(x),
        LeakyRelu { slope } => b.leaky_relu(x, slope, false),
        Scale { scale, bias } => b.scale_bias(x, scale, bias),
        Clamp { min, max } => {
            // Before 1.0, ggml clamps in place. Where the bounds cross, ours gives the upper one.
            let copy = b.cont(x)?;
            b.clamp(copy, min.min(max), max)
        }
        _ => Err(Refusal::NoKernel),
    }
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
        Binary::Geglu => (Builder::geglu_split, false),
        Binary::Reglu => (Builder::reglu_split, false),
        Binary::SiluBack => (Builder::silu_back, false),
        _ => return Err(Refusal::NoKernel),
    };
    match f {
        Binary::Geglu => b.reduce_precision(),
        Binary::Div | Binary::Swiglu | Binary::SiluBack => b.reduce_precision_off_cpu(),
        Binary::Add | Binary::Mul if operands[0].len() < out.len() => operands.reverse(),
        _ => {}
    }
    let (whole, [left_shape, right_shape]) = tiling(&out.shape, operands.map(|x| &x.shape[..]))?;
    let (left, right) = (b.floats(operands[0], left_shape)?, b.floats(operands[1], right_shape)?);
    let left = tile(b, left, whole)?;
    let right = if repeats { right } else { tile(b, right, whole)? };
    op(b, left, right)
}
