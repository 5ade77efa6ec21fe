//! The plugin's options.

use std::path::PathBuf;

use opdock_sdk::{OptionInfo, Options, Result};

pub const OPTIONS: &[OptionInfo] = &[
    OptionInfo {
        name: "nvrtc",
        help: "the path of the NVRTC library, where the system's loader does not find it",
    },
    OptionInfo {
        name: "tensor_cores",
        help: "on (default) or off: pack weights, and multiply as 16-bit floats where ops allow it",
    },
    OptionInfo {
        name: "wgmma",
        help: "on (default) or off: on Hopper, multiply by warpgroups, fed by bulk copies",
    },
    OptionInfo {
        name: "overlap",
        help: "on (default) or off: from Hopper on, start each kernel before the last has ended",
    },
    OptionInfo { name: "graphs", help: "on (default) or off: replay a plan as a CUDA graph" },
    OptionInfo { name: "fusion", help: "on (default) or off: run neighbouring ops as one kernel" },
    OptionInfo {
        name: "host_import",
        help: "on (default) or off: use the host's memory in place where the driver can",
    },
    OptionInfo {
        name: "shared_memory",
        help: "the most KiB of shared memory in a block, from 64: tests the kernels of smaller cards",
    },
    OptionInfo { name: "cache_dir", help: "the folder for compiled kernels; the host sets it" },
];

/// The values of [`OPTIONS`].
#[derive(Clone, Debug)]
pub struct Settings {
    pub nvrtc: Option<PathBuf>,
    pub tensor_cores: bool,
    pub wgmma: bool,
    pub overlap: bool,
    pub graphs: bool,
    pub fusion: bool,
    pub host_import: bool,
    pub shared_bytes: usize,
    pub cache_dir: Option<PathBuf>,
}

impl Settings {
    pub fn parse(options: &Options) -> Result<Self> {
        Ok(Self {
            nvrtc: options.text("nvrtc").map(PathBuf::from),
            tensor_cores: options.switch("tensor_cores", true)?,
            wgmma: options.switch("wgmma", true)?,
            overlap: options.switch("overlap", true)?,
            graphs: options.switch("graphs", true)?,
            fusion: options.switch("fusion", true)?,
            host_import: options.switch("host_import", true)?,
            shared_bytes: options
                .parse("shared_memory")?
                .unwrap_or(1usize << 20)
                .clamp(64, 1 << 20)
                << 10,
            cache_dir: options.text("cache_dir").map(PathBuf::from),
        })
    }
}
