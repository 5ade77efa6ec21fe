//! Compute pipelines: made on first need, in parallel, and cached on disk.

use std::collections::{HashMap, HashSet};
use std::hash::{Hash, Hasher};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use ash::vk;
use opdock_sdk::{Result, Store};
use opdock_shaders::Shader;
use rayon::prelude::*;

use super::adapter::Caps;
use super::float_controls::with_modes;
use super::gpu::Gpu;
use super::{During, quirks};

/// Every device has this many bytes of push constants.
pub const PUSH_BYTES: usize = 128;

/// A shader with the values of its specialisation constants.
#[derive(Clone)]
pub struct Program {
    pub shader: &'static Shader,
    pub threads: u32,
    pub constants: Vec<u32>,
}

impl Program {
    fn identity(&self) -> (&str, u32, &[u32]) {
        (self.shader.name, self.threads, &self.constants)
    }

    /// The id and the value of each constant. The ids from 100 up are those of common.glsl.
    pub fn specialisation(&self, caps: &Caps) -> impl Iterator<Item = (u32, u32)> {
        let faults = quirks::shader_faults(caps).map(u32::from);
        let sizes = [self.threads, self.threads, caps.subgroup_size as u32];
        (0..)
            .zip(self.constants.iter().copied())
            .chain((100..).zip(sizes.into_iter().chain(faults)))
    }
}

impl PartialEq for Program {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Program {}

impl Hash for Program {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

/// The pipelines of one device. They share a layout: push constants, and one uniform block at a
/// dynamic offset.
pub struct Pipelines {
    gpu: Arc<Gpu>,
    pub(super) set_layout: vk::DescriptorSetLayout,
    pub(super) layout: vk::PipelineLayout,
    store: Option<Store>,
    has_saved: AtomicBool,
    made: HashMap<Program, vk::Pipeline>,
}

impl Pipelines {
    pub fn new(gpu: &Arc<Gpu>, cache_folder: Option<&Path>) -> Result<Self> {
        let (store, (set_layout, layout, has_saved, made)) =
            (cache_folder.map(Store::new), Default::default());
        let mut this = Self { gpu: gpu.clone(), set_layout, layout, store, has_saved, made };

        let bindings = [vk::DescriptorSetLayoutBinding::default()
            .descriptor_type(vk::DescriptorType::UNIFORM_BUFFER_DYNAMIC)
            .descriptor_count(1)
            .stage_flags(vk::ShaderStageFlags::COMPUTE)];
        let pushed = [vk::PushConstantRange::default()
            .stage_flags(vk::ShaderStageFlags::COMPUTE)
            .size(PUSH_BYTES as u32)];
        // SAFETY: each description borrows live values.
        unsafe {
            let info = vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings);
            this.set_layout =
                gpu.raw.create_descriptor_set_layout(&info, None).during("making a layout")?;
            let sets = [this.set_layout];
            let info = vk::PipelineLayoutCreateInfo::default()
                .set_layouts(&sets)
                .push_constant_ranges(&pushed);
            this.layout = gpu.raw.create_pipeline_layout(&info, None).during("making a layout")?;
        }
        Ok(this)
    }

    /// Makes the pipelines of `programs` that do not exist yet. `poll` can stop it between two.
    pub fn make<'a>(
        &mut self,
        programs: impl IntoIterator<Item = &'a Program>,
        poll: impl Fn() -> Result<()> + Sync,
    ) -> Result<()> {
        let missing: HashSet<_> =
            programs.into_iter().filter(|p| !self.made.contains_key(p)).collect();
        let make = |program: &Program| {
            Ok((program.clone(), poll().and_then(|()| self.restore_or_compile(program))?))
        };
        let results: Vec<Result<_>> = missing.into_par_iter().map(make).collect();
        self.made.extend(results.iter().flatten().cloned());
        results.into_iter().try_for_each(|result| result.map(drop))
    }

    /// The pipeline of a program that went through [`make`](Self::make).
    pub(super) fn get(&self, program: &Program) -> vk::Pipeline {
        self.made[program]
    }

