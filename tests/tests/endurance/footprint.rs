//! What this process and its children hold.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The allocator's caches and arenas, and the drivers' pools, may differ by this much between two looks.
const RESIDENT_SLACK: usize = 8 << 20;
const MAPPINGS_SLACK: usize = 64;
/// Lavapipe and its loader lose about 5 KiB with each instance, in a bare C program too. Starting the
/// driver makes two, and their scattered blocks keep whole pages resident.
const DRIVER_HEAP: usize = 16 << 10;
const DRIVER_RESIDENT: usize = 256 << 10;

#[derive(Debug, Default)]
pub struct Footprint {
    /// Bytes that this process has from `malloc`: the host's, its plugins' and their drivers'.
    heap: usize,
    /// The rest are sums over the processes.
    resident: usize,
    mappings: usize,
    threads: usize,
    descriptors: usize,
    processes: usize,
}

/// glibc's `struct mallinfo2`.
#[repr(C)]
struct MallocInfo([usize; 10]);

unsafe extern "C" {
    safe fn mallinfo2() -> MallocInfo;
    safe fn malloc_trim(kept: usize) -> std::ffi::c_int;
}

fn status(process: &Path, field: &str) -> Option<usize> {
    let text = fs::read_to_string(process.join("status")).ok()?;
    let line = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
    line.split_whitespace().next()?.parse().ok()
}

impl Footprint {
    /// Threads and children that were told to end have had a moment to.
    pub fn now() -> Self {
        std::thread::sleep(Duration::from_millis(50));
        // Pages that are free, between blocks that are not, would count as resident.
        malloc_trim(0);
        let MallocInfo([_, _, _, _, mapped, _, _, in_use, ..]) = mallinfo2();
        let mut sum = Self { heap: mapped + in_use, ..Self::default() };
        let own = PathBuf::from("/proc/self");
        let all = Path::new("/proc").read_dir().unwrap().flatten().map(|entry| entry.path());
        let children = Vec::from_iter(all.filter(|x| status(x, "PPid") == status(&own, "Pid")));
        for process in children.iter().chain([&own]) {
            let maps = fs::read_to_string(process.join("maps")).unwrap_or_default();
            sum.resident += status(process, "VmRSS").unwrap_or(0) << 10;
            sum.mappings += maps.lines().count();
            sum.threads += status(process, "Threads").unwrap_or(0);
            sum.descriptors += process.join("fd").read_dir().map_or(0, Iterator::count);
            sum.processes += 1;
        }
        sum
    }

    /// Panics unless the footprint comes back to this one, with at most `heap_slack` more on the heap, and
    /// what these `driver_starts` may have left behind.
    pub fn assert_flat(&self, what: &str, heap_slack: usize, driver_starts: usize) {
        let is_flat = |now: &Self| {
            now.heap <= self.heap + heap_slack + driver_starts * DRIVER_HEAP
                && now.resident <= self.resident + RESIDENT_SLACK + driver_starts * DRIVER_RESIDENT
                && now.mappings <= self.mappings + MAPPINGS_SLACK
                && now.threads <= self.threads
                && now.descriptors <= self.descriptors
                && now.processes <= self.processes
        };
        let now = (0..100).map(|_| Self::now()).find(is_flat).unwrap_or_else(Self::now);
        println!("{what}\n  before: {self:?}\n  after:  {now:?}");
        assert!(is_flat(&now), "{what}: something has grown");
    }
}
