//! `rope`. A token's angles are computed once, in `f64`, and serve all its heads.

use opdock_sdk::ops::RopePairs;
use opdock_sdk::{Refusal, Tensor};

use super::Kernel;
use super::tiles::Tiles;
use crate::pool::{BadIndex, Tasks};
use crate::program::Program;
use crate::scratch::Scratch;
use crate::simd::functions::{flip_sign, sin_cos, widen};
use crate::simd::{Floats, LANES, Simd};
use crate::view::View;

/// A `rope` node, but for the values that it turns.
pub struct Rope {
    positions: View,
    factors: Option<View>,
    pairs: RopePairs,
    dims: usize,
    /// Radians for each position, for the first vector of pairs.
    frequencies: [f64; LANES],
    /// What takes a vector of frequencies to the next.
    decay: f64,
}

/// One token's sines and cosines: one for each pair of halves, or for each adjacent value.
pub struct Angles<'a> {
    sines: &'a mut [[f32; LANES]],
    cosines: &'a mut [[f32; LANES]],
}

impl Rope {
    /// `dims` is how many values of a head turn.
    pub fn new(
        (positions, factors): (&Tensor, Option<&Tensor>),
        (base, freq_scale): (f32, f32),
        pairs: RopePairs,
        dims: usize,
        program: &Program,
    ) -> Self {
        let frequency = |pair: usize| f64::from(base).powf(-2.0 * pair as f64 / dims as f64);
        Self {
            positions: program.view(positions),
            factors: factors.map(|factors| program.view(factors)),
            pairs,
            dims,
            frequencies: std::array::from_fn(|pair| f64::from(freq_scale) * frequency(pair)),
            decay: frequency(LANES),
        }
    }

    /// Adds the step.
    pub fn select(self, x: &Tensor, out: &Tensor, program: &mut Program) -> Result<(), Refusal> {
        let tiles = Tiles::whole_rows(x.shape[0], x.shape[1] * x.shape[2]);
        program.push(Rotate { rope: self, x: program.view(x), out: program.view(out), tiles });
        Ok(())
    }

    fn table_vectors(&self) -> usize {
        2 * (self.dims / 2).div_ceil(LANES)
    }

    /// The scratch that [`Rope::angles`] takes.
    pub fn scratch(&self) -> usize {
        2 * Scratch::bytes::<[f32; LANES]>(self.table_vectors())
    }

    /// Room for a token's angles.
    pub fn angles<'a>(&self, scratch: &mut Scratch<'a>) -> Angles<'a> {
        let vectors = self.table_vectors();
        Angles { sines: scratch.take(vectors), cosines: scratch.take(vectors) }
    }

    /// Computes a token's angles.
    #[inline(always)]
    pub fn aim<S: Simd>(&self, s: S, token: usize, angles: &mut Angles) {
        let (pairs, mut reach) = (self.dims / 2, self.positions.row(0).int(token) as f64);
        for vector in 0..pairs.div_ceil(LANES) {
            let mut radians = self.frequencies;
            for angle in &mut radians {
                *angle *= reach;
            }
            if let Some(factors) = &self.factors {
                let (first, mut divisors) = (vector * LANES, [1.0; LANES]);
                factors.row(0).read(s, first, &mut divisors[..LANES.min(pairs - first)]);
                for (angle, divisor) in radians.iter_mut().zip(widen(s.load(&divisors))) {
                    *angle /= divisor;
                }
            }
            let (sines, cosines) = sin_cos(s, radians);
            for (table, values) in [(&mut *angles.sines, sines), (&mut *angles.cosines, cosines)] {
                let values = values.to_array();
                if self.pairs == RopePairs::Halves {
                    table[vector] = values;
                } else {
                    let doubled = table[2 * vector..][..2].as_flattened_mut();
                    for (pair, value) in doubled.as_chunks_mut().0.iter_mut().zip(values) {
                        *pair = [value; 2];
                    }
                }
            }
            reach *= self.decay;
        }
    }

    /// Turns one head.
    #[inline(always)]
    pub fn rotate<S: Simd>(&self, s: S, angles: &Angles, x: &[f32], out: &mut [f32]) {
        let ((x, passed), (out, rest)) = (x.split_at(self.dims), out.split_at_mut(self.dims));
        let table = angles.sines.iter().zip(&*angles.cosines);
        if self.pairs == RopePairs::Halves {
            let ((a, b), (out_a, out_b)) = (x.split_at(x.len() / 2), out.split_at_mut(x.len() / 2));
            for (at, (sine, cosine)) in (0..a.len()).step_by(LANES).zip(table) {
                let (a, b) = (s.load(&a[at..]), s.load(&b[at..]));
                let (sine, cosine) = (s.load(sine), s.load(cosine));
                s.store(a.mul_add(cosine, s.zero() - b * sine), &mut out_a[at..]);
                s.store(b.mul_add(cosine, a * sine), &mut out_b[at..]);
            }
        } else {
            let signs = s.load([[-0.0, 0.0]; LANES / 2].as_flattened());
            for (at, (sine, cosine)) in (0..x.len()).step_by(LANES).zip(table) {
                let values = s.load(&x[at..]);
                let crossed = flip_sign(s, values.swap_pairs() * s.load(sine), signs);
                s.store(values.mul_add(s.load(cosine), crossed), &mut out[at..]);
            }
        }
        if !rest.is_empty() {
            rest.copy_from_slice(passed);
        }
    }
}

struct Rotate {
    rope: Rope,
    x: View,
    out: View,
    /// Each row is a token.
    tiles: Tiles,
}

// SAFETY: a task writes its own tokens of `out`, which overlaps no input.
unsafe impl Kernel for Rotate {
    fn tasks(&self) -> usize {
        self.tiles.count()
    }

    fn scratch(&self) -> usize {
        self.rope.scratch() + 2 * Scratch::bytes::<f32>(self.x.row_len())
    }

    #[inline(always)]
    fn run<S: Simd>(&self, s: S, tasks: &mut Tasks, mut scratch: Scratch) -> Result<(), BadIndex> {
        let (mut angles, width) = (self.rope.angles(&mut scratch), self.x.row_len());
        let (input, output) = (scratch.take(width), scratch.take(width));
        for token in self.tiles.rows(tasks) {
            self.rope.aim(s, token, &mut angles);
            for head in 0..self.x.shape[1] {
                let values = self.x.row_at([token, head]).all_floats(s, input);
                self.out.row_at([token, head]).produce(
                    s,
                    output,
                    #[inline(always)]
                    |out| self.rope.rotate(s, &angles, values, out),
                );
            }
        }
        Ok(())
    }
}
