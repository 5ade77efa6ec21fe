//! Products of quantised weights and 8-bit activations, for every [`Format`].
//!
//! This file brings the weights to the microkernel, which is in [`dots`].

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{cast, cast_slice_mut};

use super::dots::{self, Group, accumulate, blocks_of, tile_tokens, unrolled};
use super::formats::{Block, Format};
use super::panel::pack_panel;
use super::quantize::{BLOCK, Quantized, Rounding};
use super::weights::{
    CHUNK_LINES, Encoding, PANELS, PREFETCH_STEP, Panels, Strip, Sums, Tile, Tiling, Weights,
    prefetch_after,
};
use crate::scratch::Line;
use crate::simd::{ByteDot, Floats, Ints, LANES, Simd, disguised};
use crate::view::View;

/// Values along k in a chunk: a multiple of every block's length.
const CHUNK: usize = 2048;
/// The most lines in an unpacked panel: two groups of four steps, with minimums.
const PANEL_LINES: usize = CHUNK / BLOCK * 12;
/// Where a chunk's memory stages a panel of plain weights.
pub const STAGE: usize = PANELS * PANEL_LINES;
const _: () = assert!(STAGE + CHUNK / BLOCK * 9 <= CHUNK_LINES);

/// Where quantised weights are.
pub enum Source {
    Packed(Panels),
    /// `[…,M,K]` as in a file. Each panel is packed when it is needed.
    Plain(View),
}

/// Packs these bytes of each row of one of a strip's panels.
fn stage_panel<'a, S: Simd>(
    s: S,
    view: &View,
    strip: &Strip,
    panel: usize,
    bytes: Range<usize>,
    stage: &'a mut [Line],
) -> &'a [u8] {
    let mut rows: [&[u8]; LANES] = [&[]; LANES];
    for (slot, row) in rows.iter_mut().zip(strip.flat_rows(view, panel)) {
        *slot = &view.row(row).as_slice().expect("selected for dense rows")[bytes.clone()];
    }
    let stage = &mut cast_slice_mut(stage)[..LANES * bytes.len()];
    pack_panel(s, view.dtype, &rows, stage);
    stage
}

/// Quantised weights in format `F`.
pub struct Integer<S, F> {
    s: S,
    source: Source,
    format: PhantomData<fn() -> F>,
}

/// [`Integer::stream_panel`] for some number of tokens.
type StreamPanel<S> = fn(S, (usize, &[u8]), &[&[f32]], &mut [Sums]);

/// A group of a packed block.
struct Packed<'a, S, F> {
    block: Block<'a, S>,
    /// The same block, to read the codes from.
    for_codes: Block<'a, S>,
    group: usize,
    format: PhantomData<F>,
}

impl<'a, S: Simd, F> Packed<'a, S, F> {
    /// Neighbouring groups share words of codes. With few registers it is faster to load those again
    /// than to keep them, which the compiler would do unless it is kept from seeing that they are one.
    #[inline(always)]
    fn new(block: Block<'a, S>, group: usize) -> Self {
        let bytes = if S::WIDE { block.bytes } else { disguised(block.bytes) };
        Self { block, for_codes: Block { bytes, ..block }, group, format: PhantomData }
    }
}

impl<S: Simd, F> Copy for Packed<'_, S, F> {}

impl<S: Simd, F> Clone for Packed<'_, S, F> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<S: Simd, F: Format> Group<S> for Packed<'_, S, F> {
    const ROUNDING: Rounding = Rounding {
        // A bias makes signed codes unsigned, where the level needs that.
        offset: if F::FULL && !Self::FULL { 128 } else { F::OFFSET },
        short_groups: F::STEPS == 4,
        has_minimum: F::HAS_MINIMUM,
    };
    const FULL: bool = F::FULL && !matches!(S::DOT, ByteDot::Unsigned);

    #[inline(always)]
    fn codes(self, step: usize) -> S::I {
        let codes = F::codes(self.for_codes, self.group, step);
        if F::FULL && !Self::FULL {
            codes ^ self.block.s.splat_int(cast([0x80u8; 4]))
        } else {
            codes
        }
    }

    #[inline(always)]
    fn scale(self) -> S::F {
        F::scale(self.block, self.group)
    }

