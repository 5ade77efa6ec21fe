//! Reductions, norms, `soft_max` and `cumsum`. `function` is always a name in rows.cu, which takes
//! all but the fused norms that rms_norm.cu keeps in registers.

use opdock_sdk::{DType, Matcher, Node, Op, Refusal, Tensor, TensorType};

use super::movement::copy;
use super::walk::{WIDEST, Walk};
use crate::driver::adapter::Caps;
use crate::launch::{Kernel, Launch, Params, Selection, Span, View, require};

/// Memory, and its strides along the axes of x.
pub struct Operand {
    view: View,
    strides: Vec<usize>,
}

impl Operand {
    pub fn new(span: impl Into<Span>, dtype: DType, strides: Vec<usize>) -> Self {
        Self { view: View::new(span, dtype, &[]), strides }
    }

    pub fn broadcast(tensor: &Tensor, shape: &[usize]) -> Self {
        Self { view: tensor.into(), strides: tensor.broadcast_strides(shape).into() }
    }

    pub fn dense(span: impl Into<Span>, ty: &TensorType) -> Self {
        Self::new(span, ty.dtype, ty.dense_strides().into())
    }
}

/// `results` is the type that gives the result's strides along the outer axes of `ty`.
fn over_rows(
    function: &str,
    ty: &TensorType,
    [x, other]: [Option<Operand>; 2],
    attr: f32,
    (out, results): (impl Into<Span>, &TensorType),
    caps: &Caps,
) -> Launch {
    // With few rows latency counts, and a thread takes one round of loads. With many, barriers do.
    let each = if ty.rows() < 4 * caps.cores { 4 } else { 16 };
    let threads = ty.row_len().div_ceil(each).next_power_of_two().clamp(32, 1024);
    let [x, other] = [x, other].map(|operand| {
        let Operand { view, strides } =
            operand.unwrap_or(Operand { view: View::default(), strides: vec![0] });
        (view.with_strides(&strides[strides.len() - 1..]), strides)
    });
    Launch::new("rows", ty.rows(), threads)
        .constant("FUNCTION", function)
        .dtype("X", ty.dtype)
        .view("x", x.0)
        .view("other", other.0)
        .write("out", out)
        .size("len", ty.row_len())
        .float("attr", attr)
        .nested(
            "walk",
            Walk::new(ty.outer_shape(), [&x.1, &other.1, &results.dense_strides()]).fields(),
        )
}

/// The sum of each row, as dense f32.
pub fn sums(ty: &TensorType, x: Operand, out: impl Into<Span>, caps: &Caps) -> Launch {
    let results = TensorType::new(DType::F32, ty.outer_shape());
    over_rows("sum_rows", ty, [Some(x), None], 0.0, (out, &results), caps)
}

/// An op that gives four bytes for each row.
pub fn reduce(function: &str, x: &Tensor, out: &Tensor, caps: &Caps) -> Launch {
    let results = TensorType::new(DType::F32, x.outer_shape());
    over_rows(
        function,
        x,
        [Some(Operand::broadcast(x, &x.shape)), None],
        0.0,
        (out, &results),
        caps,
    )
}

/// An op that gives a row for each row. `other` is a mask or a gain, which broadcasts to x.
pub fn map(
    function: &str,
    x: &Tensor,
    other: Option<&Tensor>,
    attr: f32,
    out: &Tensor,
    caps: &Caps,
) -> Launch {
    let operands = [Some(x), other].map(|tensor| Some(Operand::broadcast(tensor?, &x.shape)));
    over_rows(function, x, operands, attr, (out, x), caps)
}

pub fn sum(x: &Tensor, out: &Tensor, caps: &Caps) -> Selection {
    let (mut kernel, walk) = (Kernel::default(), Walk::new(&x.shape, [&x.strides]));
    let ty = TensorType::new(DType::F32, [x.len().div_ceil(1024).clamp(1, 4 * caps.cores)]);
    let parts = kernel.scratch(ty.bytes());
    kernel.push(
        Launch::new("sum", ty.len(), 512)
            .view("x", x)
            .write("out", &parts)
            .nested("walk", walk.fields()),
    );
    kernel.push(sums(&ty, Operand::dense(parts, &ty), out, caps));
    Ok(kernel)
}

