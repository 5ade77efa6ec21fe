//! Sets the targets up. What they do with an input is in `tests/src/fuzz`, which the tests run too.

#[path = "../tests/src/fuzz/mod.rs"]
pub mod fuzz;
#[path = "../tests/src/gguf.rs"]
pub mod gguf;

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

/// The devices of the plugins that `OPDOCK_PLUGIN_PATH` names.
pub static REGISTRY: LazyLock<opdock::Registry> = LazyLock::new(|| {
    let registry = fuzz::builder().build().expect("the registry is built");
    assert!(!registry.devices().is_empty(), "start the targets with fuzz/run");
    registry
});

/// A path in the repository.
pub fn repository_path(relative: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(relative)
}

/// Puts the first inputs in the folder that `CORPUS` names.
pub fn sow(seeds: Vec<Vec<u8>>) {
    let Some(corpus) = std::env::var_os("CORPUS").map(PathBuf::from) else { return };
    for (index, seed) in seeds.iter().enumerate() {
        std::fs::write(corpus.join(format!("seed-{index}")), seed).expect("it is writable");
    }
}
