//! What some tests need of the machine. Where `CI` is set, its absence fails the test; elsewhere
//! the test says that it was skipped, and passes.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use opdock_models::{DEFAULT_MODEL, Hub};

/// Says that the calling test cannot run, or fails it in CI. The caller then returns.
pub fn skip(reason: &str) {
    assert!(
        std::env::var_os("CI").is_none_or(|value| value.is_empty()),
        "CI may not skip a test: {reason}"
    );
    let thread = std::thread::current();
    // The test harness would swallow `eprintln!`.
    let line = format!("SKIPPED {}: {reason}\n", thread.name().unwrap_or("a test"));
    std::io::stderr().write_all(line.as_bytes()).expect("standard error is open");
}

/// Whether there is a `vulkan:0`. If not, the test is [skipped](skip).
pub fn has_vulkan() -> bool {
    static FOUND: LazyLock<bool> = LazyLock::new(|| {
        let listing = crate::opdock("devices").json();
        listing["devices"]
            .as_array()
            .expect("a list of devices")
            .iter()
            .any(|device| device["id"] == "vulkan:0")
    });
    if !*FOUND {
        skip("there is no Vulkan device");
    }
    *FOUND
}

/// The folder of the default model, downloaded if need be. Without it, the test is [skipped](skip).
pub fn default_model() -> Option<&'static Path> {
    static FOLDER: LazyLock<opdock_models::Result<PathBuf>> =
        LazyLock::new(|| Hub::from_env().resolve(DEFAULT_MODEL, &mut |_| {}));
    FOLDER.as_deref().inspect_err(|error| skip(&error.to_string())).ok()
}
