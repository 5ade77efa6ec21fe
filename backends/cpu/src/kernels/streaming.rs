//! Stores that pass the caches by, for results too large to stay in them. An ordinary store first
//! reads its cache line from memory, which makes a copy move half as many bytes again.

use crate::scratch::Line;
use crate::view::View;

/// The size from which a result is streamed.
const LARGE: usize = 32 << 20;

/// The bytes to prepare at a time: few, so that the next loads overlap these stores.
pub const BURST: usize = 1024;

/// Whether to stream this result. Arm's cores notice such writes by themselves.
pub fn suits(out: &View) -> bool {
    cfg!(target_arch = "x86_64")
        && out.bytes() >= LARGE
        && out.dtype.row_bytes(out.row_len()) >= BURST
}

/// How many values of `T` come before the first whole cache line.
pub fn lead<T>(values: &[T]) -> usize {
    values.as_ptr().addr().wrapping_neg() % size_of::<Line>() / size_of::<T>()
}

/// Writes a slice from front to back. Dropping it makes the stores visible.
pub struct Stream<'a>(pub &'a mut [u8]);

impl Stream<'_> {
    /// Appends `bytes`.
    #[inline(always)]
    pub fn write(&mut self, bytes: &[u8]) {
        let (to, rest) = std::mem::take(&mut self.0).split_at_mut(bytes.len());
        self.0 = rest;
        let (before, lines, after) = bytemuck::pod_align_to_mut::<u8, Line>(to);
        let (head, body) = bytes.split_at(before.len());
        let (body, tail) = body.as_chunks();
        for (line, bytes) in lines.iter_mut().zip(body) {
            store(line, bytes);
        }
        for (to, from) in [(before, head), (after, tail)] {
            if !to.is_empty() {
                to.copy_from_slice(from);
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn store(line: &mut Line, bytes: &[u8; 64]) {
    use std::arch::x86_64::{__m128i, _mm_stream_si128};
    let quarters: &mut [__m128i; 4] = bytemuck::cast_mut(line);
    for (to, from) in quarters.iter_mut().zip(bytes.as_chunks::<16>().0) {
        // SAFETY: SSE2 is part of x86-64. The stream holds on to the line until its fence.
        unsafe { _mm_stream_si128(to, bytemuck::cast(*from)) };
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn store(line: &mut Line, bytes: &[u8; 64]) {
    *line = bytemuck::cast(*bytes);
}

#[cfg(target_arch = "x86_64")]
impl Drop for Stream<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: SSE is part of x86-64.
        unsafe { std::arch::x86_64::_mm_sfence() };
    }
}
