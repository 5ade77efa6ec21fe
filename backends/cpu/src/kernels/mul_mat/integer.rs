//! Products of quantised weights and 8-bit activations, for every [`Format`].
//!
//! A lane is a row of weights, so nothing is ever summed across lanes. One step multiplies four
//! codes of each of 16 rows by the same four activations, broadcast. After a group's steps, its
//! integer sum is scaled into a float one.
//!
//! An unpacked panel is, for each group, a line of codes for each step, a line of scales, and a
//! line of minimums if there are any.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{cast, cast_ref, cast_slice, cast_slice_mut};

use super::formats::{Block, Format};
use super::panel::pack_panel;
use super::quantize::{BLOCK, Quantized, Rounding};
use super::weights::{
    CHUNK_LINES, Encoding, PANELS, Panels, Strip, Sums, TILE, Tile, Tiling, Weights, prefetch_after,
};
use crate::scratch::Line;
use crate::simd::{ByteDot, Floats, Ints, LANES, Simd, prefetch_range};
use crate::view::View;

/// Values along k in a chunk: a multiple of every block's length.
const CHUNK: usize = 2048;
/// The most lines in an unpacked panel: two groups of four steps, with minimums.
const PANEL_LINES: usize = CHUNK / BLOCK * 12;
/// Where a chunk's memory stages a panel of plain weights.
const STAGE: usize = PANELS * PANEL_LINES;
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

/// The bias that makes signed codes unsigned, where the level needs that.
const fn full_offset<S: Simd>() -> i32 {
    if matches!(S::DOT, ByteDot::Unsigned) { 128 } else { 0 }
}

/// Tokens in a tile: as many as leave the integer sums in registers.
const fn tile_tokens<S: Simd>() -> usize {
    if matches!(S::DOT, ByteDot::Unsigned) { TILE } else { 4 }
}

impl<S: Simd, F: Format> Integer<S, F> {
    const ROUNDING: Rounding = Rounding {
        offset: if F::FULL { full_offset::<S>() } else { F::OFFSET },
        short_groups: F::STEPS == 4,
        has_minimum: F::HAS_MINIMUM,
    };
    const BLOCK_LEN: usize = F::DTYPE.block_len();
    const BLOCK_BYTES: usize = F::DTYPE.block_bytes();
    const GROUPS: usize = Self::BLOCK_LEN / (4 * F::STEPS);
    const GROUP_LINES: usize = F::STEPS + 1 + F::HAS_MINIMUM as usize;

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

    /// One step, as the level multiplies it.
    #[inline(always)]
    fn codes(block: Block<S>, group: usize, step: usize) -> S::I {
        let codes = F::codes(block, group, step);
        if F::FULL && full_offset::<S>() != 0 {
            codes ^ block.s.splat_int(cast([0x80u8; 4]))
        } else {
            codes
        }
    }

    /// A group's codes times one `half` (or, for a long group, all) of a block of activations.
    #[inline(always)]
    fn dot(block: Block<S>, group: usize, x: &Quantized, half: usize) -> S::F {
        let mut dot = block.s.splat_int(x.start(Self::ROUNDING, half));
        unrolled!(|step| F::STEPS, {
            let values = block.s.splat_int(x.codes[(half * F::STEPS + step) % 8]);
            dot = multiply::<S>(F::FULL, dot, Self::codes(block, group, step), values);
        });
        finish::<S>(F::FULL, dot)
    }

    /// A panel times one token.
    #[inline(always)]
    fn stream_panel(s: S, panel: &[u8], x: &[Quantized]) -> S::F {
        let (mut sum, mut minimums) = (s.zero(), s.zero());
        let per_block = 8 / F::STEPS;
        let blocks = panel.chunks_exact(LANES * Self::BLOCK_BYTES);
        for (bytes, x) in blocks.zip(x.chunks_exact(Self::BLOCK_LEN / BLOCK)) {
            let (block, share) = (Block { s, bytes }, bytes.len() / Self::GROUPS);
            unrolled!(|group| Self::GROUPS, {
                prefetch_after(&bytes[group * share..][..share]);
                let (x, half) = (&x[group / per_block], group % per_block);
                let scale = F::scale(block, group) * s.splat(x.scale);
                sum = Self::dot(block, group, x, half).mul_add(scale, sum);
                if F::HAS_MINIMUM {
                    let total = s.splat(x.total(Self::ROUNDING, half));
                    minimums = F::minimum(block, group).mul_add(total, minimums);
                }
            });
        }
        sum + minimums
    }
}

