//! The unary and binary ops, and `add_id`.

use opdock_sdk::{Binary, DType, Refusal, Tensor, Unary};
use opdock_shaders as shaders;

use super::walk::{Operand, WIDEST, Walk, code_of};
use crate::dispatch::{Kernel, Selection};
use crate::driver::adapter::Caps;

/// The loads that a thread of a long unary op starts before it computes.
const LONG_STEPS: usize = 2;
/// With fewer threads than this for each core, sharing the work out matters more.
const FILLING_THREADS: usize = 2048;

pub fn unary(f: Unary, x: &Tensor, out: &Tensor, caps: &Caps) -> Selection {
    use Unary::*;
    // In the order of map.comp's numbers.
    #[rustfmt::skip]
    const PLAIN: [Unary; 25] = [
        Abs, Sgn, Neg, Step, Relu, Elu, Tanh, Sigmoid, Silu, Softplus, Exp, Log, Sqr, Sqrt, Sin,
        Cos, Floor, Ceil, Round, Trunc, Gelu, GeluErf, GeluQuick, Hardsigmoid, Hardswish,
    ];
    let (function, attrs) = match f {
        LeakyRelu { slope } => (PLAIN.len(), [slope, 0.0]),
        Clamp { min, max } => (PLAIN.len() + 1, [min, max]),
        Scale { scale, bias } => (PLAIN.len() + 2, [scale, bias]),
        _ => (number_among(&PLAIN, f)?, [0.0; 2]),
    };
    let is_long = x.bytes() >= WIDEST * LONG_STEPS * FILLING_THREADS * caps.cores;
    Ok(map(function, attrs, x, None, out, is_long))
}

pub fn binary(f: Binary, a: &Tensor, b: &Tensor, out: &Tensor) -> Selection {
    use Binary::*;
    const ALL: [Binary; 9] = [Add, Sub, Mul, Div, Maximum, Swiglu, Geglu, Reglu, SiluBack];
    Ok(map(number_among(&ALL, f)?, [0.0; 2], a, Some(b), out, false))
}

fn number_among<F: PartialEq>(functions: &[F], f: F) -> Result<usize, Refusal> {
    functions.iter().position(|known| *known == f).ok_or(Refusal::NoKernel)
}

fn map(
    function: usize,
    attrs: [f32; 2],
    a: &Tensor,
    b: Option<&Tensor>,
    out: &Tensor,
    is_long: bool,
) -> Kernel {
    let operands = [Some(a), b, Some(out)].map(|tensor| Operand::broadcast(tensor, &out.shape));
    let walk = Walk::new(&out.shape, operands);
    let [a_stride, b_stride, _] = walk.first_strides();
    let size = a.dtype.block_bytes();
    let b_size = b.map_or(0, |b| b.dtype.block_bytes());
    let repeats = [a_stride, b_stride].map(|stride| b.is_some() && stride == 0);
    let sizes = [if repeats[0] { 0 } else { size }, if repeats[1] { 0 } else { b_size }, size];

    let mut kernel = Kernel::default();
    for (walk, width) in walk.by_widths(WIDEST / size.max(b_size), sizes) {
        for part in walk.boxes() {
            let constants = [function as u32, a.dtype.code(), code_of(b), width as u32];
            let steps = if is_long && width > 1 && part.is_flat() { LONG_STEPS } else { 1 };
            let mut dispatch = part
                .dispatch(&shaders::ELEMENTWISE_MAP)
                .constants(constants)
                .constants([steps as u32]);
            dispatch.groups = dispatch.groups.div_ceil(steps);
            kernel.push(dispatch.float(attrs[0]).float(attrs[1]).uints(repeats.map(usize::from)));
        }
    }
    kernel
}

pub fn add_id(x: &Tensor, bias: &Tensor, ids: &Tensor, out: &Tensor) -> Selection {
    let len = x.row_len();
    let is_aligned = |t: &&Tensor| Operand::from(*t).has_aligned_quads(t.dtype, len);
    let aligned = [x, bias, out].iter().all(is_aligned);
    let dtypes = [x.dtype, bias.dtype, ids.dtype].map(DType::code);
    let operands = [
        x.into(),
        Operand::new(bias, [0, 0, bias.strides[1]]),
        Operand::new(ids, [ids.strides[0], ids.strides[1], 0]),
        out.into(),
    ];
    let boxes = Walk::over_rows(x.outer_shape(), len.div_ceil(4), operands).boxes();
    let dispatches = boxes.iter().map(|part| {
        let dispatch = part
            .dispatch(&shaders::ELEMENTWISE_ADD_ID)
            .constants(dtypes)
            .constants([aligned.into()]);
        dispatch.uint(len).sizes([bias.shape[0], bias.strides[0]])
    });
    Ok(dispatches.collect())
}
