//! The tables that cross between opdock and a plugin. They never change once released.
//!
//! A plugin is a shared library that exports one function, [`Entry`], under the name
//! [`ENTRY_SYMBOL`]. It receives the [`Host`] table and returns its [`Plugin`] table. Everything
//! added later is an [extension](ext): another table, which either side finds by name.
//!
//! - **Ownership.** A pointer argument is lent for the call; whoever wants more copies it.
//!   Whoever allocates frees. Results of unknown size go through a [`Sink`].
//! - **Errors.** A fallible call returns a [`Status`], and explains any but `OK` through its
//!   [`Call`]. Nothing unwinds.
//! - **Threads.** Any thread may make any call. The host never overlaps two calls on one
//!   [`Device`]; calls on different devices, and calls on an [`Instance`], may overlap.
//! - **Order.** Writes, runs and reads on a device take effect in the order of the calls.
//! - **Trust.** The host validates shapes, strides and offsets. It does not validate the values
//!   of index tensors: a kernel skips a bad access, and `wait` reports it.

// The StableAbi derive puts its impls inside a constant.
#![allow(non_local_definitions)]

mod basics;
mod device;
pub mod ext;
mod graph;
mod tables;

pub use basics::*;
pub use device::*;
pub use graph::*;
pub use tables::*;
