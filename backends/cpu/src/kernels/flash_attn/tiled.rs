//! Attention for many queries: a query in each lane, so the softmax never crosses lanes.
//!
//! A task is 64 queries of one key head, from all the heads that share it. For each block of keys
//! that any of them sees, both products are the matrix microkernel, with K and V broadcast:
//!
//! ```text
//! scores[key] = Σ_d   queries[d]   · K[key][d]         each of these is 4 vectors of
//! results[d]  = Σ_key weights[key] · V[key][d]         16 queries, stored [panel][index]
//! ```

use std::ops::Range;

use bytemuck::cast_slice_mut;

use super::{Attention, NO_MAXIMUM};
use crate::kernels::Kernel;
use crate::kernels::mul_mat::float::{interleave, multiply};
use crate::pool::{BadIndex, Tasks};
use crate::scratch::{Line, Scratch};
use crate::simd::math::exp_weight;
use crate::simd::{Floats, LANES, Simd};

/// Vectors of queries in a task.
const PANELS: usize = 4;
const QUERIES: usize = PANELS * LANES;
/// Keys, or columns of V, that the microkernel takes at once.
const STEP: usize = 6;
/// Keys in a block.
const KEYS: usize = 8 * STEP;

/// The one step.
pub struct Tiled(pub(super) Attention);

/// A task's queries, and their running softmax.
struct Tile<'a> {
    attention: &'a Attention,
    group: usize,
    /// Query `i` of a group is token `i / heads_per_group`.
    queries: Range<usize>,
    panels: usize,
    /// The start and end of each query's keys.
    ranges: [[usize; 2]; QUERIES],
    maxima: [Line; PANELS],
    sums: [Line; PANELS],
    /// `[panel][d]`.
    q: &'a mut [Line],
    /// `[panel][d]`, with room for a last whole step.
    results: &'a mut [Line],
    /// `[panel][key]`: scores, and then weights.
    scores: &'a mut [Line],
    /// `[panel][key]`: the mask, and −∞ outside the ranges.
    biases: &'a mut [Line],
    /// A block of K or V as f32, or sixteen rows on their way into lanes.
    stage: &'a mut [f32],
}

impl Tiled {
    fn tiles(&self) -> usize {
        (self.0.tokens * self.0.heads_per_group).div_ceil(QUERIES)
    }

    /// The lines of `q`, `results`, `scores`, `biases` and `stage`.
    fn lines(&self) -> [usize; 5] {
        let Attention { k, v, .. } = &self.0;
        let stage = KEYS * k.vectors().max(v.vectors()).max(1) + 1;
        [PANELS * k.width, PANELS * (v.width + STEP), PANELS * KEYS, PANELS * KEYS, stage]
    }
}

// SAFETY: a task writes the results of its own queries.
unsafe impl Kernel for Tiled {
    fn tasks(&self) -> usize {
        self.0.groups * self.tiles()
    }

    fn scratch(&self) -> usize {
        Scratch::bytes::<Line>(self.lines().iter().sum())
    }

    fn run<S: Simd>(&self, s: S, tasks: &mut Tasks, mut scratch: Scratch) -> Result<(), BadIndex> {
        let [q, results, scores, biases, stage] =
            self.lines().map(|lines| scratch.take::<Line>(lines));
        let mut tile = Tile {
            attention: &self.0,
            group: 0,
            queries: 0..0,
            panels: 0,
            ranges: [[0; 2]; QUERIES],
            maxima: Default::default(),
            sums: Default::default(),
            q,
            results,
            scores,
            biases,
            stage: cast_slice_mut(stage),
        };
        for task in tasks {
            // Later tokens usually see more keys. Starting with them leaves small tasks to steal.
            let first = (self.tiles() - 1 - task % self.tiles()) * QUERIES;
            let end = (first + QUERIES).min(self.0.tokens * self.0.heads_per_group);
            tile.attend(s, task / self.tiles(), first..end)?;
        }
        Ok(())
    }
}

