//! Compute pipelines: made on first need, in parallel, and cached on disk.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;
use std::{fs, io};

use ash::vk;
use opdock_sdk::Result;
use opdock_shaders::Shader;
use rayon::prelude::*;

use super::During;
use super::float_controls::with_modes;
use super::gpu::Gpu;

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
    cache: vk::PipelineCache,
    cache_file: Option<PathBuf>,
    made: HashMap<Program, vk::Pipeline>,
}

impl Pipelines {
    pub fn new(gpu: &Arc<Gpu>, cache_folder: Option<&Path>) -> Result<Self> {
        let device = &gpu.adapter.properties;
        let name = format!(
            "{:04x}-{:032x}.pipelines",
            device.device_id,
            u128::from_be_bytes(device.pipeline_cache_uuid)
        );
        let cache_file = cache_folder.map(|folder| folder.join(name));
        let saved = cache_file.as_deref().and_then(read_cache).unwrap_or_default();
        let (set_layout, layout, cache, made) = Default::default();
        let mut this = Self { gpu: gpu.clone(), set_layout, layout, cache, cache_file, made };

        let bindings = [vk::DescriptorSetLayoutBinding::default()
            .descriptor_type(vk::DescriptorType::UNIFORM_BUFFER_DYNAMIC)
            .descriptor_count(1)
            .stage_flags(vk::ShaderStageFlags::COMPUTE)];
        let pushed = [vk::PushConstantRange::default()
            .stage_flags(vk::ShaderStageFlags::COMPUTE)
            .size(PUSH_BYTES as u32)];
        // SAFETY: each description borrows live values, and `saved` is what this driver wrote.
        unsafe {
            let info = vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings);
            this.set_layout =
                gpu.raw.create_descriptor_set_layout(&info, None).during("making a layout")?;
            let sets = [this.set_layout];
            let info = vk::PipelineLayoutCreateInfo::default()
                .set_layouts(&sets)
                .push_constant_ranges(&pushed);
            this.layout = gpu.raw.create_pipeline_layout(&info, None).during("making a layout")?;
            let info = vk::PipelineCacheCreateInfo::default().initial_data(&saved);
            this.cache = gpu.raw.create_pipeline_cache(&info, None).during("reading its cache")?;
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
        let make =
            |program: &Program| Ok((program.clone(), poll().and_then(|()| self.compile(program))?));
        let results: Vec<Result<_>> = missing.into_par_iter().map(make).collect();
        self.made.extend(results.iter().flatten().cloned());
        results.into_iter().try_for_each(|result| result.map(drop))
    }

    /// The pipeline of a program that went through [`make`](Self::make).
    pub(super) fn get(&self, program: &Program) -> vk::Pipeline {
        self.made[program]
    }

    fn compile(&self, program: &Program) -> Result<vk::Pipeline> {
        let (device, adapter) = (&self.gpu.raw, &self.gpu.adapter);
        let doing = format!("compiling {}", program.shader.name);
        let start = Instant::now();
        let code = with_modes(program.shader.spirv, &adapter.float_modes);
        // SAFETY: the code is glslang's, with modes that the device supports.
        let module = unsafe {
            device.create_shader_module(&vk::ShaderModuleCreateInfo::default().code(&code), None)
        }
        .during(&doing)?;

        // The ids from 100 up are those of common.glsl.
        let subgroup_size = adapter.caps.subgroup_size as u32;
        let common = (100..).zip([program.threads, program.threads, subgroup_size]);
        let (ids, values): (Vec<u32>, Vec<u32>) =
            (0..).zip(program.constants.iter().copied()).chain(common).unzip();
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
            .required_subgroup_size(subgroup_size);
        if adapter.pins_subgroup_size {
            stage = stage.push_next(&mut pinned);
        }
        let info = vk::ComputePipelineCreateInfo::default().stage(stage).layout(self.layout);
        // SAFETY: `info` borrows live values; the driver locks the cache; a pipeline does not need
        // its module.
        let made = unsafe {
            let made = device.create_compute_pipelines(self.cache, &[info], None);
            device.destroy_shader_module(module, None);
            made
        };
        tracing::debug!("{doing} {:?} took {:.0?}", program.constants, start.elapsed());
        made.map(|pipelines| pipelines[0]).map_err(|(_, status)| status).during(&doing)
    }

    fn save(&self, path: &Path) -> io::Result<()> {
        // SAFETY: the cache is alive.
        let data = unsafe { self.gpu.raw.get_pipeline_cache_data(self.cache) }
            .map_err(io::Error::other)?;
        if data.len() > MAX_CACHE_BYTES {
            return fs::remove_file(path);
        }
        if fs::metadata(path).is_ok_and(|old| old.len() == 8 + data.len() as u64) {
            return Ok(());
        }
        let folder = path.parent().unwrap_or(path);
        fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(&checksum(&data))?;
        file.write_all(&data)?;
        file.persist(path).map(drop).map_err(|failure| failure.error)
    }
}

/// A cache that has grown past this, with the shaders of old versions perhaps, starts afresh.
const MAX_CACHE_BYTES: usize = 64 << 20;

/// Drivers trust a cache's contents, so the file starts with a hash of the rest.
fn checksum(data: &[u8]) -> [u8; 8] {
    let mut hasher = DefaultHasher::new();
    hasher.write(data);
    hasher.finish().to_le_bytes()
}

fn read_cache(path: &Path) -> Option<Vec<u8>> {
    let file = fs::read(path).ok()?;
    let (sum, data) = file.split_first_chunk()?;
    (*sum == checksum(data)).then(|| data.to_vec())
}

impl Drop for Pipelines {
    fn drop(&mut self) {
        if let Some(path) = self.cache_file.as_deref().filter(|_| !self.made.is_empty())
            && let Err(error) = self.save(path)
        {
            tracing::debug!("the pipeline cache {} was not saved: {error}", path.display());
        }
        self.gpu.wait_before_drop();
        let device = &self.gpu.raw;
        // SAFETY: no work is running. Destroying a null handle does nothing.
        unsafe {
            self.made.values().for_each(|&pipeline| device.destroy_pipeline(pipeline, None));
            device.destroy_pipeline_cache(self.cache, None);
            device.destroy_pipeline_layout(self.layout, None);
            device.destroy_descriptor_set_layout(self.set_layout, None);
        }
    }
}
