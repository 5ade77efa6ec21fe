//! An open device, as the SDK sees it.

use std::ptr::NonNull;
use std::sync::Arc;

use opdock_sdk::{
    Async, Buffers, Cancel, Device, Fusion, HostMemory, Import, Node, PackWeights, Packing,
    Prepare, Profile, ProfileMode, Result, Subgraph, Tensor, Timing, Usage,
};

use crate::dispatch::{Kernel, Selection};
use crate::driver::adapter::{Adapter, Caps};
use crate::driver::gpu::Gpu;
use crate::driver::memory::{Buffer, Home};
use crate::driver::pipeline::Pipelines;
use crate::driver::queue::Queue;
use crate::driver::reads::{Read, Reads};
use crate::executable::Executable;
use crate::settings::Settings;
use crate::{fuse, pack, select};

/// Buffers up to this size, such as one token's logits, cross the bus with no copy
/// command, so that a decode step is one submission. Larger ones stay in the device's memory.
const MAPPED_BYTES: usize = 2 << 20;

pub struct VulkanDevice {
    gpu: Arc<Gpu>,
    queue: Queue,
    reads: Reads,
    pipelines: Pipelines,
    settings: Settings,
}

impl VulkanDevice {
    pub fn open(adapter: Adapter, settings: Settings) -> Result<Self> {
        let gpu = Arc::new(Gpu::open(Arc::new(adapter))?);
        let pipelines = Pipelines::new(&gpu, settings.cache_dir.as_deref())?;
        let mut device =
            Self { queue: Queue::new(&gpu)?, reads: Reads::default(), gpu, pipelines, settings };
        device.validated(|_| Ok(()))?;
        Ok(device)
    }

    fn caps(&self) -> &Caps {
        &self.gpu.adapter.caps
    }

    /// Makes a call, which fails if the validation layer objects to it.
    fn validated<T>(&mut self, call: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let result = call(self);
        self.gpu.adapter.instance.validated(result)
    }
}

impl Device for VulkanDevice {
    type Buffer = Buffer;
    type Kernel = Kernel;
    type Executable = Executable;

    fn allocate(&mut self, size: usize, usage: Usage) -> Result<Buffer> {
        let home = match usage {
            _ if size > MAPPED_BYTES => Home::Device,
            Usage::Download => Home::Host,
            _ => Home::Window,
        };
        self.validated(|this| this.queue.allocate(size, home))
    }

    fn host_pointer(&self, buffer: &Buffer) -> Option<NonNull<u8>> {
        buffer.writable().filter(|_| self.gpu.adapter.is_unified())
    }

    fn write(&mut self, buffer: &Buffer, offset: usize, data: &[u8]) -> Result<()> {
        self.validated(|this| this.queue.write(buffer, offset, data))
    }

    fn read(&mut self, buffer: &Buffer, offset: usize, out: &mut [u8]) -> Result<()> {
        self.validated(|this| this.queue.read(buffer, offset, out))
    }

    fn select(&self, node: &Node) -> Selection {
        select::select(node, self.caps())
    }

    fn compile(
        &mut self,
        subgraph: &Subgraph,
        buffers: &Buffers<Buffer>,
        cancel: Cancel,
    ) -> Result<Executable> {
        let mut kernels = Vec::new();
        for group in &subgraph.groups {
            kernels.push((
                group,
                fuse::select(&Vec::from_iter(&group.nodes), group.tag, self.caps())?,
            ));
        }
        self.validated(|Self { gpu, queue, pipelines, settings, .. }| {
            let dispatches = kernels.iter().flat_map(|(_, kernel)| &kernel.dispatches);
            pipelines.make(dispatches.map(|dispatch| &dispatch.program), || cancel.check())?;
            Executable::new(gpu, queue, pipelines, kernels, buffers, settings.profile)
        })
    }

    fn run(&mut self, executable: &mut Executable, cancel: Cancel) -> Result<()> {
        self.validated(|this| executable.run(&mut this.queue, cancel))
    }

    fn wait(&mut self, executable: &mut Executable) -> Result<()> {
        self.validated(|this| executable.wait(&mut this.queue))
    }
}

impl Prepare for VulkanDevice {
    fn prepare(&mut self, nodes: &[Node]) -> Result<Vec<Fusion>> {
        fuse::prepare(nodes, self.caps(), self.settings.fusion)
    }
}

impl PackWeights for VulkanDevice {
    fn choose(&self, constant: &Tensor, consumers: &[Node]) -> Option<Packing> {
        // On a software device, sharing the file's pages is worth more than speed.
        let shares_pages = self.caps().software && self.gpu.adapter.host_import.is_some();
        pack::choose(constant, consumers).filter(|_| self.settings.packing.unwrap_or(!shares_pages))
    }

    fn pack(
        &mut self,
        constant: &Tensor,
        buffer: &Buffer,
        first_row: usize,
        rows: &[u8],
    ) -> Result<()> {
        self.validated(|this| {
            pack::pack(&mut this.queue, &mut this.pipelines, constant, buffer, first_row, rows)
        })
    }
}

impl Import for VulkanDevice {
    unsafe fn import(&mut self, memory: HostMemory) -> Result<Buffer> {
        // SAFETY: the caller keeps the memory mapped.
        self.validated(|this| unsafe { Buffer::import(&this.gpu, memory) })
    }
}

impl Async for VulkanDevice {
    type Ticket = Read;

    fn start_read(&mut self, buffer: &Buffer, offset: usize, len: usize) -> Result<Read> {
        self.validated(|this| this.reads.start(&this.gpu, buffer, offset, len))
    }

    fn finish_read(&mut self, read: Read, out: &mut [u8]) -> Result<()> {
        self.validated(|this| this.reads.finish(read, out))
    }
}

impl Profile for VulkanDevice {
    fn profile(&mut self, executable: &mut Executable, mode: ProfileMode) -> Result<Vec<Timing>> {
        self.validated(|this| executable.timings(&this.gpu, &mut this.queue, &this.pipelines, mode))
    }
}
