//! What a plugin says about its options, its devices and their memory.

use abi_stable::StableAbi;

use crate::{Buffer, Slice, Str, codes};

/// An option that the plugin takes.
#[repr(C)]
#[derive(StableAbi)]
pub struct OptionInfo {
    /// Without the plugin's name, such as `threads`.
    pub name: Str,
    /// One line: the values, the default and the effect.
    pub help: Str,
}

/// An option's value. The host sends only the options that the plugin lists.
#[repr(C)]
#[derive(StableAbi)]
pub struct OptionValue {
    /// As in [`OptionInfo`].
    pub name: Str,
    /// As the user wrote it.
    pub value: Str,
}

codes! {
    /// What sort of hardware a device is.
    DeviceKind {
        /// The host's processor.
        CPU = 0,
        /// A GPU with its own memory.
        DISCRETE_GPU = 1,
        /// A GPU on the processor's package.
        INTEGRATED_GPU = 2,
        /// An NPU, a remote machine, or anything else.
        ACCELERATOR = 3,
        /// An emulation on the processor, such as a software Vulkan driver.
        SOFTWARE = 4,
    }
}

/// A pool of memory.
#[repr(C)]
#[derive(StableAbi)]
pub struct Heap {
    /// Its size in bytes.
    pub size: u64,
    /// How much of it could be allocated now.
    pub free: u64,
    /// Non-zero if it is the host's RAM.
    pub is_host_ram: u32,
}

/// What a device's buffers can do.
#[repr(C)]
#[derive(StableAbi)]
pub struct BufferInfo {
    /// A power of two. Every storage starts at a multiple of it and is padded to one. Kernels may
    /// read the padding, but leave it as it is.
    pub alignment: u64,
    /// The largest buffer, in bytes.
    pub max_size: u64,
    /// Non-zero if allocations come with a host pointer.
    pub host_visible: u32,
    /// Non-zero if the `host_import` extension takes file mappings.
    pub imports_file_mappings: u32,
    /// The alignment that `host_import` needs, or 0 where the device cannot import.
    pub import_alignment: u64,
}

/// A device, before it is opened.
#[repr(C)]
#[derive(StableAbi)]
pub struct DeviceInfo {
    /// What its maker calls it.
    pub name: Str,
    /// What sort of hardware it is.
    pub kind: DeviceKind,
    /// Equal for one piece of hardware under any plugin; zeros if unknown.
    pub uuid: [u8; 16],
    /// The driver's name and version.
    pub driver: Str,
    /// Short words for what it can do and will use. One that is also the name of an option is a
    /// *tier*: if the device computes wrong results, the host opens it again with that option `off`,
    /// the last tier first. The rest of this description must hold without it.
    pub features: Slice<Str>,
    /// The heaps that its buffers come from.
    pub heaps: Slice<Heap>,
    /// What its buffers can do.
    pub buffers: BufferInfo,
}

codes! {
    /// What a buffer is for. It is a hint: every call works on every buffer.
    Usage {
        /// Intermediates and scratch. Also stands for any unknown code.
        WORK = 0,
        /// Constants, written once.
        WEIGHTS = 1,
        /// Tensors that runs update.
        STATE = 2,
        /// Written by the host before each run.
        UPLOAD = 3,
        /// Read by the host after each run, and by no kernel.
        DOWNLOAD = 4,
    }
}

/// A new buffer.
#[repr(C)]
#[derive(StableAbi)]
pub struct Allocation {
    /// Its handle.
    pub buffer: Buffer,
    /// Where the host can read and write it directly while no run uses it, or null. A device of
    /// kind `CPU` that gives this has finished each `write` when the call returns.
    pub host_pointer: *mut u8,
}
