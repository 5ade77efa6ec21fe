//! The plugin's options.

use std::num::NonZero;
use std::path::PathBuf;

use opdock_sdk::{Error, OptionInfo, Options, Result};

pub const OPTIONS: &[OptionInfo] = &[
    OptionInfo {
        name: "path",
        help: "the folder of ggml's libraries, or llama.cpp's prefix; without it the plugin is off",
    },
    OptionInfo {
        name: "rpc",
        help: "ggml's RPC servers to add as devices, as HOST:PORT with commas between",
    },
    OptionInfo {
        name: "threads",
        help: "how many threads ggml's CPU backend uses; by default, one for each usable core",
    },
];

/// `GGML_MAX_N_THREADS`.
const MAX_THREADS: usize = 512;

pub struct Settings {
    pub path: Option<PathBuf>,
    pub servers: Vec<String>,
    threads: Option<usize>,
}

impl Settings {
    pub fn parse(options: &Options) -> Result<Self> {
        let path = options.text("path").map(PathBuf::from);
        let servers = options.text("rpc").into_iter().flat_map(|list| list.split(','));
        let servers = servers.map(server).collect::<Result<Vec<_>>>()?;
        if path.is_none() && !servers.is_empty() {
            return Err(Error::invalid("the option rpc needs the option path too"));
        }
        let threads = options.parse::<NonZero<usize>>("threads")?.map(NonZero::get);
        Ok(Self { path, servers, threads })
    }

    /// ggml's threads spin, so two on one core slow each other down.
    pub fn threads(&self) -> usize {
        let cores = || {
            let allowed = std::thread::available_parallelism().map_or(1, NonZero::get);
            allowed.min(sysinfo::System::physical_core_count().unwrap_or(allowed))
        };
        self.threads.unwrap_or_else(cores).clamp(1, MAX_THREADS)
    }
}

/// ggml throws an exception at a port that is no number.
fn server(text: &str) -> Result<String> {
    match text.trim().split_once(':') {
        Some((host, port)) if !host.is_empty() && port.parse::<u16>().is_ok() => {
            Ok(text.trim().to_owned())
        }
        _ => Err(Error::invalid(format_args!("the option rpc has {text:?}: expected HOST:PORT"))),
    }
}
