//! The CPU plugin of opdock.
//!
//! `select` turns a node into steps of independent tasks, a `program` is the list of them, and
//! the `pool` replays it. Kernels are written once over `simd`, and the instruction level is
//! chosen at run time. docs/cpu.md explains the design.
//!
//! Its Rust items are internal to opdock, and may change in any release.

mod buffer;
mod device;
mod fuse;
mod grid;
mod kernels;
mod platform;
mod plugin;
mod pool;
mod program;
mod scratch;
mod select;
mod simd;
mod view;

pub use plugin::Cpu;

opdock_sdk::export!(Cpu: prepare, pack_weights, host_import);
