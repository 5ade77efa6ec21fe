//! Dense tensors in the host's memory, ours or another library's.

use std::fmt::Display;
use std::ptr::NonNull;
use std::sync::Arc;

use opdock::{Array, DType, Data, RawMemory, TensorType};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyCapsule, PyTuple};

use crate::convert::{self, tensor_type};
use crate::dlpack::{self, Foreign};
use crate::error::{Result, invalid};

/// What DLPack recommends, and at least what the built-in devices need.
const ALIGNMENT: usize = 256;

/// A dense tensor in the host's memory, which NumPy and other DLPack libraries share without a copy.
///
/// `Tensor(array)` is a view of a C-contiguous array. With `dtype`, an array of unsigned integers is
/// taken as the bytes of that dtype's rows, which is how bf16 and block formats come from NumPy.
#[pyclass(module = "opdock", frozen)]
#[derive(Clone)]
pub(crate) struct Tensor {
    pub ty: TensorType,
    memory: RawMemory,
    _owner: Arc<dyn Send + Sync>,
    /// Whether DLPack sees bytes in place of values.
    is_raw: bool,
}

// SAFETY: the owner keeps the memory on any thread. As with any Python array, it is for the program
// not to write it from one thread while another uses it.
unsafe impl Send for Tensor {}
// SAFETY: as above.
unsafe impl Sync for Tensor {}

impl Tensor {
    /// # Safety
    /// The memory is as it says, has the size of `ty`, and lasts as long as `owner`.
    pub(crate) unsafe fn over(
        ty: TensorType,
        memory: RawMemory,
        owner: Arc<dyn Send + Sync>,
    ) -> Self {
        Self { ty, memory, _owner: owner, is_raw: false }
    }

    /// New memory, aligned and padded, that is zeros until `fill` writes it.
    pub(crate) fn filled(
        ty: TensorType,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Self> {
        ty.validate()?;
        let mut block = bytemuck::try_zeroed_vec::<u8>(ty.bytes() + 2 * ALIGNMENT)
            .map_err(|()| opdock::Error::NoRoom(format!("the host has no memory for {ty}")))?;
        let lead = block.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        fill(&mut block[lead..][..ty.bytes()])?;
        Ok(Self::within(block, lead, ty))
    }

    fn within(mut block: Vec<u8>, lead: usize, ty: TensorType) -> Self {
        let spare = block[lead + ty.bytes()..].len();
        let start = NonNull::new(block.as_mut_ptr().wrapping_add(lead)).expect("a Vec is not at 0");
        let bytes = NonNull::slice_from_raw_parts(start, ty.bytes());
        // SAFETY: the bytes and the spare ones are inside the block, which nothing else touches.
        unsafe { Self::over(ty, RawMemory { bytes, is_writable: true, spare }, Arc::new(block)) }
    }

    /// The array's own memory if it is dense, and else a copy.
    pub(crate) fn read(array: &Bound<PyAny>) -> Result<Self> {
        match array.cast::<Self>() {
            Ok(tensor) => Ok(tensor.get().clone()),
            Err(_) => Foreign::borrow(array)?.into_tensor(array.py(), None),
        }
    }

    /// As [`Self::read`], for the tensor that `what` names. The type is checked before any copy.
    pub(crate) fn read_as(array: &Bound<PyAny>, what: &str, ty: &TensorType) -> Result<Self> {
        if let Ok(tensor) = array.cast::<Self>() {
            return check_type(what, ty, &tensor.get().ty).map(|()| tensor.get().clone());
        }
        let foreign = Foreign::borrow(array)?;
        check_type(what, ty, &foreign.ty(None)?)?;
        foreign.into_tensor(array.py(), None)
    }

    pub(crate) fn memory(&self) -> RawMemory {
        self.memory
    }

    pub(crate) fn overlaps(&self, other: *const [u8]) -> bool {
        let (start, other_start) = (self.memory.bytes.addr().get(), other.addr());
        start.max(other_start) < (start + self.memory.bytes.len()).min(other_start + other.len())
    }

    pub(crate) fn copied(&self) -> Result<Self> {
        Self::filled(self.ty.clone(), |out| {
            out.copy_from_slice(self.as_ref());
            Ok(())
        })
    }
}

pub(crate) fn check_type(
    what: impl Display,
    wanted: &TensorType,
    given: &TensorType,
) -> Result<()> {
    if wanted == given {
        Ok(())
    } else {
        Err(invalid!("{what} is {wanted}, but the array is {given}"))
    }
}

impl From<Array> for Tensor {
    fn from(array: Array) -> Self {
        let ty = array.ty().clone();
        Self::within(array.into_bytes(), 0, ty)
    }
}

impl AsRef<[u8]> for Tensor {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the owner keeps the memory, which the program leaves alone while opdock reads it.
        unsafe { self.memory.bytes.as_ref() }
    }
}

