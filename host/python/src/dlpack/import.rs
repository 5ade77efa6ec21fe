//! Borrows the memory of another library's array. The producer is trusted only to own the memory that
//! it describes; every other field is checked.

use std::ptr::NonNull;
use std::sync::Arc;

use opdock::ops::MAX_RANK;
use opdock::{DType, RawMemory, TensorType};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyCapsule};
use pyo3::{ffi, intern};

use super::{Description, HOST, IS_COPIED, Legacy, Managed, READ_ONLY, Scalar, VERSION, Versioned};
use crate::error::{Result, invalid};
use crate::tensor::Tensor;

/// The host's memory that CUDA and ROCm have pinned.
const PINNED: [i32; 2] = [3, 11];

/// An array that has been lent to us, in any layout.
pub(crate) struct Foreign {
    start: *mut u8,
    scalar: Scalar,
    /// The extent and the stride in bytes of each axis.
    axes: Vec<(usize, isize)>,
    flags: u64,
    /// A capsule with the [`Debt`], so that it ends under the GIL whichever thread lets it go.
    owner: Py<PyCapsule>,
}

// SAFETY: the pointer is into memory that `owner` keeps, on any thread.
unsafe impl Sync for Foreign {}

/// The duty to call the producer's deleter.
struct Debt<M: Managed>(*mut M);

// SAFETY: DLPack lets any thread call a deleter.
unsafe impl<M: Managed> Send for Debt<M> {}

impl<M: Managed> Drop for Debt<M> {
    fn drop(&mut self) {
        // SAFETY: the capsule was renamed, so the header is live and ours to end.
        unsafe { M::deleter(self.0).inspect(|deleter| deleter(self.0)) };
    }
}

impl Foreign {
    pub(crate) fn borrow(array: &Bound<PyAny>) -> Result<Self> {
        let py = array.py();
        let Some(lend) = array.getattr_opt(intern!(py, "__dlpack__"))? else {
            let kind = array.get_type().name()?;
            let cause = format!("expected a NumPy array or another with __dlpack__, not {kind}");
            return Err(PyTypeError::new_err(cause).into());
        };
        let newest = [(intern!(py, "max_version"), (VERSION[0], VERSION[1]))].into_py_dict(py)?;
        let capsule = match lend.call((), Some(&newest)) {
            Err(error) if error.is_instance_of::<PyTypeError>(py) => lend.call0(),
            other => other,
        }?;
        match capsule.cast::<PyCapsule>() {
            Ok(capsule) if capsule.is_valid_checked(Some(Versioned::NAMES[0])) => {
                Self::consume::<Versioned>(capsule)
            }
            Ok(capsule) if capsule.is_valid_checked(Some(Legacy::NAMES[0])) => {
                Self::consume::<Legacy>(capsule)
            }
            _ => Err(invalid!("__dlpack__ gave no unused DLPack capsule")),
        }
    }

    fn consume<M: Managed>(capsule: &Bound<PyCapsule>) -> Result<Self> {
        let (py, [name, used]) = (capsule.py(), M::NAMES);
        let header = capsule.pointer_checked(Some(name))?.cast::<M>().as_ptr();
        // SAFETY: the capsule is live, and the name is static.
        if unsafe { ffi::PyCapsule_SetName(capsule.as_ptr(), used.as_ptr()) } != 0 {
            return Err(PyErr::fetch(py).into());
        }
        let owner = PyCapsule::new_with_value(py, Debt(header), c"opdock.debt")?.unbind();
        // SAFETY: a capsule of this name holds such a header, which `owner` keeps.
        let contents = unsafe { M::contents(header) };
        let (description, flags) =
            contents.ok_or_else(|| invalid!("the array's DLPack is not version {}", VERSION[0]))?;
        let Description { data, device: [device, _], scalar, byte_offset, .. } = description;
        if device != HOST.0 && !PINNED.contains(&device) {
            return Err(invalid!(
                "the array is on a device of DLPack's type {device}; move it to the CPU"
            ));
        }
        if scalar.lanes != 1 || scalar.bits == 0 || scalar.bits % 8 != 0 {
            return Err(invalid!("opdock has no dtype for {} × {scalar}", scalar.lanes));
        }
        // SAFETY: the description is the producer's, and `owner` keeps what it points to.
        let axes = unsafe { axes(&description) }?;
        if data.is_null() && axes.iter().all(|axis| axis.0 > 0) {
            return Err(invalid!("the array has no memory"));
        }
        let start = data.cast::<u8>().wrapping_add(byte_offset as usize);
        Ok(Self { start, scalar, axes, flags, owner })
    }

