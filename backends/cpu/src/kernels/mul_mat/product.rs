//! The driver of every product: one input, times one or more matrices, with what was fused after.
//!
//! A task is one strip of one target for one job. Its sums leave the microkernel a tile at a
//! time and are finished at once, while they are in the nearest cache.

use opdock_sdk::{DType, TensorType};

use super::input::{Encode, Input};
use super::routing::{JOB_ROWS, Job, Routing};
use super::weights::{CHUNK_LINES, Encoding, PANELS, STRIP, Strip, Sums, TILE, Weights};
use crate::kernels::Kernel;
use crate::pool::{BadIndex, Tasks};
use crate::program::Program;
use crate::scratch::{Line, Scratch};
use crate::simd::math::silu;
use crate::simd::{LANES, Simd};
use crate::view::View;

/// Up to this many tokens stream the weights; more are worth unpacking them for.
const FEW_TOKENS: usize = 3;
/// Up to this many values, every thread encodes the input for itself and saves a step.
const SMALL_INPUT: usize = 16 << 10;
/// Weights in a task that streams them: small enough to balance, large enough to hide its cost.
const STREAMED_VALUES: usize = 16 << 10;
/// Tasks for each thread, where a product can be cut that finely: the last one ends unevenly.
const TASKS_PER_THREAD: usize = 8;

/// One result: `weights·x`, times `silu(gate·x)`, plus `addend`.
pub struct Target {
    pub weights: Box<dyn Weights>,
    pub gate: Option<Box<dyn Weights>>,
    /// In the result's shape.
    pub addend: Option<View>,
    /// Dense f32, with M values in a row.
    pub out: View,
}

/// Where a thread finds the input in one encoding.
enum Encoded {
    /// In these rows.
    Shared(View),
    /// In its own scratch, from this word on.
    Own(usize),
}

/// The step that multiplies.
pub struct Product {
    input: Input,
    /// Row `r` of the result comes from row `r / repeats`, wrapped around, of the input.
    repeats: usize,
    input_rows: usize,
    depth: usize,
    encodings: Vec<(Encoding, Encoded)>,
    own_words: usize,
    routing: Routing,
    /// Each with the index of its first strip.
    targets: Vec<(usize, Target)>,
    strips: usize,
    strip_rows: usize,
}

impl Product {
    /// Adds the steps that compute `targets`.
    pub fn push(
        input: Input,
        repeats: usize,
        mut routing: Routing,
        targets: Vec<Target>,
        program: &mut Program,
    ) {
        let (input_rows, depth) = (input.x.rows(), input.x.row_len());
        let tilings = || {
            targets
                .iter()
                .flat_map(|target| target.gate.iter().chain([&target.weights]))
                .map(|weights| weights.tiling())
        };
        let is_small = input_rows <= FEW_TOKENS && input.x.len() <= SMALL_INPUT;
        let (mut encodings, mut shared, mut own_words) = (Vec::new(), Vec::new(), 0);
        for encoding in tilings().map(|tiling| tiling.encoding) {
            if encodings.iter().any(|&(known, _)| known == encoding) {
                continue;
            }
            let words = encoding.words(depth);
            let place = if input.is_encoded(encoding) {
                Encoded::Shared(input.x.clone())
            } else if is_small {
                own_words += input_rows * words;
                Encoded::Own(own_words - input_rows * words)
            } else {
                // An odd number of lines keeps a tile's rows out of each other's cache sets.
                let pitch = (words.div_ceil(LANES) | 1) * LANES;
                let rows = program.temporary(TensorType::new(DType::F32, [input_rows, pitch]));
                shared.push((encoding, rows.clone()));
                Encoded::Shared(rows)
            };
            encodings.push((encoding, place));
        }
        if !shared.is_empty() {
            program.push(Encode::new(input.clone(), shared));
        }

        let streams = routing.sharing() <= FEW_TOKENS && tilings().all(|tiling| tiling.streams);
        let panels =
            if streams { (STREAMED_VALUES / LANES).div_ceil(depth.max(1)) } else { PANELS };
        let (strip_rows, mut strips) = (panels.min(PANELS) * LANES, 0);
        let number = |target: Target| {
            let first = strips;
            strips += target.out.row_len().div_ceil(strip_rows);
            (first, target)
        };
        let targets = targets.into_iter().map(number).collect();
        if program.target.threads > 1 {
            routing.split((TASKS_PER_THREAD * program.target.threads).div_ceil(strips));
        }
        program.push(Self {
            input,
            repeats,
            input_rows,
            depth,
            encodings,
            own_words,
            routing,
            targets,
            strips,
            strip_rows,
        });
    }

