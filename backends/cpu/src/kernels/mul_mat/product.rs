//! The driver of every product: one input, times one or more matrices, with what was fused after.
//!
//! A task is one strip of one target for one job. Its sums leave the microkernel a tile at a
//! time and are finished at once, while they are in the nearest cache.

use std::ops::Range;

use opdock_sdk::{DType, TensorType};

use super::input::{Buffers, Encode, Input};
use super::routing::{JOB_ROWS, Job, Routing};
use super::weights::{CHUNK_LINES, Encoding, MOST_TOKENS, PANELS, Strip, Sums, Tile, Weights};
use crate::grid::Grid;
use crate::kernels::Kernel;
use crate::pool::{BadIndex, Tasks};
use crate::program::Program;
use crate::scratch::{Line, Scratch};
use crate::simd::math::silu;
use crate::simd::{LANES, Simd, addresses, prefetch_range, prefetch_to_write};

/// Up to this many rows and values, every thread encodes the input for itself and saves a step.
const SMALL_INPUT: (usize, usize) = (3, 16 << 10);
/// Weights in a task that streams them: small enough to balance, large enough to hide its cost.
const STREAMED_VALUES: usize = 16 << 10;
/// Tasks for each thread, where a product can be cut that finely: the last one ends unevenly.
const TASKS_PER_THREAD: usize = 8;

/// The most bytes of the next strip that are fetched while this one is multiplied.
const FETCHED_AHEAD: usize = 192 << 10;

/// A job's input of more bytes is not in the cache, so each tile fetches the next one's.
const CACHED_INPUT: usize = 16 << 20;

/// One result: `weights·x`, times `silu(gate·x)`, plus `addend`.
pub struct Target {
    pub weights: Box<dyn Weights>,
    pub gate: Option<Box<dyn Weights>>,
    /// In the result's shape.
    pub addend: Option<Grid<f32>>,
    pub out: Grid<f32>,
}

/// Where a thread finds the input in one encoding.
enum Encoded {
    /// In these rows.
    Shared(Grid<f32>),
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
        let is_small = input_rows <= SMALL_INPUT.0 && input.x.len() <= SMALL_INPUT.1;
        let (mut encodings, mut shared, mut own_words) = (Vec::new(), Vec::new(), 0);
        for encoding in tilings().map(|tiling| tiling.encoding) {
            if encodings.iter().any(|&(known, _)| known == encoding) {
                continue;
            }
            let words = encoding.words(depth);
            let place = if input.is_encoded(encoding) {
                Encoded::Shared(Grid::dense(&input.x))
            } else if is_small {
                own_words += input_rows * words;
                Encoded::Own(own_words - input_rows * words)
            } else {
                // An odd number of lines keeps a tile's rows out of each other's cache sets.
                let pitch = (words.div_ceil(LANES) | 1) * LANES;
                let rows = program.temporary(TensorType::new(DType::F32, [input_rows, pitch]));
                shared.push((encoding, rows.clone()));
                Encoded::Shared(Grid::dense(&rows))
            };
            encodings.push((encoding, place));
        }
        if !shared.is_empty() {
            program.push(Encode::new(input.clone(), shared));
        }

        let streams = tilings().all(|tiling| routing.sharing().max(1) <= tiling.streamed);
        let tile = tilings().map(|tiling| tiling.tokens).max().unwrap_or(1);
        let panels =
            if streams { (STREAMED_VALUES / LANES).div_ceil(depth.max(1)) } else { PANELS };
        let (strip_rows, mut strips) = (panels.min(PANELS) * LANES, 0);
        let number = |target: Target| {
            let first = strips;
            strips += target.out.len.div_ceil(strip_rows);
            (first, target)
        };
        let targets = targets.into_iter().map(number).collect();
        if program.target.threads > 1 {
            routing.split((TASKS_PER_THREAD * program.target.threads).div_ceil(strips), tile);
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

    /// The target and rows of the strip with this index.
    #[inline(always)]
    fn strip(&self, index: usize, batch: usize) -> (&Target, Strip) {
        let (first, target) =
            self.targets.iter().rfind(|(first, _)| *first <= index).expect("the first is 0");
        let start = (index - first) * self.strip_rows;
        (target, Strip { batch, rows: start..target.out.len.min(start + self.strip_rows) })
    }
}

/// One thread's part in a product.
struct Worker<'a> {
    product: &'a Product,
    own: &'a [f32],
    chunk: &'a mut [Line],
    sums: &'a mut [Sums],
    /// The gate's sums for each of a job's rows.
    gates: &'a mut [Sums],
}

