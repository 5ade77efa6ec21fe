//! A tensor as a kernel sees it: an address, a type and strides, and rows that convert to f32.
//!
//! The host keeps a view's memory alive, and touches none of it, while its kernel runs. That no
//! two tasks of a step write the same bytes, or read what another writes, is the promise of
//! [`Kernel`](crate::kernels::Kernel). Within those terms every safe method here is
//! bounds-checked, so a wrong index is a caught panic and never a stray access.

mod layout;
mod values;

use std::ops::Deref;

use bytemuck::Pod;
use half::{bf16, f16};
use opdock_sdk::ops::blocks;
use opdock_sdk::{DType, Dims, TensorType};

use crate::pool::BadIndex;
use crate::simd::{Element, LANES, Simd};

/// The most values in a block of any format.
pub const MAX_BLOCK: usize = 256;

/// A place in a buffer. Outside `compile` it points nowhere, and is never used.
#[derive(Clone, Copy, Debug)]
pub struct Address(pub *mut u8);

// SAFETY: buffers belong to no thread; the module's header says who may access them when.
unsafe impl Send for Address {}
// SAFETY: as for `Send`.
unsafe impl Sync for Address {}

/// A strided tensor. It dereferences to its dtype and shape.
#[derive(Clone, Debug)]
pub struct View {
    address: Address,
    ty: TensorType,
    strides: Dims,
    /// The bytes from each row to the next, where one number says it.
    row_stride: Option<usize>,
    rows: usize,
}

impl Deref for View {
    type Target = TensorType;

    fn deref(&self) -> &TensorType {
        &self.ty
    }
}

impl View {
    /// # Safety
    /// Whenever a kernel that holds the view runs, every value is in bounds and aligned.
    pub unsafe fn new(address: Address, ty: TensorType, strides: Dims) -> Self {
        let outer = ty.outer_shape().iter().zip(&strides).filter(|&(&extent, _)| extent != 1);
        let mut axes = outer.rev().peekable();
        let step = axes.peek().map_or(0, |&(_, &stride)| stride);
        let even = axes.try_fold(step, |expected, (&extent, &stride)| {
            (stride == expected).then_some(expected * extent)
        });
        Self { address, rows: ty.rows(), row_stride: even.map(|_| step), ty, strides }
    }

    /// The first value.
    pub fn address(&self) -> Address {
        self.address
    }

    /// Bytes for one step along each axis; along the last, a step is a block.
    pub fn strides(&self) -> &[usize] {
        &self.strides
    }

    /// The bytes from each row to the next, where one number says it.
    pub fn row_stride(&self) -> Option<usize> {
        self.row_stride
    }

    /// Whether the values lie in row-major order with no gaps.
    pub fn is_dense(&self) -> bool {
        self.ty.is_dense(&self.strides)
    }

    /// Whether each row's blocks are adjacent.
    pub fn has_dense_rows(&self) -> bool {
        self.row_len() <= self.dtype.block_len() || self.block_stride() == self.dtype.block_bytes()
    }

    fn block_stride(&self) -> usize {
        self.strides.last().copied().unwrap_or(self.dtype.block_bytes())
    }

    /// The same values with two axes exchanged. A block format's last axis must stay.
    pub fn swap_axes(&self, a: usize, b: usize) -> Self {
        assert!(!self.dtype.is_block() || a.max(b) + 1 < self.rank());
        let (mut ty, mut strides) = (self.ty.clone(), self.strides.clone());
        ty.shape.swap(a, b);
        strides.swap(a, b);
        // SAFETY: the same values.
        unsafe { Self::new(self.address, ty, strides) }
    }

    /// The same values in another shape, if they are dense.
    pub fn reshape(&self, shape: impl Into<Dims>) -> Option<Self> {
        let ty = TensorType::new(self.dtype, shape);
        assert_eq!(ty.len(), self.len());
        let strides = ty.dense_strides();
        // SAFETY: the same bytes.
        self.is_dense().then(|| unsafe { Self::new(self.address, ty, strides) })
    }

    /// The values repeated up to `shape`, by NumPy's rule.
    pub fn broadcast(&self, shape: &[usize]) -> Self {
        let mut strides = Dims::zeros(shape.len() - self.rank());
        let wanted = &shape[strides.len()..];
        for ((&extent, &stride), &wanted) in self.shape.iter().zip(&self.strides).zip(wanted) {
            assert!(extent == wanted || extent == 1);
            strides.push(if extent == wanted { stride } else { 0 });
        }
        // SAFETY: the new axes have no stride, and the others keep their extents.
        unsafe { Self::new(self.address, TensorType::new(self.dtype, shape), strides) }
    }

    /// A row, counted in row-major order through all the outer axes.
    #[inline]
    pub fn row(&self, index: usize) -> Row {
        assert!(index < self.rows);
        self.row_from(self.row_stride.map_or_else(|| self.row_offset(index), |step| index * step))
    }

