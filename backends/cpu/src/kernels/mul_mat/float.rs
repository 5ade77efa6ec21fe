//! Products in f32: of float weights, and of any weights when the node is `precise`.
//!
//! Every source unpacks a chunk to the same form, `[panel][k]` lines with a row in each lane, so
//! one microkernel serves them all, and attention too.

use std::ops::Range;

use bytemuck::cast_slice;
use half::{bf16, f16};
use opdock_sdk::DType;

use super::conv::Patches;
use super::weights::{
    CHUNK_LINES, Encoding, PANELS, Panels, STRIP, Strip, Sums, TILE, Tile, Tiling, Weights,
    prefetch_after,
};
use crate::scratch::Line;
use crate::simd::{
    Element, Floats, LANES, Simd, addresses, prefetch, prefetch_near, prefetch_range, transpose,
};
use crate::view::{MAX_BLOCK, View};

/// Values along k in a chunk. Summing each chunk apart also bounds the rounding error.
const CHUNK: usize = 2 * MAX_BLOCK;
const _: () = assert!((PANELS + 1) * CHUNK <= CHUNK_LINES);

/// The most tokens in one pass over a packed panel: as many as leave their sums in registers.
pub const fn pass_tokens<S: Simd>() -> usize {
    if S::WIDE { 8 } else { 4 }
}

/// Where the weights are.
pub enum Source {
    /// Packed floats of this dtype.
    Packed(Panels, DType),
    /// `[…,M,K]`.
    Rows(View),
    /// `[…,K,M]`.
    Columns(View),
    /// The windows of images, one to a row.
    Patches(Patches),
}

/// Weights that are multiplied as f32.
pub struct Float<S> {
    pub s: S,
    pub source: Source,
}

/// Calls a function that is generic over the element type of a packed panel.
macro_rules! with_element {
    ($dtype:expr, $function:ident($($argument:expr),*)) => {
        match $dtype {
            DType::F16 => $function::<S, f16>($($argument),*),
            DType::BF16 => $function::<S, bf16>($($argument),*),
            _ => $function::<S, f32>($($argument),*),
        }
    };
}

impl<S: Simd> Weights for Float<S> {
    fn tiling(&self) -> Tiling {
        let streamed = match self.source {
            Source::Packed(..) => 2 * pass_tokens::<S>(),
            // Each token takes a pass of its own.
            Source::Rows(_) => 3,
            _ => 0,
        };
        Tiling { encoding: Encoding::Floats, chunk: CHUNK, tokens: TILE, streamed }
    }

    fn packed(&self) -> Option<&Panels> {
        if let Source::Packed(panels, _) = &self.source { Some(panels) } else { None }
    }

    fn stream(&self, strip: &Strip, xs: &[&[f32]], sums: &mut [Sums], scratch: &mut [Line]) {
        for panel in 0..strip.panels() {
            match &self.source {
                Source::Packed(panels, dtype) => {
                    let weights = (panel, panels.get(strip, panel));
                    with_element!(dtype, stream_packed(self.s, weights, xs, sums));
                }
                Source::Rows(view) => {
                    for (x, sums) in xs.iter().zip(&mut *sums) {
                        let rows = strip.flat_rows(view, panel);
                        sums[panel] = stream_rows(self.s, view, rows, x, scratch);
                    }
                }
                _ => unreachable!("the tiling says that it does not stream"),
            }
        }
    }

    fn unpack(&self, strip: &Strip, ks: Range<usize>, chunk: &mut [Line]) {
        let s = self.s;
        let (chunk, stage) = chunk.split_at_mut(PANELS * CHUNK);
        let panels = chunk.chunks_exact_mut(ks.len()).take(strip.panels()).enumerate();
        match &self.source {
            Source::Packed(source, dtype) => panels.for_each(|(panel, out)| {
                with_element!(dtype, unpack_packed(s, source.get(strip, panel), ks.start, out));
            }),
            Source::Rows(view) => panels.for_each(|(panel, out)| {
                unpack_rows(s, view, strip.flat_rows(view, panel), ks.start, out, stage);
            }),
            Source::Columns(view) if view.dtype.is_float() && view.has_dense_rows() => {
                with_element!(view.dtype, unpack_float_columns(s, view, strip, ks, chunk));
            }
            Source::Columns(view) => unpack_columns(s, view, strip, ks, chunk),
            Source::Patches(patches) => panels.for_each(|(panel, out)| {
                patches.unpack(s, strip.batch, strip.panel_rows(panel), ks.start, out);
            }),
        }
    }

