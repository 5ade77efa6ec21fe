//! Rotary position embedding.

use std::f64::consts::TAU;

use opdock_sdk::ops::RopePairs;
use opdock_sdk::{Op, Refusal, Tensor};
use opdock_shaders as shaders;

use super::walk::code_of;
use crate::dispatch::{Dispatch, Selection};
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

pub fn select(op: Op<&Tensor>, out: &Tensor, caps: &Caps) -> Selection {
    let Op::Rope { x, positions, factors, base, pairs, dims, freq_scale } = op else {
        return Err(Refusal::NoKernel);
    };
    let (tokens, heads, width) = (x.shape[0], x.shape[1], x.shape[2]);
    let dims = dims.unwrap_or(width);
    // Heads share their angles. A thread takes several once there are threads enough.
    let heads_per_thread = (x.len() / (2048 * caps.cores)).clamp(1, 8);
    let threads = tokens * heads.div_ceil(heads_per_thread) * width.div_ceil(2);
    u32::try_from(threads).map_err(|_| Refusal::because("x has more than 2^32 pairs"))?;
    let halves = pairs == RopePairs::Halves;
    let dispatch = Dispatch::new(&shaders::ROPE, threads.div_ceil(Dispatch::THREADS))
        .constants([x.dtype.code(), positions.dtype.code(), code_of(factors), halves.into()])
        .read(x)
        .read(positions)
        .read_optional(factors)
        .write(out)
        .uints(x.broadcast_strides(&x.shape))
        .uints([positions.strides[0], factors.map_or(0, |factors| factors.strides[0])])
        .uints([tokens, heads, width, dims, heads_per_thread]);
    Ok(frequencies(base, dims, freq_scale).fold(dispatch, Dispatch::float).into())
}
