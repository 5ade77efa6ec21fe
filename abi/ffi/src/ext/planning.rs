//! The extensions that shape a plan: `prepare`, `pack_weights` and `cost`.

use abi_stable::StableAbi;

use super::Extension;
use crate::*;

/// Lets a plugin order and fuse a subgraph, and ask for memory, before memory is assigned.
#[repr(C)]
#[derive(StableAbi)]
#[allow(clippy::type_complexity)]
pub struct Prepare {
    /// Sends the groups in the order in which they should run. Each node is in exactly one, and
    /// the order respects every read and write of a storage. It allocates no device memory.
    pub prepare: Option<
        unsafe extern "C" fn(
            device: Device,
            nodes: Slice<Node>,
            out: Sink<Fusion>,
            call: *const Call,
        ) -> Status,
    >,
}

impl Extension for Prepare {
    const NAME: &'static str = "prepare";
}

/// One or more nodes that run as one step. Nothing that the step touches shares memory with
/// anything else that it touches.
#[repr(C)]
#[derive(StableAbi)]
pub struct Fusion {
    /// Indices into the prepared nodes, in the order in which `compile` should get them.
    pub nodes: Slice<u32>,
    /// Comes back in [`Group::tag`].
    pub tag: u32,
    /// What the plan calls it; may be empty.
    pub label: Str,
    /// Bytes of scratch that it needs.
    pub scratch: u64,
    /// Intermediate storages that only these nodes touch, and that need no memory.
    pub elided: Slice<u32>,
    /// Bytes that it may touch past the end of any storage that is not a constant or state.
    pub padding: u64,
}

/// Lets a plugin keep a constant in a layout of its own.
#[repr(C)]
#[derive(StableAbi)]
#[allow(clippy::type_complexity)]
pub struct PackWeights {
    /// Chooses the layout of a dense `constant`, given the nodes on this device that read it.
    /// They all read it whole and in its own shape, and `supports_op` must accept them with the
    /// layout. Later plans, with other shapes, ask `supports_op` too, and get a plain copy where
    /// it refuses.
    pub choose: Option<
        unsafe extern "C" fn(
            device: Device,
            constant: *const Tensor,
            consumers: Slice<Node>,
            out: *mut Packing,
            call: *const Call,
        ) -> Status,
    >,
    /// Stores `rows`, the plain bytes of consecutive rows from `first_row` on, into `constant`,
    /// which has its layout, buffer and offset. Rows count through all the outer axes. `rows` may
    /// have any alignment.
    pub pack: Option<
        unsafe extern "C" fn(
            device: Device,
            constant: *const Tensor,
            first_row: u64,
            rows: Slice<u8>,
            call: *const Call,
        ) -> Status,
    >,
}

impl Extension for PackWeights {
    const NAME: &'static str = "pack_weights";
}

/// A constant's private layout.
#[repr(C)]
#[derive(StableAbi, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Packing {
    /// The plugin's code for it; 0 leaves the constant plain.
    pub layout: u32,
    /// The packed size.
    pub bytes: u64,
    /// Each call of `pack` starts at a multiple of this many rows.
    pub row_granule: u64,
}

/// Lets a plugin predict its own times, where the host's calibration would mislead.
#[repr(C)]
#[derive(StableAbi)]
#[allow(clippy::type_complexity)]
pub struct Cost {
    /// The device's rates. `OK` spares it the calibration; `UNSUPPORTED` leaves that to the host.
    pub rates:
        Option<unsafe extern "C" fn(device: Device, out: *mut Rates, call: *const Call) -> Status>,
    /// The seconds that a supported node adds to a run. `UNSUPPORTED` leaves it to the rates.
    pub seconds: Option<
        unsafe extern "C" fn(
            device: Device,
            node: *const Node,
            out: *mut f64,
            call: *const Call,
        ) -> Status,
    >,
}

impl Extension for Cost {
    const NAME: &'static str = "cost";
}

/// How fast a device is. Every figure is positive and finite.
#[repr(C)]
#[derive(
    StableAbi, Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize,
)]
pub struct Rates {
    /// Seconds to start an executable and wait for it.
    pub run_seconds: f64,
    /// Seconds that the smallest node adds.
    pub node_seconds: f64,
    /// Bytes a second that kernels read and write.
    pub bytes_per_second: f64,
    /// Floating-point operations a second in large products.
    pub flops: f64,
    /// Seconds for the smallest write or read.
    pub copy_seconds: f64,
    /// Bytes a second in large writes and reads.
    pub copy_bytes_per_second: f64,
}