impl Data for Tensor {
    fn dtype(&self) -> Option<DType> {
        Some(self.ty.dtype)
    }

    fn as_bytes(&self) -> &[u8] {
        self.as_ref()
    }
}

#[pymethods]
impl Tensor {
    #[new]
    #[pyo3(signature = (array, dtype=None))]
    pub(crate) fn view(array: &Bound<PyAny>, dtype: Option<&str>) -> Result<Self> {
        let dtype = dtype.map(str::parse).transpose()?;
        if let Ok(tensor) = array.cast::<Self>()
            && dtype.is_none_or(|dtype| dtype == tensor.get().ty.dtype)
        {
            return Ok(tensor.get().clone());
        }
        let foreign = Foreign::borrow(array)?;
        if !foreign.is_shareable() {
            return Err(invalid!("the array cannot be shared, since it is not C-contiguous"));
        }
        foreign.into_tensor(array.py(), dtype)
    }

    /// New memory, aligned and padded so that a device can write an output there in place.
    #[staticmethod]
    #[pyo3(signature = (shape, dtype="f32"))]
    fn zeros(
        #[pyo3(from_py_with = crate::convert::list)] shape: Vec<usize>,
        dtype: &str,
    ) -> Result<Self> {
        Self::filled(tensor_type(dtype, shape)?, |_| Ok(()))
    }

    /// Such as `"f32"` or `"q4_k"`.
    #[getter(dtype)]
    fn dtype_name(&self) -> &'static str {
        self.ty.dtype.name()
    }

    /// The extents, in values.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        convert::shape(py, &self.ty)
    }

    /// The same memory as a NumPy array.
    fn numpy<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        let dtype = self.ty.dtype;
        if dtype == DType::BF16 || dtype.is_block() {
            return Err(invalid!("NumPy has no {dtype}; cast it in the graph, or take `raw()`"));
        }
        Ok(py.import("numpy")?.call_method1("from_dlpack", (self.clone(),))?)
    }

    /// The same memory as a NumPy array of bytes, whose last axis is the bytes of a row.
    fn raw<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        py.import("numpy")?.call_method1("from_dlpack", (Self { is_raw: true, ..self.clone() },))
    }

    #[pyo3(signature = (dtype=None, copy=None))]
    fn __array__<'py>(
        &self,
        py: Python<'py>,
        dtype: Option<Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let options = [("copy", copy)].into_py_dict(py)?;
        py.import("numpy")?.call_method("asarray", (self.numpy(py)?, dtype), Some(&options))
    }

    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<Bound<'py, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        if stream.is_some() || dl_device.is_some_and(|device| device != dlpack::HOST) {
            return Err(PyBufferError::new_err("a tensor is in the host's memory, with no stream"));
        }
        let is_copy = copy == Some(true);
        let tensor = if is_copy { self.copied()? } else { self.clone() };
        dlpack::export(py, tensor, self.is_raw, max_version, is_copy)
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        dlpack::HOST
    }

    fn __repr__(&self) -> String {
        format!("<opdock.Tensor {}>", self.ty)
    }
}
