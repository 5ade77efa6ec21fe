//! Moving a row's values as they are stored, and computing them in place.

use std::ops::Range;

use bytemuck::Pod;
use opdock_sdk::DType;

use super::Row;
use crate::simd::Simd;

impl Row {
    /// How the values are stored.
    #[inline]
    pub fn dtype(self) -> DType {
        self.dtype
    }

    /// How many values there are.
    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    /// The values in `range`, which is whole blocks.
    #[inline]
    pub fn span(self, range: &Range<usize>) -> Self {
        self.part(range.start, range.len())
    }

    /// One value of a plain row, as any type of its size.
    #[inline(always)]
    pub fn get<T: Pod>(self, index: usize) -> T {
        // SAFETY: the value is in the row, which nothing writes meanwhile.
        unsafe { self.place::<T>(index).read_unaligned() }
    }

    /// The inverse of [`Row::get`].
    #[inline(always)]
    pub fn set<T: Pod>(self, index: usize, value: T) {
        // SAFETY: the value is in the row, which is this task's to write.
        unsafe { self.place::<T>(index).write_unaligned(value) }
    }

    #[inline(always)]
    fn place<T>(self, index: usize) -> *mut T {
        let fits = match self.dtype {
            DType::F16 | DType::BF16 => size_of::<T>() == 2,
            DType::F32 | DType::I32 => size_of::<T>() == 4,
            dtype => dtype == DType::I64 && size_of::<T>() == 8,
        };
        assert!(fits && index < self.len);
        self.block(index).cast()
    }

    /// Copies a row of the same dtype and length, bit for bit.
    pub fn copy_from(self, from: Self) {
        assert!(self.dtype == from.dtype && self.len == from.len);
        // SAFETY: this row is this task's to write, and `from` is elsewhere.
        if let (Some(to), Some(from)) = (unsafe { self.as_mut_slice::<u8>() }, from.as_slice()) {
            return to.copy_from_slice(from);
        }
        match self.dtype.block_bytes() {
            2 => self.copy_values::<u16>(from),
            4 => self.copy_values::<u32>(from),
            8 => self.copy_values::<u64>(from),
            bytes => {
                for index in 0..self.len / self.dtype.block_len() {
                    // SAFETY: as above; the block is in both rows.
                    unsafe { self.block(index).copy_from(from.block(index), bytes) };
                }
            }
        }
    }

    fn copy_values<T: Pod>(self, from: Self) {
        if from.stride == 0 && from.len > 0 {
            return self.fill(from.get::<T>(0));
        }
        for index in 0..self.len {
            self.set(index, from.get::<T>(index));
        }
    }

    /// Sets every value of a plain row.
    pub fn fill<T: Pod>(self, value: T) {
        // SAFETY: this row is this task's to write.
        match unsafe { self.as_mut_slice() } {
            Some(values) => values.fill(value),
            None => (0..self.len).for_each(|index| self.set(index, value)),
        }
    }

    /// All the values: in place if they are adjacent `f32`, else at the start of `buffer`.
    #[inline(always)]
    pub fn all_floats<S: Simd>(self, s: S, buffer: &mut [f32]) -> &[f32] {
        match (self.dtype == DType::F32).then(|| self.as_slice()).flatten() {
            Some(values) => values,
            None if self.stride == 0 && self.len > 0 && self.dtype.is_float() => {
                buffer[..self.len].fill(self.float(0));
                &buffer[..self.len]
            }
            None => self.floats(s, 0, &mut buffer[..self.len]),
        }
    }

    /// Lets `compute` write all the values: in place if they are adjacent `f32`, else through
    /// the start of `buffer`. It may not read this row in any other way.
    #[inline(always)]
    pub fn produce<S: Simd>(self, s: S, buffer: &mut [f32], compute: impl FnOnce(&mut [f32])) {
        // SAFETY: this row is this task's to write, and `compute` has no other way to it.
        let direct = (self.dtype == DType::F32).then(|| unsafe { self.as_mut_slice() }).flatten();
        let is_staged = direct.is_none();
        let values = direct.unwrap_or_else(|| &mut buffer[..self.len]);
        compute(values);
        if is_staged {
            self.write(s, 0, values);
        }
    }
}