    fn tile(&self, mut tile: Tile) {
        let (s, depth) = (self.s, tile.xs[0].len());
        prefetch_range(tile.ahead.clone());
        let xs = std::array::from_fn(|token| tile.xs[token.min(tile.xs.len() - 1)]);
        s.vectorize(
            #[inline(always)]
            || {
                if S::WIDE && tile.panels > 1 && 2 * tile.xs.len() <= TILE {
                    let xs = [xs[0], xs[1], xs[2]];
                    return tile.keep(
                        s,
                        &multiply::<S, PANELS, { TILE / 2 }>(s, tile.chunk, depth, &xs, 1, depth),
                        0,
                    );
                }
                if S::WIDE && tile.panels > 1 {
                    return tile.keep(
                        s,
                        &multiply::<S, PANELS, TILE>(s, tile.chunk, depth, &xs, 1, depth),
                        0,
                    );
                }
                for panel in 0..tile.panels {
                    let lines = &tile.chunk[panel * depth..];
                    tile.keep(s, &multiply::<S, 1, TILE>(s, lines, depth, &xs, 1, depth), panel);
                }
            },
        );
    }
}

/// The microkernel: `result[n][p]` = Σ over k < `depth` of `lines[p·pitch + k] · xs[n][k·step]`.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
pub fn multiply<S: Simd, const P: usize, const N: usize>(
    s: S,
    lines: &[Line],
    pitch: usize,
    xs: &[&[f32]; N],
    step: usize,
    depth: usize,
) -> [[S::F; P]; N] {
    assert!((P - 1) * pitch + depth <= lines.len());
    for x in xs {
        assert!(depth * step < x.len() + step);
    }
    let mut sums = [[s.zero(); P]; N];
    for k in 0..depth {
        let mut weights = [s.zero(); P];
        for panel in 0..P {
            // SAFETY: the first assertion.
            weights[panel] = unsafe { lines.get_unchecked(panel * pitch + k) }.floats(s);
        }
        for token in 0..N {
            // SAFETY: the second assertion.
            let value = s.splat(unsafe { *xs[token].get_unchecked(k * step) });
            for panel in 0..P {
                sums[token][panel] = weights[panel].mul_add(value, sums[token][panel]);
            }
        }
    }
    sums
}

fn vectors<E: Element>(panel: &[u8]) -> &[[E; LANES]] {
    cast_slice(panel)
}

fn stream_packed<S: Simd, E: Element>(
    s: S,
    panel: (usize, &[u8]),
    xs: &[&[f32]],
    sums: &mut [Sums],
) {
    let most = pass_tokens::<S>();
    for (xs, sums) in xs.chunks(most).zip(sums.chunks_mut(most)) {
        match xs.len() {
            1 if const { S::WIDE } && s.favours_eight_streams() => {
                stream_pass::<S, E, 1, 4, true>(s, panel, xs, sums);
            }
            1 => stream_pass::<S, E, 1, 4, false>(s, panel, xs, sums),
            5.. if const { S::WIDE } => stream_pass::<S, E, 8, 1, false>(s, panel, xs, sums),
            _ => stream_pass::<S, E, 4, 1, false>(s, panel, xs, sums),
        }
    }
}

/// Multiplies a panel by up to `N` tokens, into that panel of their sums. Each token has `CHAINS`
/// independent sums, to hide the latency of an addition. `EIGHT` is for [`prefetch_after`].
#[allow(clippy::needless_range_loop)]
fn stream_pass<S: Simd, E: Element, const N: usize, const CHAINS: usize, const EIGHT: bool>(
    s: S,
    (panel, weights): (usize, &[u8]),
    xs: &[&[f32]],
    out: &mut [Sums],
) {
    /// Values along k between two prefetches.
    const STEP: usize = 4;
    let xs: [_; N] = std::array::from_fn(|token| xs[token.min(xs.len() - 1)]);
    s.vectorize(
        #[inline(always)]
        || {
            let mut totals = [s.zero(); N];
            for (chunk, weights) in vectors::<E>(weights).chunks(CHUNK).enumerate() {
                let (mut parts, mut sums) = (xs, [[s.zero(); CHAINS]; N]);
                for part in &mut parts {
                    *part = &part[chunk * CHUNK..][..weights.len()];
                }
                let (steps, last) = weights.as_chunks::<STEP>();
                for (index, step) in steps.iter().enumerate() {
                    prefetch_after::<EIGHT>(cast_slice(step));
                    for k in 0..STEP {
                        let weights = E::load(s, &step[k]);
                        for token in 0..N {
                            let x = s.splat(parts[token].as_chunks::<STEP>().0[index][k]);
                            sums[token][k % CHAINS] = weights.mul_add(x, sums[token][k % CHAINS]);
                        }
                    }
                }
                for (k, weights) in (STEP * steps.len()..).zip(last) {
                    for token in 0..N {
                        let x = s.splat(parts[token][k]);
                        sums[token][0] = E::load(s, weights).mul_add(x, sums[token][0]);
                    }
                }
                for token in 0..N {
                    let mut sum = sums[token][0];
                    for chain in 1..CHAINS {
                        sum = sum + sums[token][chain];
                    }
                    totals[token] = totals[token] + sum;
                }
            }
            for (total, out) in totals.iter().zip(out) {
                out[panel] = total.to_array();
            }
        },
    );
}

