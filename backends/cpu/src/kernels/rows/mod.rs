//! The ops that work on each row as a whole.
//!
//! A task takes whole rows. Sums are kept in `f64`, so that they neither drift on long rows nor
//! overflow on large values.

pub mod back;
pub mod norm;
pub mod order;
pub mod soft_max;
pub mod sums;

use opdock_sdk::{Refusal, Tensor};

use super::Kernel;
use super::tiles::{PIECE, Tiles};
use crate::pool::{BadIndex, Tasks};
use crate::program::Program;
use crate::scratch::Scratch;
use crate::simd::Simd;
use crate::view::{Row, View};

/// Turns one row into another, of any length.
trait RowOp: Send + Sync + 'static {
    /// Bytes of scratch, beside the [`PIECE`] that every op gets.
    fn scratch(&self) -> usize {
        0
    }

    /// Computes the row with this index. Mark it `#[inline(always)]`.
    fn apply<S: Simd>(&self, s: S, index: usize, x: Row, out: Row, work: &mut Workspace);
}

/// A thread's memory for a [`RowOp`].
struct Workspace<'a> {
    piece: &'a mut [f32],
    /// What [`RowOp::scratch`] asked for.
    extra: &'a mut [u64],
}

struct EachRow<O> {
    op: O,
    x: View,
    out: View,
    tiles: Tiles,
}

/// Adds a step. `out` has as many rows as `x`.
fn each_row(op: impl RowOp, x: View, out: View, program: &mut Program) -> Result<(), Refusal> {
    program.push(EachRow { tiles: Tiles::whole_rows(x.rows(), x.row_len()), op, x, out });
    Ok(())
}

/// A dense result with one value for each row of the input, as rows of one value.
fn column(out: &Tensor, program: &Program) -> Result<View, Refusal> {
    program.view(out).reshape([out.len(), 1]).ok_or(Refusal::Strides)
}

// SAFETY: a task writes its own rows of `out`, which overlaps no input.
unsafe impl<O: RowOp> Kernel for EachRow<O> {
    fn tasks(&self) -> usize {
        self.tiles.count()
    }

    fn scratch(&self) -> usize {
        Scratch::bytes::<f32>(PIECE) + Scratch::bytes::<u8>(self.op.scratch())
    }

    #[inline(always)]
    fn run<S: Simd>(&self, s: S, tasks: &mut Tasks, mut scratch: Scratch) -> Result<(), BadIndex> {
        let words = self.op.scratch().div_ceil(size_of::<u64>());
        let mut work = Workspace { piece: scratch.take(PIECE), extra: scratch.take(words) };
        for row in self.tiles.rows(tasks) {
            self.op.apply(s, row, self.x.row(row), self.out.row(row), &mut work);
        }
        Ok(())
    }
}
