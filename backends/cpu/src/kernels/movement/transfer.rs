//! Copies one view into another of the same shape, converting where their dtypes differ.

use std::ops::Range;

use opdock_sdk::DType;

use crate::kernels::Kernel;
use crate::kernels::streaming;
use crate::kernels::tiles::{PIECE, Tiles, steps};
use crate::pool::{BadIndex, Tasks};
use crate::program::Program;
use crate::scratch::Scratch;
use crate::simd::{Floats, Ints, LANES, Simd, transpose};
use crate::view::{Row, View};

/// The scratch of a kernel that calls [`transfer_row`].
pub const BUFFER_BYTES: usize = Scratch::bytes::<f32>(PIECE);

/// Stores a row in another of the same length, as `cast` does. `buffer` holds a [`PIECE`].
pub fn transfer_row<S: Simd>(s: S, from: Row, to: Row, buffer: &mut [f32]) {
    if from.dtype() == to.dtype() {
        return to.copy_from(from);
    }
    if from.dtype().is_int() && to.dtype().is_int() {
        return (0..to.len()).for_each(|index| store_int(to, index, from.int(index)));
    }
    for piece in steps(0..to.len(), PIECE) {
        let (from, to) = (from.span(&piece), to.span(&piece));
        if from.dtype().is_int() {
            to.produce(s, buffer, |values| {
                for (index, value) in values.iter_mut().enumerate() {
                    *value = from.int(index) as f32;
                }
            });
        } else if to.dtype().is_int() {
            for (index, &value) in from.all_floats(s, buffer).iter().enumerate() {
                store_int(to, index, value as i64);
            }
        } else if to.dtype() == DType::F32 {
            to.produce(s, buffer, |values| from.read(s, 0, values));
        } else {
            to.write(s, 0, from.all_floats(s, buffer));
        }
    }
}

#[inline]
fn store_int(row: Row, index: usize, value: i64) {
    match row.dtype() {
        DType::I32 => row.set(index, value.clamp(i32::MIN.into(), i32::MAX.into()) as i32),
        _ => row.set(index, value),
    }
}

/// The step behind `cast`, `cont`, `concat`, `repeat` and `pad`.
pub struct Transfer {
    from: View,
    to: View,
    tiles: Tiles,
    /// `from` with its last two axes exchanged, where that makes its rows dense and squares of
    /// values can be turned in registers.
    columns: Option<View>,
}

impl Transfer {
    /// Adds the step, unless there is nothing to copy.
    pub fn push(from: View, to: View, program: &mut Program) {
        if to.is_empty() {
            return;
        }
        let views = View::coalesce([from, to]);
        let (tiles, [from, to]) = (Tiles::over(&views), views);
        let turns = from.is_transposed()
            && from.dtype == to.dtype
            && matches!(to.dtype.block_bytes(), 2 | 4)
            && to.has_dense_rows();
        let columns = turns.then(|| from.swap_axes(to.rank() - 2, to.rank() - 1));
        program.push(Self { columns: columns.filter(View::has_dense_rows), from, to, tiles });
    }

    /// Copies the whole squares of a band of at most [`LANES`] rows. Gives the columns left over.
    #[inline(always)]
    fn turn_squares<S: Simd>(&self, s: S, band: &Range<usize>, span: Range<usize>) -> Range<usize> {
        let Some(columns) = &self.columns else { return span };
        let (matrix, top) = (band.start / columns.row_len(), band.start % columns.row_len());
        if band.len() < LANES || top + LANES > columns.row_len() {
            return span;
        }
        let is_wide = self.to.dtype.block_bytes() == 4;
        let (first_column, rest) = (matrix * self.to.row_len(), span.end - span.len() % LANES);
        let rows: [Row; LANES] = std::array::from_fn(|row| self.to.row(band.start + row));
        for left in (span.start..rest).step_by(LANES) {
            let mut square = [s.zero(); LANES];
            for (index, vector) in square.iter_mut().enumerate() {
                let column = columns.row(first_column + left + index).part(top, LANES);
                // SAFETY: these values are adjacent, and nothing writes them meanwhile.
                *vector = unsafe {
                    if is_wide {
                        s.load_words(&*column.as_ptr().cast()).as_floats()
                    } else {
                        s.load_u16(&*column.as_ptr().cast()).as_floats()
                    }
                };
            }
            for (row, &vector) in rows.iter().zip(&transpose(square)) {
                let place = row.part(left, LANES).as_ptr();
                // SAFETY: these values are adjacent, aligned, and this task's to write.
                unsafe {
                    if is_wide {
                        place.cast::<[f32; LANES]>().write(vector.to_array());
                    } else {
                        place.cast::<[u16; LANES]>().write(vector.to_bits().to_u16());
                    }
                }
            }
        }
        rest..span.end
    }
}

// SAFETY: a task writes its own tile of `to`, which does not overlap `from`.
unsafe impl Kernel for Transfer {
    fn tasks(&self) -> usize {
        self.tiles.count()
    }

    fn scratch(&self) -> usize {
        BUFFER_BYTES
    }

    #[inline(always)]
    fn run<S: Simd>(&self, s: S, tasks: &mut Tasks, mut scratch: Scratch) -> Result<(), BadIndex> {
        let buffer = scratch.take(PIECE);
        let streams = self.from.dtype == self.to.dtype && streaming::suits(&self.to);
        for task in tasks {
            let (rows, span) = self.tiles.get(task);
            for band in steps(rows, LANES) {
                let rest = self.turn_squares(s, &band, span.clone());
                for row in band.filter(|_| !rest.is_empty()) {
                    let (from, to) = (self.from.row(row), self.to.row(row));
                    let (from, to) = (from.span(&rest), to.span(&rest));
                    // SAFETY: the row is this task's to write.
                    match (from.as_slice(), unsafe { to.as_mut_slice() }) {
                        (Some(bytes), Some(to)) if streams => streaming::copy(s, bytes, to),
                        _ => transfer_row(s, from, to, buffer),
                    }
                }
            }
        }
        Ok(())
    }
}
