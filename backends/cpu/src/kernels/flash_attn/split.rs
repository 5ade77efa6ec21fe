//! Attention for a few queries: the keys are split among tasks, and a second step merges them.
//!
//! The cuts depend only on a token's range, so the result does not depend on the threads. A task
//! takes each block of keys through all its key heads in turn, because a model's cache keeps a
//! key's heads side by side. An `f16` cache is read in place, once for up to four query heads.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use opdock_sdk::{DType, TensorType};

use super::{Attention, Cache, NO_MAXIMUM};
use crate::kernels::Kernel;
use crate::pool::{BadIndex, Tasks};
use crate::program::Program;
use crate::scratch::{Line, Scratch};
use crate::simd::math::exp_weight;
use crate::simd::{Element, Floats, LANES, Simd, prefetch};
use crate::view::View;

/// Keys in a block.
const KEYS: usize = 4 * LANES;
/// The most parts that a token's keys are cut into.
const PARTS: usize = 16;
/// The most query heads that share a pass over a block.
const HEADS: usize = 4;

/// Adds the two steps.
pub(super) fn push(attention: Attention, program: &mut Program) {
    let heads = attention.groups * attention.heads_per_group;
    let shape = [attention.tokens, PARTS, heads, (1 + attention.v.vectors()) * LANES];
    let partials = program.temporary(TensorType::new(DType::F32, shape));
    let wanted = if program.target.threads > 4 { program.target.threads } else { 1 };
    let groups_per_task = attention.groups.div_ceil(wanted.div_ceil(2));
    program.push(Split {
        attention: attention.clone(),
        partials: partials.clone(),
        groups_per_task,
    });
    program.push(Merge {
        heads_per_task: (1024 / attention.v.width.max(1)).max(1),
        attention,
        partials,
    });
}

/// The keys of each part, in whole blocks.
fn part_len(keys: &Range<usize>) -> usize {
    keys.len().div_ceil(PARTS).max(1).next_multiple_of(KEYS)
}

/// The first step.
struct Split {
    attention: Attention,
    /// `[T, PARTS, H]` rows: a line that starts with the largest score and the sum of the
    /// weights, then the weighted values.
    partials: View,
    groups_per_task: usize,
}

/// The keys of a block that the mask leaves.
struct Visible {
    /// From the first of them to the last.
    span: Range<usize>,
    /// Bit `i` is set if the block's key `i` is visible.
    bits: u64,
    block_start: usize,
    count: usize,
    /// One for each visible key, then −∞.
    biases: [f32; KEYS],
}

/// The visible keys' rows of K or of V: whole vectors of `E`.
struct Rows<E> {
    first: *const E,
    /// Bytes from a row to the next.
    stride: usize,
    count: usize,
    vectors: usize,
    /// Bytes from a row to one that the next block will want.
    ahead: usize,
}

/// Scores, and then weights.
type Weights = [[f32; KEYS]; HEADS];

impl Split {
    fn group_sets(&self) -> usize {
        self.attention.groups.div_ceil(self.groups_per_task)
    }

    /// The lines of a task's queries, of a staged block, and of products not yet summed.
    fn lines(&self) -> [usize; 3] {
        let Attention { k, v, heads_per_group, .. } = &self.attention;
        let queries = self.groups_per_task * heads_per_group * k.vectors();
        [queries, KEYS * (k.vectors() + v.vectors()), KEYS * HEADS]
    }

    fn visible(&self, token: usize, keys: Range<usize>) -> Visible {
        let (mut biases, mut bits, mut count) = ([f32::NEG_INFINITY; KEYS], 0u64, 0);
        if let Some(mask) = &self.attention.mask {
            let mask = mask.row(token);
            for (index, key) in keys.clone().enumerate() {
                biases[count] = mask.float(key);
                bits |= u64::from(biases[count] != f32::NEG_INFINITY) << index;
                count = bits.count_ones() as usize;
            }
        } else {
            (bits, count) = (u64::MAX >> (KEYS - keys.len()), keys.len());
            biases[..count].fill(0.0);
        }
        let span = keys.start + bits.trailing_zeros() as usize
            ..keys.start + KEYS - bits.leading_zeros() as usize;
        Visible { span, bits, block_start: keys.start, count, biases }
    }