/// Repeats `body` up to sixteen times, unrolled so that a decoder's offsets and shifts are
/// constants. The portable level keeps the loop, which compiles much faster.
macro_rules! unrolled {
    (|$group:ident| $count:expr, $body:block) => {
        if S::IS_PORTABLE {
            for $group in 0..$count $body
        } else {
            unrolled!($group, $count, $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
        }
    };
    ($group:ident, $count:expr, $body:block, $($index:literal)*) => {$(
        if const { ($index + 1) <= $count } {
            let $group: usize = $index;
            $body
        }
    )*};
}
use unrolled;

#[inline(always)]
fn multiply<S: Simd>(full: bool, dot: S::I, codes: S::I, values: S::I) -> S::I {
    if full { dot.dot_full(codes, values) } else { dot.dot(codes, values) }
}

#[inline(always)]
fn finish<S: Simd>(full: bool, dot: S::I) -> S::F {
    if full { dot } else { dot.join_halves() }.to_floats()
}

impl<S: Simd, F: Format> Weights for Integer<S, F> {
    fn tiling(&self) -> Tiling {
        let encoding = Encoding::Bytes(Self::ROUNDING);
        Tiling { encoding, chunk: CHUNK, tokens: tile_tokens::<S>(), streams: true }
    }

    fn packed(&self) -> Option<&Panels> {
        if let Source::Packed(panels) = &self.source { Some(panels) } else { None }
    }

    fn stream(&self, strip: &Strip, x: &[f32], sums: &mut Sums, scratch: &mut [Line]) {
        let s = self.s;
        s.vectorize(
            #[inline(always)]
            || {
                for (panel, out) in sums.iter_mut().enumerate().take(strip.panels()) {
                    let mut sum = s.zero();
                    for (index, x) in
                        cast_slice::<_, Quantized>(x).chunks(CHUNK / BLOCK).enumerate()
                    {
                        let ks = index * CHUNK..index * CHUNK + x.len() * BLOCK;
                        sum = sum + Self::stream_panel(s, self.panel(strip, panel, ks, scratch), x);
                    }
                    *out = sum.to_array();
                }
            },
        );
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
                            for (step, out) in out[..F::STEPS].iter_mut().enumerate() {
                                *out = cast(Self::codes(block, group, step).as_floats().to_array());
                            }
                            out[F::STEPS] = cast(F::scale(block, group).to_array());
                            if F::HAS_MINIMUM {
                                out[F::STEPS + 1] = cast(F::minimum(block, group).to_array());
                            }
                        }
                    }
                },
            );
        }
    }

    fn tile(&self, tile: Tile) {
        // Formats that unpack alike share a microkernel.
        match const { (F::STEPS, F::FULL && !matches!(S::DOT, ByteDot::Unsigned), F::HAS_MINIMUM) }
        {
            (4, _, false) => tile.run::<S, 4, false, false>(self.s),
            (4, _, true) => tile.run::<S, 4, false, true>(self.s),
            (_, true, _) => tile.run::<S, 8, true, false>(self.s),
            (_, false, false) => tile.run::<S, 8, false, false>(self.s),
            (_, false, true) => tile.run::<S, 8, false, true>(self.s),
        }
    }
}

impl Tile<'_> {
    fn run<S: Simd, const STEPS: usize, const FULL: bool, const MINIMUM: bool>(self, s: S) {
        s.vectorize(
            #[inline(always)]
            || {
                if S::WIDE {
                    if 2 * self.tokens > TILE {
                        self.registers::<S, STEPS, FULL, MINIMUM, 2, TILE>(s);
                    } else {
                        self.registers::<S, STEPS, FULL, MINIMUM, PANELS, { TILE / 2 }>(s);
                    }
                } else if const { tile_tokens::<S>() == TILE } {
                    self.registers::<S, STEPS, FULL, MINIMUM, 1, TILE>(s);
                } else {
                    self.registers::<S, STEPS, FULL, MINIMUM, 1, 4>(s);
                }
            },
        );
    }

    /// The microkernel: `P` panels by `N` tokens at a time.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    fn registers<
        S: Simd,
        const STEPS: usize,
        const FULL: bool,
        const MINIMUM: bool,
        const P: usize,
        const N: usize,
    >(
        mut self,
        s: S,
    ) {
        // Any offset but 0 means that starts are read.
        let rounding = Rounding { offset: 1, short_groups: STEPS == 4, has_minimum: MINIMUM };
        let group_lines = STEPS + 1 + usize::from(MINIMUM);
        let block_lines = 8 / STEPS * group_lines;
        let blocks = cast_slice::<_, Quantized>(self.xs[0]).len();
        let mut xs: [&[Quantized]; N] = [&[]; N];
        for token in 0..N {
            xs[token] = &cast_slice(self.xs[token])[..blocks];
        }
        let Range { start: mut ahead, end } = self.ahead;
        let pace = (end - ahead)
            .div_ceil(self.panels.div_ceil(P) * blocks)
            .next_multiple_of(size_of::<Line>());
        for first in (0..self.panels).step_by(P) {
            let lines =
                self.chunk[first * blocks * block_lines..][..P * blocks * block_lines].as_ptr();
            let mut sums = [[s.zero(); P]; N];
            for block in 0..blocks {
                if ahead < end {
                    prefetch_range(ahead..ahead + pace);
                    ahead += pace;
                }
                for half in 0..8 / STEPS {
                    let mut groups: [&[Line]; P] = [&[]; P];
                    for panel in 0..P {
                        let start = (panel * blocks + block) * block_lines + half * group_lines;
                        // SAFETY: `lines` holds `block_lines` for each block of `P` panels.
                        groups[panel] =
                            unsafe { std::slice::from_raw_parts(lines.add(start), group_lines) };
                    }
                    let mut dots = [[s.splat_int(0); P]; N];
                    for token in 0..N {
                        dots[token] = [s.splat_int(xs[token][block].start(rounding, half)); P];
                    }
                    for step in 0..STEPS {
                        for token in 0..N {
                            let values = s.splat_int(xs[token][block].codes[half * STEPS + step]);
                            for panel in 0..P {
                                let codes = s.load_words(cast_ref(&groups[panel][step]));
                                dots[token][panel] =
                                    multiply::<S>(FULL, dots[token][panel], codes, values);
                            }
                        }
                    }
                    for token in 0..N {
                        let x = &xs[token][block];
                        for panel in 0..P {
                            let (group, sum) = (groups[panel], &mut sums[token][panel]);
                            let scale = group[STEPS].floats(s) * s.splat(x.scale);
                            *sum = finish::<S>(FULL, dots[token][panel]).mul_add(scale, *sum);
                            if MINIMUM {
                                *sum = group[STEPS + 1]
                                    .floats(s)
                                    .mul_add(s.splat(x.total(rounding, half)), *sum);
                            }
                        }
                    }
                }
            }
            self.keep(s, &sums, first);
        }
    }
}
