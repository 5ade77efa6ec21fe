//! Rotary position embedding, alone or fused: `[rms_norm, mul,] rope [, set_rows]`.

use std::f64::consts::TAU;

use opdock_sdk::ops::RopePairs;
use opdock_sdk::{DType, Matcher, Node, Op, Refusal, Tensor};

use super::row_view;
use super::rows::Gained;
use crate::driver::adapter::Caps;
use crate::launch::{Fields, Launch, Params, Selection, require};

/// The angles of a `rope`, on heads of `width` values. The default turns nothing.
#[derive(Clone, Copy, Default)]
pub struct Rotation<'a> {
    pub positions: Option<&'a Tensor>,
    factors: Option<&'a Tensor>,
    width: usize,
    dims: usize,
    base: f32,
    freq_scale: f32,
}

impl<'a> Rotation<'a> {
    /// Also gives what the node turns, and how it pairs values.
    pub fn of(node: &'a Node) -> Result<(Self, &'a Tensor, RopePairs), Refusal> {
        let (Op::Rope { x, positions, factors, base, pairs, dims, freq_scale }
        | Op::RopeBack { grad: x, positions, factors, base, pairs, dims, freq_scale }) =
            node.op()?
        else {
            return Err(Refusal::NoKernel);
        };
        let freq_scale = if node.op == "rope_back" { -freq_scale } else { freq_scale };
        let (positions, width) = (Some(positions), x.row_len());
        Ok((
            Self { positions, factors, width, dims: dims.unwrap_or(width), base, freq_scale },
            x,
            pairs,
        ))
    }

    /// What `rotation` in math.cuh reads.
    pub fn fields(&self) -> Fields {
        Fields::default()
            .view("positions", self.positions)
            .view("factors", self.factors)
            .uint("width", self.width)
            .uint("dims", self.dims)
            .double("first_turn", f64::from(self.freq_scale) / TAU)
            .double("ratio", f64::from(self.base).powf(-2.0 / self.dims.max(2) as f64))
    }
}

pub fn candidates(matcher: &Matcher, start: usize) -> Vec<Vec<usize>> {
    let whole = matcher.chain(start, ["rms_norm", "mul", "rope", "set_rows"]).map(Vec::from);
    let normalised = matcher.chain(start, ["rms_norm", "mul", "rope"]).map(Vec::from);
    let stored = matcher.chain(start, ["rope", "set_rows"]).map(Vec::from);
    [whole, normalised, stored].into_iter().flatten().collect()
}

/// The norm that gives `heads`, if it has one gain for every head.
fn head_norm<'a>(nodes: [&'a Node; 2], heads: &Tensor) -> Result<Gained<'a>, Refusal> {
    let norm = Gained::of(nodes)?;
    let width = heads.row_len();
    require(nodes[1].output() == heads && norm.x.shape == heads.shape)?;
    require(norm.gain.len() == width && norm.gain.row_len() == width && norm.gain.is_contiguous())?;
    Ok(norm)
}

/// The ids with which `node` stores each token of `turned` as one row of floats.
fn cache_rows<'a>(node: &'a Node, turned: &Tensor) -> Result<&'a Tensor, Refusal> {
    let Op::SetRows { dst, src, ids } = node.op()? else { return Err(Refusal::NoKernel) };
    require(src.is_reshape_of(turned) && ids.shape == turned.shape[..1] && ids.is_contiguous())?;
    require(dst.dtype.is_float() && [DType::F32, dst.dtype].contains(&src.dtype))?;
    Ok(ids)
}

pub fn select(nodes: &[&Node], caps: &Caps) -> Selection {
    let (norm, rope, store) = match *nodes {
        [norm, mul, rope, ref rest @ ..] => (Some([norm, mul]), rope, rest.first()),
        [rope, ref rest @ ..] => (None, rope, rest.first()),
        [] => return Err(Refusal::NoKernel),
    };
    let (rotation, x, pairs) = Rotation::of(rope)?;
    let norm = norm.map(|nodes| head_norm(nodes, x)).transpose()?;
    let ids = store.map(|node| cache_rows(node, rope.output())).transpose()?;
    let last = store.unwrap_or(&rope);
    let (x, gain, eps) = norm.map_or((x, None, 0.0), |norm| (norm.x, Some(norm.gain), norm.eps));

    let (tokens, heads, out) = (x.shape[0], x.shape[1], last.output());
    // Heads share their angles. A warp takes several once there are warps enough.
    let heads_per_warp = if tokens * heads >= 16 * caps.cores { 4 } else { 1 };
    Ok(Launch::new("rope", (tokens * heads.div_ceil(heads_per_warp)).div_ceil(4), 128)
        .constant("BOUNDS", 128)
        .constant("HEADS", heads_per_warp)
        .constant("PAIRS", x.row_len().div_ceil(64).clamp(1, 2))
        .dtype("X", x.dtype)
        .dtype("OUT", out.dtype)
        .blames(last)
        .view("x", x)
        .view("gain", gain.map(row_view).unwrap_or_default())
        .view("rows", ids)
        .write("out", out)
        .nested("rope", rotation.fields())
        .uint("tokens", tokens)
        .uint("heads", heads)
        .uint("halves", pairs == RopePairs::Halves)
        .size("row_count", out.shape[0])
        .float("eps", eps)
        .into())
}
