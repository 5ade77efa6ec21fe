//! The traits that a plugin implements.

use std::collections::HashMap;
use std::ptr::NonNull;

use crate::{BufferId, Cancel, DeviceInfo, Error, Node, OptionInfo, Options};
use crate::{Precision, Refusal, Result, Subgraph, Usage};

/// A backend. One value exists for each registry that loads it.
pub trait Plugin: Sized + Send + Sync + 'static {
    /// The plugin's identity: lower-case letters, digits, `-` and `_`.
    const NAME: &'static str;
    /// The plugin's own version.
    const VERSION: &'static str;
    /// The options that it takes.
    const OPTIONS: &'static [OptionInfo] = &[];

    /// An open device.
    type Device: Device;

    /// Checks and keeps the options. It should be cheap: drivers can wait until `devices`, which
    /// is not called if the user asked only for other plugins' devices.
    fn load(options: &Options) -> Result<Self>;

    /// Describes each device. Where there are none, it fails and says why.
    fn devices(&self) -> Result<Vec<DeviceInfo>>;

    /// Opens a device, with options that add to those of `load`.
    fn open(&self, index: usize, options: &Options) -> Result<Self::Device>;
}

/// An open device. Writes, runs and reads take effect in the order of the calls.
pub trait Device: Send + 'static {
    /// Memory on the device. It outlives every executable that uses it.
    type Buffer: Send;
    /// How the device would compute one node.
    type Kernel;
    /// A compiled subgraph.
    type Executable: Send;

    /// Makes a buffer of `size` bytes, never 0, that reads as zeros.
    fn allocate(&mut self, size: usize, usage: Usage) -> Result<Self::Buffer>;

    /// Frees a buffer that no executable uses. A write to it may still be queued.
    fn free(&mut self, buffer: Self::Buffer) {
        drop(buffer);
    }

    /// Where the host can read and write the buffer directly while the device is idle.
    fn host_pointer(&self, _buffer: &Self::Buffer) -> Option<NonNull<u8>> {
        None
    }

    /// Copies bytes into a buffer, at any offset; the SDK has checked the range. It may return
    /// before they arrive.
    fn write(&mut self, buffer: &Self::Buffer, offset: usize, data: &[u8]) -> Result<()>;

    /// Copies bytes out of a buffer, after all earlier work; the SDK has checked the range.
    fn read(&mut self, buffer: &Self::Buffer, offset: usize, out: &mut [u8]) -> Result<()>;

    /// Chooses the kernel for a node, or says why there is none. This answers `supports_op`, and
    /// `compile` should call it too, so that a claim cannot drift from the code. The answer may not
    /// depend on a tensor's role, storage or buffer.
    fn select(&self, node: &Node) -> Result<Self::Kernel, Refusal>;

    /// How exactly the kernel computes.
    fn precision(&self, _kernel: &Self::Kernel) -> Precision {
        Precision::Full
    }

    /// Makes an executable that is bound to the subgraph's buffers.
    fn compile(
        &mut self,
        subgraph: &Subgraph,
        buffers: &Buffers<Self::Buffer>,
        cancel: Cancel,
    ) -> Result<Self::Executable>;

    /// Starts an executable, and may return before it ends. After an `Ok`, the host calls `wait`
    /// before it runs or releases this executable again.
    fn run(&mut self, executable: &mut Self::Executable, cancel: Cancel) -> Result<()>;

    /// Blocks until the executable's run has ended. This or `run` reports an
    /// [`Error::bad_index`].
    fn wait(&mut self, _executable: &mut Self::Executable) -> Result<()> {
        Ok(())
    }

    /// Drops an executable.
    fn release(&mut self, executable: Self::Executable) {
        drop(executable);
    }
}

/// A device's buffers, by the ids that tensors carry.
pub struct Buffers<B> {
    live: HashMap<BufferId, (B, usize)>,
    issued: u64,
}

impl<B> Default for Buffers<B> {
    fn default() -> Self {
        Self { live: HashMap::new(), issued: 0 }
    }
}

impl<B> Buffers<B> {
    /// The buffer with this id; `None` for [`BufferId::NONE`].
    pub fn get(&self, id: BufferId) -> Option<&B> {
        self.live.get(&id).map(|(buffer, _)| buffer)
    }

    /// Adds a buffer of `size` bytes. The SDK does this; a plugin's own tests may too.
    pub fn insert(&mut self, buffer: B, size: usize) -> BufferId {
        self.issued += 1;
        self.live.insert(BufferId(self.issued), (buffer, size));
        BufferId(self.issued)
    }

    pub(crate) fn remove(&mut self, id: BufferId) -> Option<B> {
        self.live.remove(&id).map(|(buffer, _)| buffer)
    }

    /// The buffer, provided that it holds `len` bytes at `offset`.
    pub(crate) fn holding(&self, id: BufferId, offset: usize, len: usize) -> Result<&B> {
        match self.live.get(&id) {
            Some((buffer, size)) if offset.saturating_add(len) <= *size => Ok(buffer),
            _ => Err(Error::invalid(format_args!("{id:?} has no {len} bytes at offset {offset}"))),
        }
    }
}