    /// The encoded input that a row of the result comes from.
    #[inline]
    fn input_row<'a>(
        &self,
        encoded: &Encoded,
        words: usize,
        own: &'a [f32],
        row: usize,
    ) -> &'a [f32] {
        let is_direct = self.repeats == 1 && row < self.input_rows;
        let row = if is_direct { row } else { row / self.repeats % self.input_rows };
        match encoded {
            Encoded::Shared(rows) => {
                &rows.row(row).as_slice().expect("encoded rows are dense")[..words]
            }
            Encoded::Own(start) => &own[start + row * words..][..words],
        }
    }

    /// Multiplies a strip by each of a job's rows, and hands `finish` each one's index and sums.
    fn multiply(
        &self,
        weights: &dyn Weights,
        strip: &Strip,
        job: &Job,
        memory: &mut Memory,
        finish: &mut dyn FnMut(usize, &Sums),
    ) {
        let tiling = weights.tiling();
        let (_, encoded) = self
            .encodings
            .iter()
            .find(|(known, _)| *known == tiling.encoding)
            .expect("`push` lists them all");
        let words = |values| tiling.encoding.words(values);
        let (row_words, own) = (words(self.depth), memory.own);
        let input = |index: usize| {
            self.input_row(encoded, row_words, own, job.row(index.min(job.len() - 1)))
        };
        if self.depth == 0 {
            return (0..job.len()).for_each(|index| finish(index, &Sums::default()));
        }
        if tiling.streams && job.sharing <= FEW_TOKENS {
            for index in 0..job.len() {
                weights.stream(strip, input(index), &mut memory.sums[0], memory.chunk);
                finish(index, &memory.sums[0]);
            }
            return;
        }
        for start in (0..self.depth).step_by(tiling.chunk) {
            let end = self.depth.min(start + tiling.chunk);
            weights.unpack(strip, start..end, memory.chunk);
            for first in (0..job.len()).step_by(tiling.tokens) {
                // A short last tile repeats the last row.
                let xs =
                    std::array::from_fn(|token| &input(first + token)[words(start)..words(end)]);
                // Only sums that wait for another chunk need a place of their own.
                let place = if self.depth > tiling.chunk { first } else { 0 };
                let sums = memory.sums[place..].first_chunk_mut().expect("room for the last tile");
                weights.tile(memory.chunk, strip.panels(), &xs, sums, start > 0);
                if end == self.depth {
                    (first..job.len())
                        .zip(&sums[..tiling.tokens])
                        .for_each(|(index, sums)| finish(index, sums));
                }
            }
        }
    }
}

/// A thread's scratch.
struct Memory<'a> {
    own: &'a [f32],
    chunk: &'a mut [Line],
    sums: &'a mut [Sums],
}

/// Writes one token's results for a strip.
fn finish<S: Simd>(s: S, target: &Target, strip: &Strip, row: usize, sums: &Sums, gates: &Sums) {
    s.vectorize(
        #[inline(always)]
        || {
            let (start, len) = (strip.rows.start, strip.rows.len());
            // SAFETY: this part of this row is the task's.
            let out: &mut [f32] = unsafe { target.out.row(row).part(start, len).as_mut_slice() }
                .expect("results are dense");
            let mut buffer;
            let mut addend = None;
            if let Some(view) = &target.addend {
                buffer = [0.0; STRIP];
                addend = Some(view.row(row).floats(s, start, &mut buffer[..len]));
            }
            for (panel, out) in out.chunks_mut(LANES).enumerate() {
                let mut result = s.load(&sums[panel]);
                if target.gate.is_some() {
                    result = result * silu(s, s.load(&gates[panel]));
                }
                if let Some(addend) = addend {
                    result = result + s.load(&addend[panel * LANES..]);
                }
                s.store(result, out);
            }
        },
    );
}

// SAFETY: a task writes its strip of its job's rows. Strips are disjoint, and so are jobs.
unsafe impl Kernel for Product {
    const MULTIPLIES_BYTES: bool = true;

    fn tasks(&self) -> usize {
        self.routing.jobs() * self.strips
    }

    fn scratch(&self) -> usize {
        Scratch::bytes::<f32>(self.own_words)
            + Scratch::bytes::<Line>(CHUNK_LINES)
            + 2 * Scratch::bytes::<Sums>(JOB_ROWS + TILE)
    }

    fn run<S: Simd>(&self, s: S, tasks: &mut Tasks, mut scratch: Scratch) -> Result<(), BadIndex> {
        let own = scratch.take(self.own_words);
        for (encoding, encoded) in &self.encodings {
            if let Encoded::Own(start) = encoded {
                let words = encoding.words(self.depth);
                for row in 0..self.input_rows {
                    self.input.encode(s, row, *encoding, &mut own[start + row * words..][..words]);
                }
            }
        }
        let mut memory =
            Memory { own, chunk: scratch.take(CHUNK_LINES), sums: scratch.take(JOB_ROWS + TILE) };
        let gates: &mut [Sums] = scratch.take(JOB_ROWS + TILE);
        let mut current = (usize::MAX, self.routing.job(0));
        for task in tasks {
            let (job, strip) = (task / self.strips, task % self.strips);
            if current.0 != job {
                current = (job, self.routing.job(job));
            }
            let job = &current.1;
            let (first, target) =
                self.targets.iter().rfind(|(first, _)| *first <= strip).expect("the first is 0");
            let start = (strip - first) * self.strip_rows;
            let strip = Strip {
                batch: job.batch,
                rows: start..target.out.row_len().min(start + self.strip_rows),
            };
            if let Some(gate) = &target.gate {
                self.multiply(&**gate, &strip, job, &mut memory, &mut |index, sums| {
                    gates[index] = *sums
                });
            }
            self.multiply(&*target.weights, &strip, job, &mut memory, &mut |index, sums| {
                finish(s, target, &strip, job.row(index), sums, &gates[index]);
            });
        }
        Ok(())
    }
}
