//! A thread's working memory, cut into typed slices.

use bytemuck::{Pod, Zeroable};

use crate::simd::{LANES, Simd};

/// A cache line, which is also one vector.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Line(pub [f32; LANES]);

impl Line {
    /// The line as a vector.
    #[inline(always)]
    pub fn floats<S: Simd>(&self, s: S) -> S::F {
        s.load(&self.0)
    }
}

/// What is left of a thread's working memory. It holds whatever the last kernel left there.
pub struct Scratch<'a>(&'a mut [Line]);

impl<'a> Scratch<'a> {
    /// All of `memory`.
    pub fn new(memory: &'a mut [Line]) -> Self {
        Self(memory)
    }

    /// The bytes that [`Scratch::take`] uses up for `count` values.
    pub const fn bytes<T>(count: usize) -> usize {
        (count * size_of::<T>()).next_multiple_of(size_of::<Line>())
    }

    /// Cuts off `count` values that start on a cache line.
    pub fn take<T: Pod>(&mut self, count: usize) -> &'a mut [T] {
        let lines = Self::bytes::<T>(count) / size_of::<Line>();
        let (taken, rest) = std::mem::take(&mut self.0).split_at_mut(lines);
        self.0 = rest;
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(taken);
        bytemuck::cast_slice_mut(&mut bytes[..count * size_of::<T>()])
    }
}
