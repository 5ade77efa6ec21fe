//! Command buffers, and the objects that their commands refer to.

use std::sync::Arc;

use ash::vk::{self, AccessFlags as Access, PipelineStageFlags as Stage};
use opdock_sdk::{Error, Result};

use super::During;
use super::gpu::{Gpu, Ticket};
use super::memory::Buffer;
use super::pipeline::{Pipelines, Program};

/// A command buffer that can be submitted many times.
pub struct Commands {
    gpu: Arc<Gpu>,
    pool: vk::CommandPool,
    raw: vk::CommandBuffer,
    last_run: Ticket,
}

impl Commands {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        let info =
            vk::CommandPoolCreateInfo::default().queue_family_index(gpu.adapter.queue_family);
        // SAFETY: the device has a queue of this family.
        let pool =
            unsafe { gpu.raw.create_command_pool(&info, None) }.during("making a command pool")?;
        let mut commands = Self {
            gpu: gpu.clone(),
            pool,
            raw: vk::CommandBuffer::null(),
            last_run: Ticket::default(),
        };
        let info =
            vk::CommandBufferAllocateInfo::default().command_pool(pool).command_buffer_count(1);
        // SAFETY: the pool is ours alone.
        commands.raw = unsafe { gpu.raw.allocate_command_buffers(&info) }
            .during("making a command buffer")?[0];
        Ok(commands)
    }

    /// Replaces the commands. They end with a barrier, so that submissions take effect in order
    /// and the host sees their results.
    pub fn record(&mut self, body: impl FnOnce(&mut Recorder)) -> Result<()> {
        self.wait()?;
        let device = &self.gpu.raw;
        // SAFETY: the buffer is not pending, and the pool is ours alone.
        unsafe {
            device.reset_command_pool(self.pool, Default::default()).during("recording")?;
            device.begin_command_buffer(self.raw, &Default::default()).during("recording")?;
        }
        let mut recorder = Recorder { device, raw: self.raw, bound: vk::Pipeline::null() };
        body(&mut recorder);
        let stages = Stage::COMPUTE_SHADER | Stage::TRANSFER;
        let writes = Access::SHADER_WRITE | Access::TRANSFER_WRITE;
        let reads =
            Access::SHADER_READ | Access::UNIFORM_READ | Access::TRANSFER_READ | Access::HOST_READ;
        recorder.order((stages, writes), (stages | Stage::HOST, reads | writes));
        // SAFETY: the buffer is recording.
        unsafe { device.end_command_buffer(self.raw) }.during("recording")
    }

    /// Runs the commands after all earlier work.
    ///
    /// # Safety
    /// They were recorded; every object and address in them is still alive; and their shaders stay
    /// inside their buffers. Each object waits for the queue before it goes.
    pub unsafe fn submit(&mut self) -> Result<()> {
        self.wait()?;
        // SAFETY: the wait ended the last run, and the caller vouches for the rest.
        self.last_run = unsafe { self.gpu.submit(self.raw) }?;
        Ok(())
    }

    /// Blocks until the last run has finished.
    pub fn wait(&self) -> Result<()> {
        self.gpu.wait(self.last_run)
    }
}

impl Drop for Commands {
    fn drop(&mut self) {
        self.gpu.wait_before_drop();
        // SAFETY: no work is running.
        unsafe { self.gpu.raw.destroy_command_pool(self.pool, None) };
    }
}

/// A command buffer while it records. Recording runs nothing: [`Commands::submit`] has the duties.
pub struct Recorder<'a> {
    device: &'a ash::Device,
    raw: vk::CommandBuffer,
    bound: vk::Pipeline,
}

