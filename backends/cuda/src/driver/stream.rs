//! The queue that all of a device's work goes through, its events, and recorded graphs.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUevent, CUgraphExec, CUlaunchAttributeID, CUstream};
use opdock_sdk::Result;

use super::context::{Context, Function};
use super::memory::Buffer;
use super::{call, output};

/// The shape of a launch.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    pub blocks: [usize; 2],
    pub threads: usize,
    pub shared_bytes: usize,
}

pub struct Stream {
    pub context: Arc<Context>,
    handle: CUstream,
}

pub struct Event {
    context: Arc<Context>,
    handle: CUevent,
}

pub struct Graph {
    context: Arc<Context>,
    handle: CUgraphExec,
}

// SAFETY: the handle belongs to the context, not to a thread.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Send for Graph {}

impl Stream {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the pointer is to one handle.
        let handle = output(null_mut(), |to| unsafe { call!(cuStreamCreate(to, flags)) })?;
        Ok(Self { context: context.clone(), handle })
    }

    /// Blocks until all that is queued has ended.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { call!(cuStreamSynchronize(self.handle)) }
    }

    /// An event that comes after all that is queued.
    pub fn mark(&self) -> Result<Event> {
        // SAFETY: the pointer is to one handle, which is then alive.
        unsafe {
            let handle = output(null_mut(), |to| call!(cuEventCreate(to, 0)))?;
            let event = Event { context: self.context.clone(), handle };
            call!(cuEventRecord(handle, self.handle)).map(|()| event)
        }
    }

    pub fn clear(&self, buffer: &Buffer) -> Result<()> {
        // SAFETY: the range is the buffer's own.
        unsafe { call!(cuMemsetD8Async(buffer.address, 0, buffer.len, self.handle)) }
    }

    /// Queues a copy; each side is a buffer and an offset.
    pub fn copy(&self, to: (&Buffer, usize), from: (&Buffer, usize), len: usize) -> Result<()> {
        let [to, from] = [to, from].map(|(buffer, offset)| {
            assert!(offset + len <= buffer.len, "a copy leaves its buffer");
            buffer.host_pointer().map_or(buffer.address, |start| start.as_ptr() as u64)
                + offset as u64
        });
        // SAFETY: both ranges are inside buffers, and all memory shares one space of addresses.
        unsafe { call!(cuMemcpyAsync(to, from, len, self.handle)) }
    }

    /// Queues a kernel, which may start `early`: as soon as the kernel before it lets it.
    ///
    /// # Safety
    /// `params` is the function's one argument, and what it points at outlives the launch.
    pub unsafe fn launch(
        &self,
        function: &Function,
        grid: Grid,
        params: &[u8],
        early: bool,
    ) -> Result<()> {
        let mut attribute = sys::CUlaunchAttribute {
            id: CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { pad: [0; 64] },
        };
        attribute.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: grid.blocks[0] as u32,
            gridDimY: grid.blocks[1] as u32,
            gridDimZ: 1,
            blockDimX: grid.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: grid.shared_bytes as u32,
            hStream: self.handle,
            attrs: &mut attribute,
            numAttrs: early.into(),
        };
        let mut arguments = [params.as_ptr().cast_mut().cast()];
        // SAFETY: the caller vouches for the argument, which the driver copies before it returns.
        unsafe {
            call!(cuLaunchKernelEx(&config, function.handle, arguments.as_mut_ptr(), null_mut()))
        }
    }

    /// Records the launches that `queue` makes, and runs none.
    pub fn record(&self, queue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the capture ends on this thread, and its graph is destroyed once it has been used.
        unsafe {
            call!(cuStreamBeginCapture_v2(self.handle, mode))?;
            let queued = queue();
            let captured = match output(null_mut(), |to| call!(cuStreamEndCapture(self.handle, to)))
            {
                Ok(captured) => captured,
                Err(error) => return Err(queued.err().unwrap_or(error)),
            };
            let graph = queued
                .and_then(|()| {
                    output(null_mut(), |to| call!(cuGraphInstantiateWithFlags(to, captured, 0)))
                })
                .map(|handle| Graph { context: self.context.clone(), handle });
            call!(cuGraphDestroy(captured)).and(graph)
        }
    }

    /// # Safety
    /// What the graph's launches use outlives this run of it.
    pub unsafe fn replay(&self, graph: &Graph) -> Result<()> {
        // SAFETY: the caller vouches for the launches.
        unsafe { call!(cuGraphLaunch(graph.handle, self.handle)) }
    }
}

impl Event {
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { call!(cuEventSynchronize(self.handle)) }
    }

    /// Both events must have passed.
    pub fn seconds_since(&self, earlier: &Self) -> Result<f64> {
        // SAFETY: the events are alive, and the pointer is to one float.
        let millis = output(0.0, |to| unsafe {
            call!(cuEventElapsedTime(to, earlier.handle, self.handle))
        })?;
        Ok(f64::from(millis) / 1e3)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again.
        self.context.dispose(|| self.wait().and(unsafe { call!(cuStreamDestroy_v2(self.handle)) }));
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again.
        self.context.dispose(|| unsafe { call!(cuEventDestroy_v2(self.handle)) });
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again.
        self.context.dispose(|| unsafe { call!(cuGraphExecDestroy(self.handle)) });
    }
}
