//! `gated_delta_net`.
//!
//! The columns of a head's state never meet, so a task takes a strip of them through all the
//! tokens of a run, and the strip stays in the first cache:
//!
//! ```text
//!        Dv
//!   ┌───────┬───────┐     for each token, two passes down the strip:
//! D │ strip │ strip │       1. Sᵀk, which gives the correction
//!   └───────┴───────┘       2. decay and correct S, and sum Sᵀq on the way
//! ```

use std::ops::Range;

use opdock_sdk::{Refusal, Tensor};

use crate::kernels::Kernel;
use crate::kernels::tiles::Tiles;
use crate::pool::{BadIndex, Tasks};
use crate::program::Program;
use crate::scratch::Scratch;
use crate::simd::{Floats, LANES, Simd};
use crate::view::View;

/// Enough independent sums to hide the latency of a multiply-add.
const VECTORS: usize = 4;
const STRIP: usize = VECTORS * LANES;

/// The slot of a run that is skipped.
const SKIPPED: i64 = -1;

/// One row of a strip.
type StripRow = [[f32; LANES]; VECTORS];

/// Adds the op. The second result has the memory of the input `state`.
pub fn select(
    inputs: [&Tensor; 5],
    [slots, lengths]: [Option<&Tensor>; 2],
    results: &[Tensor],
    program: &mut Program,
) -> Result<(), Refusal> {
    let [q, k, v, g, beta] = inputs.map(|input| program.view(input));
    let [slots, lengths] = [slots, lengths].map(|input| input.map(|input| program.view(input)));
    let (out, state) = (program.view(&results[0]), program.view(&results[1]));
    let runs = slots.as_ref().map_or(1, |slots| slots.len());
    let (run_len, strips) =
        (q.shape[0] / runs, Tiles::shaped(runs * q.shape[1], v.row_len(), (1, STRIP)));
    program.push(GatedDeltaNet { q, k, v, g, beta, slots, lengths, state, out, run_len, strips });
    Ok(())
}

struct GatedDeltaNet {
    q: View,
    k: View,
    v: View,
    g: View,
    beta: View,
    slots: Option<View>,
    lengths: Option<View>,
    state: View,
    out: View,
    run_len: usize,
    /// Each row is one head of one run.
    strips: Tiles,
}

impl GatedDeltaNet {
    /// A run's slot, and the tokens of it that count.
    fn locate(&self, run: usize) -> Result<(usize, Range<usize>), BadIndex> {
        let first = run * self.run_len;
        let length = match &self.lengths {
            Some(lengths) => lengths.row(0).index(run, self.run_len + 1)?,
            None => self.run_len,
        };
        Ok(match self.slots.as_ref().map(|slots| slots.row(0)) {
            Some(slots) if slots.int(run) == SKIPPED => (0, first..first),
            Some(slots) => (slots.index(run, self.state.shape[0])?, first..first + length),
            None => (0, first..first + length),
        })
    }
}

/// Takes a strip through one token. `values` is its part of v, and becomes that of Sᵀq.
#[inline(always)]
fn advance<S: Simd>(
    s: S,
    strip: &mut [StripRow],
    [q, k]: [&[f32]; 2],
    [decay, beta]: [f32; 2],
    values: &mut StripRow,
) {
    let (decay, mut corrections) = (s.splat(decay), [s.zero(); VECTORS]);
    for (row, &k) in strip.iter().zip(k) {
        for (sum, state) in corrections.iter_mut().zip(row) {
            *sum = s.load(state).mul_add(s.splat(k), *sum);
        }
    }
    for (correction, v) in corrections.iter_mut().zip(&*values) {
        *correction = (s.load(v) - *correction * decay) * s.splat(beta);
    }
    let mut sums = [s.zero(); VECTORS];
    for (row, (&q, &k)) in strip.iter_mut().zip(q.iter().zip(k)) {
        for index in 0..VECTORS {
            let state = corrections[index].mul_add(s.splat(k), s.load(&row[index]) * decay);
            row[index] = state.to_array();
            sums[index] = state.mul_add(s.splat(q), sums[index]);
        }
    }
    let scale = s.splat(1.0 / (strip.len() as f32).sqrt());
    for (out, sum) in values.iter_mut().zip(sums) {
        *out = (sum * scale).to_array();
    }
}

// SAFETY: a task has its own columns of one head, in its run's tokens of `out` and in its run's
// slot of `state`. The op requires slots to differ; equal ones spoil only that slot's values.
unsafe impl Kernel for GatedDeltaNet {
    fn tasks(&self) -> usize {
        self.strips.count()
    }

    fn scratch(&self) -> usize {
        let depth = self.q.row_len();
        Scratch::bytes::<StripRow>(depth) + 2 * Scratch::bytes::<f32>(depth)
    }

    #[inline(always)]
    fn run<S: Simd>(&self, s: S, tasks: &mut Tasks, mut scratch: Scratch) -> Result<(), BadIndex> {
        let (heads, depth) = (self.q.shape[1], self.q.row_len());
        let strip: &mut [StripRow] = scratch.take(depth);
        let (q_buffer, k_buffer) = (scratch.take(depth), scratch.take(depth));
        for (row, columns) in self.strips.spans(tasks) {
            let (run, head, width) = (row / heads, row % heads, columns.len());
            let (slot, tokens) = self.locate(run)?;
            for token in tokens.end..(run + 1) * self.run_len {
                self.out.row_at([token, head]).span(&columns).fill(0f32);
            }
            if tokens.is_empty() {
                continue;
            }
            let state_row = |index| self.state.row((slot * heads + head) * depth + index);
            for (index, row) in strip.iter_mut().enumerate() {
                let (used, spare) = row.as_flattened_mut().split_at_mut(width);
                state_row(index).read(s, columns.start, used);
                spare.fill(0.0);
            }
            for token in tokens {
                let (at, mut values) = ([token, head], [[0.0; LANES]; VECTORS]);
                let q = self.q.row_at(at).all_floats(s, q_buffer);
                let k = self.k.row_at(at).all_floats(s, k_buffer);
                let gates = [self.g.row(token).float(head).exp(), self.beta.row(token).float(head)];
                self.v.row_at(at).read(s, columns.start, &mut values.as_flattened_mut()[..width]);
                advance(s, strip, [q, k], gates, &mut values);
                self.out.row_at(at).write(s, columns.start, &values.as_flattened()[..width]);
            }
            for (index, row) in strip.iter().enumerate() {
                state_row(index).write(s, columns.start, &row.as_flattened()[..width]);
            }
        }
        Ok(())
    }
}
