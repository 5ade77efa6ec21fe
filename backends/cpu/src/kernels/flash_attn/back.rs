//! `flash_attn_back`, in two steps that mirror each other, so that no two tasks add to one row.
//! In the first the lanes hold queries and the keys stream past; in the second it is the reverse.
//!
//! ```text
//! scores[j] = Σ_d scored[d] · SCORED[j][d]       lanes: q and grad, or k and v
//! pulls[j]  = Σ_d valued[d] · VALUED[j][d]       STREAM: K and V, or Q and GRAD
//! weights   = exp(scores + mask − lse)           slopes = weights · (pulls − delta) · scale
//! dq or dk  += Σ_j slopes[j]  · SCORED[j]
//! dv        += Σ_j weights[j] · VALUED[j]
//! ```

use std::ops::Range;

use bytemuck::cast_slice_mut;
use opdock_sdk::{Node, Op, Refusal};

use super::key_range;
use crate::kernels::Kernel;
use crate::kernels::mul_mat::float::{interleave, multiply};
use crate::kernels::tiles::steps;
use crate::pool::{BadIndex, Tasks};
use crate::program::Program;
use crate::scratch::{Line, Scratch};
use crate::simd::math::{exp_weight, tanh};
use crate::simd::{Floats, LANES, Simd};
use crate::view::{Row, View};

/// Vectors of lanes in a task.
const PANELS: usize = 4;
/// Streamed rows, or their columns, that the microkernel takes at once.
const STEP: usize = 6;
/// Streamed rows in a block.
const BLOCK: usize = 4 * STEP;
const HIDDEN: f32 = f32::NEG_INFINITY;

/// Adds the steps.
pub fn select(node: &Node, program: &mut Program) -> Result<(), Refusal> {
    let Op::FlashAttnBack { grad, q, k, v, lse, delta, mask, ranges, scale, softcap, .. } =
        node.op()?
    else {
        return Err(Refusal::NoKernel);
    };
    for side in [Side::Queries, Side::Keys] {
        let view = |tensor| program.view(tensor);
        let [grad, q, k, v, lse, delta] = [grad, q, k, v, lse, delta].map(view);
        let (mask, ranges) = (mask.map(view), ranges.map(view));
        let results = [0, 1, 2].map(|index| view(&node.outputs[index]));
        program.push(Back {
            side,
            grad,
            q,
            k,
            v,
            lse,
            delta,
            mask,
            ranges,
            scale,
            softcap,
            results,
        });
    }
    Ok(())
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Queries,
    Keys,
}

struct Back {
    /// What the lanes hold.
    side: Side,
    grad: View,
    q: View,
    k: View,
    v: View,
    lse: View,
    delta: View,
    mask: Option<View>,
    ranges: Option<View>,
    scale: f32,
    softcap: f32,
    /// dq, dk and dv.
    results: [View; 3],
}

/// What the products leave out about a query.
#[derive(Clone, Default)]
struct Query {
    token: usize,
    keys: Range<usize>,
    lse: f32,
    delta: f32,
}

impl Back {
    fn other_side(&self) -> Side {
        if self.side == Side::Queries { Side::Keys } else { Side::Queries }
    }

    fn heads_per_group(&self) -> usize {
        self.q.shape[0] / self.k.shape[0].max(1)
    }

    /// The queries or the keys of one group.
    fn count(&self, side: Side) -> usize {
        if side == Side::Keys { self.k.shape[1] } else { self.q.shape[1] * self.heads_per_group() }
    }

    /// The token and the head of a group's query.
    fn place(&self, group: usize, query: usize) -> [usize; 2] {
        let heads = self.heads_per_group();
        [query / heads, group * heads + query % heads]
    }

    /// The rows that meet in the scores, and in the pulls.
    fn rows(&self, side: Side, group: usize, index: usize) -> [Row; 2] {
        if side == Side::Keys {
            return [&self.k, &self.v].map(|view| view.row_at([group, index]));
        }
        let [token, head] = self.place(group, index);
        [self.q.row_at([head, token]), self.grad.row_at([token, head])]
    }

