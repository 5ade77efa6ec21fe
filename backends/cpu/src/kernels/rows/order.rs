//! `max_rows`, `argmax`, `argsort` and `top_k`: the ops that compare a row's values.
//!
//! They compare integer keys, in which NaN is the largest value and the two zeros are equal.

use opdock_sdk::{DType, Refusal, Tensor};

use super::{RowOp, Workspace, column, each_row};
use crate::kernels::tiles::{PIECE, steps};
use crate::program::Program;
use crate::simd::{LANES, Simd};
use crate::view::Row;

/// Adds `max_rows` or `argmax`; the result's dtype says which.
pub fn largest(x: &Tensor, out: &Tensor, program: &mut Program) -> Result<(), Refusal> {
    each_row(Largest, program.view(x), column(out, program)?, program)
}

/// Adds `argsort` or `top_k`: as many of the first indices in that order as the result holds.
pub fn sort(
    x: &Tensor,
    descending: bool,
    out: &Tensor,
    program: &mut Program,
) -> Result<(), Refusal> {
    let capacity = x.row_len().min(2 * out.row_len() + 2 * LANES);
    each_row(Sort { descending, capacity }, program.view(x), program.view(out), program)
}

#[inline(always)]
fn key(value: f32) -> i32 {
    let magnitude = value.abs().to_bits() as i32;
    let signed = if value < 0.0 { -magnitude } else { magnitude };
    if value.is_nan() { i32::MAX } else { signed }
}

/// The largest of the keys, each exclusive-ored with `flip`.
#[inline(always)]
fn largest_key(values: &[f32], flip: i32) -> i32 {
    let mut largest = i32::MIN;
    for &value in values {
        largest = largest.max(key(value) ^ flip);
    }
    largest
}

struct Largest;

impl RowOp for Largest {
    #[inline(always)]
    fn apply<S: Simd>(&self, s: S, _: usize, x: Row, out: Row, work: &mut Workspace) {
        let (mut best_key, mut best_piece) = (i32::MIN, 0..0);
        for piece in steps(0..x.len(), PIECE) {
            let key = largest_key(x.span(&piece).all_floats(s, work.piece), 0);
            if key > best_key {
                (best_key, best_piece) = (key, piece);
            }
        }
        let values = x.span(&best_piece).all_floats(s, work.piece);
        let mut place = 0;
        for vector in values.as_chunks::<LANES>().0 {
            if largest_key(vector, 0) == best_key {
                break;
            }
            place += LANES;
        }
        while key(values[place]) != best_key {
            place += 1;
        }
        match out.dtype() {
            DType::I32 => out.set(0, (best_piece.start + place) as i32),
            _ => out.set(0, values[place]),
        }
    }
}

/// Keeps the best entries seen so far. When they fill their room it drops all but the wanted
/// number, and from then on passes over any vector that has nothing better than the last of those.
struct Sort {
    descending: bool,
    /// The room, in entries.
    capacity: usize,
}

/// A key above an index, such that entries in ascending order have larger keys first, and equal
/// keys in index order.
#[inline(always)]
fn entry(key: i32, index: usize) -> i64 {
    (i64::from(!key) << 32) | index as i64
}

/// Moves the first `wanted` entries to the front, and gives the last one's key.
#[inline(never)]
fn keep_best(entries: &mut [i64], wanted: usize) -> i32 {
    !(*entries.select_nth_unstable(wanted - 1).1 >> 32) as i32
}

#[inline(never)]
fn write_indices(entries: &mut [i64], out: Row) {
    keep_best(entries, out.len());
    let best = &mut entries[..out.len()];
    best.sort_unstable();
    for (place, &entry) in best.iter().enumerate() {
        out.set(place, entry as i32);
    }
}

impl RowOp for Sort {
    fn scratch(&self) -> usize {
        self.capacity * size_of::<i64>()
    }

    #[inline(always)]
    fn apply<S: Simd>(&self, s: S, _: usize, x: Row, out: Row, work: &mut Workspace) {
        let entries: &mut [i64] = bytemuck::cast_slice_mut(work.extra);
        let flip = if self.descending { 0 } else { !0 };
        let (mut count, mut bar) = (0, None);
        for piece in steps(0..x.len(), PIECE) {
            let vectors = x.span(&piece).all_floats(s, work.piece).chunks(LANES);
            for (vector, start) in vectors.zip(piece.step_by(LANES)) {
                if let Some(whole) = vector.first_chunk::<LANES>()
                    && Some(largest_key(whole, flip)) <= bar
                {
                    continue;
                }
                if count + vector.len() > entries.len() {
                    (count, bar) = (out.len(), Some(keep_best(&mut entries[..count], out.len())));
                }
                for (lane, &value) in vector.iter().enumerate() {
                    entries[count] = entry(key(value) ^ flip, start + lane);
                    count += usize::from(Some(key(value) ^ flip) > bar);
                }
            }
        }
        write_indices(&mut entries[..count], out);
    }
}