impl Tile<'_> {
    /// The token and head of the query in a lane.
    fn query(&self, lane: usize) -> (usize, usize) {
        let (query, heads) = (self.queries.start + lane, self.attention.heads_per_group);
        (query / heads, self.group * heads + query % heads)
    }

    /// The lanes of a panel that hold queries.
    fn lanes(&self, panel: usize) -> Range<usize> {
        panel * LANES..self.queries.len().min((panel + 1) * LANES)
    }

    fn attend<S: Simd>(
        &mut self,
        s: S,
        group: usize,
        queries: Range<usize>,
    ) -> Result<(), BadIndex> {
        let attention = self.attention;
        (self.group, self.panels, self.queries) = (group, queries.len().div_ceil(LANES), queries);
        // The keys that some query sees, and those that all do.
        let (mut some, mut all) = ((usize::MAX, 0), 0..usize::MAX);
        self.ranges.fill([0; 2]);
        for lane in 0..self.queries.len() {
            let keys = attention.keys(self.query(lane).0)?;
            self.ranges[lane] = [keys.start, keys.end];
            all = all.start.max(keys.start)..all.end.min(keys.end);
            if !keys.is_empty() {
                some = (some.0.min(keys.start), some.1.max(keys.end));
            }
        }
        self.load_queries(s);
        self.maxima.fill(Line([NO_MAXIMUM; LANES]));
        self.sums.fill(Line::default());
        self.results.fill(Line::default());
        for start in (some.0..some.1).step_by(KEYS) {
            let keys = start..some.1.min(start + KEYS);
            let is_biased =
                attention.mask.is_some() || keys.start < all.start || keys.end > all.end;
            if is_biased && !self.load_biases(s, keys.clone()) {
                continue;
            }
            attention.k.convert(s, group, keys.clone(), self.stage);
            self.multiply_keys(s, keys.len());
            let shrinks = self.weigh(s, keys.len(), is_biased);
            attention.v.convert(s, group, keys.clone(), self.stage);
            if is_biased && !is_finite(s, &self.stage[..keys.len() * attention.v.vectors() * LANES])
            {
                self.add_visible_values(s, keys.len(), &shrinks);
            } else {
                self.add_values(s, keys.len(), &shrinks);
            }
        }
        self.store(s);
        Ok(())
    }

    fn load_queries<S: Simd>(&mut self, s: S) {
        let width = self.attention.k.width;
        let stage = std::mem::take(&mut self.stage);
        for panel in 0..PANELS {
            let mut rows: [&[f32]; LANES] = [&[]; LANES];
            for ((row, lane), buffer) in
                rows.iter_mut().zip(self.lanes(panel)).zip(stage.chunks_mut(width.max(1)))
            {
                let (token, head) = self.query(lane);
                *row = self.attention.q.row_at([head, token]).floats(s, 0, &mut buffer[..width]);
            }
            interleave(s, &rows, &mut self.q[panel * width..][..width]);
        }
        self.stage = stage;
    }

    /// Fills `biases`, and says whether any query sees any of the keys.
    fn load_biases<S: Simd>(&mut self, s: S, keys: Range<usize>) -> bool {
        let mut is_seen = false;
        for panel in 0..self.panels {
            let stage = std::mem::take(&mut self.stage);
            let mut rows: [&[f32]; LANES] = [&[]; LANES];
            if let Some(mask) = &self.attention.mask {
                for ((row, lane), buffer) in
                    rows.iter_mut().zip(self.lanes(panel)).zip(stage.chunks_mut(KEYS))
                {
                    *row = mask.row(self.query(lane).0).floats(
                        s,
                        keys.start,
                        &mut buffer[..keys.len()],
                    );
                }
            }
            let biases = &mut self.biases[panel * KEYS..][..keys.len()];
            if self.attention.mask.is_some() {
                interleave(s, &rows, biases)
            } else {
                biases.fill(Line::default())
            }
            self.stage = stage;

            let bound = |which: usize| -> [f32; LANES] {
                let relative = |key: usize| key.saturating_sub(keys.start).min(KEYS) as f32;
                std::array::from_fn(|lane| relative(self.ranges[panel * LANES + lane][which]))
            };
            let (starts, ends) = (bound(0), bound(1));
            is_seen |= s.vectorize(
                #[inline(always)]
                || {
                    let (hidden, mut seen, mut key) =
                        (s.splat(f32::NEG_INFINITY), s.zero(), s.zero());
                    for line in biases {
                        let bias = key.if_less(s.load(&ends), line.floats(s), hidden);
                        let bias = key.if_less(s.load(&starts), hidden, bias);
                        seen = bias.if_equal(hidden, seen, s.splat(1.0));
                        (line.0, key) = (bias.to_array(), key + s.splat(1.0));
                    }
                    seen.max_lane() > 0.0
                },
            );
        }
        is_seen
    }

    /// Sets `scores` to the products of the queries and the staged keys. A last short step makes
    /// scores from stale rows, which nothing reads.
    fn multiply_keys<S: Simd>(&mut self, s: S, count: usize) {
        #[inline(always)]
        fn step<S: Simd, const P: usize>(
            s: S,
            q: &[Line],
            keys: &[&[f32]; STEP],
            width: usize,
            scores: &mut [Line],
        ) {
            let products = multiply::<S, P, STEP>(s, q, width, keys, 1, width);
            let scores = &mut scores[..(P - 1) * KEYS + STEP];
            for (key, products) in products.iter().enumerate() {
                for (panel, product) in products.iter().enumerate() {
                    scores[panel * KEYS + key].0 = product.to_array();
                }
            }
        }
        let (width, pitch) = (self.attention.k.width, self.attention.k.vectors() * LANES);
        s.vectorize(
            #[inline(always)]
            || {
                let wide = S::WIDE && self.panels > 2;
                for panel in 0..if wide { 1 } else { self.panels } {
                    for first in (0..count).step_by(STEP) {
                        // Hidden from the compiler, which would derive each row from the last in the loop.
                        let keys = std::hint::black_box(rows(&self.stage[first * pitch..], pitch));
                        let (q, scores) =
                            (&self.q[panel * width..], &mut self.scores[panel * KEYS + first..]);
                        if wide {
                            step::<S, PANELS>(s, q, &keys, width, scores)
                        } else {
                            step::<S, 1>(s, q, &keys, width, scores)
                        }
                    }
                }
            },
        );
    }

    /// Turns the products into weights, and gives the factors that bring earlier blocks' results
    /// to the new maxima.
    fn weigh<S: Simd>(&mut self, s: S, count: usize, is_biased: bool) -> [Line; PANELS] {
        let mut shrinks = [Line::default(); PANELS];
        s.vectorize(
            #[inline(always)]
            || {
                for (panel, shrink) in shrinks.iter_mut().enumerate().take(self.panels) {
                    let scores = &mut self.scores[panel * KEYS..][..count];
                    let before = self.maxima[panel].floats(s);
                    let (hidden, mut maxima) = (s.splat(f32::NEG_INFINITY), [before; 2]);
                    for (line, bias) in scores.iter_mut().zip(&self.biases[panel * KEYS..]) {
                        let mut score = self.attention.scores(s, line.floats(s));
                        if is_biased {
                            score = bias.floats(s).if_equal(hidden, hidden, score + bias.floats(s));
                        }
                        (line.0, maxima) = (score.to_array(), [maxima[1], score.max(maxima[0])]);
                    }
                    let (maximum, mut sum) = (maxima[0].max(maxima[1]), s.zero());
                    for line in scores {
                        let weight = exp_weight(s, line.floats(s) - maximum);
                        (line.0, sum) = (weight.to_array(), sum + weight);
                    }
                    shrink.0 = exp_weight(s, before - maximum).to_array();
                    self.sums[panel].0 =
                        self.sums[panel].floats(s).mul_add(shrink.floats(s), sum).to_array();
                    self.maxima[panel].0 = maximum.to_array();
                }
            },
        );
        shrinks
    }

    /// Adds the staged values, weighted, to `results`. A last short step makes spare columns.
    fn add_values<S: Simd>(&mut self, s: S, count: usize, shrinks: &[Line; PANELS]) {
        let (width, pitch) = (self.attention.v.width, self.attention.v.vectors() * LANES);
        s.vectorize(
            #[inline(always)]
            || {
                let wide = S::WIDE && self.panels > 2;
                for panel in 0..if wide { 1 } else { self.panels } {
                    let (weights, shrinks) = (&self.scores[panel * KEYS..], &shrinks[panel..]);
                    for first in (0..width).step_by(STEP) {
                        let values = Values { columns: &self.stage[first..], pitch, count };
                        let results = &mut self.results[panel * (width + STEP) + first..];
                        match (wide, width - first > 4) {
                            (true, true) => values.add::<S, PANELS, STEP>(
                                s,
                                weights,
                                shrinks,
                                results,
                                width + STEP,
                            ),
                            (true, false) => values.add::<S, PANELS, 4>(
                                s,
                                weights,
                                shrinks,
                                results,
                                width + STEP,
                            ),
                            (false, true) => {
                                values.add::<S, 1, STEP>(s, weights, shrinks, results, width + STEP)
                            }
                            (false, false) => {
                                values.add::<S, 1, 4>(s, weights, shrinks, results, width + STEP)
                            }
                        }
                    }
                }
            },
        );
    }

    /// [`Tile::add_values`] for a block with an infinity or a NaN, which a weight of zero would
    /// not hide.
    fn add_visible_values<S: Simd>(&mut self, s: S, count: usize, shrinks: &[Line; PANELS]) {
        let (width, pitch) = (self.attention.v.width, self.attention.v.vectors() * LANES);
        s.vectorize(
            #[inline(always)]
            || {
                for (panel, shrink) in shrinks.iter().enumerate().take(self.panels) {
                    for (column, result) in
                        self.results[panel * (width + STEP)..][..width].iter_mut().enumerate()
                    {
                        let mut sum = s.zero();
                        for key in 0..count {
                            let (weight, bias) =
                                (self.scores[panel * KEYS + key], self.biases[panel * KEYS + key]);
                            let more = weight
                                .floats(s)
                                .mul_add(s.splat(self.stage[key * pitch + column]), sum);
                            sum = bias.floats(s).if_equal(s.splat(f32::NEG_INFINITY), sum, more);
                        }
                        result.0 = result.floats(s).mul_add(shrink.floats(s), sum).to_array();
                    }
                }
            },
        );
    }

    /// Normalises the results, and moves each from its lane to its row.
    fn store<S: Simd>(&mut self, s: S) {
        let width = self.attention.v.width;
        for panel in 0..self.panels {
            let mut factors = [0.0; LANES];
            let mut rows: [&mut [f32]; LANES] = Default::default();
            for (index, lane) in self.lanes(panel).enumerate() {
                let (token, head) = self.query(lane);
                factors[index] = self.attention.normalise(
                    token,
                    head,
                    self.maxima[panel].0[index],
                    self.sums[panel].0[index],
                );
                // SAFETY: each lane has another of this task's queries.
                rows[index] = unsafe { self.attention.out_row(token, head) };
            }
            let results = &self.results[panel * (width + STEP)..][..width];
            s.vectorize(
                #[inline(always)]
                || {
                    for (index, lines) in results.chunks(LANES).enumerate() {
                        let mut square = [s.zero(); LANES];
                        for (vector, line) in square.iter_mut().zip(lines) {
                            *vector = line.floats(s) * s.load(&factors);
                        }
                        for (row, &vector) in rows
                            .iter_mut()
                            .zip(&crate::simd::transpose(square))
                            .take(self.lanes(panel).len())
                        {
                            s.store(vector, &mut row[index * LANES..]);
                        }
                    }
                },
            );
        }
    }
}

