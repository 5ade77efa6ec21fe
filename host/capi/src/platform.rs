//! Everything in the C API that depends on the operating system, but for the link flags in `build.rs`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// The path that C means by these bytes, which need not be UTF-8.
pub fn path_of(bytes: &[u8]) -> &Path {
    OsStr::from_bytes(bytes).as_ref()
}
