//! A token's rotary angles, which are computed once, in `f64`, and serve all its heads.

use opdock_sdk::ops::RopePairs;
use opdock_sdk::{Node, Op, Tensor};

use crate::program::Program;
use crate::scratch::Scratch;
use crate::simd::functions::{flip_sign, sin_cos, widen};
use crate::simd::{Floats, LANES, Simd};
use crate::view::View;

/// A `rope` node, but for the values that it turns.
#[derive(Clone, Copy, PartialEq)]
pub struct Rotation<'a> {
    pub positions: &'a Tensor,
    pub factors: Option<&'a Tensor>,
    base: f32,
    freq_scale: f32,
    pairs: RopePairs,
    dims: usize,
}

impl<'a> Rotation<'a> {
    /// What a node turns, and how, if it is a `rope` or a `rope_back`.
    pub fn of(node: &'a Node) -> Option<(&'a Tensor, Self)> {
        let op = node.op().ok()?;
        let direction = if matches!(op, Op::RopeBack { .. }) { -1.0 } else { 1.0 };
        let (Op::Rope { x, positions, factors, base, pairs, dims, freq_scale }
        | Op::RopeBack { grad: x, positions, factors, base, pairs, dims, freq_scale }) = op
        else {
            return None;
        };
        let (dims, freq_scale) = (dims.unwrap_or(x.row_len()), direction * freq_scale);
        Some((x, Self { positions, factors, base, freq_scale, pairs, dims }))
    }
}

/// A [`Rotation`] as a kernel keeps it.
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

impl Rope {
    pub fn new(rotation: Rotation, program: &Program) -> Self {
        let Rotation { positions, factors, base, freq_scale, pairs, dims } = rotation;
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

    fn table_vectors(&self) -> usize {
        2 * (self.dims / 2).div_ceil(LANES)
    }

    /// The scratch that its [`Angles`] take.
    pub fn scratch(&self) -> usize {
        2 * Scratch::bytes::<[f32; LANES]>(self.table_vectors())
    }
}

/// One token's sines and cosines: one for each pair of halves, or for each adjacent value.
pub struct Angles<'a> {
    rope: &'a Rope,
    sines: &'a mut [[f32; LANES]],
    cosines: &'a mut [[f32; LANES]],
}

impl<'a> Angles<'a> {
    /// Room for the angles.
    pub fn new<'s: 'a>(rope: &'a Rope, scratch: &mut Scratch<'s>) -> Self {
        let vectors = rope.table_vectors();
        Self { rope, sines: scratch.take(vectors), cosines: scratch.take(vectors) }
    }

    /// Computes a token's angles.
    #[inline(always)]
    pub fn aim<S: Simd>(&mut self, s: S, token: usize) {
        let rope = self.rope;
        let (pairs, mut reach) = (rope.dims / 2, rope.positions.row(0).int(token) as f64);
        for vector in 0..pairs.div_ceil(LANES) {
            let mut radians = rope.frequencies;
            for angle in &mut radians {
                *angle *= reach;
            }
            if let Some(factors) = &rope.factors {
                let (first, mut divisors) = (vector * LANES, [1.0; LANES]);
                factors.row(0).read(s, first, &mut divisors[..LANES.min(pairs - first)]);
                for (angle, divisor) in radians.iter_mut().zip(widen(s.load(&divisors))) {
                    *angle /= divisor;
                }
            }
            let (sines, cosines) = sin_cos(s, radians);
            for (table, values) in [(&mut *self.sines, sines), (&mut *self.cosines, cosines)] {
                let values = values.to_array();
                if rope.pairs == RopePairs::Halves {
                    table[vector] = values;
                } else {
                    let doubled = table[2 * vector..][..2].as_flattened_mut();
                    for (pair, value) in doubled.as_chunks_mut().0.iter_mut().zip(values) {
                        *pair = [value; 2];
                    }
                }
            }
            reach *= rope.decay;
        }
    }

    /// Turns one head.
    #[inline(always)]
    pub fn rotate<S: Simd>(&self, s: S, x: &[f32], out: &mut [f32]) {
        let rope = self.rope;
        let ((x, passed), (out, rest)) = (x.split_at(rope.dims), out.split_at_mut(rope.dims));
        let table = self.sines.iter().zip(&*self.cosines);
        if rope.pairs == RopePairs::Halves {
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
