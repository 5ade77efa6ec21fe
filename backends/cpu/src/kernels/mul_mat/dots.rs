//! The 8-bit microkernel, for weights that are decoded on the way and for unpacked ones.
//!
//! A lane is a row of weights, so nothing is ever summed across lanes. One step multiplies four
//! codes of each of 16 rows by the same four activations, broadcast. After a group's steps, its
//! integer sum is scaled into a float one.
//!
//! An unpacked panel is, for each group, a line of codes for each step, a line of scales, and a
//! line of minimums if there are any.

use bytemuck::{cast_ref, cast_slice};

use super::quantize::{Quantized, Rounding};
use super::weights::{PANELS, Pacer, TILE, Tile};
use crate::scratch::Line;
use crate::simd::{ByteDot, Floats, Ints, Simd};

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
pub(super) use unrolled;

/// The weights of a panel that share their rows' scales.
pub trait Group<S: Simd>: Copy {
    /// What it needs of the activations.
    const ROUNDING: Rounding;
    /// Whether its codes need [`Ints::dot_full`].
    const FULL: bool;

    /// One step, as the level multiplies it.
    fn codes(self, step: usize) -> S::I;
    fn scale(self) -> S::F;
    fn minimum(self) -> S::F;
}

/// Adds the products of a group of each of `P` panels with a block of each of `N` tokens. Short
/// groups take one `half` of the block.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
pub fn accumulate<S: Simd, G: Group<S>, const P: usize, const N: usize>(
    s: S,
    groups: [G; P],
    (xs, block): (&[&[Quantized]; N], usize),
    half: usize,
    sums: &mut [[S::F; P]; N],
) {
    // Decoders of minimums may branch. If that came after the steps, the compiler would move their
    // products past it and leave the operands on the stack. Narrow levels lack the registers.
    let is_early = S::WIDE && P == 1 && N > 1 && G::ROUNDING.has_minimum;
    let early = if is_early { Some(factors_of(s, groups)) } else { None };
    let mut dots = [[s.splat_int(0); P]; N];
    for token in 0..N {
        dots[token] = [s.splat_int(xs[token][block].start(G::ROUNDING, half)); P];
    }
    unrolled!(|step| G::ROUNDING.steps(), {
        let mut codes = [s.splat_int(0); P];
        for panel in 0..P {
            codes[panel] = groups[panel].codes(step);
        }
        for token in 0..N {
            let values = s.splat_int(xs[token][block].codes[(4 * half + step) % 8]);
            for panel in 0..P {
                let (dot, codes) = (&mut dots[token][panel], codes[panel]);
                *dot = if G::FULL { dot.dot_full(codes, values) } else { dot.dot(codes, values) };
            }
        }
    });
    let factors = if let Some(factors) = early { factors } else { factors_of(s, groups) };
    for token in 0..N {
        for panel in 0..P {
            let dot = if G::FULL { dots[token][panel] } else { dots[token][panel].join_halves() };
            let (x, sum) = (&xs[token][block], &mut sums[token][panel]);
            *sum = scaled(s, G::ROUNDING, dot, factors[panel], x, half, *sum);
        }
    }
}

/// Each group's scale and minimum.
#[inline(always)]
fn factors_of<S: Simd, G: Group<S>, const P: usize>(s: S, groups: [G; P]) -> [[S::F; 2]; P] {
    let mut factors = [[s.zero(); 2]; P];
    for (factors, group) in factors.iter_mut().zip(groups) {
        *factors = [group.scale(), group.minimum()];
    }
    factors
}

/// `sum`, plus what a group's integer sums stand for.
#[inline(always)]
pub fn scaled<S: Simd>(
    s: S,
    rounding: Rounding,
    dot: S::I,
    [scale, minimum]: [S::F; 2],
    x: &Quantized,
    half: usize,
    sum: S::F,
) -> S::F {
    let sum = dot.to_floats().mul_add(scale * s.splat(x.scale), sum);
    if rounding.has_minimum { minimum.mul_add(s.splat(x.total(rounding, half)), sum) } else { sum }
}