    fn describe(
        &self,
        group: usize,
        queries: Range<usize>,
        out: &mut [Query],
    ) -> Result<(), BadIndex> {
        for (query, out) in queries.zip(out) {
            let [token, head] = self.place(group, query);
            let keys = key_range(self.ranges.as_ref(), token, self.k.shape[1])?;
            let [lse, delta] = [&self.lse, &self.delta].map(|view| view.row(token).float(head));
            *out = Query { token, keys, lse, delta };
        }
        Ok(())
    }

    /// The widths of the two kinds of row, each with room for a last whole step.
    fn pitches(&self) -> [usize; 2] {
        [&self.k, &self.v].map(|view| view.row_len().max(1).next_multiple_of(STEP))
    }

    /// Fills a panel's `biases` with mask − lse, or hides the pair, and its `deltas`.
    #[inline(always)]
    fn pair(&self, queries: &[Query], keys: Range<usize>, [biases, deltas]: [&mut [Line]; 2]) {
        biases.fill(Line([HIDDEN; LANES]));
        for (across, query) in queries.iter().enumerate() {
            let mask = self.mask.as_ref().map(|mask| mask.row(query.token));
            let seen = keys.start.max(query.keys.start)..keys.end.min(query.keys.end);
            for key in seen {
                let (mask, along) = (mask.map_or(0.0, |mask| mask.float(key)), key - keys.start);
                let (line, lane) =
                    if self.side == Side::Keys { (across, along) } else { (along, across) };
                biases[line].0[lane] = if mask == HIDDEN { HIDDEN } else { mask - query.lse };
                deltas[line].0[lane] = query.delta;
            }
        }
    }

    /// Adds what one block of the stream gives to one panel's `sums`.
    #[inline(always)]
    fn absorb<S: Simd>(
        &self,
        s: S,
        (lanes, stream): ([&[Line]; 2], [&[f32]; 2]),
        [biases, deltas]: [&mut [Line]; 2],
        count: usize,
        sums: [&mut [Line]; 2],
    ) {
        let (pitches, widths) = (self.pitches(), [self.k.row_len(), self.v.row_len()]);
        let (mut products, hidden) = ([[Line::default(); BLOCK]; 2], s.splat(HIDDEN));
        for kind in 0..2 {
            for first in (0..count).step_by(STEP) {
                let rows =
                    std::array::from_fn(|row| &stream[kind][(first + row) * pitches[kind]..]);
                let rows = std::hint::black_box(rows);
                let results = multiply::<S, 1, STEP>(s, lanes[kind], 0, &rows, 1, widths[kind]);
                for (line, [result]) in products[kind][first..].iter_mut().zip(results) {
                    line.0 = result.to_array();
                }
            }
        }
        let [slopes, weights] = &mut products;
        for row in 0..count {
            let (mut score, mut slope) =
                (slopes[row].floats(s) * s.splat(self.scale), s.splat(self.scale));
            if self.softcap != 0.0 {
                let squashed = tanh(s, score / s.splat(self.softcap));
                (score, slope) =
                    (squashed * s.splat(self.softcap), slope - slope * squashed * squashed);
            }
            let bias = biases[row].floats(s);
            let weight = exp_weight(s, score + bias);
            let slope = slope * weight * (weights[row].floats(s) - deltas[row].floats(s));
            slopes[row].0 = bias.if_equal(hidden, s.zero(), slope).to_array();
            weights[row].0 = bias.if_equal(hidden, s.zero(), weight).to_array();
        }
        for (kind, sums) in sums.into_iter().enumerate().take(self.sums()) {
            for first in (0..widths[kind]).step_by(STEP) {
                let columns = std::array::from_fn(|column| &stream[kind][first + column..]);
                let results =
                    multiply::<S, 1, STEP>(s, &products[kind], 0, &columns, pitches[kind], count);
                for (sum, [result]) in sums[first..].iter_mut().zip(results) {
                    sum.0 = (sum.floats(s) + result).to_array();
                }
            }
        }
    }

    /// How many results a lane has.
    fn sums(&self) -> usize {
        if self.side == Side::Keys { 2 } else { 1 }
    }

    fn result_row(&self, kind: usize, group: usize, index: usize) -> Row {
        match self.side {
            Side::Queries => self.results[0].row_at(self.place(group, index)),
            Side::Keys => self.results[1 + kind].row_at([index, group]),
        }
    }

