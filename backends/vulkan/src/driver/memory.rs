//! Buffers, and the choice of memory for each.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ash::vk::{self, MemoryPropertyFlags as Flags};
use opdock_sdk::{Error, HostMemory, Result};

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

/// The memory types among the bits of `allowed` that can serve `home` and whose heap is of at least
/// `size`, the best first.
fn memory_types(adapter: &Adapter, home: Home, allowed: u32, size: u64) -> Vec<(u32, Flags)> {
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
    let types = (0..)
        .zip(memory.memory_types_as_slice())
        .filter(|(_, kind)| size <= memory.memory_heaps[kind.heap_index as usize].size)
        .map(|(index, kind)| (index, kind.property_flags))
        .filter(|&(index, flags)| allowed >> index & 1 == 1 && (local | cached).contains(flags));
    wishes
        .iter()
        .flat_map(|&wish| types.clone().filter(move |(_, flags)| flags.contains(wish)))
        .collect()
}

const HOST_POINTER: vk::ExternalMemoryHandleTypeFlags =
    vk::ExternalMemoryHandleTypeFlags::HOST_ALLOCATION_EXT;

/// A bit for each memory type that takes this pointer.
fn importing_types(gpu: &Gpu, address: NonNull<u8>) -> Result<u32> {
    let extension =
        ash::ext::external_memory_host::Device::new(&gpu.adapter.instance.raw, &gpu.raw);
    let ask = extension.fp().get_memory_host_pointer_properties_ext;
    let mut answer = vk::MemoryHostPointerPropertiesEXT::default();
    // SAFETY: `Buffer::import` has checked that the extension is on and the address aligned.
    unsafe { ask(gpu.raw.handle(), HOST_POINTER, address.as_ptr().cast(), &mut answer) }
        .result()
        .during("importing host memory")?;
    Ok(answer.memory_type_bits)
}

/// Buffers up to this size are kept for reuse, since allocating would be much of the time that
/// a small graph takes to compile.
const SPARE_BYTES: usize = 2 << 20;
/// Smaller ones are rounded up to this size, and others to a power of two.
const LEAST_SPARE_BYTES: usize = 64 << 10;
const MOST_SPARES: usize = 24;

/// The Vulkan objects of a buffer.
#[derive(Clone, Copy, Default)]
pub(super) struct Allocation {
    raw: vk::Buffer,
    memory: vk::DeviceMemory,
    mapping: Option<NonNull<u8>>,
    /// The host reads the mapping at the speed of its own memory.
    cached: bool,
    address: vk::DeviceAddress,
    /// The home and the size of the buffers that it can serve next.
    class: Option<(Home, usize)>,
}

// SAFETY: the mapping is plain memory, which any thread may use.
unsafe impl Send for Allocation {}
// SAFETY: only `Queue`, borrowed mutably, reads or writes through the mapping.
unsafe impl Sync for Allocation {}

impl Allocation {
    /// # Safety
    /// Nothing uses it any more, nor any copy of it.
    pub(super) unsafe fn free(self, gpu: &Gpu) {
        // SAFETY: the caller vouches for it. Freeing null memory does nothing.
        unsafe {
            gpu.raw.destroy_buffer(self.raw, None);
            gpu.raw.free_memory(self.memory, None);
        }
        gpu.allocations_left.fetch_add((self.memory != vk::DeviceMemory::null()).into(), Relaxed);
    }
}

/// Makes sure that the device allows one more allocation. A driver need not say when it does not.
fn make_room(gpu: &Gpu) -> Result<()> {
    while gpu.allocations_left.load(Relaxed) == 0 {
        let spare = gpu.spares().pop().ok_or_else(|| {
            let most = gpu.adapter.properties.limits.max_memory_allocation_count;
            Error::out_of_memory(format!("the device allows only {most} buffers at a time"))
        })?;
        // SAFETY: no work uses a spare, and nothing else holds it.
        unsafe { spare.free(gpu) };
    }
    Ok(())
}