impl Recorder<'_> {
    fn order(&mut self, before: (Stage, Access), after: (Stage, Access)) {
        let memory =
            [vk::MemoryBarrier::default().src_access_mask(before.1).dst_access_mask(after.1)];
        // SAFETY: the buffer is recording.
        unsafe {
            self.device.cmd_pipeline_barrier(
                self.raw,
                before.0,
                after.0,
                Default::default(),
                &memory,
                &[],
                &[],
            )
        };
    }

    /// Later dispatches wait for the earlier ones, and see their writes.
    pub fn barrier(&mut self) {
        let shaders = Stage::COMPUTE_SHADER;
        self.order(
            (shaders, Access::SHADER_WRITE),
            (shaders, Access::SHADER_READ | Access::SHADER_WRITE),
        );
    }

    pub fn zero(&mut self, buffer: &Buffer) {
        // SAFETY: the buffer is recording.
        unsafe { self.device.cmd_fill_buffer(self.raw, buffer.raw(), 0, vk::WHOLE_SIZE, 0) };
    }

    /// Copies `len` bytes between two buffers, each given with an offset.
    pub fn copy(&mut self, from: (&Buffer, usize), to: (&Buffer, usize), len: usize) {
        let region =
            vk::BufferCopy { src_offset: from.1 as u64, dst_offset: to.1 as u64, size: len as u64 };
        // SAFETY: the buffer is recording.
        unsafe { self.device.cmd_copy_buffer(self.raw, from.0.raw(), to.0.raw(), &[region]) };
    }

    /// Points the uniform block of later dispatches at `offset`.
    pub fn bind_uniforms(&mut self, pipelines: &Pipelines, uniforms: &Uniforms, offset: usize) {
        let (point, offsets) = (vk::PipelineBindPoint::COMPUTE, [offset as u32]);
        // SAFETY: the buffer is recording, and the set has the pipelines' layout.
        unsafe {
            self.device.cmd_bind_descriptor_sets(
                self.raw,
                point,
                pipelines.layout,
                0,
                &[uniforms.set],
                &offsets,
            )
        };
    }

    pub fn dispatch(
        &mut self,
        pipelines: &Pipelines,
        program: &Program,
        pushed: &[u32],
        groups: u32,
    ) {
        let (pipeline, pushed) = (pipelines.get(program), bytemuck::cast_slice(pushed));
        // SAFETY: the buffer is recording, and the pipeline has this layout.
        unsafe {
            if std::mem::replace(&mut self.bound, pipeline) != pipeline {
                self.device.cmd_bind_pipeline(self.raw, vk::PipelineBindPoint::COMPUTE, pipeline);
            }
            self.device.cmd_push_constants(
                self.raw,
                pipelines.layout,
                vk::ShaderStageFlags::COMPUTE,
                0,
                pushed,
            );
            self.device.cmd_dispatch(self.raw, groups, 1, 1);
        }
    }

    /// Notes the time at which all earlier commands have finished.
    pub fn timestamp(&mut self, timestamps: &Timestamps, index: usize) {
        // SAFETY: the buffer is recording, and a query is reset before it is written.
        unsafe {
            if index == 0 {
                self.device.cmd_reset_query_pool(self.raw, timestamps.pool, 0, timestamps.count);
            }
            self.device.cmd_write_timestamp(
                self.raw,
                Stage::BOTTOM_OF_PIPE,
                timestamps.pool,
                index as u32,
            );
        }
    }
}

/// The descriptor through which shaders read their parameters from a buffer.
pub struct Uniforms {
    gpu: Arc<Gpu>,
    pool: vk::DescriptorPool,
    set: vk::DescriptorSet,
}

impl Uniforms {
    /// The most bytes in one block. The buffer must reach this far past each block's start.
    pub const BLOCK_BYTES: usize = 1024;
    /// Blocks start at multiples of this, the largest alignment that a device may ask for.
    pub const ALIGNMENT: usize = 256;

