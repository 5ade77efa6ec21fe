//! Evenly spaced, contiguous rows: a [`View`] without its generality, for the hottest paths.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;

use crate::view::{Address, View};

/// Rows of `T`, which may be accessed on the same terms as their view's.
#[derive(Clone, Copy)]
pub struct Grid<T> {
    address: Address,
    /// Bytes from a row to the next.
    pitch: usize,
    pub rows: usize,
    /// Values in a row.
    pub len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> Grid<T> {
    /// The view's rows, if they are contiguous and evenly spaced. `T` is its element type, or `u8`.
    pub fn of(view: &View) -> Option<Self> {
        let pitch = view.row_stride().filter(|_| view.has_dense_rows())?;
        let len = view.dtype.row_bytes(view.row_len()) / size_of::<T>();
        let address =
            if len == 0 { Address(std::ptr::dangling_mut::<T>().cast()) } else { view.address() };
        Some(Self {
            address,
            pitch: if len == 0 { 0 } else { pitch },
            rows: view.rows(),
            len,
            element: PhantomData,
        })
    }

    /// The rows of a result or a temporary.
    pub fn dense(view: &View) -> Self {
        Self::of(view).expect("results and temporaries are dense")
    }

    /// Where part of a row lies.
    #[inline(always)]
    pub fn place(&self, row: usize, part: Range<usize>) -> *mut [T] {
        assert!(row < self.rows && part.start <= part.end && part.end <= self.len);
        let start = self.address.0.wrapping_add(row * self.pitch).cast::<T>();
        std::ptr::slice_from_raw_parts_mut(start.wrapping_add(part.start), part.end - part.start)
    }

    /// Part of a row.
    #[inline(always)]
    pub fn part<'a>(&self, row: usize, part: Range<usize>) -> &'a [T] {
        // SAFETY: the part is in the view, which nothing writes meanwhile.
        unsafe { &*self.place(row, part) }
    }

    /// Part of a row, to write.
    ///
    /// # Safety
    /// Nothing else, in this task or another, refers to the part while the slice lives.
    #[inline(always)]
    pub unsafe fn part_mut<'a>(&self, row: usize, part: Range<usize>) -> &'a mut [T] {
        // SAFETY: the part is in the view, and is the caller's alone.
        unsafe { &mut *self.place(row, part) }
    }
}
