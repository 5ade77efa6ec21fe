//! What a device is, and what kernels may count on.

use std::ffi::CStr;
use std::sync::Arc;

use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::{CUdevice, CUuuid};
use opdock_sdk::{Error, Result};

use super::context::Context;
use super::{Version, call, output};
use crate::compiler::Nvrtc;
use crate::settings::Settings;

/// Turing.
const OLDEST_ARCHITECTURE: usize = 75;
pub const HOPPER: usize = 90;

pub struct Adapter {
    device: CUdevice,
    /// A context is slow to make, so a lone card keeps the one that describing it needs. Among
    /// several cards, only those that are open hold one.
    _context: Option<Arc<Context>>,
    pub name: String,
    pub uuid: [u8; 16],
    pub driver: Version,
    pub is_integrated: bool,
    /// Whether it can use the host's pages, and those of a file that is mapped to be read.
    pub registers: bool,
    pub registers_files: bool,
    pub page_bytes: usize,
    hardware: Caps,
}

/// All that the choice of a kernel depends on.
#[derive(Clone, Copy, Debug)]
pub struct Caps {
    /// The compute capability, times ten.
    pub architecture: usize,
    /// Streaming multiprocessors.
    pub cores: usize,
    /// The most shared memory of one block.
    pub shared_bytes: usize,
    pub tensor_cores: bool,
    pub wgmma: bool,
    /// Programmatic dependent launch.
    pub overlap: bool,
}

impl Caps {
    /// All that an architecture can do.
    pub fn of(architecture: usize, cores: usize, shared_bytes: usize) -> Self {
        let (wgmma, overlap) = (architecture == HOPPER, architecture >= HOPPER);
        Self { architecture, cores, shared_bytes, tensor_cores: true, wgmma, overlap }
    }

    pub fn new(adapter: &Adapter, settings: &Settings) -> Self {
        // Older drivers cannot capture an early start in a graph.
        let overlaps = settings.overlap && adapter.driver >= Version(12, 3);
        // The rings of `wgmma` are sized for all of Hopper's shared memory.
        let has_room = settings.shared_bytes >= adapter.hardware.shared_bytes;
        Self {
            tensor_cores: settings.tensor_cores,
            wgmma: adapter.hardware.wgmma && settings.wgmma && settings.tensor_cores && has_room,
            overlap: adapter.hardware.overlap && overlaps,
            shared_bytes: adapter.hardware.shared_bytes.min(settings.shared_bytes),
            ..adapter.hardware
        }
    }

    /// The shared memory of a block that leaves room for a second. The driver takes 1 KiB of each.
    pub fn half_shared_bytes(&self) -> usize {
        (self.shared_bytes - 1024) / 2
    }
}

impl Adapter {
    /// Each of the driver's devices, or why it cannot be used.
    pub fn list(driver: Version, nvrtc: &Nvrtc) -> Result<Vec<Result<Self>>> {
        // SAFETY: the pointer is to one integer.
        let count = output(0, |count| unsafe { call!(cuDeviceGetCount(count)) })?;
        Ok((0..count).map(|index| Self::new(index, count == 1, driver, nvrtc)).collect())
    }

    /// The card's primary context.
    pub fn context(&self) -> Result<Arc<Context>> {
        Context::retain(self.device)
    }

    fn new(index: i32, is_alone: bool, driver: Version, nvrtc: &Nvrtc) -> Result<Self> {
        // SAFETY: each pointer is to a value of the size that the function writes.
        let (device, name, uuid) = unsafe {
            let device = output(0, |device| call!(cuDeviceGet(device, index)))?;
            let name = output([0u8; 256], |name| call!(cuDeviceGetName(name.cast(), 255, device)))?;
            let no_uuid = CUuuid { bytes: [0; 16] };
            (device, name, output(no_uuid, |uuid| call!(cuDeviceGetUuid_v2(uuid, device)))?)
        };
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy();
        let attribute = |attribute| {
            // SAFETY: the pointer is to one integer.
            let value =
                output(0, |to| unsafe { call!(cuDeviceGetAttribute(to, attribute, device)) });
            value.map(|value| value as usize)
        };
        let major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let architecture = 10 * major + minor;
        let refuse = |reason: &str| {
            Error::unsupported(format_args!(
                "{name} has compute capability {major}.{minor}, {reason}"
            ))
        };
        if architecture < OLDEST_ARCHITECTURE {
            return Err(refuse("and 7.5 or later is needed"));
        }
        if !nvrtc.architectures.contains(&architecture) {
            return Err(refuse(&format!("which NVRTC {} does not know", nvrtc.version)));
        }
        if nvrtc.version.0 > driver.0 {
            return Err(Error::unsupported(format_args!(
                "{name} has a driver for CUDA {driver}, which cannot load what NVRTC {} compiles",
                nvrtc.version
            )));
        }
        let context = Context::retain(device).and_then(|x| x.free_and_total().map(|_| x));
        let context =
            context.map_err(|error| Error::new(error.kind, format_args!("{name}: {error}")))?;
        Ok(Self {
            device,
            _context: is_alone.then_some(context),
            name: name.into_owned(),
            uuid: uuid.bytes.map(|byte| byte as u8),
            driver,
            is_integrated: attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
            registers: attribute(CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED)? != 0,
            registers_files: attribute(CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED)? != 0,
            // Arm systems may have pages this large.
            page_bytes: if cfg!(target_arch = "x86_64") { 4096 } else { 65536 },
            hardware: Caps::of(
                architecture,
                attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
                attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            ),
        })
    }
}
