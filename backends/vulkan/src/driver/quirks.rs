//! What the plugin does because of who made a device or its driver. Everything else follows from
//! features and limits.

use ash::vk;
use opdock_sdk::{HostImport, Refusal};

use super::adapter::Caps;

const AMD: u32 = 0x1002;
const INTEL: u32 = 0x8086;

/// Whether cooperative matrices are worth using where the driver offers them.
///
/// AMD's own drivers offer them on chips before RDNA 3, by emulation; those chips lack the
/// mixed-sign 8-bit dot product too. Intel's chips with subgroups of 8 (before Xe2) run them
/// slower than plain shaders. Neither was measured here.
pub fn has_fast_matrices(
    device: &vk::PhysicalDeviceProperties,
    driver: vk::DriverId,
    core13: &vk::PhysicalDeviceVulkan13Properties,
) -> bool {
    match device.vendor_id {
        AMD if driver != vk::DriverId::MESA_RADV => {
            core13.integer_dot_product4x8_bit_packed_mixed_signedness_accelerated == vk::TRUE
        }
        INTEL => core13.min_subgroup_size > 8,
        _ => true,
    }
}

/// The most bytes to ask for at once.
///
/// Vulkan says only that an allocation past `maxMemoryAllocationSize` may fail. NVIDIA's driver
/// states 4 GiB, and grants more.
pub fn largest_allocation(
    driver: vk::DriverId,
    core11: &vk::PhysicalDeviceVulkan11Properties,
) -> u64 {
    match driver {
        vk::DriverId::NVIDIA_PROPRIETARY => u64::MAX,
        _ => core11.max_memory_allocation_size,
    }
}

/// The terms on which a driver that offers VK_EXT_external_memory_host really imports.
///
/// NVIDIA's refuses file mappings. MoltenVK's imports are reported to fail or to copy.
pub fn host_import(driver: vk::DriverId, alignment: usize) -> Option<HostImport> {
    let file_mappings = driver != vk::DriverId::NVIDIA_PROPRIETARY;
    (driver != vk::DriverId::MOLTENVK).then_some(HostImport { alignment, file_mappings })
}

/// The faults that shaders must work around, in the order of common.glsl. Lavapipe has both.
///
/// - It takes a subgroup's barrier for the workgroup's, so all subgroups must meet equally many.
/// - It makes a load whose address all threads share, even in a short branch that none takes.
pub fn shader_faults(caps: &Caps) -> [bool; 2] {
    [caps.software; 2]
}

/// Refuses a kernel whose threads loop `turns` times on a software device: after 65,535 turns in
/// all, lavapipe ends a thread's loops without a word.
pub fn admit_loop(turns: usize, caps: &Caps) -> Result<(), Refusal> {
    match caps.software && turns >= usize::from(u16::MAX) {
        true => Err(Refusal::because("the window is too large for a software driver's loops")),
        false => Ok(()),
    }
}