    #[inline(always)]
    fn minimum(self) -> S::F {
        F::minimum(self.block, self.group)
    }
}

impl<S: Simd, F: Format> Integer<S, F> {
    const ROUNDING: Rounding = Packed::<S, F>::ROUNDING;
    const BLOCK_LEN: usize = F::DTYPE.block_len();
    const BLOCK_BYTES: usize = F::DTYPE.block_bytes();
    const GROUPS: usize = Self::BLOCK_LEN / (4 * F::STEPS);
    const GROUP_LINES: usize = Self::ROUNDING.group_lines();

    pub fn new(s: S, source: Source) -> Self {
        Self { s, source, format: PhantomData }
    }

    /// The blocks that hold `ks` of one of a strip's panels.
    #[inline(always)]
    fn panel<'a>(
        &self,
        strip: &Strip,
        panel: usize,
        ks: Range<usize>,
        stage: &'a mut [Line],
    ) -> &'a [u8] {
        let bytes = F::DTYPE.row_bytes(ks.start)..F::DTYPE.row_bytes(ks.end);
        match &self.source {
            Source::Packed(panels) => {
                &panels.get(strip, panel)[LANES * bytes.start..LANES * bytes.end]
            }
            Source::Plain(view) => stage_panel(self.s, view, strip, panel, bytes, stage),
        }
    }

    /// The kernel for the next of this many tokens, and the most that it takes.
    #[inline(always)]
    fn kernel_for(&self, tokens: usize) -> (usize, StreamPanel<S>) {
        match tokens {
            5.. if const { S::WIDE } => (8, Self::stream_panel::<8, false>),
            3.. if const { !S::IS_PORTABLE } => (4, Self::stream_panel::<4, false>),
            2 if const { S::WIDE } => (2, Self::stream_panel::<2, false>),
            _ if const { S::WIDE } && self.s.favours_eight_streams() => {
                (1, Self::stream_panel::<1, true>)
            }
            _ => (1, Self::stream_panel::<1, false>),
        }
    }

    /// Adds the products of one group of a block, with the tokens' values for that block.
    #[inline(always)]
    fn stream_group<const N: usize, const EIGHT: bool>(
        block: Block<S>,
        group: usize,
        xs: &[&[Quantized]; N],
        sums: &mut [[S::F; 1]; N],
    ) {
        // Unrolled, the groups take whole steps of prefetching; in a loop, equal shares.
        // A short step branches, so it goes to the first group, before any product.
        let (len, halves) = (LANES * Self::BLOCK_BYTES, 8 / F::STEPS);
        let steps = len.div_ceil(PREFETCH_STEP);
        let steps_left = |group: usize| (Self::GROUPS - group) * steps / Self::GROUPS;
        let start = |group: usize| len.saturating_sub(steps_left(group) * PREFETCH_STEP);
        prefetch_after::<EIGHT>(match N {
            1 => &block.bytes[start(group)..start(group + 1)],
            _ => &block.bytes[group * (len / Self::GROUPS)..][..len / Self::GROUPS],
        });
        let xs = (xs, group / halves);
        accumulate(block.s, [Packed::<S, F>::new(block, group)], xs, group % halves, sums);
    }

    /// Adds some blocks of a panel, times up to `N` tokens, to that panel of their sums. `EIGHT`
    /// is for [`prefetch_after`].
    fn stream_panel<const N: usize, const EIGHT: bool>(
        s: S,
        (panel, blocks): (usize, &[u8]),
        xs: &[&[f32]],
        out: &mut [Sums],
    ) {
        s.vectorize(
            #[inline(always)]
            || {
                let (rows, mut sums) = (blocks_of::<N>(xs), [[s.zero()]; N]);
                let count = rows[0].len() / (Self::BLOCK_LEN / BLOCK);
                for (index, bytes) in (0..count).zip(blocks.chunks_exact(LANES * Self::BLOCK_BYTES))
                {
                    let (block, len) = (Block { s, bytes }, Self::BLOCK_LEN / BLOCK);
                    let mut parts = rows;
                    for part in &mut parts {
                        *part = &part[index * len..][..len];
                    }
                    // Several tokens hide the cost of a decoder whose offsets are not constants.
                    if const { N == 1 } {
                        unrolled!(|group| Self::GROUPS, {
                            Self::stream_group::<N, EIGHT>(block, group, &parts, &mut sums);
                        });
                    } else {
                        for group in 0..Self::GROUPS {
                            Self::stream_group::<N, EIGHT>(block, group, &parts, &mut sums);
                        }
                    }
                }
                for (token, [sum]) in sums.into_iter().enumerate() {
                    if let Some(out) = out.get_mut(token) {
                        out[panel] = (sum + s.load(&out[panel])).to_array();
                    }
                }
            },
        );
    }
}

