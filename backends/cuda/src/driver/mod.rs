//! Safe handles over the CUDA driver. Each keeps its context alive.

pub mod adapter;
pub mod boxes;
mod calls;
pub mod context;
pub mod memory;
pub mod stream;
pub mod transfers;

use std::fmt;

use cudarc::driver::sys::{self, CUresult};
use opdock_sdk::{Error, Result};

use self::calls::{call, checked, status};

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
    // SAFETY: the function takes no pointers.
    match unsafe { status!(cuInit(0)) }? {
        status if status == CUresult::CUDA_ERROR_STUB_LIBRARY as u32 => Err(Error::internal(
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