    /// Its type; or, where it holds the bytes of a tensor of `dtype` as unsigned integers, that one's.
    pub(crate) fn ty(&self, dtype: Option<DType>) -> Result<TensorType> {
        let (scalar, mut shape) = (self.scalar, Vec::from_iter(self.axes.iter().map(|x| x.0)));
        let dtype = match (scalar.dtype(), dtype) {
            (Some(own), wanted) if wanted.unwrap_or(own) == own => own,
            (_, Some(dtype)) if scalar.is_unsigned() => {
                let bytes = shape.last().unwrap_or(&1) * scalar.bytes();
                let values = (bytes / dtype.block_bytes()).saturating_mul(dtype.block_len());
                if !bytes.is_multiple_of(dtype.block_bytes()) || shape.is_empty() && values != 1 {
                    return Err(invalid!("a row of {bytes} bytes is not whole {dtype} blocks"));
                }
                shape.last_mut().into_iter().for_each(|last| *last = values);
                dtype
            }
            (_, Some(dtype)) => {
                return Err(invalid!("the array is {scalar}, so neither {dtype} nor its bytes"));
            }
            (_, None) => {
                return Err(invalid!(
                    "the array is {scalar}; convert it to float32, float16, bfloat16, int32 or int64"
                ));
            }
        };
        let ty = TensorType::new(dtype, shape);
        ty.validate()?;
        Ok(ty)
    }

    /// Whether this is the array's own memory, in C's order with no gaps.
    pub(crate) fn is_shareable(&self) -> bool {
        self.flags & IS_COPIED == 0 && self.is_dense()
    }

    /// The same memory if it is dense, and else a copy. `dtype` is as for [`Self::ty`].
    pub(crate) fn into_tensor(self, py: Python, dtype: Option<DType>) -> Result<Tensor> {
        let ty = self.ty(dtype)?;
        match NonNull::new(self.start).filter(|_| !ty.is_empty()) {
            None => Tensor::filled(ty, |_| Ok(())),
            Some(start) if self.is_dense() => {
                let bytes = NonNull::slice_from_raw_parts(start, ty.bytes());
                let memory =
                    RawMemory { bytes, is_writable: self.flags & READ_ONLY == 0, spare: 0 };
                // SAFETY: `ty` has the size of the dense array, whose memory the owner keeps.
                Ok(unsafe { Tensor::over(ty, memory, Arc::new(self.owner)) })
            }
            Some(_) => py.detach(|| {
                Tensor::filled(ty, |out| {
                    self.gather(out);
                    Ok(())
                })
            }),
        }
    }

    fn is_dense(&self) -> bool {
        self.dense_tail().0 == 0 || self.axes.iter().any(|axis| axis.0 == 0)
    }

    /// The first axis from which the array is dense, and the bytes in each such run.
    fn dense_tail(&self) -> (usize, usize) {
        let mut run = self.scalar.bytes();
        for (axis, &(extent, stride)) in self.axes.iter().enumerate().rev() {
            if extent > 1 && stride != run as isize {
                return (axis + 1, run);
            }
            run *= extent;
        }
        (0, run)
    }

    /// Copies the values of an array that is not empty, in C's order.
    fn gather(&self, out: &mut [u8]) {
        let (outer, run) = self.dense_tail();
        let (mut index, mut offset) = ([0; MAX_RANK], 0);
        for piece in out.chunks_exact_mut(run) {
            // SAFETY: each index is within its extent, so these bytes are among the array's values.
            unsafe { self.start.offset(offset).copy_to_nonoverlapping(piece.as_mut_ptr(), run) };
            for (at, &(extent, stride)) in index.iter_mut().zip(&self.axes[..outer]).rev() {
                if *at + 1 < extent {
                    (*at, offset) = (*at + 1, offset + stride);
                    break;
                }
                (offset, *at) = (offset - *at as isize * stride, 0);
            }
        }
    }
}

/// Each extent and its stride in bytes, if neither the size nor any offset overflows.
///
/// # Safety
/// `shape` and `strides` are each null, or point to `ndim` numbers.
unsafe fn axes(description: &Description) -> Result<Vec<(usize, isize)>> {
    let Description { ndim, scalar, shape, strides, .. } = *description;
    if !(0..=MAX_RANK as i32).contains(&ndim) {
        return Err(invalid!("the array has {ndim} axes; the limit is {MAX_RANK}"));
    }
    // SAFETY: the caller's promise.
    let read = |list: *mut i64, axis| (!list.is_null()).then(|| unsafe { *list.add(axis) });
    let (mut size, mut span) = (scalar.bytes() as isize, 0isize);
    let axis = |axis| {
        let extent = isize::try_from(read(shape, axis)?).ok().filter(|&extent| extent >= 0)?;
        let stride = match read(strides, axis).filter(|_| extent > 1) {
            Some(stride) => isize::try_from(stride).ok()?.checked_mul(scalar.bytes() as isize)?,
            None => size,
        };
        size = size.checked_mul(extent.max(1))?;
        span = span.checked_add(stride.checked_abs()?.checked_mul(extent.max(1) - 1)?)?;
        Some((extent as usize, stride))
    };
    let axes: Option<Vec<_>> = (0..ndim as usize).rev().map(axis).collect();
    let axes = axes.ok_or_else(|| invalid!("the array's shape or strides are out of range"))?;
    Ok(axes.into_iter().rev().collect())
}
