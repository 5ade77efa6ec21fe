//! The part of `VK_NV_cooperative_matrix2` that we use, which ash does not declare.

use std::ffi::{CStr, c_void};
use std::{mem, ptr};

use ash::vk;

use super::instance::Instance;

pub const NAME: &CStr = c"VK_NV_cooperative_matrix2";

/// `VkPhysicalDeviceCooperativeMatrix2FeaturesNV`.
#[repr(C)]
pub struct Features {
    s_type: vk::StructureType,
    p_next: *mut c_void,
    /// Workgroup scope, flexible dimensions, reductions, conversions, per-element operations,
    /// tensor addressing and block loads.
    flags: [vk::Bool32; 7],
}

// SAFETY: the struct has the layout that the extension gives it, and may extend this chain.
unsafe impl vk::ExtendsPhysicalDeviceFeatures2 for Features {}
// SAFETY: as above.
unsafe impl vk::ExtendsDeviceCreateInfo for Features {}

impl Features {
    /// Every feature on, which also serves as the target of a query.
    pub fn all() -> Self {
        let s_type = vk::StructureType::from_raw(1_000_593_000);
        Self { s_type, p_next: ptr::null_mut(), flags: [vk::TRUE; 7] }
    }

    pub fn has_all(&self) -> bool {
        self.flags == [vk::TRUE; 7]
    }
}

/// `VkCooperativeMatrixFlexibleDimensionsPropertiesNV`.
#[repr(C)]
#[derive(Clone, Debug)]
pub struct FlexibleDimensions {
    s_type: vk::StructureType,
    p_next: *mut c_void,
    /// M, N and K must be multiples of these.
    pub granularity: [u32; 3],
    /// Of A, B, C and the result.
    pub types: [vk::ComponentTypeKHR; 4],
    saturating: vk::Bool32,
    pub scope: vk::ScopeKHR,
    pub invocations: u32,
}

/// The matrix shapes that `device`, which has the extension, multiplies.
pub fn flexible_dimensions(
    instance: &Instance,
    device: vk::PhysicalDevice,
) -> Vec<FlexibleDimensions> {
    type Query = unsafe extern "system" fn(
        vk::PhysicalDevice,
        *mut u32,
        *mut FlexibleDimensions,
    ) -> vk::Result;
    let name = c"vkGetPhysicalDeviceCooperativeMatrixFlexibleDimensionsPropertiesNV";
    let blank = FlexibleDimensions {
        s_type: vk::StructureType::from_raw(1_000_593_001),
        p_next: ptr::null_mut(),
        granularity: [0; 3],
        types: Default::default(),
        saturating: vk::FALSE,
        scope: vk::ScopeKHR::default(),
        invocations: 0,
    };
    // SAFETY: the function has this signature, and writes at most `count` entries.
    unsafe {
        let function = instance.entry.get_instance_proc_addr(instance.raw.handle(), name.as_ptr());
        let Some(query) = mem::transmute::<vk::PFN_vkVoidFunction, Option<Query>>(function) else {
            return Vec::new();
        };
        let mut count = 0;
        let _ = query(device, &mut count, ptr::null_mut());
        let mut shapes = vec![blank; count as usize];
        query(device, &mut count, shapes.as_mut_ptr()).result().map_or(Vec::new(), |()| shapes)
    }
}
