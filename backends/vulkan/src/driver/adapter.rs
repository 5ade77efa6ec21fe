//! A physical device: whether it can run our shaders, and what else it can do.

use std::ffi::CStr;
use std::sync::Arc;

use ash::vk;
use opdock_sdk::{HostImport, Result};

use super::float_controls::{FloatMode, supported_modes};
use super::instance::{Instance, lists};
use super::{During, coopmat2, quirks};
use crate::settings::Settings;

/// What kernels choose their paths and tiles by. A feature that an option turned off is absent.
#[derive(Clone, Debug)]
pub struct Caps {
    /// Every pipeline runs with subgroups of exactly this size.
    pub subgroup_size: usize,
    /// The largest workgroup: a power of two, at least 128.
    pub max_threads: usize,
    /// Shared memory for one workgroup.
    pub shared_bytes: usize,
    /// About how many workgroups run side by side, one on each core.
    pub cores: usize,
    /// The device is the host's processor.
    pub software: bool,
    /// Products with quantised weights may use 8-bit dot products.
    pub integer_dot: bool,
    /// M, N and K of a subgroup's f16 matrix product into f32.
    pub coopmat: Option<[usize; 3]>,
    /// A workgroup of 128 threads multiplies f16 matrices whose extents are multiples of 32.
    pub coopmat2: bool,
}

/// A physical device that has all that the shaders need.
pub struct Adapter {
    pub instance: Arc<Instance>,
    pub raw: vk::PhysicalDevice,
    pub properties: vk::PhysicalDeviceProperties,
    pub name: String,
    pub driver: String,
    pub uuid: [u8; 16],
    pub caps: Caps,
    pub max_buffer_bytes: u64,
    pub host_import: Option<HostImport>,
    pub(super) queue_family: u32,
    /// The width of its clock, or 0 if it has none.
    pub(super) timestamp_bits: u32,
    pub(super) float_modes: Vec<FloatMode>,
    /// Pipelines must ask for `caps.subgroup_size`, because the device has others.
    pub(super) pins_subgroup_size: bool,
    extensions: Vec<vk::ExtensionProperties>,
}

/// The features that every shader may use. Vulkan 1.3 promises all but the narrow and wide types.
pub(super) struct Required {
    pub core: vk::PhysicalDeviceFeatures,
    pub core11: vk::PhysicalDeviceVulkan11Features<'static>,
    pub core12: vk::PhysicalDeviceVulkan12Features<'static>,
    pub core13: vk::PhysicalDeviceVulkan13Features<'static>,
}

impl Required {
    fn blank() -> Self {
        let (core, core11, core12, core13) = Default::default();
        Self { core, core11, core12, core13 }
    }

    pub fn enabled() -> Self {
        let mut features = Self::blank();
        features.flags().into_iter().for_each(|(_, flag)| *flag = vk::TRUE);
        features
    }

    fn flags(&mut self) -> [(&'static str, &mut vk::Bool32); 16] {
        let Self { core, core11, core12, core13 } = self;
        [
            ("shaderInt16", &mut core.shader_int16),
            ("shaderInt64", &mut core.shader_int64),
            ("storageBuffer16BitAccess", &mut core11.storage_buffer16_bit_access),
            ("storageBuffer8BitAccess", &mut core12.storage_buffer8_bit_access),
            ("shaderInt8", &mut core12.shader_int8),
            ("shaderFloat16", &mut core12.shader_float16),
            ("bufferDeviceAddress", &mut core12.buffer_device_address),
            ("scalarBlockLayout", &mut core12.scalar_block_layout),
            ("timelineSemaphore", &mut core12.timeline_semaphore),
            ("vulkanMemoryModel", &mut core12.vulkan_memory_model),
            ("vulkanMemoryModelDeviceScope", &mut core12.vulkan_memory_model_device_scope),
            ("shaderSubgroupExtendedTypes", &mut core12.shader_subgroup_extended_types),
            ("subgroupSizeControl", &mut core13.subgroup_size_control),
            ("computeFullSubgroups", &mut core13.compute_full_subgroups),
            ("shaderIntegerDotProduct", &mut core13.shader_integer_dot_product),
            ("maintenance4", &mut core13.maintenance4),
        ]
    }

    /// The name of the first one that `device`, of version 1.3 or later, lacks.
    fn first_missing(instance: &Instance, device: vk::PhysicalDevice) -> Option<&'static str> {
        let mut has = Self::blank();
        let mut query = vk::PhysicalDeviceFeatures2::default()
            .push_next(&mut has.core11)
            .push_next(&mut has.core12)
            .push_next(&mut has.core13);
        // SAFETY: the device's version knows each struct in the chain.
        unsafe { instance.raw.get_physical_device_features2(device, &mut query) };
        has.core = query.features;
        has.flags().into_iter().find(|(_, flag)| **flag == vk::FALSE).map(|(name, _)| name)
    }
}

