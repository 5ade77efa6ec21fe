//! The plugin's options.

use std::path::PathBuf;

use opdock_sdk::{OptionInfo, Options, Result};

pub const OPTIONS: &[OptionInfo] = &[
    OptionInfo {
        name: "coopmat",
        help: "on (default) or off: multiply with cooperative matrices where the device has them",
    },
    OptionInfo {
        name: "coopmat2",
        help: "on or off (default): leave matrix tiles to the driver, by VK_NV_cooperative_matrix2",
    },
    OptionInfo {
        name: "integer_dot",
        help: "on (default) or off: round activations to 8 bits for quantised weights",
    },
    OptionInfo { name: "fusion", help: "on (default) or off: run neighbouring ops as one kernel" },
    OptionInfo {
        name: "packing",
        help: "on (default on a GPU) or off: keep quantised weights in a faster layout",
    },
    OptionInfo {
        name: "host_import",
        help: "on (default) or off: use the host's memory in place where the driver can",
    },
    OptionInfo {
        name: "validation",
        help: "on or off (default): fail on any message of the Khronos validation layer",
    },
    OptionInfo {
        name: "profile",
        help: "on or off (default): log the device's time for each kind of step",
    },
    OptionInfo { name: "cache_dir", help: "the folder for compiled pipelines; the host sets it" },
];

/// The values of [`OPTIONS`].
#[derive(Clone, Debug)]
pub struct Settings {
    pub coopmat: bool,
    pub coopmat2: bool,
    pub integer_dot: bool,
    pub fusion: bool,
    /// `None` leaves it to the device.
    pub packing: Option<bool>,
    pub host_import: bool,
    pub validation: bool,
    pub profile: bool,
    pub cache_dir: Option<PathBuf>,
}

impl Settings {
    pub fn parse(options: &Options) -> Result<Self> {
        Ok(Self {
            coopmat: options.switch("coopmat", true)?,
            coopmat2: options.switch("coopmat2", false)?,
            integer_dot: options.switch("integer_dot", true)?,
            fusion: options.switch("fusion", true)?,
            packing: options
                .text("packing")
                .map(|_| options.switch("packing", true))
                .transpose()?,
            host_import: options.switch("host_import", true)?,
            validation: options.switch("validation", false)?,
            profile: options.switch("profile", false)?,
            cache_dir: options.text("cache_dir").map(PathBuf::from),
        })
    }
}
