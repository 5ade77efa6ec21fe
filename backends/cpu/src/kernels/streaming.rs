//! Stores that pass the caches by, for results too large to stay in them. An ordinary store first
//! reads its cache line from memory, which makes a copy move half as many bytes again.

use std::ops::Range;

use super::tiles::{TASK_VALUES, Tiles, steps};
use crate::scratch::Line;
use crate::simd::{Simd, addresses, prefetch_range};
use crate::view::View;

/// The size from which a result is streamed.
const LARGE: usize = 32 << 20;

/// The bytes to prepare at a time: few, so that the next loads overlap these stores.
const BURST: usize = 512;

/// How far ahead of a burst its inputs are asked for, in bytes.
const AHEAD: usize = 4096;

/// How many times the usual size a task may grow, and how many tasks must be left if it does.
const MOST_GROWTH: usize = 16;
const FEWEST_TASKS: usize = 256;

/// Whether to stream this result. Arm's cores notice such writes by themselves.
pub fn suits(out: &View) -> bool {
    cfg!(target_arch = "x86_64")
        && out.bytes() >= LARGE
        && out.dtype.row_bytes(out.row_len()) >= AHEAD
}

/// Tiles for views of one shape, the last of which is the result. Long streamed rows are cut into
/// fewer pieces, because each piece ends with a fence that waits for memory.
pub fn tiles(views: &[View]) -> Tiles {
    let out = &views[views.len() - 1];
    let (rows, len) = (out.rows(), out.row_len());
    if !suits(out) || len <= TASK_VALUES || views.iter().any(View::is_transposed) {
        return Tiles::over(views);
    }
    let growth = (rows * len / TASK_VALUES / FEWEST_TASKS).clamp(1, MOST_GROWTH);
    Tiles::shaped(rows, len, (1, growth * TASK_VALUES))
}

/// Cuts a result into bursts that, but for the first, start on a cache line.
#[inline(always)]
pub fn bursts<T>(out: &[T]) -> impl Iterator<Item = Range<usize>> + use<T> {
    let lead = out.as_ptr().addr().wrapping_neg() % size_of::<Line>() / size_of::<T>();
    let (lead, burst) = (lead.min(out.len()), BURST / size_of::<T>());
    steps(0..lead, burst).chain(steps(lead..out.len(), burst))
}

/// Asks for the memory that the burst some way after this one will read.
#[inline(always)]
pub fn read_ahead<T>(burst: &[T]) {
    let here = addresses(burst);
    prefetch_range(here.start + AHEAD..here.end + AHEAD);
}

/// Copies a slice.
#[inline(always)]
pub fn copy<S: Simd>(s: S, from: &[u8], to: &mut [u8]) {
    let (bursts, mut stream) = (bursts(to), Stream(to));
    for burst in bursts {
        read_ahead(&from[burst.clone()]);
        stream.write(s, &from[burst]);
    }
}

/// Writes a slice from front to back. Dropping it makes the stores visible.
pub struct Stream<'a>(pub &'a mut [u8]);

impl Stream<'_> {
    /// Appends `bytes`.
    #[inline(always)]
    pub fn write<S: Simd>(&mut self, s: S, bytes: &[u8]) {
        let (to, rest) = std::mem::take(&mut self.0).split_at_mut(bytes.len());
        self.0 = rest;
        let (before, lines, after) = bytemuck::pod_align_to_mut::<u8, Line>(to);
        let (head, body) = bytes.split_at(before.len());
        let (body, tail) = body.as_chunks();
        for (line, bytes) in lines.iter_mut().zip(body) {
            // SAFETY: the stream holds on to the line until its fence.
            unsafe { s.stream(bytes, line) };
        }
        for (to, from) in [(before, head), (after, tail)] {
            if !to.is_empty() {
                to.copy_from_slice(from);
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
impl Drop for Stream<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: SSE is part of x86-64.
        unsafe { std::arch::x86_64::_mm_sfence() };
    }
}
