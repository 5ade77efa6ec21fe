//! An open device, as the SDK sees it.

use std::ops::RangeInclusive;
use std::sync::Arc;

use opdock_sdk::{
    Async, Buffers, Cancel, Device, Fusion, HostMemory, Import, Node, PackWeights, Packing,
    Prepare, Profile, ProfileMode, Result, Subgraph, Tensor, Timing, Usage,
};

use crate::compiler::{Compiler, Functions, Nvrtc};
use crate::driver::adapter::{Adapter, Caps};
use crate::driver::context::Entered;
use crate::driver::memory::Buffer;
use crate::driver::stream::Stream;
use crate::driver::transfers::{Read, STAGING_BYTES, Transfers};
use crate::executable::{ErrorWord, Executable};
use crate::launch::{Header, Kernel, Memory, Selection};
use crate::settings::Settings;
use crate::{fuse, pack, select};

/// Results of these sizes, such as one token's logits, go straight to the host's memory as kernels
/// write them. Smaller ones do not pay for pinning it.
const PINNED_RESULTS: RangeInclusive<usize> = 64 << 10..=2 << 20;

pub struct CudaDevice {
    /// It comes first, so that it drains before what its work uses is dropped.
    stream: Stream,
    transfers: Transfers,
    functions: Functions,
    error_words: Vec<ErrorWord>,
    /// Where plain weights land before they are packed. It goes once a plan is compiled.
    unpacked: Option<Buffer>,
    caps: Caps,
    settings: Settings,
}

impl CudaDevice {
    pub fn open(adapter: &Adapter, nvrtc: &Arc<Nvrtc>, settings: Settings) -> Result<Self> {
        let context = adapter.context()?;
        let _entered = context.enter()?;
        let (stream, caps) = (Stream::new(&context)?, Caps::new(adapter, &settings));
        let compiler = Compiler::new(nvrtc, caps.architecture, settings.cache_dir.clone());
        Ok(Self {
            transfers: Transfers::new(&stream)?,
            functions: Functions::new(compiler, &context, &caps),
            stream,
            error_words: Vec::new(),
            unpacked: None,
            caps,
            settings,
        })
    }

    fn enter(&self) -> Result<Entered> {
        self.stream.context.enter()
    }

    /// Lets queued work end before something is dropped. The next call reports a lost device.
    fn drain(&self) {
        let _ = self.enter().and_then(|_entered| self.stream.wait());
    }
}

impl Device for CudaDevice {
    type Buffer = Buffer;
    type Kernel = Kernel;
    type Executable = Executable;

    fn allocate(&mut self, size: usize, usage: Usage) -> Result<Buffer> {
        let _entered = self.enter()?;
        let buffer = match usage {
            Usage::Download if PINNED_RESULTS.contains(&size) => {
                Buffer::pinned(&self.stream.context, size)
            }
            _ => Buffer::on_device(&self.stream.context, size),
        }?;
        self.stream.clear(&buffer).map(|()| buffer)
    }

    fn free(&mut self, buffer: Buffer) {
        self.drain();
        drop(buffer);
    }

    fn write(&mut self, buffer: &Buffer, offset: usize, data: &[u8]) -> Result<()> {
        let _entered = self.enter()?;
        self.transfers.write(&self.stream, buffer, offset, data)
    }

    fn read(&mut self, buffer: &Buffer, offset: usize, out: &mut [u8]) -> Result<()> {
        let _entered = self.enter()?;
        self.transfers.read(&self.stream, buffer, offset, out)
    }

    fn select(&self, node: &Node) -> Selection {
        select::select(node, &self.caps)
    }

    fn compile(
        &mut self,
        subgraph: &Subgraph,
        buffers: &Buffers<Buffer>,
        cancel: Cancel,
    ) -> Result<Executable> {
        let _entered = self.enter()?;
        let mut kernels = Vec::new();
        for group in &subgraph.groups {
            kernels
                .push((group, fuse::select(&Vec::from_iter(&group.nodes), group.tag, &self.caps)?));
        }
        if let Some(unpacked) = self.unpacked.take() {
            self.free(unpacked);
        }
        let Self { stream, functions, error_words, caps, settings, .. } = self;
        if error_words.is_empty() {
            *error_words = ErrorWord::page(stream)?;
        }
        let error_word = error_words.pop().expect("a page holds words");
        let mut executable =
            Executable::new(stream, functions, &kernels, buffers, error_word, caps, cancel)?;
        if settings.graphs
            && let Err(error) = executable.record(stream)
        {
            self.release(executable);
            return Err(error);
        }
        Ok(executable)
    }

    fn run(&mut self, executable: &mut Executable, cancel: Cancel) -> Result<()> {
        let _entered = self.enter()?;
        executable.run(&self.stream, cancel)
    }

    fn wait(&mut self, executable: &mut Executable) -> Result<()> {
        let _entered = self.enter()?;
        executable.wait(&self.stream)
    }

    fn release(&mut self, executable: Executable) {
        self.drain();
        self.error_words.push(executable.error_word);
    }
}

impl Prepare for CudaDevice {
    fn prepare(&mut self, nodes: &[Node]) -> Result<Vec<Fusion>> {
        fuse::prepare(nodes, &self.caps, self.settings.fusion)
    }
}

impl PackWeights for CudaDevice {
    fn choose(&self, constant: &Tensor, consumers: &[Node]) -> Option<Packing> {
        pack::choose(constant, consumers, &self.caps)
    }

    fn pack(
        &mut self,
        constant: &Tensor,
        buffer: &Buffer,
        first_row: usize,
        rows: &[u8],
    ) -> Result<()> {
        let _entered = self.enter()?;
        let Self { stream, transfers, functions, unpacked, .. } = self;
        let landing = match unpacked {
            Some(landing) => landing,
            None => unpacked.insert(Buffer::on_device(&stream.context, STAGING_BYTES)?),
        };
        for (piece, launch) in pack::pieces(constant, first_row, rows) {
            let function = &functions.get(&[launch.program()], Cancel::never())?[0];
            let base =
                |memory| if memory == Memory::Scratch { landing.address } else { buffer.address };
            transfers.write(stream, landing, 0, piece)?;
            // SAFETY: the kernel reads `piece`, and writes the bands that the host reserved for it.
            unsafe {
                stream.launch(
                    function,
                    launch.grid,
                    &launch.argument(Header::default(), base, |_| false)?,
                    false,
                )
            }?;
        }
        Ok(())
    }
}

impl Import for CudaDevice {
    unsafe fn import(&mut self, memory: HostMemory) -> Result<Buffer> {
        let _entered = self.enter()?;
        // SAFETY: the caller keeps the memory mapped.
        unsafe { Buffer::register(&self.stream.context, memory) }
    }
}

impl Async for CudaDevice {
    type Ticket = Read;

    fn start_read(&mut self, buffer: &Buffer, offset: usize, len: usize) -> Result<Read> {
        let _entered = self.enter()?;
        self.transfers.start_read(&self.stream, buffer, offset, len)
    }

    fn finish_read(&mut self, read: Read, out: &mut [u8]) -> Result<()> {
        let _entered = self.enter()?;
        self.transfers.finish_read(read, out)
    }
}

impl Profile for CudaDevice {
    fn profile(&mut self, executable: &mut Executable, _: ProfileMode) -> Result<Vec<Timing>> {
        let _entered = self.enter()?;
        executable.timings(&self.stream)
    }
}