/// A job's rows of the input, in one encoding.
struct Inputs<'a> {
    product: &'a Product,
    encoded: &'a Encoded,
    own: &'a [f32],
    row_words: usize,
}

impl<'a> Inputs<'a> {
    /// Some words of the input that a row of the result comes from.
    #[inline(always)]
    fn get(&self, row: usize, words: Range<usize>) -> &'a [f32] {
        let Product { repeats, input_rows, .. } = *self.product;
        let row = if repeats == 1 && row < input_rows { row } else { row / repeats % input_rows };
        match self.encoded {
            Encoded::Shared(rows) => rows.part(row, words),
            Encoded::Own(start) => &self.own[start + row * self.row_words..][words],
        }
    }
}

impl Worker<'_> {
    /// Multiplies a strip by each of a job's rows. The sums go to `target`, or else to `gates`.
    #[inline(always)]
    fn multiply<S: Simd>(
        &mut self,
        s: S,
        weights: &dyn Weights,
        strip: &Strip,
        job: &Job,
        target: Option<&Target>,
    ) {
        let (product, tiling) = (self.product, weights.tiling());
        let (depth, words) = (product.depth, |values| tiling.encoding.words(values));
        let (_, encoded) = product
            .encodings
            .iter()
            .find(|(known, _)| *known == tiling.encoding)
            .expect("`push` lists them all");
        let inputs = Inputs { product, encoded, own: self.own, row_words: words(depth) };
        let streams = job.sharing <= tiling.streamed;
        let (chunk, tokens) =
            if streams { (depth.max(1), MOST_TOKENS) } else { (tiling.chunk, tiling.tokens) };

        // The next strip usually follows this one. Each tile fetches its share of it.
        let (mut ahead, mut share) = (0, 0);
        if !streams && let Some(panels) = weights.packed() {
            let addresses = panels.addresses(strip);
            let tiles = depth.div_ceil(chunk) * job.len().div_ceil(tokens);
            (ahead, share) = (
                addresses.end,
                (addresses.len().min(FETCHED_AHEAD) / tiles.max(1))
                    .next_multiple_of(size_of::<Line>()),
            );
        }
        let is_far = !streams && 4 * job.len() * words(depth) > CACHED_INPUT;
        let mut xs = [&[][..]; MOST_TOKENS];
        // With no depth, one empty chunk still makes the zeros.
        for start in (0..depth.max(1)).step_by(chunk) {
            let ks = start..depth.min(start + chunk);
            if !streams && depth > 0 {
                weights.unpack(strip, ks.clone(), self.chunk);
            }
            for first in (0..job.len()).step_by(tokens) {
                let places = first..job.len().min(first + tokens);
                if let Some(target) = target.filter(|_| ks.end == depth) {
                    places.clone().for_each(|place| target.prefetch(job.row(place), strip));
                }
                // Only sums that wait for more need a place of their own.
                let sums = match target {
                    None => &mut self.gates[first..],
                    Some(_) => &mut self.sums[if depth > chunk { first } else { 0 }..],
                };
                let sums: &mut [Sums; MOST_TOKENS] =
                    sums.first_chunk_mut().expect("room for the last tile");
                for (x, place) in xs.iter_mut().zip(places.clone()) {
                    *x = inputs.get(job.row(place), words(ks.start)..words(ks.end));
                }
                if is_far {
                    for place in places.end..job.len().min(places.end + tokens) {
                        let next = inputs.get(job.row(place), words(ks.start)..words(ks.end));
                        prefetch_range(addresses(next));
                    }
                }
                let xs = &xs[..places.len()];
                if depth == 0 {
                    sums[..xs.len()].fill(Sums::default());
                } else if streams {
                    weights.stream(strip, xs, &mut sums[..xs.len()], self.chunk);
                } else {
                    ahead += share;
                    let (panels, ahead) = (strip.panels(), ahead - share..ahead);
                    weights.tile(Tile {
                        chunk: self.chunk,
                        panels,
                        xs,
                        sums,
                        add: start > 0,
                        ahead,
                    });
                }
                if let Some(target) = target.filter(|_| ks.end == depth) {
                    let sums = &self.sums[if depth > chunk { first } else { 0 }..];
                    for (place, sums) in places.zip(sums) {
                        target.finish(s, job.row(place), strip, sums, &self.gates[place]);
                    }
                }
            }
        }
    }
}

