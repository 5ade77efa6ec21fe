//! A device's primary context, and the kernels that are loaded into it.

use std::ffi::CString;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::CUfunction_attribute::*;
use cudarc::driver::sys::{CUcontext, CUdevice, CUfunction, CUmodule};
use opdock_sdk::{Error, Result};

use super::{call, output};

pub struct Context {
    device: CUdevice,
    handle: CUcontext,
}

// SAFETY: a context may be current on any number of threads.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub(super) fn retain(device: CUdevice) -> Result<Arc<Self>> {
        // SAFETY: the pointer is to one handle.
        let handle =
            output(null_mut(), |to| unsafe { call!(cuDevicePrimaryCtxRetain(to, device)) })?;
        Ok(Arc::new(Self { device, handle }))
    }

    /// Makes this thread's calls go to this context, while the result lives.
    pub fn enter(&self) -> Result<Entered> {
        // SAFETY: the pointer is to one handle, and the context is retained.
        unsafe {
            let current = output(null_mut(), |to| call!(cuCtxGetCurrent(to)))?;
            call!(cuCtxSetCurrent(self.handle))?;
            Ok(Entered((!current.is_null() && current != self.handle).then_some(current)))
        }
    }

    /// Frees a handle. That fails only once the device is lost, which other calls report.
    pub(super) fn dispose(&self, free: impl FnOnce() -> Result<()>) {
        if let Err(error) = self.enter().and_then(|_entered| free()) {
            tracing::debug!("{error}");
        }
    }

    /// Bytes of the device's memory.
    pub fn free_and_total(&self) -> Result<(usize, usize)> {
        let _entered = self.enter()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: each pointer is to one size.
        unsafe { call!(cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok((free, total))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it was retained once, and every handle in it held it alive.
        let _ = unsafe { call!(cuDevicePrimaryCtxRelease_v2(self.device)) };
    }
}

/// The context that was current before, if it was another. The thread is the application's, which
/// may be using another card.
pub struct Entered(Option<CUcontext>);

impl Drop for Entered {
    fn drop(&mut self) {
        if let Some(earlier) = self.0 {
            // SAFETY: the driver gave the handle, as this thread's own.
            let _ = unsafe { call!(cuCtxSetCurrent(earlier)) };
        }
    }
}

/// A loaded kernel.
pub struct Function {
    context: Arc<Context>,
    module: CUmodule,
    pub(super) handle: CUfunction,
}

// SAFETY: the handles belong to the context, not to a thread, and nothing changes them.
unsafe impl Send for Function {}
// SAFETY: as above.
unsafe impl Sync for Function {}

impl Function {
    /// Lets the kernel's blocks have up to `shared_bytes` in all. Unless it `needs_cache`, it asks
    /// for the split between shared memory and cache that the products have: a core holds two
    /// kernels at once only if they agree on that.
    ///
    /// # Safety
    /// `cubin` is a whole module, as NVRTC wrote it.
    pub unsafe fn load(
        context: &Arc<Context>,
        cubin: &[u8],
        name: &str,
        shared_bytes: usize,
        needs_cache: bool,
    ) -> Result<Self> {
        let name = CString::new(name).map_err(Error::internal)?;
        // SAFETY: the caller vouches for the image, and each other pointer is to one value.
        unsafe {
            let module =
                output(null_mut(), |to| call!(cuModuleLoadData(to, cubin.as_ptr().cast())))?;
            let mut function = Self { context: context.clone(), module, handle: null_mut() };
            call!(cuModuleGetFunction(&mut function.handle, module, name.as_ptr()))?;
            let handle = function.handle;
            let fixed = CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES;
            let fixed = output(0, |to| call!(cuFuncGetAttribute(to, fixed, handle)))?;
            let set = |attribute, value| call!(cuFuncSetAttribute(handle, attribute, value));
            set(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes as i32 - fixed)?;
            if !needs_cache {
                set(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)?;
            }
            Ok(function)
        }
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        // SAFETY: whatever launches the function holds it until the launch has ended.
        self.context.dispose(|| unsafe { call!(cuModuleUnload(self.module)) });
    }
}