    /// A row, by its index along each outer axis.
    #[inline]
    pub fn row_at<const AXES: usize>(&self, indices: [usize; AXES]) -> Row {
        assert_eq!(AXES + 1, self.rank());
        let mut offset = 0;
        for (axis, index) in indices.into_iter().enumerate() {
            assert!(index < self.shape[axis]);
            offset += index * self.strides[axis];
        }
        self.row_from(offset)
    }

    fn row_offset(&self, mut index: usize) -> usize {
        let mut offset = 0;
        for (&extent, &stride) in self.outer_shape().iter().zip(&self.strides).rev() {
            offset += index % extent * stride;
            index /= extent;
        }
        offset
    }

    #[inline]
    fn row_from(&self, offset: usize) -> Row {
        let (dtype, len) = (self.dtype, self.shape.last().copied().unwrap_or(1));
        Row { start: self.address.0.wrapping_add(offset), stride: self.block_stride(), dtype, len }
    }
}

/// One row of a [`View`], for use within a task.
#[derive(Clone, Copy)]
pub struct Row {
    start: *mut u8,
    stride: usize,
    dtype: DType,
    len: usize,
}

impl Row {
    /// Where the row starts.
    #[inline]
    pub fn as_ptr(self) -> *mut u8 {
        self.start
    }

    /// Where the block (or plain value) with this index lies.
    #[inline]
    fn block(self, index: usize) -> *mut u8 {
        self.start.wrapping_add(index * self.stride)
    }

    /// The bytes of one block, or of one plain value.
    #[inline]
    pub fn block_bytes<'a>(self, index: usize) -> &'a [u8] {
        assert!(index * self.dtype.block_len() < self.len);
        // SAFETY: the block is in the row, which nothing writes meanwhile.
        unsafe { std::slice::from_raw_parts(self.block(index), self.dtype.block_bytes()) }
    }

    /// The row in place, if its blocks are adjacent. `T` is its element type, or `u8`.
    #[inline(always)]
    pub fn as_slice<'a, T: Pod>(self) -> Option<&'a [T]> {
        // SAFETY: the bytes are the row's, which nothing writes meanwhile.
        self.dense_bytes().map(|bytes| bytemuck::cast_slice(unsafe { &*bytes }))
    }

    /// [`Row::as_slice`], to write.
    ///
    /// # Safety
    /// Nothing else, in this task or another, refers to the row while the slice lives.
    #[inline(always)]
    pub unsafe fn as_mut_slice<'a, T: Pod>(self) -> Option<&'a mut [T]> {
        // SAFETY: the bytes are the row's, and the caller's alone.
        self.dense_bytes().map(|bytes| bytemuck::cast_slice_mut(unsafe { &mut *bytes }))
    }

    #[inline(always)]
    fn dense_bytes(self) -> Option<*mut [u8]> {
        let (block_len, block_bytes) = (self.dtype.block_len(), self.dtype.block_bytes());
        let bytes = (self.len >> block_len.trailing_zeros()) * block_bytes;
        let start = if bytes == 0 { std::ptr::dangling_mut::<u64>().cast() } else { self.start };
        (self.stride == block_bytes || self.len <= block_len)
            .then(|| std::ptr::slice_from_raw_parts_mut(start, bytes))
    }

    /// `len` values from `start` on; both are whole blocks.
    #[inline(always)]
    pub fn part(self, start: usize, len: usize) -> Self {
        let block_len = self.dtype.block_len();
        assert!(start + len <= self.len && (start | len) & (block_len - 1) == 0);
        Self { start: self.block(start >> block_len.trailing_zeros()), len, ..self }
    }

    /// One value of an `i32` or `i64` row.
    #[inline]
    pub fn int(self, index: usize) -> i64 {
        let bytes = self.block_bytes(index);
        match self.dtype {
            DType::I32 => bytemuck::pod_read_unaligned::<i32>(bytes).into(),
            _ => bytemuck::pod_read_unaligned(bytes),
        }
    }

    /// One value of an `i32` or `i64` row, as an index below `extent`.
    #[inline]
    pub fn index(self, position: usize, extent: usize) -> Result<usize, BadIndex> {
        let index = self.int(position);
        usize::try_from(index)
            .ok()
            .filter(|&index| index < extent)
            .ok_or(BadIndex { index, extent })
    }

    /// One value of a float row.
    #[inline]
    pub fn float(self, index: usize) -> f32 {
        let bytes = self.block_bytes(index);
        match self.dtype {
            DType::F16 => bytemuck::pod_read_unaligned::<f16>(bytes).to_f32(),
            DType::BF16 => bytemuck::pod_read_unaligned::<bf16>(bytes).to_f32(),
            _ => bytemuck::pod_read_unaligned(bytes),
        }
    }

    /// As many values as `buffer` holds, from `start` on: in place where they are adjacent `f32`,
    /// and otherwise [read](Row::read) into `buffer`.
    #[inline(always)]
    pub fn floats<S: Simd>(self, s: S, start: usize, buffer: &mut [f32]) -> &[f32] {
        if self.dtype == DType::F32
            && let Some(values) = self.as_slice()
        {
            return &values[start..start + buffer.len()];
        }
        self.read(s, start, buffer);
        buffer
    }

