//! `opdock check`: the built-in plugins pass it, and planted faults do not.

mod command;
mod devices;
mod faults;

use opdock_tests::{Opdock, opdock, plugin_path};
use serde_json::Value;

/// `check` with these flags, on the faulty plugin's device.
fn check_faulty(flags: &str) -> Opdock {
    opdock(&format!("check --device faulty {flags}")).flag("--plugin", plugin_path("opdock-faulty"))
}

/// The numbers of cases that passed, failed and were unsupported.
fn counts(report: &Value) -> [u64; 3] {
    ["passed", "failed", "unsupported"].map(|key| report[key].as_u64().expect("a count"))
}
