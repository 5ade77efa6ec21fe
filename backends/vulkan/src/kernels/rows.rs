//! Reductions, norms, `soft_max` and `cumsum`: the kernels on the skeleton of rows.glsl.

use opdock_sdk::{DType, Matcher, Node, Op, Refusal, Tensor, TensorType};
use opdock_shaders::{self as shaders, Shader};

use super::movement::copy;
use super::walk::{Operand, Walk, code_of};
use crate::dispatch::{Kernel, Selection, Span, require};
use crate::driver::adapter::Caps;

/// The longest row; a shader's index may run a little past it.
const LONGEST_ROW: usize = (1 << 32) - (1 << 16);

#[derive(Clone, Copy)]
pub enum Reduction {
    Sum,
    Mean,
    Max,
    Argmax,
}

#[derive(Clone, Copy)]
pub enum Norm {
    Centred,
    Rms,
    L2,
}

#[derive(Clone, Copy)]
enum Phase {
    Whole,
    Measure,
    Apply,
}

/// The threads that share a row, and the values in each part of it.
fn team_and_part_len(rows: usize, len: usize, caps: &Caps) -> (usize, usize) {
    /// Every team of a row reads all its partials, so they must stay few.
    const MOST_PARTS: usize = 4096;
    let group = caps.max_threads.min(256);
    let few_rows = rows < 2 * caps.cores;
    // A second dispatch pays only once a row keeps one core busy for longer than a barrier.
    if len > if few_rows { 1 << 14 } else { 1 << 18 } {
        let filling = (len * rows / (4 * caps.cores)).clamp(1 << 12, 1 << 16);
        return (group, filling.max(len.div_ceil(MOST_PARTS)).next_multiple_of(4 * group));
    }
    // With few rows latency counts, and a member takes a quad or two. With many, barriers do.
    let quads_each = if few_rows { 2 } else { 8 };
    let team = match len.div_ceil(4) {
        ..=2 => 1,
        quads if quads <= quads_each * caps.subgroup_size => caps.subgroup_size,
        quads if few_rows && quads > group => caps.max_threads,
        _ => group,
    };
    (team, len)
}

/// A shader's work on every row of x.
pub struct Job<'a> {
    pub shader: &'static Shader,
    pub kind: u32,
    pub attr: f32,
    pub dtype: DType,
    pub shape: &'a [usize],
    pub x: Operand,
    /// A mask, a gain or a factor, which broadcasts to x.
    pub other: Option<&'a Tensor>,
    /// In place of `other`: words for each row, which the shader reads by itself.
    pub notes: Option<Operand>,
    /// Of x's shape, or with a last stride of 0 where a row gives one number.
    pub y: Operand,
}

impl<'a> Job<'a> {
    pub fn new(shader: &'static Shader, x: &'a Tensor, y: Operand) -> Self {
        Self::over(shader, x, x.into(), y)
    }

    fn over(shader: &'static Shader, ty: &'a TensorType, x: Operand, y: Operand) -> Self {
        let (dtype, shape) = (ty.dtype, &ty.shape[..]);
        Self { shader, kind: 0, attr: 0.0, dtype, shape, x, other: None, notes: None, y }
    }

    /// The sum of each row, as dense f32.
    pub fn sums(ty: &'a TensorType, x: Operand, out: impl Into<Span>) -> Self {
        Self::over(&shaders::ROWS_REDUCE, ty, x, one_per_row(out, &ty.shape))
    }

    /// Adds its dispatches to `kernel`.
    pub fn after(self, mut kernel: Kernel, caps: &Caps) -> Selection {
        let (&len, outer) = self.shape.split_last().ok_or(Refusal::NoKernel)?;
        if len > LONGEST_ROW {
            return Err(Refusal::because(format!("a row may hold at most {LONGEST_ROW} values")));
        }
        let rows: usize = outer.iter().product();
        let (team, part_len) = team_and_part_len(rows, len, caps);
        let parts = if part_len < len { len.div_ceil(part_len) } else { 1 };
        let partials = (parts > 1).then(|| kernel.scratch(8 * rows * parts));
        let phases: &[_] =
            if parts > 1 { &[Phase::Measure, Phase::Apply] } else { &[Phase::Whole] };

        let other = self.notes.unwrap_or_else(|| Operand::broadcast(self.other, self.shape));
        let aligned = self.x.has_aligned_quads(self.dtype, len)
            && self.other.is_none_or(|tensor| other.has_aligned_quads(tensor.dtype, len))
            && (self.y.strides.last() == Some(&0) || self.y.has_aligned_quads(self.dtype, len));
        let constants = [aligned.into(), self.dtype.code(), code_of(self.other), self.kind];
        for part in Walk::over_rows(outer, parts, [self.x, other, self.y]).boxes() {
            for &phase in phases {
                let dispatch = part.dispatch_teams(self.shader, team);
                let dispatch = dispatch.constants([team as u32, phase as u32]).constants(constants);
                let dispatch = dispatch.uint(len).write_optional(partials.as_ref());
                kernel.push(dispatch.uint(part_len).float(self.attr));
            }
        }
        Ok(kernel)
    }

