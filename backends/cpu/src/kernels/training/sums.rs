//! `get_rows_back` and `repeat_back`. A task owns some of the result and fetches what belongs
//! there, so the order of each sum is fixed.

use opdock_sdk::{Refusal, Tensor};

use crate::kernels::Kernel;
use crate::kernels::rows::sums::row_total;
use crate::kernels::tiles::{PIECE, TASK_VALUES, Tiles, steps};
use crate::pool::{BadIndex, Tasks};
use crate::program::Program;
use crate::scratch::Scratch;
use crate::simd::Simd;
use crate::view::View;

/// Each task of `get_rows_back` reads all the ids, so a table is cut into no more than this.
const MOST_PARTS: usize = 128;
/// The columns in a task of `repeat_back`: few, since a bias's gradient is one row.
const COLUMNS: usize = 128;

/// Adds `get_rows_back`.
pub fn get_rows_back(
    [grad, ids]: [&Tensor; 2],
    out: &Tensor,
    program: &mut Program,
) -> Result<(), Refusal> {
    let rows = out.shape[out.rank() - 2];
    let height = (TASK_VALUES / out.row_len()).max(rows.div_ceil(MOST_PARTS));
    let [grad, ids, out] = [grad, ids, out].map(|tensor| program.view(tensor));
    program.push(Scatter { grad, ids, out, rows, height });
    Ok(())
}

struct Scatter {
    grad: View,
    ids: View,
    out: View,
    /// Rows in one table, and in one task.
    rows: usize,
    height: usize,
}

// SAFETY: a task writes its own rows of `out`, which overlaps no input.
unsafe impl Kernel for Scatter {
    fn tasks(&self) -> usize {
        self.ids.rows() * self.rows.div_ceil(self.height)
    }

    fn scratch(&self) -> usize {
        Scratch::bytes::<f32>(PIECE)
    }

    #[inline(always)]
    fn run<S: Simd>(&self, s: S, tasks: &mut Tasks, mut scratch: Scratch) -> Result<(), BadIndex> {
        let (buffer, parts) = (scratch.take(PIECE), self.rows.div_ceil(self.height));
        for task in tasks {
            let (batch, first) = (task / parts, task % parts * self.height);
            let (own, ids) = (first..self.rows.min(first + self.height), self.ids.row(batch));
            own.clone().for_each(|row| self.out.row(batch * self.rows + row).fill(0f32));
            for pick in 0..ids.len() {
                let row = ids.index(pick, self.rows)?;
                if !own.contains(&row) {
                    continue;
                }
                // SAFETY: the row is this task's.
                let sums = unsafe { self.out.row(batch * self.rows + row).as_mut_slice::<f32>() };
                let (sums, grad) =
                    (sums.expect("results are dense"), self.grad.row(batch * ids.len() + pick));
                for piece in steps(0..sums.len(), PIECE) {
                    let values = grad.span(&piece).all_floats(s, buffer);
                    sums[piece].iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
                }
            }
        }
        Ok(())
    }
}

/// Adds `repeat_back`.
pub fn repeat_back(grad: &Tensor, out: &Tensor, program: &mut Program) -> Result<(), Refusal> {
    let shape = [&vec![1; grad.rank() - out.rank()], &out.shape[..]].concat();
    let out = program.view(out).reshape(shape).ok_or(Refusal::Strides)?;
    let work = (grad.len() / out.len() * out.row_len().min(COLUMNS)).max(COLUMNS);
    let tiles = Tiles::shaped(out.rows(), out.row_len(), (TASK_VALUES / work, COLUMNS));
    program.push(Fold { grad: program.view(grad), out, tiles });
    Ok(())
}

struct Fold {
    grad: View,
    /// With as many axes as `grad`.
    out: View,
    tiles: Tiles,
}

impl Fold {
    /// The row of `grad` that is this copy of this row of the result.
    fn source(&self, mut row: usize, mut copy: usize) -> usize {
        let (mut source, mut step) = (0, 1);
        for (&part, &whole) in self.out.outer_shape().iter().zip(self.grad.outer_shape()).rev() {
            let copies = whole / part;
            source += (copy % copies * part + row % part) * step;
            (row, copy, step) = (row / part, copy / copies, step * whole);
        }
        source
    }
}

// SAFETY: a task writes its own tile of `out`, which does not overlap `grad`.
unsafe impl Kernel for Fold {
    fn tasks(&self) -> usize {
        self.tiles.count()
    }

    fn scratch(&self) -> usize {
        Scratch::bytes::<f32>(PIECE)
    }

    #[inline(always)]
    fn run<S: Simd>(&self, s: S, tasks: &mut Tasks, mut scratch: Scratch) -> Result<(), BadIndex> {
        let (buffer, width) = (scratch.take(PIECE), self.out.row_len());
        for (row, columns) in self.tiles.spans(tasks) {
            let mut sums = [0.0; COLUMNS];
            for copy in 0..self.grad.rows() / self.out.rows() {
                let source = self.grad.row(self.source(row, copy));
                if width == 1 {
                    sums[0] += row_total(s, source, buffer, |value| value);
                    continue;
                }
                for start in (columns.start..source.len()).step_by(width) {
                    let values = source.part(start, columns.len()).all_floats(s, buffer);
                    sums.iter_mut().zip(values).for_each(|(sum, &value)| *sum += f64::from(value));
                }
            }
            let sums = sums.map(|sum| sum as f32);
            self.out.row(row).write(s, columns.start, &sums[..columns.len()]);
        }
        Ok(())
    }
}
