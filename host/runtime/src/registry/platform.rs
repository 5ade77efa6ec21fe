//! Everything in the runtime that depends on the operating system.

use std::ffi::{CStr, c_void};
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::fd::IntoRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use libloading::os::unix::{RTLD_LOCAL, RTLD_NOW};
use memmap2::{Advice, Mmap, UncheckedAdvice};
use rustix::fs::{MemfdFlags, memfd_create};

/// A shared library. It is never unloaded: drivers keep threads and exit handlers.
pub struct Library(std::mem::ManuallyDrop<libloading::os::unix::Library>);

impl Library {
    /// Loads the library and all that it needs, or gives the loader's message.
    pub fn open(path: &Path) -> Result<Self, String> {
        // A bare file name would send the loader through the system's folders.
        let path = std::path::absolute(path).map_err(|error| error.to_string())?;
        // SAFETY: a library's initialisers are trusted, like the rest of a plugin.
        let library =
            unsafe { libloading::os::unix::Library::open(Some(&path), RTLD_NOW | RTLD_LOCAL) };
        let own_name = format!("{}: ", path.display());
        let library = library.map_err(|error| error.to_string().replacen(&own_name, "", 1))?;
        Ok(Self(std::mem::ManuallyDrop::new(library)))
    }

    /// The function exported under `name`.
    ///
    /// # Safety
    /// `F` is a pointer to a function with that symbol's signature.
    pub unsafe fn function<F: Copy>(&self, name: &CStr) -> Option<F> {
        const { assert!(size_of::<F>() == size_of::<*const c_void>()) };
        // SAFETY: the caller's promise; the library is never unloaded.
        unsafe { *self.0.get::<Option<F>>(name.to_bytes_with_nul()).ok()? }
    }
}

/// A path from which these bytes can be loaded until the process ends.
#[cfg_attr(not(feature = "builtin"), allow(dead_code))]
pub fn file_in_memory(name: &str, bytes: &[u8]) -> io::Result<PathBuf> {
    let mut file = File::from(memfd_create(name, MemfdFlags::CLOEXEC)?);
    file.write_all(bytes)?;
    // The descriptor stays open: the loader would take a reused path for this same library.
    Ok(format!("/proc/self/fd/{}", file.into_raw_fd()).into())
}

/// Whether any user of the machine may change this file or folder.
pub fn anyone_may_write(path: &Path) -> bool {
    path.metadata().is_ok_and(|metadata| metadata.permissions().mode() & 0o002 != 0)
}

/// Drops these pages of a mapped file from the process's resident set.
pub fn release_pages(file: &Mmap, bytes: Range<usize>) {
    // SAFETY: the mapping is read-only, so the pages come back from the file with the same bytes.
    let released =
        unsafe { file.unchecked_advise_range(UncheckedAdvice::DontNeed, bytes.start, bytes.len()) };
    if let Err(error) = released {
        tracing::debug!("the pages of a weight stay resident: {error}");
    }
}

/// Starts reading these pages of a mapped file from the disk, and returns at once.
pub fn prefetch_pages(file: &Mmap, bytes: Range<usize>) {
    if let Err(error) = file.advise_range(Advice::WillNeed, bytes.start, bytes.len()) {
        tracing::debug!("the pages of a weight are not read ahead: {error}");
    }
}

/// The unit in which memory is mapped.
pub fn page_size() -> usize {
    rustix::param::page_size()
}