    pub fn new(gpu: &Arc<Gpu>, pipelines: &Pipelines, buffer: &Buffer) -> Result<Self> {
        let ty = vk::DescriptorType::UNIFORM_BUFFER_DYNAMIC;
        let sizes = [vk::DescriptorPoolSize { ty, descriptor_count: 1 }];
        let info = vk::DescriptorPoolCreateInfo::default().max_sets(1).pool_sizes(&sizes);
        // SAFETY: `info` borrows live values.
        let pool =
            unsafe { gpu.raw.create_descriptor_pool(&info, None) }.during("making a descriptor")?;
        let mut uniforms = Self { gpu: gpu.clone(), pool, set: vk::DescriptorSet::null() };
        let layouts = [pipelines.set_layout];
        let info =
            vk::DescriptorSetAllocateInfo::default().descriptor_pool(pool).set_layouts(&layouts);
        let range = [vk::DescriptorBufferInfo {
            buffer: buffer.raw(),
            offset: 0,
            range: Self::BLOCK_BYTES as u64,
        }];
        // SAFETY: the pool has room for this set, which nothing uses yet.
        unsafe {
            uniforms.set =
                gpu.raw.allocate_descriptor_sets(&info).during("making a descriptor")?[0];
            let write = vk::WriteDescriptorSet::default()
                .dst_set(uniforms.set)
                .descriptor_type(ty)
                .buffer_info(&range);
            gpu.raw.update_descriptor_sets(&[write], &[]);
        }
        Ok(uniforms)
    }
}

impl Drop for Uniforms {
    fn drop(&mut self) {
        self.gpu.wait_before_drop();
        // SAFETY: no work is running.
        unsafe { self.gpu.raw.destroy_descriptor_pool(self.pool, None) };
    }
}

/// Slots for the device's clock.
pub struct Timestamps {
    gpu: Arc<Gpu>,
    pool: vk::QueryPool,
    count: u32,
}

impl Timestamps {
    pub fn new(gpu: &Arc<Gpu>, count: usize) -> Result<Self> {
        if gpu.adapter.timestamp_bits == 0 {
            return Err(Error::unsupported("the device has no timestamps"));
        }
        let count = count as u32;
        let info = vk::QueryPoolCreateInfo::default()
            .query_type(vk::QueryType::TIMESTAMP)
            .query_count(count);
        // SAFETY: `info` borrows nothing.
        let pool = unsafe { gpu.raw.create_query_pool(&info, None) }.during("making timestamps")?;
        Ok(Self { gpu: gpu.clone(), pool, count })
    }

    /// The seconds between each two neighbours, in a run that has finished.
    pub fn intervals(&self) -> Result<Vec<f64>> {
        let mut ticks = vec![0u64; self.count as usize];
        // SAFETY: `ticks` has room for every query.
        unsafe {
            self.gpu.raw.get_query_pool_results(
                self.pool,
                0,
                &mut ticks,
                vk::QueryResultFlags::TYPE_64,
            )
        }
        .during("reading timestamps")?;
        let tick = f64::from(self.gpu.adapter.properties.limits.timestamp_period) * 1e-9;
        let bits = self.gpu.adapter.timestamp_bits;
        Ok(ticks.windows(2).map(|pair| elapsed(pair[0], pair[1], bits) as f64 * tick).collect())
    }
}

/// The ticks of a clock of so many `bits`, which wraps around. A step backwards counts as none.
fn elapsed(earlier: u64, later: u64, bits: u32) -> u64 {
    let mask = u64::MAX >> (64 - bits);
    Some(later.wrapping_sub(earlier) & mask).filter(|&ticks| ticks <= mask / 2).unwrap_or(0)
}

impl Drop for Timestamps {
    fn drop(&mut self) {
        self.gpu.wait_before_drop();
        // SAFETY: no work is running.
        unsafe { self.gpu.raw.destroy_query_pool(self.pool, None) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interval_may_cross_the_end_of_a_narrow_clock() {
        assert_eq!(elapsed((1 << 36) - 3, 4, 36), 7);
        assert_eq!([elapsed(3, 10, 64), elapsed(10, 3, 64), elapsed(10, 3, 36)], [7, 0, 0]);
    }
}
