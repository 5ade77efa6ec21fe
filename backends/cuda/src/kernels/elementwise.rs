//! The unary and binary ops, and `add_id`.

use opdock_sdk::{Binary, Node, Op, Refusal, Tensor, Unary};

use super::walk::Walk;
use crate::launch::{Launch, Params, Selection};

/// The two attributes of a node whose op has a function, of the same name, in functions.cuh.
pub fn function_of(node: &Node) -> Result<[f32; 2], Refusal> {
    use Binary::*;
    use Unary::*;
    match node.op()? {
        Op::Unary { f, .. } => match f {
            LeakyRelu { slope } => Ok([slope, 0.0]),
            Clamp { min, max } => Ok([min, max]),
            Scale { scale, bias } => Ok([scale, bias]),
            Abs | Sgn | Neg | Step | Relu | Elu | Tanh | Sigmoid | Silu | Softplus | Exp | Log
            | Sqr | Sqrt | Sin | Cos | Floor | Ceil | Round | Trunc | Gelu | GeluErf
            | GeluQuick | Hardsigmoid | Hardswish => Ok([0.0; 2]),
            _ => Err(Refusal::NoKernel),
        },
        Op::Binary {
            f: Add | Sub | Mul | Div | Maximum | Swiglu | Geglu | Reglu | SiluBack,
            ..
        } => Ok([0.0; 2]),
        _ => Err(Refusal::NoKernel),
    }
}

pub fn map(node: &Node, a: &Tensor, b: Option<&Tensor>) -> Selection {
    /// Shorter tensors go value by value, through a kernel that serves every dtype.
    const WORTH_VECTORS: usize = 1024;
    /// The wide steps of a thread. One keeps too few loads in flight, and four too few threads.
    const STEPS: usize = 2;
    let (attrs, out) = (function_of(node)?, node.output());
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
        Some(wide) => Launch::over("elementwise", wide.steps().div_ceil(STEPS))
            .dtype("A_DTYPE", a.dtype)
            .dtype("B_DTYPE", operands[1].dtype),
        None => Launch::over("elementwise", walk.steps())
            .constant("A_DTYPE", "p.a.dtype")
            .constant("B_DTYPE", "p.b.dtype"),
    };
    Ok(launch
        .needs_cache()
        .constant("FUNCTION", format_args!("op_{}", node.op))
        .constant("STEPS", STEPS)
        .constant("ONE_AXIS", wide.as_ref().is_some_and(Walk::has_one_axis))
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
