//! Memory that kernels can address: the device's own, or pinned pages of the host.

use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use cudarc::driver::sys;
use opdock_sdk::{Error, ErrorKind, HostMemory, Result};

use super::context::Context;
use super::{call, output};

enum Home {
    Device,
    Pinned(NonNull<u8>),
    Registered(NonNull<u8>),
}

/// It must not be dropped while queued work uses it.
pub struct Buffer {
    context: Arc<Context>,
    home: Home,
    pub address: u64,
    pub len: usize,
}

// SAFETY: the memory belongs to the context, not to a thread.
unsafe impl Send for Buffer {}
// SAFETY: a shared buffer gives out only addresses.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// The device's own memory, with any contents.
    pub fn on_device(context: &Arc<Context>, len: usize) -> Result<Self> {
        // SAFETY: the pointer is to one address.
        match output(0, |to| unsafe { call!(cuMemAlloc_v2(to, len)) }) {
            Ok(address) => Ok(Self { context: context.clone(), home: Home::Device, address, len }),
            Err(error) if error.kind == ErrorKind::OutOfMemory => {
                let (free, _) = context.free_and_total()?;
                Err(Error::out_of_memory(format_args!(
                    "{len} bytes were asked for, and {free} are free"
                )))
            }
            Err(error) => Err(error),
        }
    }

    /// The host's memory, with any contents.
    pub fn pinned(context: &Arc<Context>, len: usize) -> Result<Self> {
        let flags = sys::CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: the pointer is to one pointer.
        let start = output(null_mut(), |to| unsafe { call!(cuMemHostAlloc(to, len, flags)) })?;
        let start =
            NonNull::new(start.cast()).ok_or_else(|| Error::out_of_memory("no pinned memory"))?;
        Self { context: context.clone(), home: Home::Pinned(start), address: 0, len }.mapped(start)
    }

    /// # Safety
    /// The memory stays mapped whenever the buffer is used.
    pub unsafe fn register(context: &Arc<Context>, memory: HostMemory) -> Result<Self> {
        let HostMemory { address: start, size: len, read_only, .. } = memory;
        let access = if read_only { sys::CU_MEMHOSTREGISTER_READ_ONLY } else { 0 };
        let flags = sys::CU_MEMHOSTREGISTER_DEVICEMAP | access;
        // SAFETY: the caller vouches for the range.
        unsafe { call!(cuMemHostRegister_v2(start.as_ptr().cast(), len, flags)) }?;
        Self { context: context.clone(), home: Home::Registered(start), address: 0, len }
            .mapped(start)
    }

    fn mapped(mut self, start: NonNull<u8>) -> Result<Self> {
        // SAFETY: `start` is that of memory which the driver has pinned.
        unsafe {
            call!(cuMemHostGetDevicePointer_v2(&mut self.address, start.as_ptr().cast(), 0))
        }?;
        Ok(self)
    }

    /// Where the host finds its bytes, unless they are on the device.
    pub fn host_pointer(&self) -> Option<NonNull<u8>> {
        match self.home {
            Home::Device => None,
            Home::Pinned(start) | Home::Registered(start) => Some(start),
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: each kind of memory goes back the way that it came, once.
        self.context.dispose(|| unsafe {
            match self.home {
                Home::Device => call!(cuMemFree_v2(self.address)),
                Home::Pinned(start) => call!(cuMemFreeHost(start.as_ptr().cast())),
                Home::Registered(start) => call!(cuMemHostUnregister(start.as_ptr().cast())),
            }
        });
    }
}