    /// Makes one pipeline by way of a driver's cache of its own, which the store fills and keeps.
    fn restore_or_compile(&self, program: &Program) -> Result<vk::Pipeline> {
        let (device, facts) = (&self.gpu.raw, &self.gpu.adapter.properties);
        let key = (facts.device_id, facts.pipeline_cache_uuid, program, program.shader.spirv);
        let saved = self.store.as_ref().and_then(|store| store.load(key)).unwrap_or_default();
        let start = Instant::now();
        let info = vk::PipelineCacheCreateInfo::default().initial_data(&saved);
        // SAFETY: `saved` is empty, or what this driver wrote.
        let cache =
            unsafe { device.create_pipeline_cache(&info, None) }.during("reading its cache")?;
        let pipeline = self.compile(program, cache);
        // SAFETY: the cache is ours alone, and a pipeline does not need it.
        let data = unsafe {
            let data = device.get_pipeline_cache_data(cache);
            device.destroy_pipeline_cache(cache, None);
            data.unwrap_or_default()
        };
        let is_new = data.len() > saved.len();
        tracing::debug!(
            "{} {} in {:.1} ms: {} threads, {:?}",
            if is_new { "compiled" } else { "restored" },
            program.shader.name,
            start.elapsed().as_secs_f64() * 1e3,
            program.threads,
            program.constants
        );
        if let Some(store) = self.store.as_ref().filter(|_| is_new && pipeline.is_ok()) {
            match store.save(key, &data) {
                Ok(()) => self.has_saved.store(true, Ordering::Relaxed),
                Err(error) => tracing::debug!("a pipeline was not saved: {error}"),
            }
        }
        pipeline
    }

    fn compile(&self, program: &Program, cache: vk::PipelineCache) -> Result<vk::Pipeline> {
        let (device, adapter) = (&self.gpu.raw, &self.gpu.adapter);
        let doing = format!("compiling {}", program.shader.name);
        let code = with_modes(program.shader.spirv, &adapter.float_modes);
        // SAFETY: the code is glslang's, with modes that the device supports.
        let module = unsafe {
            device.create_shader_module(&vk::ShaderModuleCreateInfo::default().code(&code), None)
        }
        .during(&doing)?;

        let (ids, values): (Vec<u32>, Vec<u32>) = program.specialisation(&adapter.caps).unzip();
        let entry = |(constant_id, index): (u32, u32)| vk::SpecializationMapEntry {
            constant_id,
            offset: 4 * index,
            size: 4,
        };
        let entries: Vec<_> = ids.into_iter().zip(0..).map(entry).collect();
        let constants = vk::SpecializationInfo::default()
            .map_entries(&entries)
            .data(bytemuck::cast_slice(&values));
        let mut stage = vk::PipelineShaderStageCreateInfo::default()
            .flags(vk::PipelineShaderStageCreateFlags::REQUIRE_FULL_SUBGROUPS)
            .stage(vk::ShaderStageFlags::COMPUTE)
            .module(module)
            .name(c"main")
            .specialization_info(&constants);
        let mut pinned = vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo::default()
            .required_subgroup_size(adapter.caps.subgroup_size as u32);
        if adapter.pins_subgroup_size {
            stage = stage.push_next(&mut pinned);
        }
        let info = vk::ComputePipelineCreateInfo::default().stage(stage).layout(self.layout);
        // SAFETY: `info` borrows live values, and a pipeline does not need its module.
        let made = unsafe {
            let made = device.create_compute_pipelines(cache, &[info], None);
            device.destroy_shader_module(module, None);
            made
        };
        made.map(|pipelines| pipelines[0]).map_err(|(_, status)| status).during(&doing)
    }
}

impl Drop for Pipelines {
    fn drop(&mut self) {
        if let Some(store) = self.store.as_ref().filter(|_| self.has_saved.load(Ordering::Relaxed))
            && let Err(error) = store.prune()
        {
            tracing::debug!("old pipelines were not removed: {error}");
        }
        self.gpu.wait_before_drop();
        let device = &self.gpu.raw;
        // SAFETY: no work is running. Destroying a null handle does nothing.
        unsafe {
            self.made.values().for_each(|&pipeline| device.destroy_pipeline(pipeline, None));
            device.destroy_pipeline_layout(self.layout, None);
            device.destroy_descriptor_set_layout(self.set_layout, None);
        }
    }
}
