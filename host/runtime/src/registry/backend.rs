//! The ABI's calls, in owned types. A plugin answers them in this process, or from a child process.

use opdock_abi::Allocation;
use opdock_sdk::{BufferId, Cancel, DeviceInfo, Fusion, Node, OpInfo, Options, Packing, Precision};
use opdock_sdk::{ProfileMode, Rates, Result, Step, Subgraph, Tensor, TensorType, Timing, Usage};
use serde::{Deserialize, Serialize};

use super::HostPages;

/// An option that a plugin takes.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PluginOption {
    /// Without the plugin's name.
    pub name: String,
    /// The values, the default and the effect.
    pub help: String,
}

/// What a plugin's tables say about it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Manifest {
    pub name: String,
    pub version: String,
    pub options: Vec<PluginOption>,
    pub own_ops: Vec<OpInfo>,
    pub can_profile: bool,
}

impl Manifest {
    pub fn takes(&self, option: &str) -> bool {
        self.options.iter().any(|known| known.name == option)
    }
}

/// The plugin's number for an open device, an executable or a read in progress.
pub type Handle = u64;

/// A plugin's library, and one instance of it, which is unloaded when this is dropped.
///
/// These calls are sound only under the ABI's rules: handles are live, ranges are in their buffers,
/// and calls on a device do not overlap. The trait is private to `registry`, whose [`Device`](super::Device),
/// `Buffer` and `Executable` keep those rules. `None` means that the plugin lacks an extension.
pub trait Backend: Send + Sync {
    fn manifest(&self) -> &Manifest;
    /// Makes the instance, before any call on devices.
    fn load(&mut self, options: &Options) -> Result<()>;
    fn list_devices(&self) -> Result<Vec<DeviceInfo>>;
    fn open(&self, index: u32, options: &Options) -> Result<Handle>;
    fn close(&self, device: Handle);

    fn allocate(&self, device: Handle, size: usize, usage: Usage) -> Result<Allocation>;
    fn import(&self, device: Handle, pages: &HostPages) -> Result<BufferId>;
    fn free(&self, device: Handle, buffer: BufferId);
    fn write(&self, at: Place, data: &[u8]) -> Result<()>;
    fn read(&self, at: Place, out: &mut [u8]) -> Result<()>;
    fn start_read(&self, at: Place, len: usize) -> Result<Option<Handle>>;
    fn finish_read(&self, device: Handle, ticket: Handle, out: &mut [u8]) -> Result<()>;
    fn pack(&self, device: Handle, constant: &Tensor, first_row: usize, rows: &[u8]) -> Result<()>;

    fn supports(&self, device: Handle, node: &Node) -> Result<Precision>;
    fn prepare(&self, device: Handle, nodes: &[Node]) -> Result<Option<Vec<Fusion>>>;
    fn choose_packing(
        &self,
        device: Handle,
        constant: &Tensor,
        consumers: &[&Node],
    ) -> Result<Option<Packing>>;
    fn rates(&self, device: Handle) -> Result<Option<Rates>>;
    fn seconds(&self, device: Handle, node: &Node) -> Result<Option<f64>>;
    fn infer(&self, node: &Node) -> Result<Vec<TensorType>>;
    fn decompose(&self, node: &Node) -> Result<Option<Vec<Step>>>;

    fn compile(&self, device: Handle, subgraph: &Subgraph, cancel: Cancel) -> Result<Handle>;
    fn run(&self, device: Handle, executable: Handle, cancel: Cancel) -> Result<()>;
    fn wait(&self, device: Handle, executable: Handle) -> Result<()>;
    fn profile(
        &self,
        device: Handle,
        executable: Handle,
        mode: ProfileMode,
        cancel: Cancel,
    ) -> Result<Vec<Timing>>;
    fn drop_executable(&self, device: Handle, executable: Handle);
}

/// A byte of a buffer.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Place {
    pub device: Handle,
    pub buffer: BufferId,
    pub offset: usize,
}
