//! Safe handles over the CUDA driver. Each keeps its context alive.

pub mod adapter;
pub mod boxes;
pub mod context;
pub mod memory;
pub mod stream;
pub mod transfers;

use std::ffi::CStr;
use std::fmt;

use cudarc::driver::sys::{self, CUresult};
use opdock_sdk::{Error, ErrorKind, Result};

/// A release of CUDA.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32, pub u32);

impl Version {
    pub const OLDEST: Self = Self(12, 0);
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// Turns the status of the driver's `function` into an error.
fn checked(function: &str, status: CUresult) -> Result<()> {
    let kind = match status as u32 {
        0 => return Ok(()),
        2 => ErrorKind::OutOfMemory,
        // A fault in a kernel or in the hardware, after which the context is of no more use.
        214 | 700 | 702 | 709 | 710 | 714..=719 | 999 => ErrorKind::DeviceLost,
        _ => ErrorKind::Internal,
    };
    let mut text = std::ptr::null();
    // SAFETY: the driver leaves the pointer null, or points it at a static string.
    let text = unsafe {
        let _ = sys::cuGetErrorString(status, &mut text);
        if text.is_null() { c"the driver gives no reason" } else { CStr::from_ptr(text) }
    };
    let (text, code) = (text.to_string_lossy(), status as u32);
    Err(Error::new(kind, format_args!("{function}: {text} (CUDA error {code})")))
}

/// Calls a function of the driver, inside the caller's `unsafe` block.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::driver::checked(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}
use call;

/// The value that a call writes through the pointer that it is given.
fn output<T>(initial: T, write: impl FnOnce(*mut T) -> Result<()>) -> Result<T> {
    let mut value = initial;
    write(&mut value).map(|()| value)
}

/// Loads and starts the driver, or says what is wrong with it. No other call may come before this.
pub fn start() -> Result<Version> {
    // SAFETY: loading the system's CUDA driver is what this plugin is for.
    if !unsafe { sys::is_culib_present() } {
        return Err(Error::unsupported("there is no NVIDIA driver: libcuda was not found"));
    }
    for function in ["cuInit", "cuDriverGetVersion", "cuGetErrorString"] {
        // SAFETY: the library is present, and the symbol is not used.
        if unsafe { sys::culib().get::<*const ()>(function) }.is_err() {
            let reason = format_args!("libcuda is not a working driver: it lacks {function}");
            return Err(Error::unsupported(reason));
        }
    }
    // SAFETY: the function exists, and takes no pointers.
    match unsafe { sys::cuInit(0) } {
        CUresult::CUDA_ERROR_STUB_LIBRARY => Err(Error::internal(
            "libcuda is the toolkit's stub; take its folder off the library path",
        )),
        status => checked("cuInit", status),
    }
    .map_err(|error| Error::unsupported(format_args!("the CUDA driver did not start: {error}")))?;
    // SAFETY: the pointer is to one integer.
    let number = output(0, |number| unsafe { call!(cuDriverGetVersion(number)) })? as u32;
    match Version(number / 1000, number % 1000 / 10) {
        version if version >= Version::OLDEST => Ok(version),
        version => Err(Error::unsupported(format_args!(
            "the NVIDIA driver is too old: it has CUDA {version}, and {} or later is needed",
            Version::OLDEST
        ))),
    }
}