fn text(bytes: Result<&CStr, std::ffi::FromBytesUntilNulError>) -> String {
    bytes.unwrap_or_default().to_string_lossy().into_owned()
}

impl Adapter {
    /// Every physical device, or why it cannot be used.
    pub fn list(
        instance: &Arc<Instance>,
        settings: &Settings,
    ) -> Result<Vec<Result<Self, String>>> {
        // SAFETY: the instance is alive.
        let devices =
            unsafe { instance.raw.enumerate_physical_devices() }.during("listing devices")?;
        Ok(devices.into_iter().map(|device| Self::new(instance, device, settings)).collect())
    }

    fn new(
        instance: &Arc<Instance>,
        raw: vk::PhysicalDevice,
        settings: &Settings,
    ) -> Result<Self, String> {
        // SAFETY: `raw` belongs to the instance.
        let (properties, families, extensions) = unsafe {
            (
                instance.raw.get_physical_device_properties(raw),
                instance.raw.get_physical_device_queue_family_properties(raw),
                instance.raw.enumerate_device_extension_properties(raw).unwrap_or_default(),
            )
        };
        let name = text(properties.device_name_as_c_str());
        let lacks = |what: &str| format!("{name} lacks {what}");
        if properties.api_version < vk::API_VERSION_1_3 {
            return Err(lacks("Vulkan 1.3"));
        }
        if let Some(feature) = Required::first_missing(instance, raw) {
            return Err(lacks(feature));
        }
        // A queue without graphics does not wait behind the desktop's drawing.
        let computing =
            (0..).zip(families).filter(|(_, f)| f.queue_flags.contains(vk::QueueFlags::COMPUTE));
        let (queue_family, family) = computing
            .min_by_key(|(_, family)| family.queue_flags.contains(vk::QueueFlags::GRAPHICS))
            .ok_or_else(|| lacks("a compute queue"))?;

        let mut core11 = vk::PhysicalDeviceVulkan11Properties::default();
        let mut core12 = vk::PhysicalDeviceVulkan12Properties::default();
        let mut core13 = vk::PhysicalDeviceVulkan13Properties::default();
        let mut nvidia = vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV::default();
        let mut amd = vk::PhysicalDeviceShaderCoreProperties2AMD::default();
        let mut import = vk::PhysicalDeviceExternalMemoryHostPropertiesEXT::default();
        let mut query = vk::PhysicalDeviceProperties2::default()
            .push_next(&mut core11)
            .push_next(&mut core12)
            .push_next(&mut core13);
        if lists(&extensions, ash::nv::shader_sm_builtins::NAME) {
            query = query.push_next(&mut nvidia);
        }
        if lists(&extensions, ash::amd::shader_core_properties2::NAME) {
            query = query.push_next(&mut amd);
        }
        let imports =
            settings.host_import && lists(&extensions, ash::ext::external_memory_host::NAME);
        if imports {
            query = query.push_next(&mut import);
        }
        // SAFETY: the device knows each struct in the chain.
        unsafe { instance.raw.get_physical_device_properties2(raw, &mut query) };

        use vk::SubgroupFeatureFlags as Subgroup;
        let operations =
            Subgroup::ARITHMETIC | Subgroup::BALLOT | Subgroup::SHUFFLE | Subgroup::VOTE;
        if !core11.subgroup_supported_operations.contains(operations) {
            return Err(lacks("subgroup arithmetic, ballots, shuffles or votes"));
        }
        let pins_subgroup_size = core13.min_subgroup_size != core13.max_subgroup_size;
        if pins_subgroup_size
            && !core13.required_subgroup_size_stages.contains(vk::ShaderStageFlags::COMPUTE)
        {
            return Err(lacks("a way to fix the subgroup size"));
        }
        let subgroup_size = 32.clamp(core13.min_subgroup_size, core13.max_subgroup_size);
        let most_pinned = core13.max_compute_workgroup_subgroups.saturating_mul(subgroup_size);
        if pins_subgroup_size && most_pinned < 128 {
            return Err(lacks("workgroups of 128 threads with a fixed subgroup size"));
        }
        let limits = &properties.limits;
        let max_threads = (limits.max_compute_work_group_invocations)
            .min(limits.max_compute_work_group_size[0])
            .min(most_pinned)
            .clamp(128, 1024);
        let software = properties.device_type == vk::PhysicalDeviceType::CPU;
        let cores = match nvidia.shader_sm_count.max(amd.active_compute_unit_count) {
            0 if software => std::thread::available_parallelism().map_or(1, usize::from),
            0 => 32,
            count => count as usize,
        };
        let mut adapter = Self {
            instance: instance.clone(),
            raw,
            properties,
            name,
            driver: format!(
                "{} {}",
                text(core12.driver_name_as_c_str()),
                text(core12.driver_info_as_c_str())
            ),
            uuid: core11.device_uuid,
            caps: Caps {
                subgroup_size: subgroup_size as usize,
                max_threads: 1 << max_threads.ilog2(),
                shared_bytes: limits.max_compute_shared_memory_size as usize,
                cores,
                software,
                integer_dot: settings.integer_dot,
                coopmat: None,
                coopmat2: false,
            },
            max_buffer_bytes: quirks::largest_allocation(core12.driver_id, &core11)
                .min(core13.max_buffer_size),
            host_import: quirks::host_import(
                core12.driver_id,
                import.min_imported_host_pointer_alignment as usize,
            )
            .filter(|_| imports),
            queue_family,
            timestamp_bits: family.timestamp_valid_bits,
            float_modes: supported_modes(&core12),
            pins_subgroup_size,
            extensions,
        };
        if settings.coopmat && quirks::has_fast_matrices(&properties, core12.driver_id, &core13) {
            adapter.caps.coopmat = adapter.subgroup_matrix();
        }
        adapter.caps.coopmat2 =
            settings.coopmat2 && adapter.caps.coopmat.is_some() && adapter.has_workgroup_matrices();
        Ok(adapter)
    }

