//! Quantised weights on the AMX tiles, with the same bits as a result of the vector microkernel.
//!
//! Each group has its own scales, so a tile of sums lasts for one instruction: a *unit*, which is
//! a group of one panel by 16 tokens. The vectors scale each unit while the tiles make later ones:
//!
//! ```text
//! turn n:   tiles multiply unit n    unit n − 2 goes to memory    vectors scale unit n − 3
//! ```

use std::ops::Range;

use bytemuck::{cast, cast_ref, cast_slice, cast_slice_mut};

use super::dots::{Group, Unpacked, scaled};
use super::integer::STAGE;
use super::quantize::{Quantized, Rounding};
use super::weights::{
    MOST_TOKENS as TOKENS, PANELS, Pacer, Panels, Strip, Sums, Tile, Tiling, Weights,
};
use crate::scratch::Line;
use crate::simd::{Amx, Avx512, Floats, Ints, LANES, Simd, Tiles};

/// Blocks of activations that pass all the panels while they are in the nearest cache.
const SPAN: usize = 16;
/// Units under way.
const RING: usize = 4;

/// Quantised weights of the AVX-512 level, in groups of 32, with another way to multiply a tile.
pub struct OnTiles {
    pub s: Avx512,
    pub amx: Amx,
    pub rounding: Rounding,
    pub weights: Box<dyn Weights>,
}

impl Weights for OnTiles {
    fn tiling(&self) -> Tiling {
        Tiling { tokens: TOKENS, ..self.weights.tiling() }
    }

    fn packed(&self) -> Option<&Panels> {
        self.weights.packed()
    }

    fn stream(&self, strip: &Strip, xs: &[&[f32]], sums: &mut [Sums], scratch: &mut [Line]) {
        self.weights.stream(strip, xs, sums, scratch);
    }

    /// The tiles multiply signed codes, so this takes their bias off.
    fn unpack(&self, strip: &Strip, ks: Range<usize>, chunk: &mut [Line]) {
        let (s, rounding) = (self.s, self.rounding);
        let groups = strip.panels() * ks.len() / (4 * rounding.steps());
        self.weights.unpack(strip, ks, chunk);
        if rounding.offset == 0 {
            return;
        }
        s.vectorize(
            #[inline(always)]
            || {
                // No byte carries, since a code less its bias is below 128.
                let to_128 = s.splat_int(cast([(128 - rounding.offset) as u8; 4]));
                let signs = s.splat_int(cast([0x80u8; 4]));
                for group in chunk.chunks_exact_mut(rounding.group_lines()).take(groups) {
                    for line in &mut group[..rounding.steps()] {
                        let codes = (s.load_words(cast_ref(line)) + to_128) ^ signs;
                        line.0 = codes.as_floats().to_array();
                    }
                }
            },
        );
    }

    fn tile(&self, tile: Tile) {
        if self.rounding.has_minimum { self.sized::<true>(tile) } else { self.sized::<false>(tile) }
    }
}

impl OnTiles {
    fn sized<const MINIMUM: bool>(&self, tile: Tile) {
        if 2 * tile.xs.len() > TOKENS {
            self.multiply::<MINIMUM, TOKENS>(tile);
        } else {
            self.multiply::<MINIMUM, { TOKENS / 2 }>(tile);
        }
    }

    fn multiply<const MINIMUM: bool, const N: usize>(&self, mut tile: Tile) {
        let s = self.s;
        s.vectorize(
            #[inline(always)]
            || {
                let rounding = Unpacked::<Avx512, false, false, MINIMUM>::ROUNDING;
                let group_lines = rounding.group_lines();
                let (chunk, stage) = tile.chunk.split_at_mut(STAGE);
                let (ring, stage) = stage.split_at_mut(RING * TOKENS);
                let groups = cast_slice::<_, Quantized>(tile.xs[0]).len();
                let (xs, panels) = (Spaced::new(tile.xs, N, stage), tile.panels);
                let chunk = &chunk[..panels * groups * group_lines];
                let mut units = Units::<MINIMUM>::new(self.amx, chunk, panels, xs, ring);
                let mut ahead = Pacer::new(tile.ahead.clone(), panels * groups);
                let mut totals = [[[s.zero(); 1]; N]; PANELS];
                for first in (0..groups).step_by(SPAN) {
                    for (panel, total) in totals.iter_mut().enumerate().take(panels) {
                        let mut sums = *total;
                        for group in first..groups.min(first + SPAN) {
                            ahead.step();
                            let lines = &chunk[(panel * groups + group) * group_lines..];
                            let lines = &lines[..group_lines];
                            let weights = Unpacked::<_, false, false, MINIMUM> { s, lines };
                            let factors = [weights.scale(), weights.minimum()];
                            let mut x = xs.first.cast::<Quantized>().wrapping_add(group);
                            for ([sum], dots) in sums.iter_mut().zip(units.next()) {
                                let dots = s.load_words(cast_ref(dots));
                                // SAFETY: each of the `N` rows has this block.
                                *sum = scaled(s, rounding, dots, factors, unsafe { &*x }, 0, *sum);
                                x = x.wrapping_byte_add(xs.pitch);
                            }
                        }
                        *total = sums;
                    }
                }
                for (panel, total) in totals.iter().enumerate().take(panels) {
                    tile.keep(s, total, panel);
                }
            },
        );
    }
}

