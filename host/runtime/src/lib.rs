//! Runs tensor graphs on backend plugins that it loads at run time.
//!
//! A [`Registry`] finds the plugins. A [`Graph`] says what to compute. A [`Plan`] says where, after
//! asking each device what it supports. A [`Session`] is that plan, compiled once for replay.
//!
//! ```
//! # fn main() -> opdock::Result<()> {
//! use opdock::{Array, DType, Graph, Registry};
//!
//! let registry = Registry::discover()?;
//! let mut graph = Graph::new();
//! let w = graph.constant("w", Array::new([64, 256], &[0.01f32; 64 * 256])?);
//! let x = graph.input("x", DType::F32, [4, 256]);
//! let h = graph.mul_mat(w, x)?;
//! let y = graph.silu(h)?;
//! let mut session = registry.plan(&graph, [y])?.compile()?;
//! let [result] = session.run([(x, &[1.0f32; 4 * 256])])?;
//! assert_eq!(result.shape, [4, 64]);
//! # Ok(()) }
//! ```
//!
//! Graphs that share weights or state, such as a model's prefill and decode steps, are planned in
//! one [`Workspace`].

mod bytes;
mod cost;
mod difference;
mod error;
pub mod file;
mod grad;
mod graph;
mod plan;
mod platform;
mod random;
mod registry;
mod run;
mod self_test;
pub mod train;
mod workspace;

pub use bytes::Bytes;
pub use cost::{Calibration, CalibrationSource, Link, ProductRate};
pub use difference::Difference;
pub use error::{Error, Result};
pub use graph::{Array, Constant, Data, Element, Graph, GraphNode, Origin, State, Value};
pub use opdock_ops as ops;
pub use opdock_ops::{Attr, Attrs, Binary, DType, Dims, Op, TensorType, Unary};
#[doc(hidden)]
pub use opdock_sdk::SOURCES as SDK_SOURCES;
pub use opdock_sdk::{
    BufferInfo, DeviceInfo, DeviceKind, ErrorKind, Heap, HostImport, Precision, ProfileMode,
};
pub use plan::{Estimate, MemoryUse, Plan, PlannedCopy, PlannedNode};
pub use registry::{
    Builder, Device, Helper, OwnOp, Plugin, PluginOption, Registry, Skipped, Support,
    serve_if_asked,
};
pub use run::{Bindings, BoundSession, GroupInfo, Progress, RawMemory, Run, Session, Span, Stage};
pub use self_test::SelfTest;
pub use workspace::{Canceller, Loaded, Policy, Workspace};

/// Locks a mutex. Every guarded value here is valid between statements, so a panic in another
/// thread spoils nothing.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
