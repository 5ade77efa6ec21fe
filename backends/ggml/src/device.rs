//! An open device: one of ggml's backends, behind the SDK's traits.

use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::Arc;

use opdock_sdk::{
    Buffers, Cancel, Device, Error, Fusion, HostMemory, Import, Node, Precision, Prepare, Refusal,
    Result, Subgraph, Usage,
};

use crate::adapter::Adapter;
use crate::buffer::Buffer;
use crate::executable::Executable;
use crate::library::api::{self, Api, RawBackend, RawGraph, SetThreads};
use crate::select::{Kernel, select};

/// A queue of graphs. ggml does not order reads and writes with it, so those wait for it.
pub struct Backend {
    api: &'static Api,
    raw: RawBackend,
    is_busy: bool,
}

impl Backend {
    /// # Safety
    /// The graph and its buffers last until [`Self::finish`].
    pub unsafe fn start(&mut self, graph: RawGraph) -> Result<()> {
        self.is_busy = true;
        // SAFETY: the caller's promise.
        api::check(
            unsafe { (self.api.backend_graph_compute_async)(self.raw, graph) },
            "run a graph",
        )
    }

    pub fn finish(&mut self) {
        if std::mem::take(&mut self.is_busy) {
            // SAFETY: the backend is alive.
            unsafe { (self.api.backend_synchronize)(self.raw) }
        }
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        self.finish();
        // SAFETY: it is idle, and not used again.
        unsafe { (self.api.backend_free)(self.raw) }
    }
}

/// An open device.
pub struct GgmlDevice {
    pub(crate) adapter: Arc<Adapter>,
    pub(crate) backend: Backend,
}

impl GgmlDevice {
    pub(crate) fn open(adapter: &Arc<Adapter>, threads: usize) -> Result<Self> {
        let api = &adapter.ggml.api;
        // SAFETY: the device lasts as long as ggml, and `SetThreads` is that function's signature.
        let raw = unsafe {
            let raw = (api.backend_dev_init)(adapter.raw, std::ptr::null()).ok_or_else(|| {
                Error::internal(format_args!("ggml cannot open {}", adapter.name))
            })?;
            if let Some(set) = adapter.function::<SetThreads>(c"ggml_backend_set_n_threads") {
                set(raw, threads as c_int);
            }
            raw
        };
        Ok(Self { adapter: adapter.clone(), backend: Backend { api, raw, is_busy: false } })
    }
}

impl Device for GgmlDevice {
    type Buffer = Arc<Buffer>;
    type Kernel = Kernel;
    type Executable = Executable;

    fn allocate(&mut self, size: usize, usage: Usage) -> Result<Arc<Buffer>> {
        self.backend.finish();
        Buffer::allocate(&self.adapter, size, usage).map(Arc::new)
    }

    fn free(&mut self, buffer: Arc<Buffer>) {
        self.backend.finish();
        drop(buffer);
    }

    fn host_pointer(&self, buffer: &Arc<Buffer>) -> Option<NonNull<u8>> {
        buffer.host_pointer()
    }

    fn write(&mut self, buffer: &Arc<Buffer>, offset: usize, data: &[u8]) -> Result<()> {
        self.backend.finish();
        buffer.write(offset, data)
    }

    fn read(&mut self, buffer: &Arc<Buffer>, offset: usize, out: &mut [u8]) -> Result<()> {
        self.backend.finish();
        buffer.read(offset, out)
    }

    fn select(&self, node: &Node) -> Result<Kernel, Refusal> {
        select(&self.adapter, node)
    }

    fn precision(&self, kernel: &Kernel) -> Precision {
        kernel.precision
    }

    fn compile(
        &mut self,
        subgraph: &Subgraph,
        buffers: &Buffers<Arc<Buffer>>,
        cancel: Cancel,
    ) -> Result<Executable> {
        self.backend.finish();
        Executable::compile(&self.adapter, subgraph, buffers, cancel)
    }

    fn run(&mut self, executable: &mut Executable, cancel: Cancel) -> Result<()> {
        executable.run(&mut self.backend, cancel)
    }

    fn wait(&mut self, _: &mut Executable) -> Result<()> {
        self.backend.finish();
        Ok(())
    }

    fn release(&mut self, executable: Executable) {
        self.backend.finish();
        drop(executable);
    }
}

impl Prepare for GgmlDevice {
    /// Each node stays alone, and gets scratch for the ops that it takes to say it.
    fn prepare(&mut self, nodes: &[Node]) -> Result<Vec<Fusion>> {
        let alone =
            |(index, node)| Ok(Fusion::new([index], 0).with_scratch(self.select(node)?.scratch));
        nodes.iter().enumerate().map(alone).collect()
    }
}

impl Import for GgmlDevice {
    unsafe fn import(&mut self, memory: HostMemory) -> Result<Arc<Buffer>> {
        // SAFETY: the caller makes the same promise.
        unsafe { Buffer::import(&self.adapter, memory) }.map(Arc::new)
    }
}
