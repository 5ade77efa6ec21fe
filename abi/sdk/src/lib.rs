//! Write an opdock plugin in safe Rust.
//!
//! Implement [`Plugin`] and [`Device`], and [`export!`] them from a `cdylib`. Add [`Prepare`] to
//! fuse nodes and to get scratch, and [`PackWeights`] to keep constants in a layout of your own.
//! [`OwnOps`], [`Import`], [`Async`], [`Cost`] and [`Profile`] are the other extensions. The SDK
//! catches panics, and forwards `tracing` events to the host's log.

#[cfg(not(all(target_pointer_width = "64", target_endian = "little")))]
compile_error!("opdock needs a 64-bit, little-endian target");

mod error;
#[doc(hidden)]
pub mod export;
mod extensions;
mod fusion;
mod graph;
mod info;
mod options;
mod own_ops;
mod plugin;
mod store;
mod tile_sums;
#[doc(hidden)]
pub mod wire;

pub use error::{Cancel, Error, ErrorKind, Refusal, Result};
pub use extensions::{
    Async, Cost, HostMemory, Import, PackWeights, Packing, Prepare, Profile, ProfileMode, Rates,
    Timing,
};
pub use fusion::{Dataflow, Fusion, Matcher, Routing, RoutingStep, require};
pub use graph::{Group, Node, Role, Scratch, Subgraph, Tensor};
pub use info::{BufferInfo, DeviceInfo, DeviceKind, Heap, HostImport, Precision, Usage};
pub use opdock_abi as abi;
pub use opdock_abi::Buffer as BufferId;
pub use opdock_ops as ops;
pub use opdock_ops::{Binary, DType, Dims, Op, TensorType, Unary};
pub use options::{OptionInfo, Options};
pub use own_ops::{OpInfo, OwnOps, Step};
pub use plugin::{Buffers, Device, Plugin};
pub use store::Store;
pub use tile_sums::RowSums;

/// Where this crate's sources were when it was built, for `opdock new-plugin`.
#[doc(hidden)]
pub const SOURCES: &str = env!("CARGO_MANIFEST_DIR");