/// The first `N` rows, each cut to the first one's length. If there are fewer, the last repeats.
#[inline(always)]
pub fn blocks_of<'a, const N: usize>(rows: &[&'a [f32]]) -> [&'a [Quantized]; N] {
    let (len, mut xs) = (cast_slice::<_, Quantized>(rows[0]).len(), [&[][..]; N]);
    for (token, x) in xs.iter_mut().enumerate() {
        *x = &cast_slice(rows[token.min(rows.len() - 1)])[..len];
    }
    xs
}

/// The lines of an unpacked group.
#[derive(Clone, Copy)]
pub struct Unpacked<'a, S, const SHORT: bool, const FULL: bool, const MINIMUM: bool> {
    pub s: S,
    pub lines: &'a [Line],
}

impl<S: Simd, const SHORT: bool, const FULL: bool, const MINIMUM: bool> Group<S>
    for Unpacked<'_, S, SHORT, FULL, MINIMUM>
{
    // Any offset but 0 means that starts are read.
    const ROUNDING: Rounding = Rounding { offset: 1, short_groups: SHORT, has_minimum: MINIMUM };
    const FULL: bool = FULL;

    #[inline(always)]
    fn codes(self, step: usize) -> S::I {
        self.s.load_words(cast_ref(&self.lines[step]))
    }

    #[inline(always)]
    fn scale(self) -> S::F {
        self.lines[Self::ROUNDING.steps()].floats(self.s)
    }

    #[inline(always)]
    fn minimum(self) -> S::F {
        self.lines[Self::ROUNDING.group_lines() - 1].floats(self.s)
    }
}

/// Tokens in a tile: as many as leave the integer sums in registers.
pub const fn tile_tokens<S: Simd>() -> usize {
    if matches!(S::DOT, ByteDot::Unsigned) { TILE } else { 4 }
}

/// Multiplies an unpacked chunk by a tile.
pub fn multiply<S: Simd, const SHORT: bool, const FULL: bool, const MINIMUM: bool>(
    s: S,
    tile: Tile,
) {
    s.vectorize(
        #[inline(always)]
        || {
            if S::WIDE {
                if 2 * tile.xs.len() > TILE {
                    in_registers::<S, SHORT, FULL, MINIMUM, 2, TILE>(s, tile);
                } else {
                    in_registers::<S, SHORT, FULL, MINIMUM, PANELS, { TILE / 2 }>(s, tile);
                }
            } else if const { tile_tokens::<S>() == TILE } {
                in_registers::<S, SHORT, FULL, MINIMUM, 1, TILE>(s, tile);
            } else {
                in_registers::<S, SHORT, FULL, MINIMUM, 1, 4>(s, tile);
            }
        },
    );
}

/// `P` panels by `N` tokens at a time.
#[inline(always)]
fn in_registers<
    S: Simd,
    const SHORT: bool,
    const FULL: bool,
    const MINIMUM: bool,
    const P: usize,
    const N: usize,
>(
    s: S,
    mut tile: Tile,
) {
    let rounding = Unpacked::<S, SHORT, FULL, MINIMUM>::ROUNDING;
    let (halves, group_lines) = (8 / rounding.steps(), rounding.group_lines());
    let xs = blocks_of::<N>(tile.xs);
    let (blocks, block_lines) = (xs[0].len(), halves * group_lines);
    let mut ahead = Pacer::new(tile.ahead.clone(), tile.panels.div_ceil(P) * blocks);
    for first in (0..tile.panels).step_by(P) {
        let lines = tile.chunk[first * blocks * block_lines..][..P * blocks * block_lines].as_ptr();
        let mut sums = [[s.zero(); P]; N];
        for block in 0..blocks {
            ahead.step();
            for half in 0..halves {
                let mut groups = [Unpacked::<S, SHORT, FULL, MINIMUM> { s, lines: &[] }; P];
                for (panel, group) in groups.iter_mut().enumerate() {
                    let start = (panel * blocks + block) * block_lines + half * group_lines;
                    // SAFETY: `lines` holds `block_lines` for each block of `P` panels.
                    group.lines =
                        unsafe { std::slice::from_raw_parts(lines.add(start), group_lines) };
                }
                accumulate(s, groups, (&xs, block), half, &mut sums);
            }
        }
        tile.keep(s, &sums, first);
    }
}
