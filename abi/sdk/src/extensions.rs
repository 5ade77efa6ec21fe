//! The optional traits. A device that implements one names it in [`export!`](crate::export!).

use std::ptr::NonNull;

pub use opdock_abi::ext::Rates;

use crate::{Device, Fusion, Node, Result, Tensor};

/// The `prepare` extension: order, fuse, and ask for scratch, before memory is assigned.
pub trait Prepare: Device {
    /// Gives every node's group, in running order. A [`Matcher`](crate::Matcher) keeps that valid.
    fn prepare(&mut self, nodes: &[Node]) -> Result<Vec<Fusion>>;
}

/// A constant's private layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Packing {
    /// What [`Tensor::layout`] will hold; not 0.
    pub layout: u32,
    /// The packed size.
    pub bytes: usize,
    /// Each call of [`PackWeights::pack`] starts at a multiple of this many rows.
    pub row_granule: usize,
}

/// The `pack_weights` extension: keep a constant in a layout of the plugin's own.
pub trait PackWeights: Device {
    /// Chooses the layout of a dense constant, given the nodes on this device that read it; `None`
    /// leaves it plain. They all read it whole and in its own shape, as the inputs whose `storage`
    /// is the constant's, and `select` must accept them with the layout. Later plans, with other
    /// shapes, get a plain copy where `select` refuses it.
    fn choose(&self, constant: &Tensor, consumers: &[Node]) -> Option<Packing>;

    /// Stores `rows`, the plain bytes of consecutive rows from `first_row` on, into the constant,
    /// which starts at `constant.offset` in `buffer`. Rows count through all the outer axes. `rows`
    /// may have any alignment.
    fn pack(
        &mut self,
        constant: &Tensor,
        buffer: &Self::Buffer,
        first_row: usize,
        rows: &[u8],
    ) -> Result<()>;
}

/// The `cost` extension: predict times where the host's calibration would mislead.
pub trait Cost: Device {
    /// The device's rates; `None` leaves them to calibration.
    fn rates(&self) -> Option<Rates> {
        None
    }

    /// The seconds that a supported node adds to a run; `None` leaves it to the rates.
    fn seconds(&self, _node: &Node) -> Option<f64> {
        None
    }
}

/// The host's memory, to be used in place.
#[derive(Clone, Copy, Debug)]
pub struct HostMemory {
    /// A multiple of [`HostImport::alignment`](crate::HostImport::alignment).
    pub address: NonNull<u8>,
    /// Also a multiple of it.
    pub size: usize,
    /// Whether the pages may be read-only. The host then never writes to the buffer.
    pub read_only: bool,
    /// Whether it is a mapped file.
    pub is_file_mapping: bool,
}

/// The `host_import` extension: buffers over the host's memory, on the terms that
/// [`BufferInfo::host_import`](crate::BufferInfo::host_import) states.
pub trait Import: Device {
    /// Makes a buffer of the memory; ranges of two imports may overlap. After any error the host
    /// copies the bytes instead.
    ///
    /// # Safety
    /// The memory stays mapped whenever a call touches the buffer or a run uses it.
    unsafe fn import(&mut self, memory: HostMemory) -> Result<Self::Buffer>;
}

/// The `async` extension: reads that do not block. With it, a result can be on its way to the host
/// while the device, or the host, does other work.
pub trait Async: Device {
    /// A read in progress.
    type Ticket: Send;

    /// Queues a read of `len` bytes after all earlier work; later work does not change its result.
    /// The SDK has checked the range.
    fn start_read(
        &mut self,
        buffer: &Self::Buffer,
        offset: usize,
        len: usize,
    ) -> Result<Self::Ticket>;

    /// Blocks until that read is done, but not for later work, and gives its `len` bytes.
    fn finish_read(&mut self, ticket: Self::Ticket, out: &mut [u8]) -> Result<()>;
}

/// How a profiled run treats groups that could overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum ProfileMode {
    /// Each group runs alone, so that its time is its own.
    Serial,
    /// Groups overlap as they do in an ordinary run.
    Overlapped,
}

/// The time of consecutive groups that ran with no barrier between them.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Timing {
    /// Indices into [`Subgraph::groups`](crate::Subgraph::groups). A group with a barrier inside it
    /// may be in several timings.
    pub groups: std::ops::Range<usize>,
    /// Seconds from the start of the run.
    pub start: f64,
    /// How long they took.
    pub seconds: f64,
}

/// The `profile` extension: times measured on the device. Without it the host times each group as
/// an executable of its own, launch included.
pub trait Profile: Device {
    /// Does what `run` and `wait` do, and gives the timings in order. In
    /// [`Serial`](ProfileMode::Serial) mode each covers one group.
    fn profile(
        &mut self,
        executable: &mut Self::Executable,
        mode: ProfileMode,
    ) -> Result<Vec<Timing>>;
}