    fn attend<S: Simd>(
        &self,
        s: S,
        task: usize,
        [queries, stage, unreduced]: &mut [&mut [Line]; 3],
    ) -> Result<(), BadIndex> {
        let attention = &self.attention;
        let (part, set, token) =
            (task % PARTS, task / PARTS % self.group_sets(), task / PARTS / self.group_sets());
        let keys = attention.keys(token)?;
        let first_key = keys.start + part * part_len(&keys);
        let keys = first_key..keys.end.min(first_key + part_len(&keys));
        if keys.is_empty() {
            return Ok(());
        }
        let groups =
            set * self.groups_per_task..attention.groups.min((set + 1) * self.groups_per_task);
        let (per_group, vectors) = (attention.heads_per_group, attention.k.vectors());
        let partial = |head| {
            // SAFETY: the rows of this token, part and set of groups are this task's.
            let row = unsafe { self.partials.row_at([token, part, head]).as_mut_slice::<Line>() };
            row.expect("temporaries are dense")
        };
        for (index, head) in (groups.start * per_group..groups.end * per_group).enumerate() {
            let query = &mut queries[index * vectors..][..vectors];
            query.fill(Line::default());
            attention.q.row_at([head, token]).read(
                s,
                0,
                &mut cast_slice_mut(query)[..attention.k.width],
            );
            let partial = partial(head);
            partial.fill(Line::default());
            partial[0].0[0] = NO_MAXIMUM;
        }
        let (key_stage, value_stage) = stage.split_at_mut(KEYS * vectors);
        for start in keys.clone().step_by(KEYS) {
            let visible = self.visible(token, start..keys.end.min(start + KEYS));
            for group in groups.clone().filter(|_| visible.count > 0) {
                let k = attention.k.rows(s, group, &visible, key_stage);
                let v = attention.v.rows(s, group, &visible, value_stage);
                for first in (0..per_group).step_by(HEADS) {
                    let count = HEADS.min(per_group - first);
                    let mut partials: [&mut [Line]; HEADS] = Default::default();
                    for (index, slot) in partials[..count].iter_mut().enumerate() {
                        *slot = partial(group * per_group + first + index);
                    }
                    let queries =
                        &queries[((group - groups.start) * per_group + first) * vectors..];
                    let mut weights = [[0.0; KEYS]; HEADS];
                    for_heads!(&k, count, multiply(s, queries, unreduced, &mut weights));
                    let shrinks = self.weigh(s, &visible, &mut weights, &mut partials[..count]);
                    for_heads!(&v, count, add(s, &weights, &shrinks, &mut partials));
                }
            }
        }
        Ok(())
    }

    /// Turns the products into weights, and gives the factors that bring earlier blocks' results
    /// to the new maxima.
    fn weigh<S: Simd>(
        &self,
        s: S,
        visible: &Visible,
        weights: &mut Weights,
        partials: &mut [&mut [Line]],
    ) -> [f32; HEADS] {
        let mut shrinks = [0.0; HEADS];
        s.vectorize(
            #[inline(always)]
            || {
                let hidden = s.splat(f32::NEG_INFINITY);
                for ((weights, partial), shrink) in
                    weights.iter_mut().zip(partials).zip(&mut shrinks)
                {
                    let [before, sum_before, ..] = &mut partial[0].0;
                    let (mut scores, mut maximum) = ([hidden; KEYS / LANES], s.splat(*before));
                    for (index, score) in scores.iter_mut().enumerate() {
                        let bias = s.load(&visible.biases[index * LANES..]);
                        let biased =
                            self.attention.scores(s, s.load(&weights[index * LANES..])) + bias;
                        *score = bias.if_equal(hidden, hidden, biased);
                        maximum = score.max(maximum);
                    }
                    let (maximum, mut sum) = (maximum.max_lane(), s.zero());
                    for (index, &score) in scores.iter().enumerate() {
                        let weight = exp_weight(s, score - s.splat(maximum));
                        s.store(weight, &mut weights[index * LANES..]);
                        sum = sum + weight;
                    }
                    *shrink = exp_weight(s, s.splat(*before - maximum)).to_array()[0];
                    (*before, *sum_before) = (maximum, *sum_before * *shrink + sum.sum());
                }
            },
        );
        shrinks
    }
}

/// Rows in place, or staged as f32.
enum AnyRows {
    Direct(Rows<f16>),
    Staged(Rows<f32>),
}

/// Calls a method of [`Rows`] that is generic over the number of heads.
macro_rules! for_heads {
    ($rows:expr, $count:expr, $method:ident $arguments:tt) => {
        match $rows {
            AnyRows::Direct(rows) => for_heads!(@ rows, $count, $method $arguments),
            AnyRows::Staged(rows) => for_heads!(@ rows, $count, $method $arguments),
        }
    };
    (@ $rows:ident, $count:expr, $method:ident($($argument:expr),*)) => {
        match $count {
            1 => $rows.$method::<S, 1>($($argument),*),
            2 => $rows.$method::<S, 2>($($argument),*),
            3 => $rows.$method::<S, 3>($($argument),*),
            _ => $rows.$method::<S, HEADS>($($argument),*),
        }
    };
}
use for_heads;