/// Rows of activations at an even distance, as a tile is loaded from.
#[derive(Clone, Copy)]
pub struct Spaced {
    pub first: *const u8,
    /// Bytes from a row to the next.
    pub pitch: usize,
    pub rows: usize,
}

impl Spaced {
    /// `count` rows: these, and then the last again. They are copied to `stage` if they must be.
    pub fn new(rows: &[&[f32]], count: usize, stage: &mut [Line]) -> Self {
        let address = |row: usize| rows[row].as_ptr().expose_provenance();
        let (len, pitch) = (rows[0].len(), address(rows.len().min(2) - 1).wrapping_sub(address(0)));
        let is_in_place = |row: usize| {
            rows[row].len() == len
                && address(row) == address(0).wrapping_add(row.wrapping_mul(pitch))
        };
        if rows.len() == count && (0..count).all(is_in_place) {
            return Self {
                first: std::ptr::with_exposed_provenance(address(0)),
                pitch,
                rows: count,
            };
        }
        let lines = len.div_ceil(LANES) | 1;
        for (row, out) in stage[..count * lines].chunks_exact_mut(lines).enumerate() {
            cast_slice_mut(out)[..len].copy_from_slice(rows[row.min(rows.len() - 1)]);
        }
        Self { first: stage.as_ptr().cast(), pitch: lines * size_of::<Line>(), rows: count }
    }
}

/// Makes the units' integer sums: span by span, within that panel by panel, then group by group.
struct Units<'a, const MINIMUM: bool> {
    /// 0 to 3 hold sums, 4 and 5 activations, 6 and 7 weights.
    tiles: Tiles,
    chunk: &'a [Line],
    panels: usize,
    groups: usize,
    xs: Spaced,
    ring: &'a mut [[Line; TOKENS]; RING],
    turn: usize,
    /// The next unit to multiply.
    span: Range<usize>,
    panel: usize,
    group: usize,
}

impl<'a, const MINIMUM: bool> Units<'a, MINIMUM> {
    const ROUNDING: Rounding = Unpacked::<Avx512, false, false, MINIMUM>::ROUNDING;

    /// `xs` has a block for each of a panel's.
    #[inline(always)]
    fn new(amx: Amx, chunk: &'a [Line], panels: usize, xs: Spaced, ring: &'a mut [Line]) -> Self {
        let steps = Self::ROUNDING.steps();
        let (sums, x, w) = ((xs.rows, 64), (xs.rows, 4 * steps), (steps, 64));
        // SAFETY: the shapes are valid, and a thread multiplies one tile at a time.
        let tiles = unsafe { amx.tiles([sums, sums, sums, sums, x, x, w, w]) };
        let groups = chunk.len() / Self::ROUNDING.group_lines() / panels;
        let ring = ring.as_chunks_mut().0.first_chunk_mut().expect("room for the ring");
        let span = 0..groups.min(SPAN);
        let mut units =
            Self { tiles, chunk, panels, groups, xs, ring, turn: 0, span, panel: 0, group: 0 };
        for _ in 1..RING {
            units.next();
        }
        units
    }

    /// Takes a turn, and gives the oldest unit's sums, a token to a line.
    #[inline(always)]
    fn next(&mut self) -> &[Line; TOKENS] {
        match self.turn % RING {
            0 => self.take_turn::<0, 4, 6, 2>(),
            1 => self.take_turn::<1, 5, 7, 3>(),
            2 => self.take_turn::<2, 4, 6, 0>(),
            _ => self.take_turn::<3, 5, 7, 1>(),
        }
        self.group += 1;
        if self.group == self.span.end {
            self.panel += 1;
            if self.panel == self.panels {
                self.span = self.group..self.groups.min(self.group + SPAN);
                self.panel = 0;
            }
            self.group = self.span.start;
        }
        self.turn += 1;
        &self.ring[self.turn % RING]
    }

    #[inline(always)]
    fn take_turn<const SUMS: u8, const X: u8, const W: u8, const DONE: u8>(&mut self) {
        if self.group < self.groups {
            let x = self.xs.first.wrapping_add(self.group * size_of::<Quantized>());
            let line = (self.panel * self.groups + self.group) * Self::ROUNDING.group_lines();
            self.tiles.zero::<SUMS>();
            // SAFETY: the chunk has this group, and each row this block; both start with their
            // codes. The shapes are those of `new`.
            unsafe {
                self.tiles.load::<X>(x, self.xs.pitch);
                self.tiles.load::<W>(self.chunk.as_ptr().add(line).cast(), size_of::<Line>());
                self.tiles.dot_bytes::<SUMS, X, W>();
            }
        }
        let place = self.ring[usize::from(DONE)].as_mut_ptr().cast();
        // SAFETY: a place in the ring has a line for each row.
        unsafe { self.tiles.store::<DONE>(place, size_of::<Line>()) };
    }
}
