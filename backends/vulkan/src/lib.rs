//! The Vulkan plugin of opdock.
//!
//! `select` turns a node, and `fuse` a group of nodes, into the dispatches of a kernel from
//! `kernels/`. `schedule` orders all of a subgraph's dispatches between as few barriers as it can,
//! and `executable` records them once. Only `driver/` calls Vulkan.
//!
//! Its Rust items are internal to opdock, and may change in any release.

mod device;
mod dispatch;
mod driver;
mod executable;
mod fuse;
mod kernels;
mod pack;
mod profile;
mod schedule;
mod select;
mod settings;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use ash::vk::PhysicalDeviceType;
use opdock_sdk::{DeviceInfo, DeviceKind, Error, Heap, OptionInfo, Options, Plugin, Result};

use crate::device::VulkanDevice;
use crate::driver::adapter::Adapter;
use crate::driver::instance::Instance;
use crate::driver::memory::heap_size_and_free;
use crate::settings::Settings;

/// On a GPU every storage, and all scratch, starts at a multiple of this many bytes.
const ALIGNMENT: usize = 256;
/// All that kernels count on. A software device asks no more, so that it can use the tensors of a
/// GGUF file where they lie.
const LEAST_ALIGNMENT: usize = 32;

opdock_sdk::export!(Vulkan: prepare, pack_weights, host_import, r#async, profile);

/// The plugin.
pub struct Vulkan {
    options: Options,
}

/// The devices that can run the shaders: GPUs first, the discrete ones before the others.
fn usable_adapters(settings: &Settings) -> Result<Vec<Adapter>> {
    let instance = Arc::new(Instance::new(settings.validation)?);
    let (mut adapters, mut reasons) = (Vec::new(), Vec::new());
    for adapter in instance.validated(Adapter::list(&instance, settings))? {
        match adapter {
            Ok(adapter) => adapters.push(adapter),
            Err(reason) => reasons.push(reason),
        }
    }
    let reasons = reasons.join("; ");
    match (adapters.is_empty(), reasons.is_empty()) {
        (true, true) => return Err(Error::unsupported("no Vulkan driver has a device")),
        (true, false) => return Err(Error::unsupported(reasons)),
        (false, false) => tracing::info!("left out: {reasons}"),
        (false, true) => {}
    }
    adapters.sort_by_key(|adapter| (adapter.caps.software, adapter.is_unified()));
    Ok(adapters)
}

/// Vulkan does not say whether a unified device's heap is carved out of the RAM that the system
/// sees. One that is larger than all of that RAM must be.
fn installed_ram() -> u64 {
    let memory = sysinfo::MemoryRefreshKind::nothing().with_ram();
    sysinfo::System::new_with_specifics(sysinfo::RefreshKind::nothing().with_memory(memory))
        .total_memory()
}

fn describe(adapter: &Adapter) -> DeviceInfo {
    let caps = &adapter.caps;
    let optional = [
        ("integer_dot", caps.integer_dot),
        ("coopmat", caps.coopmat.is_some()),
        ("coopmat2", caps.coopmat2),
    ];
    let mut features = vec![format!("subgroup{}", caps.subgroup_size)];
    features.extend(optional.iter().filter(|(_, has)| *has).map(|(name, _)| name.to_string()));
    let (size, free) = heap_size_and_free(adapter);
    let is_host_ram = adapter.is_unified() && size <= installed_ram();
    let heap = Heap { size: size as usize, free: free as usize, is_host_ram };
    let kind = match adapter.properties.device_type {
        PhysicalDeviceType::CPU => DeviceKind::Software,
        PhysicalDeviceType::INTEGRATED_GPU => DeviceKind::IntegratedGpu,
        _ => DeviceKind::DiscreteGpu,
    };
    let mut info = DeviceInfo::new(&adapter.name, kind, heap);
    info.uuid = Some(adapter.uuid);
    info.driver = adapter.driver.clone();
    info.features = features;
    info.buffers.alignment = if caps.software { LEAST_ALIGNMENT } else { ALIGNMENT };
    info.buffers.max_size = adapter.max_buffer_bytes.min(size) as usize / ALIGNMENT * ALIGNMENT;
    info.buffers.host_visible = adapter.is_unified();
    info.buffers.host_import = adapter.host_import;
    info
}

impl Plugin for Vulkan {
    const NAME: &'static str = "vulkan";
    const VERSION: &'static str = env!("CARGO_PKG_VERSION");
    const OPTIONS: &'static [OptionInfo] = settings::OPTIONS;

    type Device = VulkanDevice;

    fn load(options: &Options) -> Result<Self> {
        Settings::parse(options).map(|_| Self { options: options.clone() })
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        Ok(usable_adapters(&Settings::parse(&self.options)?)?.iter().map(describe).collect())
    }

    fn open(&self, index: usize, options: &Options) -> Result<VulkanDevice> {
        let both = self.options.0.clone().into_iter().chain(options.0.clone());
        let settings = Settings::parse(&Options(both.collect()))?;
        let adapter = usable_adapters(&settings)?.into_iter().nth(index);
        let adapter = adapter
            .ok_or_else(|| Error::invalid(format_args!("there is no Vulkan device {index}")))?;
        VulkanDevice::open(adapter, settings)
    }
}