impl Target {
    /// Asks for what [`Target::finish`] will touch, to arrive while the sums are made.
    #[inline(always)]
    fn prefetch(&self, row: usize, strip: &Strip) {
        prefetch_to_write(self.out.place(row, strip.rows.clone()));
        if let Some(addend) = &self.addend {
            prefetch_range(addresses(addend.place(row, strip.rows.clone())));
        }
    }

    /// Writes one token's results for a strip.
    #[inline(always)]
    fn finish<S: Simd>(&self, s: S, row: usize, strip: &Strip, sums: &Sums, gates: &Sums) {
        // SAFETY: this part of this row is the task's.
        let out = unsafe { self.out.part_mut(row, strip.rows.clone()) };
        let addend = self.addend.as_ref().map(|addend| addend.part(row, strip.rows.clone()));
        for (panel, out) in out.chunks_mut(LANES).enumerate() {
            let mut result = s.load(&sums[panel]);
            if self.gate.is_some() {
                result = result * silu(s, s.load(&gates[panel]));
            }
            if let Some(addend) = addend {
                result = result + s.load(&addend[panel * LANES..]);
            }
            s.store(result, out);
        }
    }
}

// SAFETY: a task writes its strip of its job's rows. Strips are disjoint, and so are jobs.
unsafe impl Kernel for Product {
    const MULTIPLIES_BYTES: bool = true;

    fn tasks(&self) -> usize {
        self.routing.jobs() * self.strips
    }

    fn scratch(&self) -> usize {
        Scratch::bytes::<f32>(self.own_words)
            + Scratch::bytes::<Buffers>(1)
            + Scratch::bytes::<Line>(CHUNK_LINES)
            + 2 * Scratch::bytes::<Sums>(JOB_ROWS + MOST_TOKENS)
    }

    fn constants(&self, task: usize) -> Vec<Range<usize>> {
        // An expert is not known until the run.
        let Routing::Batches { .. } = self.routing else { return Vec::new() };
        let (target, strip) =
            self.strip(task % self.strips, self.routing.job(task / self.strips).batch);
        let matrices = target.gate.iter().chain([&target.weights]);
        matrices.filter_map(|weights| Some(weights.packed()?.addresses(&strip))).collect()
    }

    #[inline(always)]
    fn run<S: Simd>(&self, s: S, tasks: &mut Tasks, mut scratch: Scratch) -> Result<(), BadIndex> {
        let (own, buffers) = (scratch.take(self.own_words), &mut scratch.take(1)[0]);
        for (encoding, encoded) in &self.encodings {
            if let Encoded::Own(start) = encoded {
                let words = encoding.words(self.depth);
                for row in 0..self.input_rows {
                    self.input.encode(
                        s,
                        row,
                        *encoding,
                        &mut own[start + row * words..][..words],
                        buffers,
                    );
                }
            }
        }
        let (chunk, sums, gates) = (
            scratch.take(CHUNK_LINES),
            scratch.take(JOB_ROWS + MOST_TOKENS),
            scratch.take(JOB_ROWS + MOST_TOKENS),
        );
        let mut worker = Worker { product: self, own, chunk, sums, gates };
        // The job that the last task belonged to, and its first task.
        let (mut job, mut first_task) = (self.routing.job(0), 0);
        for task in tasks {
            if !(first_task..first_task + self.strips).contains(&task) {
                (job, first_task) =
                    (self.routing.job(task / self.strips), task - task % self.strips);
            }
            if job.len() == 0 {
                continue;
            }
            let (target, strip) = self.strip(task - first_task, job.batch);
            let gate = target.gate.as_ref().map(|gate| (gate, None));
            for (weights, target) in gate.into_iter().chain([(&target.weights, Some(target))]) {
                worker.multiply(s, &**weights, &strip, &job, target);
            }
        }
        Ok(())
    }
}
