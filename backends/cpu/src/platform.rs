//! Everything in the plugin that depends on the operating system. Off Linux it does without.

use memmap2::MmapMut;

/// Asks for huge pages behind a mapping.
#[cfg(target_os = "linux")]
pub fn prefer_huge_pages(map: &MmapMut) {
    if let Err(cause) = map.advise(memmap2::Advice::HugePage) {
        tracing::debug!("no huge pages: {cause}");
    }
}

#[cfg(not(target_os = "linux"))]
pub fn prefer_huge_pages(_: &MmapMut) {}

/// The physical cores that this thread may run on, if that is known.
#[cfg(target_os = "linux")]
pub fn allowed_cores() -> Option<usize> {
    // SAFETY: zeros are an empty set, the call is told its size, and each index is inside it.
    let cpus = unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        libc::sched_getaffinity(0, size_of_val(&set), &mut set);
        Vec::from_iter((0..libc::CPU_SETSIZE as usize).filter(|&cpu| libc::CPU_ISSET(cpu, &set)))
    };
    cores_among(&cpus, "/sys/devices/system/cpu".as_ref())
        .or_else(sysinfo::System::physical_core_count)
}

#[cfg(not(target_os = "linux"))]
pub fn allowed_cores() -> Option<usize> {
    sysinfo::System::physical_core_count()
}

/// The threads of one core all give the same list of siblings.
#[cfg(target_os = "linux")]
fn cores_among(cpus: &[usize], folder: &std::path::Path) -> Option<usize> {
    let siblings =
        |cpu| std::fs::read(folder.join(format!("cpu{cpu}/topology/thread_siblings_list")));
    let cores: std::collections::HashSet<_> =
        cpus.iter().map(|cpu| siblings(cpu).ok()).collect::<Option<_>>()?;
    Some(cores.len()).filter(|&count| count > 0)
}

/// Asks to use AMX, for the whole process. Linux grants that only on a processor with tiles.
#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
pub fn request_amx() -> bool {
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    // SAFETY: the call takes no pointer, and only lets the saved state of threads grow.
    unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
}

#[cfg(all(target_arch = "x86_64", not(target_os = "linux")))]
pub fn request_amx() -> bool {
    false
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    #[test]
    fn two_threads_of_one_core_count_once() {
        let folder = tempfile::tempdir().unwrap();
        for cpu in 0..8 {
            let topology = folder.path().join(format!("cpu{cpu}/topology"));
            let siblings = format!("{},{}\n", cpu % 4, cpu % 4 + 4);
            std::fs::create_dir_all(&topology).unwrap();
            std::fs::write(topology.join("thread_siblings_list"), siblings).unwrap();
        }
        let count = |cpus: &[usize]| super::cores_among(cpus, folder.path());
        assert_eq!((count(&[0, 1, 4, 5]), count(&[0, 1, 2, 3])), (Some(2), Some(4)));
        assert_eq!((count(&[0, 8]), count(&[])), (None, None));
    }
}
