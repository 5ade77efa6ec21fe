//! Lends a tensor's memory to another library.

use std::ptr::NonNull;

use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use super::{Description, HOST, IS_COPIED, Legacy, Managed, READ_ONLY, Scalar, VERSION, Versioned};
use crate::tensor::Tensor;

/// The header comes first, so that its address is the whole's.
#[repr(C)]
struct Loan<M> {
    header: M,
    _shape: Vec<i64>,
    _strides: Vec<i64>,
    _tensor: Tensor,
}

/// A capsule in the newest form that the consumer knows, with the values or the bytes of the rows.
pub(crate) fn export<'py>(
    py: Python<'py>,
    tensor: Tensor,
    as_bytes: bool,
    max_version: Option<(u32, u32)>,
    is_copy: bool,
) -> PyResult<Bound<'py, PyCapsule>> {
    let ty = &tensor.ty;
    let (scalar, shape) = match Scalar::of(ty.dtype) {
        _ if as_bytes => {
            (Scalar::BYTE, [ty.outer_shape(), &[ty.dtype.row_bytes(ty.row_len())]].concat())
        }
        Some(scalar) => (scalar, ty.shape.to_vec()),
        None => {
            let cause = format!("DLPack has no {}; `raw()` gives the bytes", ty.dtype);
            return Err(PyBufferError::new_err(cause));
        }
    };
    let is_writable = tensor.memory().is_writable;
    let flags = if is_writable { 0 } else { READ_ONLY } | if is_copy { IS_COPIED } else { 0 };
    match max_version {
        Some((major, _)) if major >= VERSION[0] => {
            lend::<Versioned>(py, tensor, scalar, &shape, flags)
        }
        _ if is_writable => lend::<Legacy>(py, tensor, scalar, &shape, flags),
        _ => Err(PyBufferError::new_err("a read-only tensor needs DLPack 1.0")),
    }
}

fn lend<'py, M: Managed>(
    py: Python<'py>,
    tensor: Tensor,
    scalar: Scalar,
    shape: &[usize],
    flags: u64,
) -> PyResult<Bound<'py, PyCapsule>> {
    let mut shape = Vec::from_iter(shape.iter().map(|&extent| extent as i64));
    let stride = |axis: usize| shape[axis + 1..].iter().map(|&extent| extent.max(1)).product();
    let mut strides: Vec<i64> = (0..shape.len()).map(stride).collect();
    let description = Description {
        data: tensor.memory().bytes.as_ptr().cast(),
        device: HOST.into(),
        ndim: shape.len() as i32,
        scalar,
        shape: shape.as_mut_ptr(),
        strides: strides.as_mut_ptr(),
        byte_offset: 0,
    };
    let header = M::new(description, flags, Some(end_loan::<M>));
    let loan = Loan { header, _shape: shape, _strides: strides, _tensor: tensor };
    let loan = NonNull::from(Box::leak(Box::new(loan)));
    // SAFETY: the loan lives until its consumer ends it or, if there is none, the destructor does.
    let capsule = unsafe {
        PyCapsule::new_with_pointer_and_destructor(py, loan.cast(), M::NAMES[0], Some(unused::<M>))
    };
    // SAFETY: without a capsule, no one else has the loan.
    capsule.inspect_err(|_| unsafe { end_loan::<M>(loan.as_ptr().cast()) })
}

/// # Safety
/// `header` is from [`lend`], and this is its last use.
unsafe extern "C" fn end_loan<M>(header: *mut M) {
    // SAFETY: the caller's promise.
    drop(unsafe { Box::from_raw(header.cast::<Loan<M>>()) });
}

/// # Safety
/// `capsule` is from [`lend`], and is being destroyed.
unsafe extern "C" fn unused<M: Managed>(capsule: *mut ffi::PyObject) {
    let name = M::NAMES[0].as_ptr();
    // SAFETY: a consumer renames the capsule, so under this name the loan is still the capsule's.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, name) == 1 {
            end_loan::<M>(ffi::PyCapsule_GetPointer(capsule, name).cast());
        }
    }
}