    fn select(self, caps: &Caps) -> Selection {
        self.after(Kernel::default(), caps)
    }
}

/// Four dense bytes for each row of `shape`.
pub fn one_per_row(span: impl Into<Span>, shape: &[usize]) -> Operand {
    let mut operand = Operand::dense(span, DType::F32, &shape[..shape.len() - 1]);
    operand.strides.push(0);
    operand
}

pub fn reduce(reduction: Reduction, x: &Tensor, out: &Tensor, caps: &Caps) -> Selection {
    let job = Job::new(&shaders::ROWS_REDUCE, x, one_per_row(out, &x.shape));
    Job { kind: reduction as u32, ..job }.select(caps)
}

/// The same values in the order of their addresses, in as few and as long rows as may be.
fn in_memory_order(x: &Tensor) -> Tensor {
    let mut axes: Vec<_> = x.strides.iter().copied().zip(x.shape.iter().copied()).collect();
    axes.retain(|&(_, extent)| extent != 1);
    axes.sort_unstable();
    axes.dedup_by(|outer, inner| {
        let merges = outer.0 == inner.0 * inner.1 && outer.1 * inner.1 <= LONGEST_ROW;
        inner.1 *= if merges { outer.1 } else { 1 };
        merges
    });
    if x.len() <= 1 {
        axes = vec![(x.dtype.block_bytes(), x.len())];
    }
    let mut flat = x.clone();
    (flat.strides, flat.ty.shape) = axes.into_iter().rev().unzip();
    flat
}

pub fn sum(x: &Tensor, out: &Tensor, caps: &Caps) -> Selection {
    let x = in_memory_order(x);
    if x.rank() == 1 {
        return reduce(Reduction::Sum, &x, out, caps);
    }
    let (mut kernel, ty) = (Kernel::default(), TensorType::new(DType::F32, [x.rows()]));
    let sums = kernel.scratch(ty.bytes());
    let kernel = Job::sums(&x, (&x).into(), &sums).after(kernel, caps)?;
    Job::sums(&ty, Operand::new(sums, [4]), out).after(kernel, caps)
}

pub fn cumsum(x: &Tensor, out: &Tensor, caps: &Caps) -> Selection {
    Job::new(&shaders::ROWS_CUMSUM, x, out.into()).select(caps)
}

pub fn soft_max(
    x: &Tensor,
    mask: Option<&Tensor>,
    scale: f32,
    out: &Tensor,
    caps: &Caps,
) -> Selection {
    Job { attr: scale, other: mask, ..Job::new(&shaders::ROWS_SOFT_MAX, x, out.into()) }
        .select(caps)
}

/// The gradient of `rms_norm` from its input, or of `soft_max` from its result.
pub fn back(node: &Node, caps: &Caps) -> Selection {
    let (kind, grad, other, attr) = match node.op()? {
        Op::RmsNormBack { grad, x, eps } => (0, grad, x, eps),
        Op::SoftMaxBack { grad, y, scale } => (1, grad, y, scale),
        _ => return Err(Refusal::NoKernel),
    };
    let job = Job::new(&shaders::ROWS_BACK, grad, node.output().into());
    Job { kind, attr, other: Some(other), ..job }.select(caps)
}

/// A norm of each row, times a `gain` that broadcasts to x.
pub fn norm(
    norm: Norm,
    x: &Tensor,
    eps: f32,
    gain: Option<&Tensor>,
    out: &Tensor,
    caps: &Caps,
) -> Selection {
    let job = Job::new(&shaders::ROWS_NORM, x, Operand::dense(out, out.dtype, &x.shape));
    Job { kind: norm as u32, attr: eps, other: gain, ..job }.select(caps)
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
    matcher.chain(start, ["rms_norm", "mul"]).map(Vec::from).into_iter().collect()
}

pub fn gained(nodes: &[&Node], caps: &Caps) -> Selection {
    let Gained { x, eps, gain } = Gained::of([nodes[0], nodes[1]])?;
    norm(Norm::Rms, x, eps, Some(gain), nodes[1].output(), caps)
}

pub fn group_norm(x: &Tensor, groups: usize, eps: f32, out: &Tensor, caps: &Caps) -> Selection {
    // A group is one row of a dense tensor. Any other is copied, and normalised where it lands.
    let (kernel, dense) = match x.is_contiguous() {
        true => (Kernel::default(), x),
        false => (copy(x, out).into_iter().collect(), out),
    };
    let rows = x.shape[0] * groups;
    let shape = [rows, x.len() / rows];
    let [from, to] = [dense, out].map(|tensor| Operand::dense(tensor, x.dtype, &shape));
    let job = Job::new(&shaders::ROWS_NORM, x, to);
    Job { kind: Norm::Centred as u32, attr: eps, shape: &shape, x: from, ..job }.after(kernel, caps)
}
