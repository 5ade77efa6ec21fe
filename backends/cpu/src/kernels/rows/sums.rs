//! `sum_rows`, `mean`, `sum` and `cumsum`.

use opdock_sdk::{DType, Refusal, Tensor, TensorType};

use super::{RowOp, Workspace, each_row};
use crate::kernels::Kernel;
use crate::kernels::tiles::{PIECE, Tiles, steps};
use crate::pool::{BadIndex, Tasks};
use crate::program::Program;
use crate::scratch::Scratch;
use crate::simd::{LANES, Simd};
use crate::view::{Row, View};

/// The sum of each value's `term`. The compiler vectorises it for the caller's level.
#[inline(always)]
pub fn total(values: &[f32], term: impl Fn(f64) -> f64) -> f64 {
    let (vectors, rest) = values.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for vector in vectors {
        for lane in 0..LANES {
            sums[lane] += term(vector[lane].into());
        }
    }
    let mut total = sum_lanes(sums);
    for &value in rest {
        total += term(value.into());
    }
    total
}

/// Out of line, so that its shape does not narrow the vectors of the loop before it.
#[inline(never)]
fn sum_lanes(mut sums: [f64; LANES]) -> f64 {
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            sums[lane] += sums[lane + half];
        }
    }
    sums[0]
}

/// [`total`] over a row of any float dtype and stride. `buffer` holds a [`PIECE`].
#[inline(always)]
pub fn row_total<S: Simd>(s: S, row: Row, buffer: &mut [f32], term: impl Fn(f64) -> f64) -> f64 {
    let mut sum = 0.0;
    for piece in steps(0..row.len(), PIECE) {
        sum += total(row.span(&piece).all_floats(s, buffer), &term);
    }
    sum
}

/// Adds `sum_rows`.
pub fn sum_rows(x: &Tensor, out: &Tensor, program: &mut Program) -> Result<(), Refusal> {
    each_row(RowSum { divisor: 1.0 }, program.view(x), program.view(out), program)
}

/// Adds `mean`.
pub fn mean(x: &Tensor, out: &Tensor, program: &mut Program) -> Result<(), Refusal> {
    each_row(RowSum { divisor: x.row_len() as f64 }, program.view(x), program.view(out), program)
}

/// Adds `cumsum`.
pub fn cumsum(x: &Tensor, out: &Tensor, program: &mut Program) -> Result<(), Refusal> {
    each_row(RunningSum, program.view(x), program.view(out), program)
}

/// Adds `sum`: a sum for each tile, then their total.
pub fn sum(x: &Tensor, out: &Tensor, program: &mut Program) -> Result<(), Refusal> {
    let views = View::coalesce([program.view(x)]);
    let (tiles, [x]) = (Tiles::over(&views), views);
    let partials = program.temporary(TensorType::new(DType::I64, [tiles.count()]));
    program.push(TileSums { x, tiles, partials: partials.clone() });
    each_row(GrandTotal, partials, program.view(out), program)
}

struct RowSum {
    divisor: f64,
}

impl RowOp for RowSum {
    #[inline(always)]
    fn apply<S: Simd>(&self, s: S, _: usize, x: Row, out: Row, work: &mut Workspace) {
        out.set(0, (row_total(s, x, work.piece, |value| value) / self.divisor) as f32);
    }
}

struct RunningSum;

impl RowOp for RunningSum {
    #[inline(always)]
    fn apply<S: Simd>(&self, s: S, _: usize, x: Row, out: Row, work: &mut Workspace) {
        let mut sum = 0.0;
        for piece in steps(0..x.len(), PIECE) {
            out.span(&piece).produce(s, work.piece, |values| {
                x.read(s, piece.start, values);
                for value in values {
                    sum += f64::from(*value);
                    *value = sum as f32;
                }
            });
        }
    }
}

struct TileSums {
    x: View,
    tiles: Tiles,
    /// An `f64` for each tile; no dtype has that name.
    partials: View,
}

// SAFETY: a task writes its own partial sum.
unsafe impl Kernel for TileSums {
    fn tasks(&self) -> usize {
        self.tiles.count()
    }

    fn scratch(&self) -> usize {
        Scratch::bytes::<f32>(PIECE)
    }

    #[inline(always)]
    fn run<S: Simd>(&self, s: S, tasks: &mut Tasks, mut scratch: Scratch) -> Result<(), BadIndex> {
        let buffer = scratch.take(PIECE);
        for task in tasks {
            let ((rows, columns), mut sum) = (self.tiles.get(task), 0.0);
            for row in rows {
                sum += row_total(s, self.x.row(row).span(&columns), buffer, |value| value);
            }
            self.partials.row(0).set::<f64>(task, sum);
        }
        Ok(())
    }
}

struct GrandTotal;

impl RowOp for GrandTotal {
    #[inline(always)]
    fn apply<S: Simd>(&self, _: S, _: usize, partials: Row, out: Row, _: &mut Workspace) {
        let sum = (0..partials.len()).fold(0.0, |sum, tile| sum + partials.get::<f64>(tile));
        out.set(0, sum as f32);
    }
}
