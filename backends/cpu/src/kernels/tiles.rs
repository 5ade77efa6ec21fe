//! Cuts the rows of a tensor into tasks. The cut depends on the shape alone.

use std::ops::Range;

use crate::pool::Tasks;
use crate::view::{MAX_BLOCK, View};

/// The values in a task: a few microseconds of work, and whole blocks of any format.
pub const TASK_VALUES: usize = 16_384;

/// The values that are converted to `f32` at a time; a few such pieces fit the first cache.
pub const PIECE: usize = 4 * MAX_BLOCK;

/// What starting a row costs, in values.
const ROW_COST: usize = 32;

/// The height and width of a tile that is read down and written across.
const TRANSPOSED_TILE: (usize, usize) = (64, 128);

/// `range`, at most `step` at a time.
#[inline(always)]
pub fn steps(range: Range<usize>, step: usize) -> impl Iterator<Item = Range<usize>> {
    let mut rest = range;
    std::iter::from_fn(move || {
        let start = rest.start;
        rest.start = rest.end.min(start + step);
        (start < rest.end).then_some(start..rest.start)
    })
}

/// A grid of tiles over `rows` × `len` values, one tile for each task.
#[derive(Clone, Copy)]
pub struct Tiles {
    rows: usize,
    len: usize,
    height: usize,
    width: usize,
    across: usize,
}

impl Tiles {
    /// Tiles of `height` rows by `width` values. Empty rows get tiles too.
    pub fn shaped(rows: usize, len: usize, (height, width): (usize, usize)) -> Self {
        let (height, width) = (height.max(1), width.max(1));
        Self { rows, len, height, width, across: len.div_ceil(width).max(1) }
    }

    /// Several short rows, or a part of a long one.
    pub fn new(rows: usize, len: usize) -> Self {
        Self::shaped(rows, len, (TASK_VALUES / len.max(ROW_COST), TASK_VALUES))
    }

    /// Whole rows, each as much work as `cost` values.
    pub fn whole_rows(rows: usize, cost: usize) -> Self {
        Self::shaped(rows, 0, (TASK_VALUES / cost.max(ROW_COST), 1))
    }

    /// Tiles that suit all these views, which have one shape.
    pub fn over(views: &[View]) -> Self {
        let (rows, len) = (views[0].rows(), views[0].row_len());
        if views.iter().any(View::is_transposed) && !views.iter().any(|view| view.dtype.is_block())
        {
            let (height, width) = TRANSPOSED_TILE;
            Self::shaped(rows, len, (height, width.max(TASK_VALUES / rows.max(1)).min(PIECE)))
        } else {
            Self::new(rows, len)
        }
    }

    /// How many tiles there are.
    pub fn count(&self) -> usize {
        self.rows.div_ceil(self.height) * self.across
    }

    /// A tile's rows and columns.
    #[inline]
    pub fn get(&self, task: usize) -> (Range<usize>, Range<usize>) {
        let (top, left) = (task / self.across * self.height, task % self.across * self.width);
        (top..self.rows.min(top + self.height), left..self.len.min(left + self.width))
    }

    /// Each row of this thread's tiles, with the tile's columns.
    #[inline(always)]
    pub fn spans(self, tasks: &mut Tasks) -> impl Iterator<Item = (usize, Range<usize>)> {
        let (mut rows, mut columns) = (0..0, 0..0);
        std::iter::from_fn(move || {
            if rows.is_empty() {
                (rows, columns) = self.get(tasks.next()?);
            }
            Some((rows.next()?, columns.clone()))
        })
    }

    /// Each row of this thread's tiles.
    #[inline(always)]
    pub fn rows(self, tasks: &mut Tasks) -> impl Iterator<Item = usize> {
        self.spans(tasks).map(|(row, _)| row)
    }
}
