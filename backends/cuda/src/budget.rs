//! How much memory a device has to give.
//!
//! An integrated GPU allocates from the host's RAM, and its driver calls free only the pages that
//! hold nothing. Once a model's file has been read, that is next to none, although the system would
//! drop its file cache on demand. So there the system's own estimate counts.

use opdock_sdk::{Heap, Result};

use crate::driver::adapter::Adapter;

pub fn heap(adapter: &Adapter) -> Result<Heap> {
    let (free, size) = adapter.context()?.free_and_total()?;
    let reported = Heap { size, free, is_host_ram: adapter.is_integrated };
    let meminfo = adapter.is_integrated.then(|| std::fs::read_to_string("/proc/meminfo").ok());
    Ok(with_reclaimable(reported, &meminfo.flatten().unwrap_or_default()))
}

/// `meminfo` is the text of Linux's /proc/meminfo. Swap does not count: a GPU's pages stay in RAM.
fn with_reclaimable(reported: Heap, meminfo: &str) -> Heap {
    let line = meminfo.lines().find_map(|line| line.strip_prefix("MemAvailable:"));
    let kibibytes = line.and_then(|line| line.trim().strip_suffix(" kB")?.parse::<usize>().ok());
    match kibibytes {
        Some(available) if reported.is_host_ram => {
            Heap { free: available.saturating_mul(1024).min(reported.size), ..reported }
        }
        _ => reported,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: usize = 1 << 30;
    /// A machine of 120 GiB whose file cache holds nearly all that is not in use.
    const MEMINFO: &str = "MemTotal:       125829120 kB\nMemFree:         2097152 kB\n\
        MemAvailable:   115343360 kB\nCached:         113246208 kB\nSwapFree:       16777216 kB\n";

    #[test]
    fn only_an_integrated_gpu_counts_what_the_system_can_reclaim() {
        let free = |size, is_host_ram, meminfo| {
            with_reclaimable(Heap { size, free: 2 * GIB, is_host_ram }, meminfo).free
        };
        assert_eq!(free(120 * GIB, true, MEMINFO), 110 * GIB);
        assert_eq!(free(64 * GIB, true, MEMINFO), 64 * GIB);
        assert_eq!(free(120 * GIB, true, ""), 2 * GIB);
        assert_eq!(free(120 * GIB, false, MEMINFO), 2 * GIB);
    }
}