    pub fn has_extension(&self, name: &CStr) -> bool {
        lists(&self.extensions, name)
    }

    /// The device's memory is the host's RAM.
    pub fn is_unified(&self) -> bool {
        self.caps.software || self.properties.device_type == vk::PhysicalDeviceType::INTEGRATED_GPU
    }

    /// The largest product of f16 matrices into f32, up to 16 × 16 × 16, that a subgroup computes.
    fn subgroup_matrix(&self) -> Option<[usize; 3]> {
        if !self.has_extension(ash::khr::cooperative_matrix::NAME) {
            return None;
        }
        let extension =
            ash::khr::cooperative_matrix::Instance::new(&self.instance.entry, &self.instance.raw);
        // SAFETY: the device has the extension.
        let shapes =
            unsafe { extension.get_physical_device_cooperative_matrix_properties(self.raw) };
        (shapes.ok()?.iter())
            .filter(|s| {
                s.scope == vk::ScopeKHR::SUBGROUP
                    && [s.a_type, s.b_type, s.c_type, s.result_type] == F16_INTO_F32
            })
            .map(|shape| [shape.m_size, shape.n_size, shape.k_size].map(|size| size as usize))
            .filter(|sizes| sizes.iter().all(|size| [8, 16].contains(size)))
            .max()
    }

    fn has_workgroup_matrices(&self) -> bool {
        if !self.has_extension(coopmat2::NAME) {
            return false;
        }
        let mut features = coopmat2::Features::all();
        let mut query = vk::PhysicalDeviceFeatures2::default().push_next(&mut features);
        // SAFETY: the device has the extension.
        unsafe { self.instance.raw.get_physical_device_features2(self.raw, &mut query) };
        let shapes = coopmat2::flexible_dimensions(&self.instance, self.raw);

        let serves = |threads: u32| {
            shapes.iter().any(|shape| {
                (shape.scope, shape.invocations, shape.types)
                    == (vk::ScopeKHR::WORKGROUP, threads, F16_INTO_F32)
                    && shape.granularity.iter().all(|&step| step <= 32)
            })
        };
        features.has_all() && serves(128)
    }
}

const F16_INTO_F32: [vk::ComponentTypeKHR; 4] = {
    use vk::ComponentTypeKHR as Type;
    [Type::FLOAT16, Type::FLOAT16, Type::FLOAT32, Type::FLOAT32]
};
