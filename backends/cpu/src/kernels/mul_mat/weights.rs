//! What the product's driver asks of a weight matrix, however it is stored.
//!
//! ```text
//!                  k, in chunks                    A strip is unpacked one chunk at a time into
//!               ┌───────┬───────┬──                the thread's scratch, where it stays in cache
//!   a strip:    │ panel │       │                  while tiles of tokens stream past it. With
//!   64 rows     │ panel │       │      × tile of   only a few tokens there is nothing to reuse,
//!   of weights  │ panel │       │      6 tokens    so the weights stream straight from memory
//!               │ panel │       │                  into the multipliers instead.
//!               └───────┴───────┴──
//! ```

use std::ops::Range;

use super::quantize::{BLOCK, Quantized, Rounding};
use crate::grid::Grid;
use crate::scratch::Line;
use crate::simd::{Floats, LANES, Simd, prefetch_four, prefetch_near, prefetch_range};
use crate::view::View;

/// Panels in a strip.
pub const PANELS: usize = 4;
/// Rows in a strip.
pub const STRIP: usize = PANELS * LANES;
/// The most tokens in a tile of vector registers.
pub const TILE: usize = 6;
/// The most tokens in any tile, or in one pass over streamed weights.
pub const MOST_TOKENS: usize = 16;
/// Cache lines that hold any unpacked chunk, with room to stage its source.
pub const CHUNK_LINES: usize = 4096;

/// One token's results for a strip.
pub type Sums = [[f32; LANES]; PANELS];

/// The form in which a matrix wants a row of activations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    Floats,
    Bytes(Rounding),
    /// bf16, padded with zeros to whole lines.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    Pairs,
}

impl Encoding {
    /// The 32-bit words that `values` take.
    #[inline]
    pub fn words(self, values: usize) -> usize {
        match self {
            Self::Floats => values,
            Self::Bytes(_) => values / BLOCK * (size_of::<Quantized>() / 4),
            Self::Pairs => values.next_multiple_of(2 * LANES) / 2,
        }
    }
}

/// Up to [`STRIP`] rows of one batch, from the start of a panel.
#[derive(Clone)]
pub struct Strip {
    pub batch: usize,
    pub rows: Range<usize>,
}

impl Strip {
    #[inline]
    pub fn panels(&self) -> usize {
        self.rows.len().div_ceil(LANES)
    }

    /// The rows of one panel.
    pub fn panel_rows(&self, panel: usize) -> Range<usize> {
        let start = self.rows.start + panel * LANES;
        start..self.rows.end.min(start + LANES)
    }

    /// The rows of one panel, counted through all the outer axes of `weights[…,M,K]`.
    pub fn flat_rows(&self, weights: &View, panel: usize) -> Range<usize> {
        let (first, rows) =
            (self.batch * weights.shape[weights.rank() - 2], self.panel_rows(panel));
        first + rows.start..first + rows.end
    }
}

/// How a matrix wants to be driven.
#[derive(Clone, Copy)]
pub struct Tiling {
    pub encoding: Encoding,
    /// Values along k in a chunk.
    pub chunk: usize,
    /// Tokens in a tile.
    pub tokens: usize,
    /// Up to this many tokens go through [`Weights::stream`]; more are worth unpacking for.
    pub streamed: usize,
}

/// Batches of `[M,K]` weights. Activations come as words in the tiling's [`Encoding`].
pub trait Weights: Send + Sync {
    fn tiling(&self) -> Tiling;

    /// The panels, if the weights are packed.
    fn packed(&self) -> Option<&Panels>;

    /// Multiplies a strip by a few tokens' whole rows.
    fn stream(&self, strip: &Strip, xs: &[&[f32]], sums: &mut [Sums], scratch: &mut [Line]);

    /// Unpacks one chunk of a strip.
    fn unpack(&self, strip: &Strip, ks: Range<usize>, chunk: &mut [Line]);

    /// Multiplies an unpacked chunk by a tile.
    fn tile(&self, tile: Tile);
}

