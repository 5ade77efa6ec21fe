//! The unary and binary ops, and `add_id`.

use opdock_sdk::{Binary, Refusal, Tensor, Unary};

use super::walk::Walk;
use crate::launch::{Launch, Params, Selection};

/// `name` is the op's, and also that of its function in elementwise.cu.
pub fn unary(name: &str, f: Unary, x: &Tensor, out: &Tensor) -> Selection {
    use Unary::*;
    let attrs = match f {
        LeakyRelu { slope } => [slope, 0.0],
        Clamp { min, max } => [min, max],
        Scale { scale, bias } => [scale, bias],
        Abs | Sgn | Neg | Step | Relu | Elu | Tanh | Sigmoid | Silu | Softplus | Exp | Log
        | Sqr | Sqrt | Sin | Cos | Floor | Ceil | Round | Trunc | Gelu | GeluErf | GeluQuick
        | Hardsigmoid | Hardswish => [0.0; 2],
        _ => return Err(Refusal::NoKernel),
    };
    map(name, attrs, x, None, out)
}

pub fn binary(name: &str, f: Binary, a: &Tensor, b: &Tensor, out: &Tensor) -> Selection {
    use Binary::*;
    match f {
        Add | Sub | Mul | Div | Maximum | Swiglu | Geglu | Reglu | SiluBack => {
            map(name, [0.0; 2], a, Some(b), out)
        }
        _ => Err(Refusal::NoKernel),
    }
}

fn map(name: &str, attrs: [f32; 2], a: &Tensor, b: Option<&Tensor>, out: &Tensor) -> Selection {
    /// Shorter tensors go value by value, through a kernel that serves every dtype.
    const WORTH_VECTORS: usize = 1024;
    let operands = [a, b.unwrap_or(a), out];
    let strides = operands.map(|tensor| tensor.broadcast_strides(&out.shape));
    let walk = Walk::new(&out.shape, strides.each_ref().map(|strides| &strides[..]));
    let repeats = walk.first_strides().map(|stride| b.is_some() && stride == 0);
    let sizes =
        std::array::from_fn(|i| if repeats[i] { 0 } else { operands[i].dtype.block_bytes() });
    let wide = walk
        .widened(8, sizes, operands.map(|tensor| tensor.offset))
        .filter(|_| out.len() >= WORTH_VECTORS);
    let launch = match &wide {
        Some(wide) => Launch::over("elementwise", wide.steps().div_ceil(2))
            .dtype("A_DTYPE", a.dtype)
            .dtype("B_DTYPE", operands[1].dtype),
        None => Launch::over("elementwise", walk.steps())
            .constant("A_DTYPE", "p.a.dtype")
            .constant("B_DTYPE", "p.b.dtype"),
    };
    Ok(launch
        .needs_cache()
        .constant("FUNCTION", format_args!("op_{name}"))
        .constant("BINARY", b.is_some())
        .constant("VECTORS", wide.is_some())
        .view("a", a)
        .view("b", b)
        .write("out", out)
        .float("first", attrs[0])
        .float("second", attrs[1])
        .uint("a_repeats", repeats[0])
        .uint("b_repeats", repeats[1])
        .nested("walk", wide.unwrap_or(walk).fields())
        .into())
}

pub fn add_id(x: &Tensor, bias: &Tensor, ids: &Tensor, out: &Tensor) -> Selection {
    Ok(Launch::over("add_id", out.len())
        .view("x", x)
        .view("bias", bias)
        .view("ids", ids)
        .write("out", out)
        .size("len", out.len())
        .size("m", out.row_len())
        .size("used", ids.row_len())
        .size("experts", bias.shape[0])
        .into())
}
