//! `get_rows` and `set_rows`: rows that ids pick out of a table.

use opdock_sdk::{Refusal, Tensor};

use super::transfer::{BUFFER_BYTES, transfer_row};
use crate::kernels::Kernel;
use crate::kernels::tiles::{PIECE, Tiles};
use crate::pool::{BadIndex, Tasks};
use crate::program::Program;
use crate::scratch::Scratch;
use crate::simd::Simd;
use crate::view::View;

/// The id that `set_rows` skips.
pub const SKIPPED: i64 = -1;

/// Adds `get_rows` from a plain table.
pub fn get_rows(
    [table, ids]: [&Tensor; 2],
    out: &Tensor,
    program: &mut Program,
) -> Result<(), Refusal> {
    IndexedRows::push(Direction::Get, [table, ids, out], program)
}

/// Adds `set_rows`, whose result has the table's memory.
pub fn set_rows(
    [src, ids]: [&Tensor; 2],
    out: &Tensor,
    program: &mut Program,
) -> Result<(), Refusal> {
    IndexedRows::push(Direction::Set, [out, ids, src], program)
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Get,
    Set,
}

struct IndexedRows {
    direction: Direction,
    table: View,
    ids: View,
    /// A row for each id.
    rows: View,
    tiles: Tiles,
}

impl IndexedRows {
    fn push(
        direction: Direction,
        tensors: [&Tensor; 3],
        program: &mut Program,
    ) -> Result<(), Refusal> {
        let [table, ids, rows] = tensors.map(|tensor| program.view(tensor));
        let tiles = Tiles::new(rows.rows(), rows.row_len());
        program.push(Self { direction, table, ids, rows, tiles });
        Ok(())
    }
}

// SAFETY: a task writes the rows of its own ids. Equal ids in `set_rows` make two tasks write one
// row, which the op leaves unspecified; no task reads it, and any bits are a valid value.
unsafe impl Kernel for IndexedRows {
    fn tasks(&self) -> usize {
        self.tiles.count()
    }

    fn scratch(&self) -> usize {
        BUFFER_BYTES
    }

    #[inline(always)]
    fn run<S: Simd>(&self, s: S, tasks: &mut Tasks, mut scratch: Scratch) -> Result<(), BadIndex> {
        let buffer = scratch.take(PIECE);
        let (picks, extent) = (self.ids.row_len(), self.table.shape[self.table.rank() - 2]);
        for (row, columns) in self.tiles.spans(tasks) {
            let (batch, pick) = (row / picks, row % picks);
            let ids = self.ids.row(batch);
            if self.direction == Direction::Set && ids.int(pick) == SKIPPED {
                continue;
            }
            let entry = self.table.row(batch * extent + ids.index(pick, extent)?).span(&columns);
            let row = self.rows.row(row).span(&columns);
            match self.direction {
                Direction::Get => transfer_row(s, entry, row, buffer),
                Direction::Set => transfer_row(s, row, entry, buffer),
            }
        }
        Ok(())
    }
}
