//! A ggml buffer as plain bytes, in which the host decides where each tensor goes.

use std::collections::HashMap;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use opdock_sdk::{Error, HostMemory, Result, TensorType, Usage};

use crate::adapter::Adapter;
use crate::builder::four;
use crate::library::api::{self, RawBuffer};
use crate::library::{Context, RawTensor};

/// A tensor that lasts as long as its buffer.
struct Kept {
    tensor: RawTensor,
    _context: Context<'static>,
}

pub struct Buffer {
    adapter: Arc<Adapter>,
    raw: RawBuffer,
    size: usize,
    /// ggml moves bytes only through a tensor. The one under `None` is the whole buffer; the others
    /// are weights, by offset, since a backend may note in the tensor how it stored one.
    kept: Mutex<HashMap<Option<(usize, TensorType)>, Kept>>,
}

impl Buffer {
    pub fn allocate(adapter: &Arc<Adapter>, size: usize, usage: Usage) -> Result<Self> {
        let (api, size) = (&adapter.ggml.api, size.next_multiple_of(adapter.alignment));
        // SAFETY: the buffer type lasts as long as ggml, and the buffer is new.
        let raw = unsafe {
            let raw =
                (api.backend_buft_alloc_buffer)(adapter.buffer_type, size).ok_or_else(|| {
                    Error::out_of_memory(format_args!(
                        "{} cannot allocate {size} bytes",
                        adapter.name
                    ))
                })?;
            if usage == Usage::Weights {
                (api.backend_buffer_set_usage)(raw, api::USAGE_WEIGHTS);
            }
            (api.backend_buffer_clear)(raw, 0);
            raw
        };
        Ok(Self { adapter: adapter.clone(), raw, size, kept: Mutex::default() })
    }

    /// # Safety
    /// The memory stays mapped while the buffer is in use.
    pub unsafe fn import(adapter: &Arc<Adapter>, memory: HostMemory) -> Result<Self> {
        let HostMemory { address, size, .. } = memory;
        let import = adapter.ggml.api.backend_dev_buffer_from_host_ptr;
        // SAFETY: the caller's promise. The host imports only where the device said that it can.
        let raw =
            unsafe { import(adapter.raw, address.as_ptr(), size, size) }.ok_or_else(|| {
                Error::unsupported(format_args!("{} cannot import this memory", adapter.name))
            })?;
        Ok(Self { adapter: adapter.clone(), raw, size, kept: Mutex::default() })
    }

    /// An address only in name, unless the device's buffers are the host's memory.
    fn base(&self) -> *mut u8 {
        // SAFETY: the buffer is alive.
        unsafe { (self.adapter.ggml.api.backend_buffer_get_base)(self.raw) }
    }

    pub fn host_pointer(&self) -> Option<NonNull<u8>> {
        NonNull::new(self.base()).filter(|_| self.adapter.is_host)
    }

    /// Gives a new tensor its memory, with all the padding that the backend wants.
    pub fn place(&self, tensor: RawTensor, offset: usize) -> Result<()> {
        if offset + self.adapter.allocation_size(tensor) > self.size {
            return Err(Error::internal("a tensor and its padding end past their buffer"));
        }
        let address = self.base().wrapping_add(offset);
        // SAFETY: the tensor is alive, and its range is inside the buffer.
        let status =
            unsafe { (self.adapter.ggml.api.backend_tensor_alloc)(self.raw, tensor, address) };
        api::check(status, "place a tensor")
    }

    /// Gives a new tensor `len` bytes that have a neighbour right behind them. Told that they are
    /// blocks, a backend that pads would write zeros over that neighbour.
    pub fn place_exactly(&self, tensor: RawTensor, offset: usize, len: usize) -> Result<()> {
        if self.adapter.allocation_size(tensor) > len {
            return tensor.as_bytes(len, || self.place(tensor, offset));
        }
        self.place(tensor, offset)
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<Option<(usize, TensorType)>, Kept>> {
        self.kept.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn kept(&self, key: Option<(usize, TensorType)>) -> Result<RawTensor> {
        let mut all = self.lock();
        if let Some(kept) = all.get(&key) {
            return Ok(kept.tensor);
        }
        let context = Context::new(&self.adapter.ggml.api, 1);
        let (tensor, offset) = match &key {
            Some((offset, ty)) => (context.tensor(ty.dtype, four(&ty.shape)?), *offset),
            None => (context.bytes(self.size), 0),
        };
        self.place(tensor, offset)?;
        all.insert(key, Kept { tensor, _context: context });
        Ok(tensor)
    }

    /// The weight at this offset, which has [its own size](Adapter::own_size).
    pub fn weight(&self, offset: usize, ty: &TensorType) -> Result<RawTensor> {
        self.kept(Some((offset, ty.clone())))
    }

    /// Hands the backend a whole weight, and zeros its padding, which products multiply by zero.
    pub fn write_weight(&self, offset: usize, ty: &TensorType, data: &[u8]) -> Result<()> {
        assert_eq!(data.len(), ty.bytes(), "a weight comes whole");
        let tensor = self.weight(offset, ty)?;
        let padding = self.adapter.allocation_size(tensor) - data.len();
        self.write(offset + data.len(), &vec![0; padding])?;
        // SAFETY: the tensor is placed, and holds as many bytes as `data`.
        unsafe { (self.adapter.ggml.api.backend_tensor_set)(tensor, data.as_ptr(), 0, data.len()) };
        Ok(())
    }

    /// The backend must be idle.
    pub fn write(&self, offset: usize, data: &[u8]) -> Result<()> {
        let whole = self.kept(None)?;
        // SAFETY: `data` outlives the call, and ggml checks the range.
        unsafe {
            (self.adapter.ggml.api.backend_tensor_set)(whole, data.as_ptr(), offset, data.len())
        };
        Ok(())
    }

    /// The backend must be idle.
    pub fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        let (whole, len) = (self.kept(None)?, out.len());
        // SAFETY: `out` has room for `len` bytes, and ggml checks the range.
        unsafe { (self.adapter.ggml.api.backend_tensor_get)(whole, out.as_mut_ptr(), offset, len) };
        Ok(())
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: executables hold their buffers, and the device is idle when it drops one.
        unsafe { (self.adapter.ggml.api.backend_buffer_free)(self.raw) }
    }
}