/// Plain rows need no transposing for one token: here a lane is a place along k.
fn stream_rows<S: Simd>(
    s: S,
    view: &View,
    rows: Range<usize>,
    x: &[f32],
    stage: &mut [Line],
) -> [f32; LANES] {
    let stage: &mut [f32] = bytemuck::cast_slice_mut(stage);
    s.vectorize(
        #[inline(always)]
        || {
            let mut totals = [s.zero(); LANES];
            for (total, row) in totals.iter_mut().zip(rows) {
                for (index, x) in x.chunks(CHUNK).enumerate() {
                    let weights = view.row(row).floats(s, index * CHUNK, &mut stage[..x.len()]);
                    let mut sum = s.zero();
                    for (weights, x) in weights.chunks(LANES).zip(x.chunks(LANES)) {
                        sum = s.load(weights).mul_add(s.load(x), sum);
                    }
                    *total = *total + sum;
                }
            }
            Floats::reduce_each(totals, std::ops::Add::add).to_array()
        },
    )
}

fn unpack_packed<S: Simd, E: Element>(s: S, panel: &[u8], first_k: usize, out: &mut [Line]) {
    s.vectorize(
        #[inline(always)]
        || {
            for (weights, out) in vectors::<E>(panel)[first_k..].iter().zip(out) {
                prefetch(weights.as_ptr().cast::<u8>().wrapping_add(4096));
                prefetch_near::<512>(cast_slice(weights));
                out.0 = E::load(s, weights).to_array();
            }
        },
    );
}

/// Fills `out` with up to sixteen `rows` from `first_k` on, a row in each lane. `stage` has a
/// line for each of `out`'s, rounded up to sixteen.
pub fn unpack_rows<S: Simd>(
    s: S,
    view: &View,
    rows: Range<usize>,
    first_k: usize,
    out: &mut [Line],
    stage: &mut [Line],
) {
    let mut sources: [&[f32]; LANES] = [&[]; LANES];
    let buffers = stage.chunks_exact_mut(out.len().div_ceil(LANES));
    for ((source, row), buffer) in sources.iter_mut().zip(rows).zip(buffers) {
        *source =
            view.row(row).floats(s, first_k, &mut bytemuck::cast_slice_mut(buffer)[..out.len()]);
    }
    interleave(s, &sources, out);
}

/// Sets lane `r` of `out[k]` to `rows[r][k]`, or to zero where that row is too short.
pub fn interleave<S: Simd>(s: S, rows: &[&[f32]; LANES], out: &mut [Line]) {
    s.vectorize(
        #[inline(always)]
        || {
            for (index, out) in out.chunks_mut(LANES).enumerate() {
                let mut square = [s.zero(); LANES];
                for (vector, row) in square.iter_mut().zip(rows) {
                    if index * LANES < row.len() {
                        *vector = s.load(&row[index * LANES..]);
                    }
                }
                for (out, vector) in out.iter_mut().zip(&transpose(square)) {
                    out.0 = vector.to_array();
                }
            }
        },
    );
}

/// A strip takes a short piece of each row, and the processor does not foresee such reads.
fn unpack_float_columns<S: Simd, E: Element>(
    s: S,
    view: &View,
    strip: &Strip,
    ks: Range<usize>,
    chunk: &mut [Line],
) {
    const ROWS_AHEAD: usize = 12;
    let (first, depth) = (strip.batch * view.shape[view.rank() - 2], ks.len());
    let ahead = ROWS_AHEAD * view.strides()[view.rank() - 2];
    s.vectorize(
        #[inline(always)]
        || {
            for (index, k) in ks.enumerate() {
                let row: &[E] = view.row(first + k).as_slice().expect("the rows are dense");
                let values = &row[strip.rows.clone()];
                let Range { start, end } = addresses(values);
                prefetch_range(start + ahead..end + ahead);
                for (panel, values) in values.chunks(LANES).enumerate() {
                    chunk[panel * depth + index].0 = s.load(values).to_array();
                }
            }
        },
    );
}

fn unpack_columns<S: Simd>(s: S, view: &View, strip: &Strip, ks: Range<usize>, chunk: &mut [Line]) {
    let (first, depth) = (strip.batch * view.shape[view.rank() - 2], ks.len());
    s.vectorize(
        #[inline(always)]
        || {
            let buffer = &mut [0.0; STRIP][..strip.rows.len()];
            for (index, k) in ks.enumerate() {
                let values = view.row(first + k).floats(s, strip.rows.start, buffer);
                for (panel, values) in values.chunks(LANES).enumerate() {
                    chunk[panel * depth + index].0 = s.load(values).to_array();
                }
            }
        },
    );
}
