//! An opdock plugin that offers the devices of an installed ggml.
//!
//! `library/` opens ggml and binds its functions by name. A kernel from `kernels/` says one node in
//! ggml's ops, through a `builder/` that knows what ggml asserts. `select` does that with no memory,
//! and asks the backend about each op; `executable` does it again over the host's buffers. Indices
//! reach ggml only as `tables`, which are checked and rewritten in each run.
//!
//! Its Rust items are internal to opdock, and may change in any release.

mod adapter;
mod buffer;
mod builder;
mod device;
mod executable;
mod kernels;
mod library;
mod pack;
mod select;
mod settings;
mod tables;

use std::sync::{Arc, OnceLock};

use opdock_sdk::{DeviceInfo, Error, OptionInfo, Options, Plugin, Result};

use crate::adapter::Adapter;
use crate::device::GgmlDevice;
use crate::settings::Settings;

opdock_sdk::export!(Ggml: prepare, pack_weights, host_import);

/// The plugin.
pub struct Ggml {
    options: Options,
    adapters: OnceLock<Result<Vec<Arc<Adapter>>>>,
}

impl Ggml {
    fn adapters(&self) -> Result<&[Arc<Adapter>]> {
        let find = || {
            let settings = Settings::parse(&self.options)?;
            let folder = settings.path.ok_or_else(|| {
                Error::unsupported(
                    "it is off until --option ggml.path=DIR names llama.cpp's folder",
                )
            })?;
            Adapter::list(library::open(&folder)?, &settings.servers)
        };
        self.adapters.get_or_init(find).as_deref().map_err(Error::clone)
    }
}

impl Plugin for Ggml {
    const NAME: &'static str = "ggml";
    const VERSION: &'static str = env!("CARGO_PKG_VERSION");
    const OPTIONS: &'static [OptionInfo] = settings::OPTIONS;

    type Device = GgmlDevice;

    /// A folder with no ggml is an error here, where it stops every command, and not a mere lack of
    /// devices.
    fn load(options: &Options) -> Result<Self> {
        Settings::parse(options)?.path.as_deref().map(library::find).transpose()?;
        Ok(Self { options: options.clone(), adapters: OnceLock::new() })
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        Ok(self.adapters()?.iter().map(|adapter| adapter.describe()).collect())
    }

    fn open(&self, index: usize, options: &Options) -> Result<GgmlDevice> {
        let both = self.options.0.clone().into_iter().chain(options.0.clone());
        let settings = Settings::parse(&Options(both.collect()))?;
        let adapter = self.adapters()?.get(index);
        let missing = || Error::invalid(format_args!("there is no ggml device {index}"));
        GgmlDevice::open(adapter.ok_or_else(missing)?, settings.threads())
    }
}
