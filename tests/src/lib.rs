//! What the whole-system tests in `tests/` share: the command, test plugins, small model files, a
//! hub on the loopback interface, and one way to skip a test that this machine cannot run.

mod command;
pub mod fuzz;
pub mod gguf;
pub mod hub;
mod needs;

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::path::{Path, PathBuf};

pub use command::{Opdock, Outcome, opdock};
pub use needs::{default_model, has_vulkan, skip};

/// The flags for a CPU whose float products are all in f32. The levels above this one round a
/// prompt's activations to meet bf16 weights, as a product may.
pub const CPU_IN_F32: &str = if cfg!(target_arch = "x86_64") {
    "--device cpu --option cpu.level=avx512"
} else {
    "--device cpu"
};

/// The folder that Cargo builds into, such as `target/debug`.
pub fn build_folder() -> PathBuf {
    let test = std::env::current_exe().expect("a test knows its own path");
    test.ancestors().nth(2).expect("a test lies in PROFILE/deps").to_owned()
}

/// The library of a plugin that this package depends on, such as `opdock-mock`.
pub fn plugin_path(package: &str) -> PathBuf {
    let file = format!("{DLL_PREFIX}{}{DLL_SUFFIX}", package.replace('-', "_"));
    let path = build_folder().join("deps").join(file);
    assert!(
        path.exists(),
        "{} is not built; make {package} a dependency of opdock-tests",
        path.display()
    );
    path
}

/// A path in the repository.
pub fn repository_path(relative: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(relative)
}

/// The manual's Rust examples.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/rust.md")]
#[doc = include_str!("../../docs/plugins.md")]
struct Manual;
