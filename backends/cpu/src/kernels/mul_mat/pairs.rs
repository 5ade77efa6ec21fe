//! Products of packed bf16 weights and activations rounded to bf16, two values of k at a time.
//!
//! An unpacked panel is a line for each pair of values, with a row in each lane. Both the vectors
//! and the AMX tiles multiply that form.

use std::ops::Range;

use bytemuck::{cast_ref, cast_slice};

use super::amx::Spaced;
use super::weights::{
    CHUNK_LINES, Encoding, MOST_TOKENS, PANELS, Pacer, Panels, Strip, Sums, TILE, Tile, Tiling,
    Weights,
};
use crate::scratch::Line;
use crate::simd::{Amx, Avx512, Bf16, Floats, Ints, LANES, Simd};

/// Values along k in a chunk.
const CHUNK: usize = 1024;
/// Where a chunk's memory stages activations.
const STAGE: usize = PANELS * CHUNK / 2;
const _: () = assert!(STAGE + MOST_TOKENS * (CHUNK / 2 / LANES + 1) <= CHUNK_LINES);

/// Packed bf16 weights, for many tokens.
pub struct Pairs {
    pub s: Avx512,
    pub bf16: Bf16,
    pub amx: Option<Amx>,
    pub panels: Panels,
}

impl Weights for Pairs {
    fn tiling(&self) -> Tiling {
        let tokens = if self.amx.is_some() { MOST_TOKENS } else { TILE };
        Tiling { encoding: Encoding::Pairs, chunk: CHUNK, tokens, streamed: 0 }
    }

    fn packed(&self) -> Option<&Panels> {
        Some(&self.panels)
    }

    fn stream(&self, _: &Strip, _: &[&[f32]], _: &mut [Sums], _: &mut [Line]) {
        unreachable!("the tiling says that it does not stream")
    }

    fn unpack(&self, strip: &Strip, ks: Range<usize>, chunk: &mut [Line]) {
        let (s, lines) = (self.s, Encoding::Pairs.words(ks.len()));
        s.vectorize(
            #[inline(always)]
            || {
                for (panel, out) in chunk.chunks_exact_mut(lines).enumerate().take(strip.panels()) {
                    let values: &[[u8; 2 * LANES]] = cast_slice(self.panels.get(strip, panel));
                    let (pairs, odd) = values[ks.clone()].as_chunks();
                    let (out, padding) = out.split_at_mut(pairs.len());
                    for ([low, high], out) in pairs.iter().zip(out) {
                        out.0 = (s.load_u16(low) | (s.load_u16(high) << 16)).as_floats().to_array();
                    }
                    padding.fill(Line::default());
                    if let [last] = odd {
                        padding[0].0 = s.load_u16(last).as_floats().to_array();
                    }
                }
            },
        );
    }

    fn tile(&self, tile: Tile) {
        match self.amx {
            Some(amx) => on_tiles(amx, tile),
            None if 2 * tile.xs.len() > TILE => self.in_registers::<TILE>(tile),
            None => self.in_registers::<{ TILE / 2 }>(tile),
        }
    }
}

impl Pairs {
    /// A whole strip by `N` tokens. Panels that the strip lacks make sums that nothing reads.
    #[allow(clippy::needless_range_loop)]
    fn in_registers<const N: usize>(&self, mut tile: Tile) {
        let (s, words) = (self.s, tile.xs[0].len());
        self.bf16.vectorize(
            #[inline(always)]
            || {
                let (mut xs, mut panels) = ([&[][..]; N], [&[][..]; PANELS]);
                for token in 0..N {
                    xs[token] = &tile.xs[token.min(tile.xs.len() - 1)][..words];
                }
                for panel in 0..PANELS {
                    panels[panel] = &tile.chunk[panel * words..][..words];
                }
                Pacer::new(tile.ahead.clone(), 1).step();
                let mut sums = [[s.zero(); PANELS]; N];
                for word in 0..words {
                    let mut weights = [s.splat_int(0); PANELS];
                    for panel in 0..PANELS {
                        weights[panel] = s.load_words(cast_ref(&panels[panel][word]));
                    }
                    for token in 0..N {
                        let values = s.splat(xs[token][word]).to_bits();
                        for panel in 0..PANELS {
                            let sum = &mut sums[token][panel];
                            *sum = self.bf16.dot(*sum, weights[panel], values);
                        }
                    }
                }
                tile.keep(s, &sums, 0);
            },
        );
    }
}

/// Tiles 0 to 3 hold the panels' sums, 4 the activations, and 5 to 7 the weights in turn.
fn on_tiles(amx: Amx, tile: Tile) {
    const LINE: usize = size_of::<Line>();
    let (chunk, stage) = tile.chunk.split_at_mut(STAGE);
    let (words, xs) = (tile.xs[0].len(), Spaced::new(tile.xs, tile.xs.len(), stage));
    assert!(xs.rows <= MOST_TOKENS && words.is_multiple_of(LANES));
    let (lines, sums) = (chunk[..PANELS * words].as_ptr(), tile.sums.as_mut_ptr().cast::<u8>());
    let mut ahead = Pacer::new(tile.ahead, words / LANES);
    macro_rules! each_panel {
        (|$panel:ident, $w:ident| $body:block) => { each_panel!($panel, $w, $body, (0 5) (1 6) (2 7) (3 5)) };
        ($panel:ident, $w:ident, $body:block, $(($index:literal $tile:literal))*) => {$(
            if tile.panels > $index {
                const $panel: u8 = $index;
                const $w: u8 = $tile;
                $body
            }
        )*};
    }
    let (short, whole) = ((xs.rows, LINE), (LANES, LINE));
    // SAFETY: the shapes are valid and agree. The sums have a row for each token, the chunk has
    // `words` lines for each panel, and each row of `xs` has `words`, in whole lines.
    unsafe {
        let mut tiles = amx.tiles([short, short, short, short, short, whole, whole, whole]);
        if tile.add {
            each_panel!(|PANEL, _W| {
                tiles.load::<PANEL>(sums.add(usize::from(PANEL) * LINE), size_of::<Sums>());
            });
        }
        for word in (0..words).step_by(LANES) {
            ahead.step();
            tiles.load::<4>(xs.first.add(4 * word), xs.pitch);
            each_panel!(|PANEL, W| {
                tiles.load::<W>(lines.add(usize::from(PANEL) * words + word).cast(), LINE);
                tiles.dot_pairs::<PANEL, 4, W>();
            });
        }
        each_panel!(|PANEL, _W| {
            tiles.store::<PANEL>(sums.add(usize::from(PANEL) * LINE), size_of::<Sums>());
        });
    }
}