/// A buffer with an allocation of its own.
pub struct Buffer {
    gpu: Arc<Gpu>,
    allocation: Allocation,
    pub len: usize,
}

impl Buffer {
    /// Its contents start undefined.
    pub fn new(gpu: &Arc<Gpu>, len: usize, home: Home) -> Result<Self> {
        if len > SPARE_BYTES {
            return Self::over(gpu, len, home, None);
        }
        let size = len.next_power_of_two().max(LEAST_SPARE_BYTES);
        let class = Some((home, size));
        let spare = gpu.spares().extract_if(.., |spare| spare.class == class).next();
        let mut buffer = match spare {
            Some(allocation) => Self { gpu: gpu.clone(), allocation, len },
            None => Self::over(gpu, size, home, None)?,
        };
        (buffer.allocation.class, buffer.len) = (class, len);
        Ok(buffer)
    }

    /// A buffer that is the host's memory itself.
    ///
    /// # Safety
    /// That memory stays mapped whenever the buffer is used.
    pub unsafe fn import(gpu: &Arc<Gpu>, memory: HostMemory) -> Result<Self> {
        let terms =
            gpu.adapter.host_import.filter(|terms| terms.file_mappings || !memory.is_file_mapping);
        let terms =
            terms.ok_or_else(|| Error::unsupported("the driver does not import such memory"))?;
        let is_aligned = |bytes: usize| bytes > 0 && bytes.is_multiple_of(terms.alignment);
        if !is_aligned(memory.address.addr().get()) || !is_aligned(memory.size) {
            return Err(Error::invalid(format!(
                "an import must be whole pages of {} bytes",
                terms.alignment
            )));
        }
        Self::over(gpu, memory.size, Home::Host, Some(memory.address))
    }

    fn over(gpu: &Arc<Gpu>, len: usize, home: Home, imported: Option<NonNull<u8>>) -> Result<Self> {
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
        make_room(gpu)?;
        let usage = Usage::STORAGE_BUFFER
            | Usage::UNIFORM_BUFFER
            | Usage::SHADER_DEVICE_ADDRESS
            | Usage::TRANSFER_SRC
            | Usage::TRANSFER_DST;
        let mut info = vk::BufferCreateInfo::default().size(size).usage(usage);
        let mut external = vk::ExternalMemoryBufferCreateInfo::default().handle_types(HOST_POINTER);
        if imported.is_some() {
            info = info.push_next(&mut external);
        }
        // SAFETY: the size is positive and within the limit.
        let raw = unsafe { gpu.raw.create_buffer(&info, None) }.during("making a buffer")?;
        let allocation = Allocation { raw, ..Allocation::default() };
        let mut buffer = Self { gpu: gpu.clone(), allocation, len };

        // SAFETY: the buffer is alive.
        let needs = unsafe { gpu.raw.get_buffer_memory_requirements(raw) };
        let allocate = |(index, flags): (u32, Flags)| {
            let mut addressed = vk::MemoryAllocateFlagsInfo::default()
                .flags(vk::MemoryAllocateFlags::DEVICE_ADDRESS);
            let mut info = vk::MemoryAllocateInfo::default()
                .allocation_size(needs.size)
                .memory_type_index(index)
                .push_next(&mut addressed);
            let mut import =
                vk::ImportMemoryHostPointerInfoEXT::default().handle_type(HOST_POINTER);
            if let Some(address) = imported {
                import.p_host_pointer = address.as_ptr().cast();
                info = info.allocation_size(size).push_next(&mut import);
            }
            // SAFETY: the type exists and takes the pointer, and device addresses are enabled.
            Some((unsafe { gpu.raw.allocate_memory(&info, None) }.ok()?, flags))
        };
        let allowed = match imported {
            Some(_) if needs.size > size => 0,
            Some(address) => needs.memory_type_bits & importing_types(gpu, address)?,
            None => needs.memory_type_bits,
        };
        let types = memory_types(&gpu.adapter, home, allowed, size.max(needs.size));
        let (memory, flags) =
            types.into_iter().find_map(allocate).ok_or_else(|| match imported {
                Some(_) => Error::unsupported(format!("the driver refused to import {len} bytes")),
                None => {
                    too_large(&format!("the {} that are free", heap_size_and_free(&gpu.adapter).1))
                }
            })?;
        let made = &mut buffer.allocation;
        made.memory = memory;
        gpu.allocations_left.fetch_sub(1, Relaxed);
        // SAFETY: the memory meets the buffer's needs, and is mapped only if it is host-visible.
        unsafe {
            gpu.raw.bind_buffer_memory(raw, memory, 0).during("binding a buffer")?;
            made.address = gpu
                .raw
                .get_buffer_device_address(&vk::BufferDeviceAddressInfo::default().buffer(raw));
            if imported.is_some() {
                (made.mapping, made.cached) = (imported, true);
            } else if flags.contains(Flags::HOST_VISIBLE | Flags::HOST_COHERENT) {
                let mapping = gpu.raw.map_memory(memory, 0, vk::WHOLE_SIZE, Default::default());
                made.mapping = NonNull::new(mapping.during("mapping a buffer")?.cast());
                made.cached = flags.contains(Flags::HOST_CACHED);
            }
        }
        Ok(buffer)
    }

