//! The CUDA plugin of opdock.
//!
//! `select` turns a node, and `fuse` a group of nodes, into the launches of a kernel from
//! `kernels/`. `compiler/` specialises their sources for the device, `schedule` says which launches
//! may overlap, and `executable` records them once, as CUDA graphs. Only `driver/` calls CUDA, and
//! it loads the libraries when they are first needed.
//!
//! Its Rust items are internal to opdock, and may change in any release.

mod budget;
mod compiler;
mod device;
mod driver;
mod executable;
mod fuse;
mod kernels;
mod launch;
mod pack;
mod schedule;
mod select;
mod settings;
#[cfg(test)]
mod tests;

use std::sync::{Arc, OnceLock};

use opdock_sdk::{DeviceInfo, DeviceKind, Error, HostImport, OptionInfo, Options, Plugin, Result};

use crate::compiler::Nvrtc;
use crate::device::CudaDevice;
use crate::driver::adapter::{Adapter, Caps};
use crate::settings::Settings;

/// Every storage, and all scratch, starts at a multiple of this many bytes.
const ALIGNMENT: usize = 256;

opdock_sdk::export!(Cuda: prepare, pack_weights, host_import, r#async, profile);

/// The plugin.
pub struct Cuda {
    options: Options,
    machine: OnceLock<Result<Machine>>,
}

/// The compiler, and the devices that it can compile for.
struct Machine {
    nvrtc: Arc<Nvrtc>,
    adapters: Vec<Arc<Adapter>>,
}

impl Machine {
    fn find(settings: &Settings) -> Result<Self> {
        let driver = driver::start()?;
        let nvrtc = Arc::new(Nvrtc::load(settings.nvrtc.as_deref(), driver)?);
        let (mut adapters, mut reasons) = (Vec::new(), Vec::new());
        for adapter in Adapter::list(driver, &nvrtc)? {
            match adapter {
                Ok(adapter) => adapters.push(Arc::new(adapter)),
                Err(reason) => reasons.push(reason.message),
            }
        }
        let reasons = reasons.join("; ");
        match (adapters.is_empty(), reasons.is_empty()) {
            (true, true) => return Err(Error::unsupported("the CUDA driver has no device")),
            (true, false) => return Err(Error::unsupported(reasons)),
            (false, false) => tracing::info!("left out: {reasons}"),
            (false, true) => {}
        }
        Ok(Self { nvrtc, adapters })
    }
}

fn describe(adapter: &Adapter, settings: &Settings) -> Result<DeviceInfo> {
    let caps = Caps::new(adapter, settings);
    let tiers = [
        ("graphs", settings.graphs),
        ("tensor_cores", caps.tensor_cores),
        ("overlap", caps.overlap),
        ("wgmma", caps.wgmma),
    ];
    let mut features = vec![format!("sm_{}", caps.architecture)];
    features.extend(tiers.iter().filter(|(_, has)| *has).map(|(name, _)| name.to_string()));
    let heap = budget::heap(adapter)?;
    let import =
        HostImport { alignment: adapter.page_bytes, file_mappings: adapter.registers_files };
    let kind =
        if adapter.is_integrated { DeviceKind::IntegratedGpu } else { DeviceKind::DiscreteGpu };
    let mut info = DeviceInfo::new(&adapter.name, kind, heap);
    info.uuid = Some(adapter.uuid);
    info.driver = format!("CUDA {}", adapter.driver);
    info.features = features;
    info.buffers.alignment = ALIGNMENT;
    info.buffers.max_size = heap.size / ALIGNMENT * ALIGNMENT;
    info.buffers.host_import = (adapter.registers && settings.host_import).then_some(import);
    Ok(info)
}

impl Cuda {
    fn machine(&self, settings: &Settings) -> Result<&Machine> {
        self.machine.get_or_init(|| Machine::find(settings)).as_ref().map_err(Error::clone)
    }
}

impl Plugin for Cuda {
    const NAME: &'static str = "cuda";
    const VERSION: &'static str = env!("CARGO_PKG_VERSION");
    const OPTIONS: &'static [OptionInfo] = settings::OPTIONS;

    type Device = CudaDevice;

    fn load(options: &Options) -> Result<Self> {
        Settings::parse(options)?;
        Ok(Self { options: options.clone(), machine: OnceLock::new() })
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        let settings = Settings::parse(&self.options)?;
        let adapters = &self.machine(&settings)?.adapters;
        adapters.iter().map(|adapter| describe(adapter, &settings)).collect()
    }

    fn open(&self, index: usize, options: &Options) -> Result<CudaDevice> {
        let both = self.options.0.clone().into_iter().chain(options.0.clone());
        let settings = Settings::parse(&Options(both.collect()))?;
        let Machine { nvrtc, adapters } = self.machine(&settings)?;
        let adapter = adapters
            .get(index)
            .ok_or_else(|| Error::invalid(format_args!("there is no CUDA device {index}")))?;
        CudaDevice::open(adapter, nvrtc, settings)
    }
}
