//! Gradients, the trainer, and `opdock train`.

mod command;
mod frozen;
mod gradients;

use std::sync::LazyLock;

use opdock::{Policy, Registry, Workspace};

/// A new workspace on one built-in device.
fn workspace(device: &str) -> Workspace {
    static REGISTRY: LazyLock<Registry> =
        LazyLock::new(|| Registry::builder().search(false).threads(2).build().unwrap());
    REGISTRY.workspace(&Policy::default().with_devices([device])).unwrap()
}