/// The work of one call of a microkernel.
pub struct Tile<'a> {
    /// What lies past the unpacked weights is free to use.
    pub chunk: &'a mut [Line],
    pub panels: usize,
    /// The chunk's part of each token's row. The last tile may be short.
    pub xs: &'a [&'a [f32]],
    /// As many as a whole tile has may be written.
    pub sums: &'a mut [Sums; MOST_TOKENS],
    /// Whether the products are added to `sums`, or replace them.
    pub add: bool,
    /// Addresses to prefetch meanwhile, at an even pace.
    pub ahead: Range<usize>,
}

/// A packed tensor.
pub struct Panels {
    /// A panel to a row.
    pub bytes: Grid<u8>,
    pub per_batch: usize,
}

impl Panels {
    #[inline(always)]
    fn index(&self, strip: &Strip) -> usize {
        strip.batch * self.per_batch + strip.rows.start / LANES
    }

    /// One of a strip's panels.
    #[inline(always)]
    pub fn get<'a>(&self, strip: &Strip, panel: usize) -> &'a [u8] {
        self.bytes.part(self.index(strip) + panel, 0..self.bytes.len)
    }

    /// Where a strip lies.
    pub fn addresses(&self, strip: &Strip) -> Range<usize> {
        let start = self.bytes.place(self.index(strip), 0..0).addr();
        start..start + strip.panels() * self.bytes.len
    }
}

/// The bytes for which [`prefetch_after`] asks for four lines.
pub const PREFETCH_STEP: usize = 4 * size_of::<Line>();

/// Asks for the weights that follow `bytes`: from memory well ahead, and again just before their
/// use. Without the second, Zen 4 loses a quarter of its bandwidth.
///
/// Memory serves four streams a fifth faster than one. So the first request goes through each
/// aligned window as four quarters at once, early enough for the first quarter's end.
///
/// With `EIGHT`, steps take turns on the even and the odd eighths, and there is no second request;
/// see [`Simd::favours_eight_streams`].
#[inline(always)]
pub fn prefetch_after<const EIGHT: bool>(bytes: &[u8]) {
    const WINDOW: usize = 64 << 10;
    let streams = if EIGHT { 8 } else { 4 };
    let stream_len = WINDOW / streams;
    for step in bytes.chunks(PREFETCH_STEP) {
        let end = step.as_ptr_range().end.addr();
        // Short pieces share a request, which the one that crosses into a new step makes.
        if end % PREFETCH_STEP < step.len() {
            let far = end + WINDOW - stream_len + 2048;
            let turn = far / PREFETCH_STEP % (streams / 4);
            let first = far / WINDOW * WINDOW + turn * stream_len + far % WINDOW / streams;
            prefetch_four::<{ WINDOW / 4 }>(first);
        }
        if !EIGHT {
            prefetch_near::<512>(step);
        }
    }
}

/// Prefetches some addresses in even steps.
pub struct Pacer {
    left: Range<usize>,
    pace: usize,
}

impl Pacer {
    #[inline(always)]
    pub fn new(addresses: Range<usize>, steps: usize) -> Self {
        let pace = addresses.len().div_ceil(steps).next_multiple_of(size_of::<Line>());
        Self { left: addresses, pace }
    }

    #[inline(always)]
    pub fn step(&mut self) {
        if self.left.start < self.left.end {
            prefetch_range(self.left.start..self.left.start + self.pace);
            self.left.start += self.pace;
        }
    }
}

impl Tile<'_> {
    /// Moves a microkernel's registers, for the panels from `first` on, into the sums.
    #[inline(always)]
    pub fn keep<S: Simd, const P: usize, const N: usize>(
        &mut self,
        s: S,
        registers: &[[S::F; P]; N],
        first: usize,
    ) {
        assert!(first + P <= PANELS);
        for (registers, sums) in registers.iter().zip(&mut *self.sums) {
            for (panel, &sum) in registers.iter().enumerate() {
                let out = &mut sums[first + panel];
                *out = if self.add { sum + s.load(out) } else { sum }.to_array();
            }
        }
    }
}