pub fn group_norm(x: &Tensor, groups: usize, eps: f32, out: &Tensor, caps: &Caps) -> Selection {
    // A group is one row of a dense tensor. Any other is copied, and normalised where it lands.
    let (mut kernel, dense) = match x.is_contiguous() {
        true => (Kernel::default(), x),
        false => (copy(x, out).into(), out),
    };
    let rows = x.shape[0] * groups;
    let ty = TensorType::new(x.dtype, [rows, x.len() / rows]);
    kernel.push(over_rows(
        "norm",
        &ty,
        [Some(Operand::dense(dense, &ty)), None],
        eps,
        (out, &ty),
        caps,
    ));
    Ok(kernel)
}

/// An `rms_norm` of f32 values, and the `mul` after it.
#[derive(Clone, Copy)]
pub struct Gained<'a> {
    pub x: &'a Tensor,
    pub eps: f32,
    pub gain: &'a Tensor,
}

impl<'a> Gained<'a> {
    pub fn of([norm, mul]: [&'a Node; 2]) -> Result<Self, Refusal> {
        let Op::RmsNorm { x, eps } = norm.op()? else { return Err(Refusal::NoKernel) };
        require(x.dtype == DType::F32)?;
        Ok(Self { x, eps, gain: mul.other_input(norm.output())? })
    }
}

pub fn gained_candidates(matcher: &Matcher, start: usize) -> Vec<Vec<usize>> {
    let Some([norm]) = matcher.chain(start, ["rms_norm"]) else { return Vec::new() };
    let first_reader = matcher.readers(norm, 0).iter().min();
    let mul = first_reader.and_then(|&reader| matcher.chain(reader, ["mul"]));
    mul.map(|[mul]| vec![norm, mul]).into_iter().collect()
}

/// Whether rms_norm.cu can read it as runs of four.
fn is_dense(tensor: &Tensor) -> bool {
    tensor.dtype == DType::F32
        && tensor.is_contiguous()
        && tensor.offset.is_multiple_of(WIDEST)
        && tensor.row_len().is_multiple_of(4)
}

/// rms_norm.cu, where a block's registers hold a row. `other` and `addend` are as it names them.
fn in_registers(
    x: &Tensor,
    eps: f32,
    [other, addend, bare]: [Option<&Tensor>; 3],
    is_backwards: bool,
    out: &Tensor,
) -> Selection {
    const KEPT: usize = 4;
    const MOST_THREADS: usize = 512;
    let threads = (x.row_len() / 4).div_ceil(KEPT).next_multiple_of(32);
    require((1..=MOST_THREADS).contains(&threads))?;
    require([other, addend, bare].into_iter().flatten().chain([x, out]).all(is_dense))?;
    Ok(Launch::new("rms_norm", x.rows(), threads)
        .constant("BOUNDS", MOST_THREADS)
        .constant("KEPT", KEPT)
        .constant("BACKWARDS", is_backwards)
        .read("x", x)
        .read_optional("other", other)
        .read_optional("addend", addend)
        .write_optional("bare", bare)
        .write("out", out)
        .uint("row_runs", x.row_len() / 4)
        .float("eps", eps)
        .into())
}

/// The norm and its gain. A backward pass needs the `bare` norm too.
pub fn gained(nodes: &[&Node], bare: bool, caps: &Caps) -> Selection {
    let (Gained { x, eps, gain }, out) = (Gained::of([nodes[0], nodes[1]])?, nodes[1].output());
    let bare = bare.then(|| nodes[0].output());
    require([gain.len(), gain.row_len()] == [x.row_len(); 2] && out.len() == x.len())
        .and_then(|()| in_registers(x, eps, [Some(gain), None, bare], false, out))
        .or_else(|_| {
            require(bare.is_none())?;
            Ok(map("rms_norm", x, Some(gain), eps, out, caps).into())
        })
}

pub fn residual_candidates(matcher: &Matcher, start: usize) -> Vec<Vec<usize>> {
    matcher.chain(start, ["rms_norm_back", "add"]).map(Vec::from).into_iter().collect()
}

/// An `rms_norm_back`, and the `add` of the gradient that bypassed the norm.
pub fn with_residual(nodes: &[&Node], caps: &Caps) -> Selection {
    let Op::RmsNormBack { grad, x, eps } = nodes[0].op()? else { return Err(Refusal::NoKernel) };
    let (addend, out) = (nodes[1].other_input(nodes[0].output())?, nodes[1].output());
    require(out.dtype == DType::F32 && addend.ty == out.ty && addend.is_contiguous())?;
    in_registers(x, eps, [Some(grad), Some(addend), None], true, out).or_else(|_| {
        let launch = map("rms_norm_back", grad, Some(x), eps, out, caps);
        Ok(launch.constant("ADDS", true).read("addend", addend).into())
    })
}
