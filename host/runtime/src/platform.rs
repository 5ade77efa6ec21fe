//! Everything in the runtime that depends on the operating system.

use std::ffi::{CStr, c_int, c_void};
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, IntoRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
pub use std::os::unix::net::UnixStream as Socket;
use std::os::unix::process::{CommandExt, parent_id};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use libloading::os::unix::{RTLD_LOCAL, RTLD_NOW};
use memmap2::{Advice, Mmap, MmapRaw, UncheckedAdvice};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::process::{Resource, getegid, geteuid, getrlimit};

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

/// A file of `len` zeros in memory. Past the limit on a file's size, the system would end the process.
fn memory_file(name: &str, len: usize, flags: MemfdFlags) -> io::Result<File> {
    if let Some(limit) = getrlimit(Resource::Fsize).current.filter(|&limit| len as u64 > limit) {
        let cause = format!("it needs a file of {len} bytes, and `ulimit -f` allows {limit}");
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, cause));
    }
    let file = File::from(memfd_create(name, MemfdFlags::CLOEXEC | flags)?);
    file.set_len(len as u64).map(|()| file)
}

/// A path from which these bytes can be loaded until the process ends.
#[cfg_attr(not(feature = "builtin"), allow(dead_code))]
pub fn file_in_memory(name: &str, bytes: &[u8]) -> io::Result<PathBuf> {
    let mut file = memory_file(name, bytes.len(), MemfdFlags::empty())?;
    file.write_all(bytes)?;
    // The descriptor stays open: the loader would take a reused path for this same library.
    Ok(format!("/proc/self/fd/{}", file.into_raw_fd()).into())
}

/// This file, link or folder, or one above it, if a user other than this one or root may change it.
/// Root's group does not count as others, nor does this user's if it has the user's own number.
pub fn open_to_others(path: &Path) -> Option<&Path> {
    const STICKY: u32 = 0o1000;

    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
    let is_open = |&(height, path): &(usize, &Path)| {
        path.symlink_metadata().is_ok_and(|file| {
            let is_private = file.gid() == 0 || [group, user] == [file.gid(); 2];
            let others = if is_private { 0o002 } else { 0o022 };
            // In a folder such as /tmp, others can add names but not replace ours.
            let is_guarded = file.is_symlink() || height > 0 && file.mode() & STICKY != 0;
            ![0, user].contains(&file.uid()) || file.mode() & others != 0 && !is_guarded
        })
    };
    path.ancestors().enumerate().find(is_open).map(|(_, path)| path)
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

/// Merges the allocator's free blocks, and gives their pages back to the system.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    {
        unsafe extern "C" {
            safe fn malloc_trim(kept: usize) -> c_int;
        }
        malloc_trim(0);
    }
}

/// The unit in which memory is mapped.
pub fn page_size() -> usize {
    rustix::param::page_size()
}

/// What stays the same until the machine restarts.
pub fn boot_id() -> Option<String> {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()
}

/// Memory that a child process can map too, by its path.
pub struct SharedMemory {
    mapping: MmapRaw,
    file: Option<File>,
}

impl SharedMemory {
    /// `len` zeros.
    pub fn new(len: usize) -> io::Result<Self> {
        let file = memory_file("opdock", len, MemfdFlags::ALLOW_SEALING)?;
        // Or the other side could take the pages away, and make this one fault.
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
        Ok(Self { mapping: MmapRaw::map_raw(&file)?, file: Some(file) })
    }

    /// The parent's memory at this path.
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(path)?;
        Ok(Self { mapping: MmapRaw::map_raw(&file)?, file: None })
    }

    /// What a child gives to [`Self::open`], until the path is withdrawn.
    pub fn path(&self) -> PathBuf {
        let descriptor = self.file.as_ref().map_or(-1, File::as_raw_fd);
        path_for_child(Path::new(&format!("/proc/self/fd/{descriptor}")))
    }

    /// Gives back the descriptor, which a mapping does not need.
    pub fn withdraw_path(&mut self) {
        self.file = None;
    }

    pub fn len(&self) -> usize {
        self.mapping.len()
    }

    pub fn start(&self) -> *mut u8 {
        self.mapping.as_mut_ptr()
    }

    /// The bytes. The two processes take turns on them.
    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the mapping lives as long as `self`, cannot shrink, and any bytes are valid.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len()) }
    }

    /// The first four bytes, which both processes may use at once.
    pub fn word(&self) -> &AtomicU32 {
        // SAFETY: a mapping is at least an aligned page, and `bytes` cannot be borrowed meanwhile.
        unsafe { AtomicU32::from_ptr(self.start().cast()) }
    }
}

/// The path by which a child process reaches the file that this one knows as `path`.
pub fn path_for_child(path: &Path) -> PathBuf {
    match path.strip_prefix("/proc/self").ok().zip(Path::new("/proc/self").canonicalize().ok()) {
        Some((rest, this_process)) => this_process.join(rest),
        None => path.to_owned(),
    }
}

/// Starts a child whose standard input is a socket, and gives the other end. No use of that end
/// blocks for longer than `timeout`. The terminal's Ctrl-C does not reach the child.
pub fn spawn_with_socket(mut command: Command, timeout: Duration) -> io::Result<(Child, Socket)> {
    let (ours, theirs) = Socket::pair()?;
    ours.set_read_timeout(Some(timeout))?;
    ours.set_write_timeout(Some(timeout))?;
    Ok((command.stdin(OwnedFd::from(theirs)).process_group(0).spawn()?, ours))
}

unsafe extern "C" {
    fn dup2(from: c_int, to: c_int) -> c_int;
    safe fn _exit(status: c_int) -> !;
}

/// The child's end of that socket. Standard input is left empty, so that neither the plugin nor a
/// program that it starts can take the requests.
pub fn socket_from_parent() -> io::Result<Socket> {
    let (socket, nothing) = (io::stdin().as_fd().try_clone_to_owned()?, File::open("/dev/null")?);
    // SAFETY: both descriptors are open, and standard input stays so.
    match unsafe { dup2(nothing.as_raw_fd(), io::stdin().as_raw_fd()) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(socket.into()),
    }
}

/// Makes this process end soon after its parent does, even if it hangs.
pub fn end_with_parent() {
    let parent = parent_id();
    std::thread::spawn(move || {
        while parent_id() == parent {
            std::thread::sleep(Duration::from_secs(1));
        }
        // `exit` would run handlers that the hang may block, and `abort` leave a core file.
        _exit(1)
    });
}
