//! Which rows of the result each batch of weights makes: by position, or by a tensor of ids.

use std::ops::Range;

use opdock_sdk::{DType, TensorType};

use crate::kernels::Kernel;
use crate::pool::{BadIndex, Tasks};
use crate::program::Program;
use crate::scratch::Scratch;
use crate::simd::Simd;
use crate::view::View;

/// The most rows in a job: 512, rounded up to whole tiles of every size.
pub const JOB_ROWS: usize = 528;

/// Rows of the result, counted through all its outer axes, that share a batch of weights.
pub struct Job<'a> {
    pub batch: usize,
    /// How many rows share that batch, in this job and in others.
    pub sharing: usize,
    places: Range<usize>,
    /// If present, `places` are places in this list of rows.
    order: Option<&'a [usize]>,
}

impl Job<'_> {
    pub fn len(&self) -> usize {
        self.places.len()
    }

    #[inline]
    pub fn row(&self, index: usize) -> usize {
        let place = self.places.start + index;
        self.order.map_or(place, |order| order[place])
    }
}

/// Cuts the result's rows into jobs.
pub enum Routing {
    /// Batches broadcast by division.
    Batches {
        /// For each batch axis, the weights' extent and the result's.
        extents: Vec<(usize, usize)>,
        /// Rows in one batch of the result.
        tokens: usize,
        /// Consecutive rows that share a batch of weights.
        run: usize,
        rows_per_job: usize,
    },
    /// What a [`Sort`] step has written.
    Experts { order: View, jobs: View },
}

impl Routing {
    /// For weights with these batch extents, and a result of `[batches…, tokens, M]`.
    pub fn batches(weights: &[usize], batches: &[usize], tokens: usize) -> Self {
        let padded = std::iter::repeat_n(&1, batches.len() - weights.len()).chain(weights);
        let extents: Vec<_> = padded.copied().zip(batches.iter().copied()).collect();
        let mut run = tokens;
        for &(own, all) in extents.iter().rev() {
            run *= all / own;
            if own > 1 {
                break;
            }
        }
        Self::Batches { extents, tokens, run, rows_per_job: JOB_ROWS }
    }

    /// Adds the step that sorts the rows by `ids`, each of which is below `experts`.
    pub fn experts(ids: View, experts: usize, program: &mut Program) -> Self {
        let most_jobs = ids.len().min(experts) + ids.len() / JOB_ROWS;
        let order = program.temporary(TensorType::new(DType::I64, [ids.len()]));
        let jobs = program.temporary(TensorType::new(DType::I64, [4 * most_jobs]));
        program.push(Sort { ids, experts, order: order.clone(), jobs: jobs.clone() });
        Self::Experts { order, jobs }
    }

    /// How many jobs there are. Some of the experts' may turn out empty.
    pub fn jobs(&self) -> usize {
        match self {
            Self::Batches { extents, tokens, run, rows_per_job } => {
                let rows = tokens * extents.iter().map(|&(_, all)| all).product::<usize>();
                rows / run * run.div_ceil(*rows_per_job)
            }
            Self::Experts { jobs, .. } => jobs.len() / 4,
        }
    }

    /// How many rows share a batch of weights, on average.
    pub fn sharing(&self) -> usize {
        match self {
            Self::Batches { run, .. } => *run,
            Self::Experts { order, .. } => order.len() / self.jobs().max(1),
        }
    }

    /// Makes at least `wanted` jobs if it can, of whole tiles and still worth their unpacking.
    pub fn split(&mut self, wanted: usize, tile: usize) {
        const FEWEST_ROWS: usize = 48;
        let jobs = self.jobs();
        if let Self::Batches { run, rows_per_job, .. } = self {
            let per_run = run.div_ceil(JOB_ROWS) * wanted.div_ceil(jobs).max(1);
            *rows_per_job =
                run.div_ceil(per_run).next_multiple_of(tile).clamp(FEWEST_ROWS, JOB_ROWS);
        }
    }

    #[inline]
    pub fn job(&self, index: usize) -> Job<'_> {
        match self {
            Self::Batches { extents, tokens, run, rows_per_job } => {
                let per_run = run.div_ceil(*rows_per_job);
                let (first, offset) = (index / per_run * run, index % per_run * rows_per_job);
                let (mut rest, mut batch, mut stride) = (first / tokens, 0, 1);
                for &(own, all) in extents.iter().rev() {
                    batch += rest % all / (all / own) * stride;
                    (rest, stride) = (rest / all, stride * own);
                }
                let places = first + offset..first + (offset + rows_per_job).min(*run);
                Job { batch, sharing: *run, places, order: None }
            }
            Self::Experts { order, jobs } => {
                let jobs: &[[usize; 4]] = jobs.row(0).as_slice().expect("temporaries are dense");
                let [batch, sharing, start, end] = jobs[index];
                Job { batch, sharing, places: start..end, order: order.row(0).as_slice() }
            }
        }
    }
}

/// Groups rows by expert, with a counting sort, and lists each group's jobs.
struct Sort {
    /// `[T,U]`.
    ids: View,
    experts: usize,
    order: View,
    jobs: View,
}

impl Sort {
    /// Visits each row with its expert.
    fn for_each_id(&self, mut visit: impl FnMut(usize, usize)) -> Result<(), BadIndex> {
        let used = self.ids.row_len();
        for token in 0..self.ids.rows() {
            for slot in 0..used {
                visit(token * used + slot, self.ids.row(token).index(slot, self.experts)?);
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn sort(&self, places: &mut [usize]) -> Result<(), BadIndex> {
        // SAFETY: this is the step's only task, and the two temporaries are apart.
        let (order, jobs) =
            unsafe { (self.order.row(0).as_mut_slice(), self.jobs.row(0).as_mut_slice()) };
        let (order, jobs): (&mut [usize], &mut [[usize; 4]]) =
            order.zip(jobs).expect("temporaries are dense");
        places.fill(0);
        self.for_each_id(|_, expert| places[expert] += 1)?;
        jobs.fill([0; 4]);
        let (mut jobs, mut end) = (jobs.iter_mut(), 0);
        for (expert, place) in places.iter_mut().enumerate() {
            let count = std::mem::replace(place, end);
            end += count;
            for (start, job) in (*place..end).step_by(JOB_ROWS).zip(&mut jobs) {
                *job = [expert, count, start, end.min(start + JOB_ROWS)];
            }
        }
        self.for_each_id(|row, expert| {
            order[places[expert]] = row;
            places[expert] += 1;
        })
    }
}

// SAFETY: there is one task.
unsafe impl Kernel for Sort {
    fn tasks(&self) -> usize {
        1
    }

    fn scratch(&self) -> usize {
        Scratch::bytes::<usize>(self.experts)
    }

    fn run<S: Simd>(&self, _: S, _: &mut Tasks, mut scratch: Scratch) -> Result<(), BadIndex> {
        self.sort(scratch.take(self.experts))
    }
}
