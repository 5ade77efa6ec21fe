//! Rotary position embedding, alone or fused: `[rms_norm, mul,] rope [, set_rows]`. Two such chains,
//! as of queries and keys, share a launch.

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

/// The chains that begin with `start`, the longest first.
fn chains(matcher: &Matcher, start: usize) -> Vec<Vec<usize>> {
    let whole = matcher.chain(start, ["rms_norm", "mul", "rope", "set_rows"]).map(Vec::from);
    let normalised = matcher.chain(start, ["rms_norm", "mul", "rope"]).map(Vec::from);
    let stored = matcher.chain(start, ["rope", "set_rows"]).map(Vec::from);
    let bare = matcher.chain(start, ["rope"]).map(Vec::from);
    [whole, normalised, stored, bare].into_iter().flatten().collect()
}

pub fn candidates(matcher: &Matcher, start: usize) -> Vec<Vec<usize>> {
    /// How many nodes on the second chain may begin.
    const REACH: usize = 8;
    let own = chains(matcher, start);
    let Some(longest) = own.first() else { return own };
    let others = (start + 1..matcher.nodes().len().min(start + REACH))
        .filter(|node| !longest.contains(node))
        .filter_map(|node| chains(matcher, node).into_iter().next());
    let mut pairs = Vec::from_iter(others.take(1).map(|other| [&longest[..], &other].concat()));
    pairs.iter_mut().for_each(|pair| pair.sort_unstable());
    [pairs, own].concat()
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

/// One chain, with its `Part` of rope.cu.
struct Part<'a> {
    x: &'a Tensor,
    last: &'a Node,
    fields: Fields,
}

fn part<'a>(nodes: &[&'a Node]) -> Result<Part<'a>, Refusal> {
    let (norm, rope, store) = match *nodes {
        [norm, mul, rope, ref rest @ ..] if rest.len() <= 1 => {
            (Some([norm, mul]), rope, rest.first())
        }
        [rope, ref rest @ ..] if rest.len() <= 1 => (None, rope, rest.first()),
        _ => return Err(Refusal::NoKernel),
    };
    let (rotation, x, pairs) = Rotation::of(rope)?;
    let norm = norm.map(|nodes| head_norm(nodes, x)).transpose()?;
    let ids = store.map(|node| cache_rows(node, rope.output())).transpose()?;
    let last = *store.unwrap_or(&rope);
    let (x, gain, eps) = norm.map_or((x, None, 0.0), |norm| (norm.x, Some(norm.gain), norm.eps));
    let fields = Fields::default()
        .view("x", x)
        .view("gain", gain.map(row_view).unwrap_or_default())
        .view("rows", ids)
        .written_view("out", last.output())
        .nested("rope", rotation.fields())
        .uint("tokens", x.shape[0])
        .uint("heads", x.shape[1])
        .uint("halves", pairs == RopePairs::Halves)
        .size("row_count", last.output().shape[0])
        .float("eps", eps);
    Ok(Part { x, last, fields })
}

pub fn select(nodes: &[&Node], caps: &Caps) -> Selection {
    // The first chain is all that follows from the first node, so the second reads none of its results.
    let (mut first, mut second) = (Vec::<&Node>::new(), Vec::new());
    let uses = |node: &Node, other: &Node| {
        node.tensors().any(|tensor| tensor.storage == other.output().storage)
    };
    for &node in nodes {
        let follows = first.is_empty() || first.iter().any(|earlier| uses(node, earlier));
        if follows { &mut first } else { &mut second }.push(node);
    }
    require(!first.iter().any(|node| second.iter().any(|other| uses(node, other))))?;
    let chains = [first, second].into_iter().filter(|chain| !chain.is_empty());
    let parts = chains.map(|chain| part(&chain)).collect::<Result<Vec<_>, _>>()?;
    let x = parts[0].x;
    require(parts.iter().all(|part| (part.x.dtype, part.x.row_len()) == (x.dtype, x.row_len())))?;

    // Heads share their angles. A warp takes several once there are warps enough.
    let heads_per_warp = if x.rows() >= 16 * caps.cores { 8 } else { 1 };
    let blocks = Vec::from_iter(
        parts
            .iter()
            .map(|Part { x, .. }| (x.shape[0] * x.shape[1].div_ceil(heads_per_warp)).div_ceil(4)),
    );
    let launch = Launch::new("rope", blocks.iter().sum(), 128)
        .constant("BOUNDS", 128)
        .constant("HEADS", heads_per_warp)
        .constant("PAIRS", x.row_len().div_ceil(64).clamp(1, 2))
        .dtype("X", x.dtype)
        .constant("LONG_HEADS", x.row_len() > 128)
        .constant("NORMALISES", nodes.iter().any(|node| node.op == "rms_norm"))
        .constant("PARTS", parts.len())
        .dtype("FIRST_OUT", parts[0].last.output().dtype)
        .dtype("LAST_OUT", parts[parts.len() - 1].last.output().dtype)
        .uint("first_blocks", blocks[0]);
    let launch = parts.iter().fold(launch, |launch, part| launch.blames(part.last));
    Ok(launch
        .array("parts", parts.len(), parts.into_iter().map(|part| part.fields).collect())
        .into())
}