/// `N` slices of `values`, each starting `pitch` after the last.
#[inline(always)]
fn rows<const N: usize>(values: &[f32], pitch: usize) -> [&[f32]; N] {
    std::array::from_fn(|row| &values[row * pitch..])
}

/// Staged values, from some column on.
struct Values<'a> {
    columns: &'a [f32],
    pitch: usize,
    count: usize,
}

impl Values<'_> {
    /// Shrinks `N` columns of `P` panels' results, and adds the weighted values.
    #[inline(always)]
    fn add<S: Simd, const P: usize, const N: usize>(
        self,
        s: S,
        weights: &[Line],
        shrinks: &[Line],
        results: &mut [Line],
        pitch: usize,
    ) {
        let sums =
            multiply::<S, P, N>(s, weights, KEYS, &rows(self.columns, 1), self.pitch, self.count);
        for panel in 0..P {
            for (result, sums) in results[panel * pitch..][..N].iter_mut().zip(&sums) {
                result.0 =
                    result.floats(s).mul_add(shrinks[panel].floats(s), sums[panel]).to_array();
            }
        }
    }
}

fn is_finite<S: Simd>(s: S, values: &[f32]) -> bool {
    s.vectorize(
        #[inline(always)]
        || {
            let mut bits = s.splat_int(0);
            for values in values.chunks_exact(LANES) {
                bits = bits | (s.load(values) * s.zero()).to_bits();
            }
            crate::simd::Ints::as_floats(bits).sum() == 0.0
        },
    )
}
