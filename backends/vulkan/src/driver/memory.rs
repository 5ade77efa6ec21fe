//! Buffers, and the choice of memory for each.

use std::ptr::NonNull;
use std::sync::Arc;

use ash::vk::{self, MemoryPropertyFlags as Flags};
use opdock_sdk::{Error, Result};

use super::During;
use super::adapter::Adapter;
use super::gpu::Gpu;

/// Where a buffer should live. On a unified device, all three are mapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Home {
    /// The device's memory.
    Device,
    /// The device's memory, mapped for the host to write, if there is any such.
    Window,
    /// The host's memory, mapped.
    Host,
}

/// The size of the heap that holds [`Home::Device`] buffers, and how much of it is free.
pub fn heap_size_and_free(adapter: &Adapter) -> (u64, u64) {
    let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut query = vk::PhysicalDeviceMemoryProperties2::default();
    let has_budget = adapter.has_extension(ash::ext::memory_budget::NAME);
    if has_budget {
        query = query.push_next(&mut budget);
    }
    // SAFETY: the device knows each struct in the chain.
    unsafe { adapter.instance.raw.get_physical_device_memory_properties2(adapter.raw, &mut query) };
    let memory = query.memory_properties;
    let heaps = memory.memory_heaps_as_slice().iter().enumerate();
    let usable = heaps.filter(|(_, heap)| {
        adapter.is_unified() || heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL)
    });
    let Some((index, heap)) = usable.max_by_key(|(_, heap)| heap.size) else { return (0, 0) };
    let free = budget.heap_budget[index].saturating_sub(budget.heap_usage[index]);
    (heap.size, if has_budget { free } else { heap.size })
}

/// The memory types among the bits of `allowed` that can serve `home`, the best first.
fn memory_types(adapter: &Adapter, home: Home, allowed: u32) -> Vec<(u32, Flags)> {
    let (local, mapped) = (Flags::DEVICE_LOCAL, Flags::HOST_VISIBLE | Flags::HOST_COHERENT);
    let cached = mapped | Flags::HOST_CACHED;
    let wishes: &[Flags] = match home {
        Home::Host => &[cached, mapped],
        _ if adapter.is_unified() => &[local | cached, local | mapped, local, mapped],
        Home::Window => &[local | mapped, local],
        Home::Device => &[local],
    };
    // SAFETY: the physical device is alive.
    let memory = unsafe { adapter.instance.raw.get_physical_device_memory_properties(adapter.raw) };
    // Vulkan lists a type before those that have more flags. Flags beyond these need features.
    let types = (0..).zip(memory.memory_types_as_slice().iter().map(|kind| kind.property_flags));
    let types = types
        .filter(|&(index, flags)| allowed >> index & 1 == 1 && (local | cached).contains(flags));
    wishes
        .iter()
        .flat_map(|&wish| types.clone().filter(move |(_, flags)| flags.contains(wish)))
        .collect()
}

/// A buffer with an allocation of its own. Its contents start undefined.
pub struct Buffer {
    gpu: Arc<Gpu>,
    pub(super) raw: vk::Buffer,
    memory: vk::DeviceMemory,
    mapping: Option<NonNull<u8>>,
    /// The host reads the mapping at the speed of its own memory.
    cached: bool,
    pub address: vk::DeviceAddress,
    pub len: usize,
}

// SAFETY: the mapping is plain memory, which any thread may use.
unsafe impl Send for Buffer {}
// SAFETY: only `Queue`, borrowed mutably, reads or writes through the mapping.
unsafe impl Sync for Buffer {}

impl Buffer {
    pub fn new(gpu: &Arc<Gpu>, len: usize, home: Home) -> Result<Self> {
        use vk::BufferUsageFlags as Usage;
        let size = (len as u64).max(1).saturating_add(3) & !3;
        let too_large = |limit: &str| {
            Error::out_of_memory(format!("a buffer of {len} bytes does not fit {limit}"))
        };
        if size > gpu.adapter.max_buffer_bytes {
            return Err(too_large(&format!(
                "the limit of {} for one",
                gpu.adapter.max_buffer_bytes
            )));
        }
        let usage = Usage::STORAGE_BUFFER
            | Usage::UNIFORM_BUFFER
            | Usage::SHADER_DEVICE_ADDRESS
            | Usage::TRANSFER_SRC
            | Usage::TRANSFER_DST;
        let info = vk::BufferCreateInfo::default().size(size).usage(usage);
        // SAFETY: the size is positive and within the limit.
        let raw = unsafe { gpu.raw.create_buffer(&info, None) }.during("making a buffer")?;
        let memory = vk::DeviceMemory::null();
        let mut buffer =
            Self { gpu: gpu.clone(), raw, memory, mapping: None, cached: false, address: 0, len };

        // SAFETY: the buffer is alive.
        let needs = unsafe { gpu.raw.get_buffer_memory_requirements(raw) };
        let allocate = |(index, flags): (u32, Flags)| {
            let mut addressed = vk::MemoryAllocateFlagsInfo::default()
                .flags(vk::MemoryAllocateFlags::DEVICE_ADDRESS);
            let info = vk::MemoryAllocateInfo::default()
                .allocation_size(needs.size)
                .memory_type_index(index)
                .push_next(&mut addressed);
            // SAFETY: the type exists, and device addresses are enabled.
            Some((unsafe { gpu.raw.allocate_memory(&info, None) }.ok()?, flags))
        };
        let types = memory_types(&gpu.adapter, home, needs.memory_type_bits);
        let (memory, flags) = types.into_iter().find_map(allocate).ok_or_else(|| {
            too_large(&format!("the {} that are free", heap_size_and_free(&gpu.adapter).1))
        })?;
        buffer.memory = memory;
        // SAFETY: the memory meets the buffer's needs, and is mapped only if it is host-visible.
        unsafe {
            gpu.raw.bind_buffer_memory(raw, memory, 0).during("binding a buffer")?;
            buffer.address = gpu
                .raw
                .get_buffer_device_address(&vk::BufferDeviceAddressInfo::default().buffer(raw));
            if flags.contains(Flags::HOST_VISIBLE | Flags::HOST_COHERENT) {
                let mapping = gpu.raw.map_memory(memory, 0, vk::WHOLE_SIZE, Default::default());
                buffer.mapping = NonNull::new(mapping.during("mapping a buffer")?.cast());
                buffer.cached = flags.contains(Flags::HOST_CACHED);
            }
        }
        Ok(buffer)
    }

    /// Where the host can write the buffer while the device is idle.
    pub fn writable(&self) -> Option<NonNull<u8>> {
        self.mapping
    }

    /// Where the host can also read it quickly.
    pub fn readable(&self) -> Option<NonNull<u8>> {
        self.mapping.filter(|_| self.cached)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.gpu.wait_before_drop();
        // SAFETY: no work is running. Freeing null memory does nothing.
        unsafe {
            self.gpu.raw.destroy_buffer(self.raw, None);
            self.gpu.raw.free_memory(self.memory, None);
        }
    }
}
