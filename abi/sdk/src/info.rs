//! What a plugin says about its devices and their memory.

use std::fmt;

/// What sort of hardware a device is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum DeviceKind {
    /// The host's processor.
    Cpu,
    /// A GPU with its own memory.
    DiscreteGpu,
    /// A GPU on the processor's package.
    IntegratedGpu,
    /// An NPU, a remote machine, or anything else.
    Accelerator,
    /// An emulation on the processor, such as a software Vulkan driver.
    Software,
}

impl fmt::Display for DeviceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cpu => "cpu",
            Self::DiscreteGpu => "discrete-gpu",
            Self::IntegratedGpu => "integrated-gpu",
            Self::Accelerator => "accelerator",
            Self::Software => "software",
        })
    }
}

/// A pool of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Heap {
    /// Its size in bytes.
    pub size: usize,
    /// How much of it could be allocated now.
    pub free: usize,
    /// Whether it is the host's RAM.
    pub is_host_ram: bool,
}

/// The terms on which a device can use the host's memory in place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct HostImport {
    /// Of both the address and the size.
    pub alignment: usize,
    /// Whether a file mapping will do.
    pub file_mappings: bool,
}

/// What a device's buffers can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct BufferInfo {
    /// A power of two. Every storage starts at a multiple of it and is padded to one. Kernels may
    /// read the padding, but leave it as it is.
    pub alignment: usize,
    /// The largest buffer, in bytes.
    pub max_size: usize,
    /// Whether buffers have a [host pointer](crate::Device::host_pointer).
    pub host_visible: bool,
    /// `None` where the device cannot import the host's memory.
    pub host_import: Option<HostImport>,
}

/// A device, before it is opened.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// What its maker calls it.
    pub name: String,
    /// What sort of hardware it is.
    pub kind: DeviceKind,
    /// Equal for one piece of hardware under any plugin.
    pub uuid: Option<[u8; 16]>,
    /// The driver's name and version.
    pub driver: String,
    /// Short words for what it can do and will use. One that is also the name of an option is a
    /// *tier*: if the device computes wrong results, the host opens it again with that option `off`,
    /// the last tier first. The rest of this description must hold without it.
    pub features: Vec<String>,
    /// The heaps that its buffers come from. Their free bytes are its default budget.
    pub heaps: Vec<Heap>,
    /// What its buffers can do.
    pub buffers: BufferInfo,
}

impl DeviceInfo {
    /// A device with one heap, whose buffers are aligned to 64 bytes and reached only by `write` and
    /// `read`. Assign to the fields that differ:
    ///
    /// ```
    /// # use opdock_sdk::{DeviceInfo, DeviceKind, Heap};
    /// let heap = Heap { size: 8 << 30, free: 6 << 30, is_host_ram: false };
    /// let mut info = DeviceInfo::new("Mine", DeviceKind::DiscreteGpu, heap);
    /// info.driver = "mine 1.2".to_owned();
    /// info.buffers.alignment = 256;
    /// ```
    pub fn new(name: &str, kind: DeviceKind, heap: Heap) -> Self {
        let buffers = BufferInfo {
            alignment: 64,
            max_size: heap.size,
            host_visible: false,
            host_import: None,
        };
        let (uuid, driver, features) = (None, "none".to_owned(), Vec::new());
        Self { name: name.to_owned(), kind, uuid, driver, features, heaps: vec![heap], buffers }
    }
}

/// What a buffer is for. It is a hint: every call works on every buffer.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
#[non_exhaustive]
pub enum Usage {
    /// Intermediates and scratch.
    Work,
    /// Constants, written once.
    Weights,
    /// Tensors that runs update.
    State,
    /// Written by the host before each run.
    Upload,
    /// Read by the host after each run, and by no kernel.
    Download,
}

/// How exactly a device computes a node that it supports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum Precision {
    /// As the op's definition demands.
    Full,
    /// More loosely, as hardware with only 16-bit arithmetic must.
    Reduced,
}