impl<S: Simd, F: Format> Weights for Integer<S, F> {
    fn tiling(&self) -> Tiling {
        let encoding = Encoding::Bytes(Self::ROUNDING);
        // Decoding the weights twice costs more than unpacking them.
        let streamed = if S::WIDE { 8 } else { 4 };
        Tiling { encoding, chunk: CHUNK, tokens: tile_tokens::<S>(), streamed }
    }

    fn packed(&self) -> Option<&Panels> {
        if let Source::Packed(panels) = &self.source { Some(panels) } else { None }
    }

    fn stream(&self, strip: &Strip, xs: &[&[f32]], sums: &mut [Sums], scratch: &mut [Line]) {
        let encoding = Encoding::Bytes(Self::ROUNDING);
        let depth = xs[0].len() / encoding.words(BLOCK) * BLOCK;
        for panel in 0..strip.panels() {
            sums.iter_mut().for_each(|sums| sums[panel] = [0.0; LANES]);
            for start in (0..depth).step_by(CHUNK) {
                let ks = start..depth.min(start + CHUNK);
                let words = encoding.words(ks.start)..encoding.words(ks.end);
                let (blocks, mut token) = ((panel, self.panel(strip, panel, ks, scratch)), 0);
                while token < xs.len() {
                    let (most, kernel) = self.kernel_for(xs.len() - token);
                    let (tokens, mut parts) = (token..xs.len().min(token + most), [&[][..]; 8]);
                    for (part, x) in parts.iter_mut().zip(&xs[tokens.clone()]) {
                        *part = &x[words.clone()];
                    }
                    token = tokens.end;
                    kernel(self.s, blocks, &parts[..tokens.len()], &mut sums[tokens]);
                }
            }
        }
    }

    fn unpack(&self, strip: &Strip, ks: Range<usize>, chunk: &mut [Line]) {
        let s = self.s;
        let (chunk, stage) = chunk.split_at_mut(STAGE);
        let lines = ks.len() / (4 * F::STEPS) * Self::GROUP_LINES;
        for (panel, out) in chunk.chunks_exact_mut(lines).enumerate().take(strip.panels()) {
            let blocks =
                self.panel(strip, panel, ks.clone(), stage).chunks_exact(LANES * Self::BLOCK_BYTES);
            s.vectorize(
                #[inline(always)]
                || {
                    for (bytes, out) in
                        blocks.zip(out.chunks_exact_mut(Self::GROUPS * Self::GROUP_LINES))
                    {
                        let block = Block { s, bytes };
                        for (group, out) in out.chunks_exact_mut(Self::GROUP_LINES).enumerate() {
                            let group = Packed::<S, F>::new(block, group);
                            for (step, out) in out[..F::STEPS].iter_mut().enumerate() {
                                out.0 = group.codes(step).as_floats().to_array();
                            }
                            out[F::STEPS].0 = group.scale().to_array();
                            if F::HAS_MINIMUM {
                                out[F::STEPS + 1].0 = group.minimum().to_array();
                            }
                        }
                    }
                },
            );
        }
    }

    fn tile(&self, tile: Tile) {
        // Formats that unpack alike share a microkernel.
        match const { (F::STEPS, Packed::<S, F>::FULL, F::HAS_MINIMUM) } {
            (4, _, false) => dots::multiply::<S, true, false, false>(self.s, tile),
            (4, _, true) => dots::multiply::<S, true, false, true>(self.s, tile),
            (_, true, _) => dots::multiply::<S, false, true, false>(self.s, tile),
            (_, false, false) => dots::multiply::<S, false, false, false>(self.s, tile),
            (_, false, true) => dots::multiply::<S, false, false, true>(self.s, tile),
        }
    }
}
