//! Calls the driver's functions, and turns their statuses into errors.
//!
//! cudarc gives the signatures, but its wrappers are not called. They panic at a missing function,
//! and return an enum of CUDA 12.0's statuses, to which every later driver adds.

use std::ffi::{CStr, c_char};
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUresult};
use opdock_sdk::{Error, ErrorKind, Result};

/// Where a function is, once it has been looked for.
pub type Address = OnceLock<Option<unsafe extern "C" fn()>>;

/// The type of one of cudarc's wrappers.
pub trait Wrapper {
    /// That of the driver's own function.
    type Function: Copy;
}

macro_rules! wrappers {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first, $($rest),*> Wrapper for unsafe fn($first, $($rest),*) -> CUresult {
            type Function = unsafe extern "C" fn($first, $($rest),*) -> u32;
        }
        wrappers!($($rest)*);
    };
}
wrappers!(A B C D E F G H I J K L);

/// # Safety
/// The driver is present, and `name` is the function that the wrapper stands for.
pub unsafe fn find<W: Wrapper>(_: W, name: &str, address: &Address) -> Result<W::Function> {
    // SAFETY: the library is never unloaded, and all pointers to functions have one size.
    let function = unsafe {
        let address = address.get_or_init(|| sys::culib().get(name).ok().map(|symbol| *symbol));
        address.as_ref().map(|address| std::mem::transmute_copy(address))
    };
    function.ok_or_else(|| {
        Error::unsupported(format_args!("libcuda is not a working driver: it lacks {name}"))
    })
}

/// Turns the status of the driver's `function` into an error.
pub fn checked(function: &str, status: u32) -> Result<()> {
    let kind = match status {
        0 => return Ok(()),
        2 => ErrorKind::OutOfMemory,
        // A fault in a kernel or in the hardware, after which the context is of no more use.
        214 | 220 | 226 | 700 | 702 | 709 | 710 | 714..=719 | 721 | 810 | 911 | 999 => {
            ErrorKind::DeviceLost
        }
        _ => ErrorKind::Internal,
    };
    type Explain = unsafe extern "C" fn(u32, *mut *const c_char) -> u32;
    let mut text = std::ptr::null();
    // SAFETY: the function has this type. It leaves the pointer null, or points it at a static string.
    let text = unsafe {
        if let Ok(explain) = sys::culib().get::<Explain>("cuGetErrorString") {
            explain(status, &mut text);
        }
        if text.is_null() { c"the driver gives no reason" } else { CStr::from_ptr(text) }
    };
    let text = text.to_string_lossy();
    Err(Error::new(kind, format_args!("{function}: {text} (CUDA error {status})")))
}

macro_rules! inferred {
    ($argument:expr) => {
        _
    };
}
pub(super) use inferred;

/// Calls a function of the driver, inside the caller's `unsafe` block, and gives its status.
macro_rules! status {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        use $crate::driver::calls;
        static ADDRESS: calls::Address = calls::Address::new();
        let wrapper: unsafe fn($(calls::inferred!($argument)),*) -> cudarc::driver::sys::CUresult =
            cudarc::driver::sys::$function;
        calls::find(wrapper, stringify!($function), &ADDRESS).map(|found| found($($argument),*))
    }};
}
pub(super) use status;

/// As `status!`, where any status but success is an error.
macro_rules! call {
    ($function:ident $arguments:tt) => {
        $crate::driver::calls::status!($function $arguments)
            .and_then(|status| $crate::driver::calls::checked(stringify!($function), status))
    };
}
pub(super) use call;