impl Cache {
    /// The rows of the visible keys, of which there is at least one.
    fn rows<S: Simd>(&self, s: S, group: usize, visible: &Visible, stage: &mut [Line]) -> AnyRows {
        let (count, vectors) = (visible.count, self.vectors());
        if self.is_direct && visible.span.len() == count {
            assert!(visible.span.end <= self.view.shape[1]);
            let (first, stride) =
                (self.view.row_at([group, visible.span.start]).as_ptr().cast(), self.stride());
            return AnyRows::Direct(Rows { first, stride, count, vectors, ahead: KEYS * stride });
        }
        let stage = &mut stage[..count * vectors];
        let keys =
            visible.span.clone().filter(|key| visible.bits >> (key - visible.block_start) & 1 == 1);
        for (key, out) in keys.zip(stage.chunks_exact_mut(vectors.max(1))) {
            self.convert(s, group, key..key + 1, cast_slice_mut(out));
        }
        let (first, stride) = (cast_slice(stage).as_ptr(), vectors * size_of::<Line>());
        AnyRows::Staged(Rows { first, stride, count, vectors, ahead: 0 })
    }
}

#[allow(clippy::needless_range_loop)]
impl<E: Element> Rows<E> {
    /// One vector of a row.
    ///
    /// # Safety
    /// `key` is below `self.count`, and `vector` below `self.vectors`.
    #[inline(always)]
    unsafe fn read<S: Simd>(&self, s: S, key: usize, vector: usize) -> S::F {
        let values = self.first.wrapping_byte_add(key * self.stride).wrapping_add(vector * LANES);
        prefetch(values.wrapping_byte_add(self.ahead).cast());
        // SAFETY: the caller's promise.
        unsafe { s.read(values) }
    }

    /// Multiplies `H` queries by these keys. Sixteen keys' sums across lanes are done together.
    fn multiply<S: Simd, const H: usize>(
        &self,
        s: S,
        queries: &[Line],
        unreduced: &mut [Line],
        products: &mut Weights,
    ) {
        let unreduced =
            unreduced.as_chunks_mut().0.first_chunk_mut::<H>().expect("room for all heads");
        s.vectorize(
            #[inline(always)]
            || {
                if S::WIDE {
                    self.multiply_lanes::<S, H, 4>(s, queries, unreduced)
                } else {
                    self.multiply_lanes::<S, H, 1>(s, queries, unreduced)
                }
            },
        );
        sum_lanes(s, unreduced, self.count, products);
    }

    /// `N` keys at a time, the last of which may be repeated.
    #[inline(always)]
    fn multiply_lanes<S: Simd, const H: usize, const N: usize>(
        &self,
        s: S,
        queries: &[Line],
        unreduced: &mut [[Line; KEYS]; H],
    ) {
        let queries: [&[Line]; H] =
            std::array::from_fn(|head| &queries[head * self.vectors..][..self.vectors]);
        for step in 0..self.count.min(KEYS).div_ceil(N) {
            let mut sums = [[s.zero(); N]; H];
            for vector in 0..self.vectors {
                for key in 0..N {
                    // SAFETY: the loop's bound, and the minimum.
                    let values =
                        unsafe { self.read(s, (step * N + key).min(self.count - 1), vector) };
                    for head in 0..H {
                        sums[head][key] =
                            queries[head][vector].floats(s).mul_add(values, sums[head][key]);
                    }
                }
            }
            for head in 0..H {
                for key in 0..N {
                    unreduced[head][step * N + key].0 = sums[head][key].to_array();
                }
            }
        }
    }

    /// Shrinks `H` heads' results, and adds these values, weighted.
    fn add<S: Simd, const H: usize>(
        &self,
        s: S,
        weights: &Weights,
        shrinks: &[f32; HEADS],
        partials: &mut [&mut [Line]; HEADS],
    ) {
        s.vectorize(
            #[inline(always)]
            || {
                let mut first = 0;
                while S::WIDE && first + 4 <= self.vectors {
                    self.add_from::<S, H, 4>(s, first, weights, shrinks, partials);
                    first += 4;
                }
                for first in first..self.vectors {
                    self.add_from::<S, H, 1>(s, first, weights, shrinks, partials);
                }
            },
        );
    }