    pub(super) fn raw(&self) -> vk::Buffer {
        self.allocation.raw
    }

    /// Where shaders find it.
    pub fn address(&self) -> vk::DeviceAddress {
        self.allocation.address
    }

    /// Where the host can write the buffer while the device is idle.
    pub fn writable(&self) -> Option<NonNull<u8>> {
        self.allocation.mapping
    }

    /// Where the host can also read it quickly.
    pub fn readable(&self) -> Option<NonNull<u8>> {
        self.allocation.mapping.filter(|_| self.allocation.cached)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.gpu.wait_before_drop();
        let mut unwanted = Some(self.allocation);
        if self.allocation.class.is_some() {
            let mut spares = self.gpu.spares();
            spares.push(self.allocation);
            unwanted = (spares.len() > MOST_SPARES).then(|| spares.remove(0));
        }
        if let Some(allocation) = unwanted {
            // SAFETY: no work is running, and neither a buffer nor the spares hold it any more.
            unsafe { allocation.free(&self.gpu) };
        }
    }
}

#[cfg(test)]
mod tests {
    use opdock_sdk::{ErrorKind, Options};

    use super::*;
    use crate::settings::Settings;

    fn open() -> Option<Arc<Gpu>> {
        let Ok(mut all) = crate::usable_adapters(&Settings::parse(&Options::default()).unwrap())
        else {
            eprintln!("skipped: there is no Vulkan device");
            return None;
        };
        Some(Arc::new(Gpu::open(Arc::new(all.remove(0))).unwrap()))
    }

    #[test]
    fn allocations_stop_at_the_devices_count_and_spares_give_way() {
        let Some(gpu) = open() else { return };
        gpu.allocations_left.store(2, Relaxed);
        let allocate = |len| Buffer::new(&gpu, len, Home::Host);
        let [small, large] = [1, 2 * SPARE_BYTES].map(|len| allocate(len).unwrap());
        assert_eq!(allocate(1).err().map(|error| error.kind), Some(ErrorKind::OutOfMemory));
        drop((small, large));
        let _both = [2 * SPARE_BYTES; 2].map(|len| allocate(len).unwrap());
    }

    #[test]
    fn no_heap_is_asked_for_more_than_its_size() {
        let Some(gpu) = open() else { return };
        let serves = |size| !memory_types(&gpu.adapter, Home::Device, !0, size).is_empty();
        let (size, _) = heap_size_and_free(&gpu.adapter);
        assert_eq!([size, size + 1].map(serves), [true, false]);
    }
}
