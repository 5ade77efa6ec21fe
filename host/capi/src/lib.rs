//! The C API of opdock. `include/opdock.h` documents it; there is nothing here for Rust to call.
//!
//! C's promises about a pointer are the invariant of the type that receives it (see `arguments` and
//! `handle`), so most exports are safe code. Those that take an array and its length are `unsafe`,
//! and rest on the header's rule that a pointer is null or has as many values as its count says.

mod arguments;
mod chat;
mod error;
mod generator;
mod graph;
mod graph_file;
mod handle;
mod info;
mod model;
mod monitor;
mod options;
mod plan;
mod platform;
mod registry;
mod session;
mod workspace;

use std::ffi::c_char;

#[unsafe(no_mangle)]
extern "C" fn opdock_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