    /// `N` vectors of each row, from `first` on.
    #[inline(always)]
    fn add_from<S: Simd, const H: usize, const N: usize>(
        &self,
        s: S,
        first: usize,
        weights: &Weights,
        shrinks: &[f32; HEADS],
        partials: &mut [&mut [Line]; HEADS],
    ) {
        assert!(first + N <= self.vectors);
        let mut sums = [[s.zero(); N]; H];
        for key in 0..self.count.min(KEYS) {
            for vector in 0..N {
                // SAFETY: the assertion, and the loop's bound.
                let values = unsafe { self.read(s, key, first + vector) };
                for head in 0..H {
                    sums[head][vector] =
                        values.mul_add(s.splat(weights[head][key]), sums[head][vector]);
                }
            }
        }
        for head in 0..H {
            for (result, &sum) in partials[head][1 + first..][..N].iter_mut().zip(&sums[head]) {
                result.0 = result.floats(s).mul_add(s.splat(shrinks[head]), sum).to_array();
            }
        }
    }
}

/// Sets each head's first `count` products, rounded up to sixteen, to the sums of their lines.
fn sum_lanes<S: Simd>(s: S, unreduced: &[[Line; KEYS]], count: usize, products: &mut Weights) {
    s.vectorize(
        #[inline(always)]
        || {
            for (lines, products) in unreduced.iter().zip(products) {
                for (lines, out) in lines
                    .as_chunks::<LANES>()
                    .0
                    .iter()
                    .zip(products.as_chunks_mut().0)
                    .take(count.div_ceil(LANES))
                {
                    let mut vectors = [s.zero(); LANES];
                    for (vector, line) in vectors.iter_mut().zip(lines) {
                        *vector = line.floats(s);
                    }
                    *out = Floats::reduce_each(vectors, std::ops::Add::add).to_array();
                }
            }
        },
    );
}

// SAFETY: a task writes the partial results of its own token, part and heads.
unsafe impl Kernel for Split {
    fn tasks(&self) -> usize {
        self.attention.tokens * self.group_sets() * PARTS
    }

    fn scratch(&self) -> usize {
        Scratch::bytes::<Line>(self.lines().iter().sum())
    }

    fn run<S: Simd>(&self, s: S, tasks: &mut Tasks, mut scratch: Scratch) -> Result<(), BadIndex> {
        let mut memory = self.lines().map(|lines| scratch.take(lines));
        tasks.try_for_each(|task| self.attend(s, task, &mut memory))
    }
}

/// The second step.
struct Merge {
    attention: Attention,
    partials: View,
    heads_per_task: usize,
}

impl Merge {
    fn head_sets(&self) -> usize {
        self.partials.shape[2].div_ceil(self.heads_per_task)
    }

    #[inline(always)]
    fn merge<S: Simd>(&self, s: S, token: usize, head: usize, parts: usize) {
        let mut partials: [&[Line]; PARTS] = [&[]; PARTS];
        let (mut maxima, mut sums) = ([NO_MAXIMUM; PARTS], [0.0; PARTS]);
        for (part, partial) in partials[..parts].iter_mut().enumerate() {
            *partial = self.partials.row_at([token, part, head]).as_slice().expect("dense");
            [maxima[part], sums[part], ..] = partial[0].0;
        }
        const { assert!(PARTS == LANES) };
        let maximum = s.load(&maxima).max_lane();
        let shrinks = exp_weight(s, s.load(&maxima) - s.splat(maximum));
        let factor =
            self.attention.normalise(token, head, maximum, (shrinks * s.load(&sums)).sum());
        let factors = (shrinks * s.splat(factor)).to_array();
        // SAFETY: the query is this task's.
        let out = unsafe { self.attention.out_row(token, head) };
        for (vector, out) in out.chunks_mut(LANES).enumerate() {
            let mut sum = s.zero();
            for (partial, factor) in partials[..parts].iter().zip(factors) {
                sum = partial[1 + vector].floats(s).mul_add(s.splat(factor), sum);
            }
            s.store(sum, out);
        }
    }
}

// SAFETY: a task writes the results of its own token and heads.
unsafe impl Kernel for Merge {
    fn tasks(&self) -> usize {
        self.attention.tokens * self.head_sets()
    }

    #[inline(always)]
    fn run<S: Simd>(&self, s: S, tasks: &mut Tasks, _: Scratch) -> Result<(), BadIndex> {
        for task in tasks {
            let (token, first) =
                (task / self.head_sets(), task % self.head_sets() * self.heads_per_task);
            let keys = self.attention.keys(token)?;
            for head in first..self.partials.shape[2].min(first + self.heads_per_task) {
                self.merge(s, token, head, keys.len().div_ceil(part_len(&keys)));
            }
        }
        Ok(())
    }
}