    fn tiles(&self) -> usize {
        self.count(self.side).div_ceil(PANELS * LANES)
    }
}

// SAFETY: a task writes the results of its own queries or keys.
unsafe impl Kernel for Back {
    fn tasks(&self) -> usize {
        self.k.shape[0] * self.tiles()
    }

    fn scratch(&self) -> usize {
        let lines =
            self.pitches().map(|pitch| 2 * PANELS * pitch + (BLOCK * pitch).div_ceil(LANES));
        Scratch::bytes::<Line>(lines[0] + lines[1])
    }

    #[inline(always)]
    fn run<S: Simd>(&self, s: S, tasks: &mut Tasks, mut scratch: Scratch) -> Result<(), BadIndex> {
        let (pitches, widths) = (self.pitches(), [self.k.row_len(), self.v.row_len()]);
        let [lanes, mut sums] =
            [(); 2].map(|()| pitches.map(|pitch| scratch.take::<Line>(PANELS * pitch)));
        let mut stream: [&mut [f32]; 2] = pitches
            .map(|pitch| cast_slice_mut(scratch.take::<Line>((BLOCK * pitch).div_ceil(LANES))));
        let mut queries: [Query; PANELS * LANES] = std::array::from_fn(|_| Query::default());
        let [mut biases, mut deltas] = [[Line::default(); BLOCK]; 2];
        let stage = |side, group, rows: Range<usize>, stream: &mut [&mut [f32]; 2]| {
            for (at, index) in rows.enumerate() {
                for (kind, row) in self.rows(side, group, index).into_iter().enumerate() {
                    row.read(s, 0, &mut stream[kind][at * pitches[kind]..][..widths[kind]]);
                }
            }
        };
        for task in tasks {
            let (group, first) = (task / self.tiles(), task % self.tiles() * PANELS * LANES);
            let own = first..self.count(self.side).min(first + PANELS * LANES);
            for (panel, held) in steps(own.clone(), LANES).enumerate() {
                stage(self.side, group, held.clone(), &mut stream);
                for kind in 0..2 {
                    let row = |at| {
                        if at < held.len() {
                            &stream[kind][at * pitches[kind]..][..widths[kind]]
                        } else {
                            &[][..]
                        }
                    };
                    interleave(
                        s,
                        &std::array::from_fn(row),
                        &mut lanes[kind][panel * pitches[kind]..][..widths[kind]],
                    );
                }
            }
            sums.iter_mut().for_each(|sums| sums.fill(Line::default()));
            if self.side == Side::Queries {
                self.describe(group, own.clone(), &mut queries)?;
            }
            for block in steps(0..self.count(self.other_side()), BLOCK) {
                if self.side == Side::Keys {
                    self.describe(group, block.clone(), &mut queries)?;
                }
                let mut is_staged = false;
                for (panel, held) in steps(own.clone(), LANES).enumerate() {
                    let (queries, keys) = match self.side {
                        Side::Queries => (&queries[panel * LANES..][..held.len()], block.clone()),
                        Side::Keys => (&queries[..block.len()], held),
                    };
                    if !queries.iter().any(|query| {
                        query.keys.start.max(keys.start) < query.keys.end.min(keys.end)
                    }) {
                        continue;
                    }
                    if !std::mem::replace(&mut is_staged, true) {
                        stage(self.other_side(), group, block.clone(), &mut stream);
                    }
                    self.pair(queries, keys, [&mut biases, &mut deltas]);
                    let at = pitches.map(|pitch| panel * pitch);
                    let operands =
                        ([&lanes[0][at[0]..], &lanes[1][at[1]..]], [&*stream[0], &*stream[1]]);
                    let [scored, valued] = &mut sums;
                    let sums = [&mut scored[at[0]..], &mut valued[at[1]..]];
                    self.absorb(s, operands, [&mut biases, &mut deltas], block.len(), sums);
                }
            }
            for kind in 0..self.sums() {
                for (lane, index) in own.clone().enumerate() {
                    let lines = &sums[kind][lane / LANES * pitches[kind]..];
                    self.result_row(kind, group, index).produce(s, &mut [], |row| {
                        row.iter_mut()
                            .zip(lines)
                            .for_each(|(value, line)| *value = line.0[lane % LANES]);
                    });
                }
            }
        }
        Ok(())
    }
}