    /// Converts the values from `start` on, of any float or block dtype, into `out`.
    #[inline(never)]
    pub fn read<S: Simd>(self, s: S, start: usize, out: &mut [f32]) {
        match self.dtype {
            DType::F32 => self.part(start, out.len()).widen::<S, f32>(s, out),
            DType::F16 => self.part(start, out.len()).widen::<S, f16>(s, out),
            DType::BF16 => self.part(start, out.len()).widen::<S, bf16>(s, out),
            _ => self.decode(s, start, out),
        }
    }

    /// Converts `bytes`, which are aligned, adjacent values of any float or block dtype.
    pub fn convert<S: Simd>(s: S, dtype: DType, bytes: &[u8], out: &mut [f32]) {
        assert_eq!(bytes.len(), dtype.row_bytes(out.len()));
        let (start, stride) = (bytes.as_ptr().cast_mut(), dtype.block_bytes());
        Self { start, stride, dtype, len: out.len() }.read(s, 0, out);
    }

    /// Rounds `values` into the row from `start` on. For a block dtype they are whole blocks.
    #[inline(never)]
    pub fn write<S: Simd>(self, s: S, start: usize, values: &[f32]) {
        let part = self.part(start, values.len());
        match self.dtype {
            DType::F32 => part.narrow::<S, f32>(s, values),
            DType::F16 => part.narrow::<S, f16>(s, values),
            DType::BF16 => part.narrow::<S, bf16>(s, values),
            _ => part.encode(s, values),
        }
    }

    fn widen<S: Simd, E: Element>(self, s: S, out: &mut [f32]) {
        s.vectorize(
            #[inline(always)]
            || {
                let mut done = 0;
                if let Some(values) = self.as_slice::<E>() {
                    for (values, out) in values.as_chunks().0.iter().zip(out.as_chunks_mut().0) {
                        *out = f32::narrow(s, E::load(s, values));
                        done += LANES;
                    }
                }
                for out in out[done..].chunks_mut(LANES) {
                    let mut gathered = [E::default(); LANES];
                    for (lane, value) in gathered[..out.len()].iter_mut().enumerate() {
                        // SAFETY: `out` is as long as the row.
                        *value = unsafe { self.block(done + lane).cast::<E>().read() };
                    }
                    s.store(E::load(s, &gathered), out);
                    done += LANES;
                }
            },
        );
    }

    fn narrow<S: Simd, E: Element>(self, s: S, values: &[f32]) {
        s.vectorize(
            #[inline(always)]
            || {
                let mut done = 0;
                // SAFETY: these values are this task's to write, and `values` is elsewhere.
                if let Some(out) = unsafe { self.as_mut_slice::<E>() } {
                    for (values, out) in values.as_chunks().0.iter().zip(out.as_chunks_mut().0) {
                        *out = E::narrow(s, f32::load(s, values));
                        done += LANES;
                    }
                }
                for values in values[done..].chunks(LANES) {
                    for &value in &E::narrow(s, s.load(values))[..values.len()] {
                        // SAFETY: `values` is as long as the row, which is this task's to write.
                        unsafe { self.block(done).cast::<E>().write(value) };
                        done += 1;
                    }
                }
            },
        );
    }

    fn decode<S: Simd>(self, s: S, mut start: usize, mut out: &mut [f32]) {
        let block_len = self.dtype.block_len();
        while !out.is_empty() {
            let (skipped, whole) = (start % block_len, out.len() / block_len * block_len);
            let mut count = whole;
            if skipped == 0
                && whole > 0
                && let Some(bytes) = self.part(start, whole).as_slice()
            {
                decode_blocks(s, self.dtype, bytes, &mut out[..whole]);
            } else {
                let block = &mut [0.0; MAX_BLOCK][..block_len];
                decode_blocks(s, self.dtype, self.block_bytes(start / block_len), block);
                count = out.len().min(block_len - skipped);
                out[..count].copy_from_slice(&block[skipped..][..count]);
            }
            (start, out) = (start + count, &mut out[count..]);
        }
    }

    fn encode<S: Simd>(self, s: S, values: &[f32]) {
        // SAFETY: the row is this task's to write, and `values` is elsewhere.
        if let Some(bytes) = unsafe { self.as_mut_slice() } {
            return s.vectorize(
                #[inline(always)]
                || blocks::encode_inlined(self.dtype, values, bytes),
            );
        }
        let bytes = self.dtype.block_bytes();
        for (index, values) in values.chunks_exact(self.dtype.block_len()).enumerate() {
            // SAFETY: `values` is as long as the row, which is this task's to write.
            let block = unsafe { std::slice::from_raw_parts_mut(self.block(index), bytes) };
            blocks::encode(self.dtype, values, block);
        }
    }
}

fn decode_blocks<S: Simd>(s: S, dtype: DType, bytes: &[u8], out: &mut [f32]) {
    s.vectorize(
        #[inline(always)]
        || blocks::decode_inlined(dtype, bytes, out),
    );
}
