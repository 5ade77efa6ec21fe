//! Texts, arrays and results as C passes them, checked for all that can be checked.

use std::ffi::{CStr, CString, c_char};
use std::path::Path;

use crate::error::{Result, invalid};
use crate::platform::path_of;

/// `const char *`: null, or ends with a NUL and lasts for the call. Only C makes one.
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    pub fn bytes(&self, what: &str) -> Result<&[u8]> {
        check_address(self.0, what)?;
        // SAFETY: the type's invariant.
        Ok(unsafe { CStr::from_ptr(self.0) }.to_bytes())
    }

    pub fn path(&self, what: &str) -> Result<&Path> {
        self.bytes(what).map(path_of)
    }

    pub fn get(&self, what: &str) -> Result<&str> {
        utf8(self.bytes(what)?, what)
    }

    pub fn optional(&self, what: &str) -> Result<Option<&str>> {
        (!self.is_null()).then(|| self.get(what)).transpose()
    }
}

/// `T *`: null, or may be written during the call. Only C makes one.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T: Copy> Out<T> {
    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    /// Stores what `make` gives, or else `nothing`. If there is nowhere to store it, `make` is not
    /// called.
    pub fn store(&self, nothing: T, make: impl FnOnce() -> Result<T>) -> Result<()> {
        check_address(self.0, "out")?;
        // Not before `make`, which may read this same place: `node(…, &x, 1, …, &x)`.
        let made = crate::error::catch(make);
        // SAFETY: the type's invariant.
        unsafe { self.0.write(*made.as_ref().unwrap_or(&nothing)) };
        made.map(drop)
    }
}

pub fn check_address<T>(pointer: *const T, what: &str) -> Result<()> {
    match pointer {
        _ if pointer.is_null() => Err(invalid!("`{what}` is null")),
        _ if !pointer.is_aligned() => Err(invalid!("`{what}` is not aligned for its type")),
        _ => Ok(()),
    }
}

/// Checks that there can be `len` values at `data`. It may be null where there are none.
pub fn check_array<T>(data: *const T, len: usize, what: &str) -> Result<()> {
    if len > isize::MAX as usize / size_of::<T>() {
        return Err(invalid!("`{what}` cannot have {len} items"));
    }
    if len == 0 { Ok(()) } else { check_address(data, what) }
}

/// # Safety
/// `data` is null, or `len` values that last unchanged for `'a`.
pub unsafe fn array<'a, T>(data: *const T, len: usize, what: &str) -> Result<&'a [T]> {
    check_array(data, len, what)?;
    // SAFETY: the caller's promise, and the check.
    Ok(if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(data, len) } })
}

/// # Safety
/// `data` is null, or `len` bytes that nothing else uses for `'a`.
pub unsafe fn bytes_mut<'a>(data: *mut u8, len: usize, what: &str) -> Result<&'a mut [u8]> {
    check_array(data, len, what)?;
    // SAFETY: the caller's promise, and the check.
    Ok(if len == 0 { &mut [] } else { unsafe { std::slice::from_raw_parts_mut(data, len) } })
}

pub fn utf8<'a>(bytes: &'a [u8], what: &str) -> Result<&'a str> {
    str::from_utf8(bytes).map_err(|cause| invalid!("`{what}` is not UTF-8: {cause}"))
}

/// The text for C, with any NUL in it spelt out.
pub fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}
