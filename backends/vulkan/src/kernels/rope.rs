//! Rotary position embedding, alone or fused: `[rms_norm, mul,] rope [, set_rows]`.

use std::f64::consts::TAU;

use opdock_sdk::ops::RopePairs;
use opdock_sdk::{DType, Matcher, Node, Op, Refusal, Tensor};
use opdock_shaders as shaders;

use super::rows::Gained;
use super::walk::{Operand, code_of};
use crate::dispatch::{Dispatch, Selection, require};
use crate::driver::adapter::Caps;

/// A number as twofold.glsl holds it.
pub fn twofold(value: f64) -> [f32; 2] {
    let high = value as f32;
    [high, (value - f64::from(high)) as f32]
}

/// The `frequencies` of rope.glsl.
pub fn frequencies(base: f32, dims: usize, freq_scale: f32) -> impl Iterator<Item = f32> {
    let ratio = f64::from(base).powf(-2.0 / dims.max(2) as f64);
    [f64::from(freq_scale) / TAU, ratio].into_iter().flat_map(twofold)
}

pub fn candidates(matcher: &Matcher, start: usize) -> Vec<Vec<usize>> {
    let whole = matcher.chain(start, ["rms_norm", "mul", "rope", "set_rows"]).map(Vec::from);
    let normalised = matcher.chain(start, ["rms_norm", "mul", "rope"]).map(Vec::from);
    let stored = matcher.chain(start, ["rope", "set_rows"]).map(Vec::from);
    [whole, normalised, stored].into_iter().flatten().collect()
}

/// The norm that gives `heads`, if it has one gain for every head and rows that load in quads.
fn head_norm<'a>(nodes: [&'a Node; 2], heads: &Tensor) -> Result<Gained<'a>, Refusal> {
    let norm = Gained::of(nodes)?;
    let width = heads.row_len();
    require(nodes[1].output() == heads && norm.x.shape == heads.shape)?;
    require(norm.gain.len() == width && norm.gain.row_len() == width && norm.gain.is_contiguous())?;
    require(Operand::from(norm.x).has_aligned_quads(norm.x.dtype, width))?;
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
    let (Op::Rope { x, positions, factors, base, pairs, dims, freq_scale }
    | Op::RopeBack { grad: x, positions, factors, base, pairs, dims, freq_scale }) = rope.op()?
    else {
        return Err(Refusal::NoKernel);
    };
    let freq_scale = if rope.op == "rope_back" { -freq_scale } else { freq_scale };
    let norm = norm.map(|nodes| head_norm(nodes, x)).transpose()?;
    let ids = store.map(|node| cache_rows(node, rope.output())).transpose()?;
    let last = store.unwrap_or(&rope);
    let (x, gain, eps) = norm.map_or((x, None, 0.0), |norm| (norm.x, Some(norm.gain), norm.eps));

    let (tokens, heads, width) = (x.shape[0], x.shape[1], x.shape[2]);
    let dims = dims.unwrap_or(width);
    // Heads share their angles. A thread takes several once there are threads enough.
    let heads_per_thread = (x.len() / (2048 * caps.cores)).clamp(1, 8);
    let lanes = width.div_ceil(2).next_multiple_of(gain.map_or(1, |_| caps.subgroup_size));
    let threads = tokens * heads.div_ceil(heads_per_thread) * lanes;
    u32::try_from(threads).map_err(|_| Refusal::because("x has more than 2^32 pairs"))?;
    let out = last.output();
    let dispatch = Dispatch::new(&shaders::ROPE, threads.div_ceil(Dispatch::THREADS))
        .constants([x.dtype.code(), out.dtype.code(), (pairs == RopePairs::Halves).into()])
        .constants([Some(positions), factors, gain, ids].map(code_of))
        .blames(last)
        .read(x)
        .read(positions)
        .read_optional(factors)
        .read_optional(gain)
        .read_optional(ids)
        .write(out)
        .uints(x.broadcast_strides(&x.shape))
        .uints([positions.strides[0], factors.map_or(0, |factors| factors.strides[0])])
        .uints([tokens, heads, width, dims, heads_per_thread, out.shape[0]])
        .float(eps);
    Ok(frequencies(base, dims, freq_scale).fold(dispatch, Dispatch::float).into())
}
