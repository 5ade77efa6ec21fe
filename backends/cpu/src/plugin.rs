//! The plugin's options, and what it says about the processor.

use std::num::NonZero;

use opdock_sdk::{
    DeviceInfo, DeviceKind, Error, Heap, HostImport, OptionInfo, Options, Plugin, Result,
};
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

use crate::device::CpuDevice;
use crate::scratch::Line;
use crate::simd::Level;

/// More threads than this are a typing mistake.
const MAX_THREADS: usize = 1024;

/// The plugin, with the options that it was loaded with.
#[derive(Clone, Copy)]
pub struct Cpu {
    threads: usize,
    /// How many of [`Level::ALL`] may be used.
    levels: usize,
}

impl Cpu {
    fn with(mut self, options: &Options) -> Result<Self> {
        self.threads = options.parse("threads")?.unwrap_or(self.threads);
        if !(1..=MAX_THREADS).contains(&self.threads) {
            let threads = self.threads;
            return Err(Error::invalid(format!(
                "the option threads is {threads}: expected 1 to {MAX_THREADS}"
            )));
        }
        if let Some(cap) = options.text("level") {
            self.levels = levels_up_to(cap)?;
        }
        Ok(self)
    }

    /// The fastest level that this processor has, of those allowed.
    fn level(self) -> (&'static str, Level) {
        let mut allowed = Level::ALL[..self.levels].iter().rev();
        allowed.find_map(|&(name, detect)| Some((name, detect()?))).expect("the first is portable")
    }
}

/// How many levels, from the slowest, a cap allows.
fn levels_up_to(cap: &str) -> Result<usize> {
    let names = || Level::ALL.iter().map(|&(name, _)| name);
    let position = names().position(|name| cap.eq_ignore_ascii_case(name)).ok_or_else(|| {
        let names = Vec::from_iter(names()).join(", ");
        Error::invalid(format!("the option level is {cap:?}: expected one of {names}"))
    })?;
    Ok(position + 1)
}

/// One thread for each physical core that the affinity mask and the cgroup's quota allow.
fn default_threads() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, NonZero::get);
    allowed.min(crate::platform::allowed_cores().unwrap_or(allowed)).clamp(1, MAX_THREADS)
}

impl Plugin for Cpu {
    const NAME: &'static str = "cpu";
    const VERSION: &'static str = env!("CARGO_PKG_VERSION");
    const OPTIONS: &'static [OptionInfo] = &[
        OptionInfo {
            name: "threads",
            help: "how many threads compute; by default, one for each usable core",
        },
        OptionInfo {
            name: "level",
            help: "caps the instructions: portable, avx2, avx-vnni, avx512, avx512-bf16 or amx (on Arm, portable or neon)",
        },
    ];

    type Device = CpuDevice;

    fn load(options: &Options) -> Result<Self> {
        Self { threads: default_threads(), levels: Level::ALL.len() }.with(options)
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        let wanted = RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing());
        let system =
            System::new_with_specifics(wanted.with_memory(MemoryRefreshKind::nothing().with_ram()));
        // A cgroup's own count of free bytes leaves out the page cache, which it would give up.
        let (size, room) =
            system.cgroup_limits().map_or((system.total_memory(), u64::MAX), |limits| {
                (limits.total_memory, limits.total_memory.saturating_sub(limits.rss))
            });
        let (size, free) = (size as usize, system.available_memory().min(room) as usize);
        let brand =
            system.cpus().first().map(|cpu| cpu.brand().trim()).filter(|brand| !brand.is_empty());
        let heap = Heap { size, free, is_host_ram: true };
        let mut info =
            DeviceInfo::new(brand.unwrap_or(std::env::consts::ARCH), DeviceKind::Cpu, heap);
        info.driver = format!("opdock-cpu {}", Self::VERSION);
        info.features =
            vec![format!("level={}", self.level().0), format!("threads={}", self.threads)];
        info.buffers.alignment = align_of::<Line>();
        info.buffers.host_visible = true;
        info.buffers.host_import = Some(HostImport { alignment: 64, file_mappings: true });
        Ok(vec![info])
    }

    fn open(&self, index: usize, options: &Options) -> Result<CpuDevice> {
        if index != 0 {
            return Err(Error::invalid(format!("there is no cpu:{index}, only cpu:0")));
        }
        let cpu = self.with(options)?;
        let (threads, (name, level)) = (cpu.threads, cpu.level());
        tracing::debug!("{threads} threads, at level {name}");
        CpuDevice::new(level, threads)
    }
}
