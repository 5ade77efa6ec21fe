//! The built-in Vulkan plugin, over a driver that crashes, hangs or is lost, or that is watched.

use std::process::Command;
use std::time::Duration;

use opdock::{Helper, Registry};
use opdock_tests::{Opdock, has_vulkan, opdock, repository_path, skip};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::build_library;

/// A folder with the stand-in loader, which is also the cache's home.
struct StandIn(TempDir);

impl StandIn {
    fn new() -> Self {
        let real = Command::new("cc").arg("-print-file-name=libvulkan.so.1").output().unwrap();
        let real = format!("-DREAL_LOADER={:?}", String::from_utf8(real.stdout).unwrap().trim());
        let folder = tempfile::tempdir().unwrap();
        // Were it unloaded, the real one would answer to its name from then on.
        build_library(
            "vulkan_loader.c",
            &folder.path().join("libvulkan.so.1"),
            &[&real, "-Wl,-z,nodelete"],
        );
        Self(folder)
    }

    fn opdock(&self, mode: &str, line: &str) -> Opdock {
        let command = opdock(line).env("STAND_IN", mode).env("LD_LIBRARY_PATH", self.0.path());
        command.env("XDG_CACHE_HOME", self.0.path()).arg("--no-self-test")
    }

    /// What the driver is given for one run of a graph whose input is `x` and whose output is `y`.
    fn calls(&self, mode: &str, x: Value, nodes: Vec<Value>) -> Option<(Value, String)> {
        let listing = has_vulkan().then(|| opdock("devices --device vulkan").json())?;
        if listing["devices"][0]["kind"] != "software" {
            skip("the Vulkan device is not a software driver");
            return None;
        }
        let file = self.0.path().join("graph.json");
        let graph = json!({"version": 1, "inputs": {"x": x}, "nodes": nodes, "outputs": ["y"]});
        std::fs::write(&file, graph.to_string()).unwrap();
        let outcome = self.opdock(mode, "exec --device vulkan --json").arg(&file).succeeds();
        Some((outcome.json()["outputs"].take(), outcome.stderr))
    }
}

#[test]
fn a_driver_that_crashes_as_it_starts_costs_only_its_plugin() {
    let stand_in = StandIn::new();
    // The second time, nothing that the first has cached may spare it the probe.
    for _ in 0..2 {
        let listing = stand_in.opdock("crash", "devices").json();
        let mut skipped = listing["skipped"].as_array().unwrap().iter();
        let vulkan = skipped.find(|file| file["path"] == "builtin:vulkan").unwrap();
        assert!(vulkan["reason"].as_str().unwrap().contains("SIGSEGV"), "{vulkan}");
    }
    for flags in ["", "--isolate vulkan"] {
        let command = stand_in.opdock("crash", &format!("exec {flags}"));
        let outputs = command.arg(repository_path("examples/linear.json")).json()["outputs"].take();
        assert_eq!(outputs[0]["shape"], json!([4, 64]));
    }
}

#[test]
fn a_driver_that_hangs_as_it_starts_costs_only_its_plugin() {
    let stand_in = StandIn::new();
    // A helper that is too slow to start at all probes nothing, and the real driver is used.
    let reason = (0..8).find_map(|doublings| {
        let helper = Helper::new("env")
            .arg("STAND_IN=hang")
            .arg(format!("LD_LIBRARY_PATH={}", stand_in.0.path().display()))
            .arg(Opdock::program())
            .deadline(Duration::from_millis(300 << doublings));
        let registry =
            Registry::builder().search(false).cache_dir(None).probe(helper).build().unwrap();
        let reason = registry.plugin("vulkan").unwrap().devices().err()?.to_owned();
        (reason.contains("did not answer") && registry.device("cpu").is_ok()).then_some(reason)
    });
    assert!(reason.unwrap().starts_with("as it looked for devices"));
}

#[test]
fn without_a_helper_the_built_in_plugins_go_unprobed() {
    let builder = Registry::builder().search(false).cache_dir(None);
    assert!(builder.probe(Helper::new("/no/such/program")).build().unwrap().device("cpu").is_ok());
}

#[test]
fn a_device_that_its_driver_loses_is_an_error() {
    if has_vulkan() {
        let stand_in = StandIn::new();
        let command = stand_in.opdock("lose", "exec --device vulkan");
        command
            .arg(repository_path("examples/linear.json"))
            .fails_with(&["vulkan:0", "DEVICE_LOST"]);
    }
}

#[test]
fn a_dispatch_past_the_limit_on_workgroups_is_split() {
    const LIMIT: usize = 65_535;

    let (stand_in, x) = (StandIn::new(), json!({"dtype": "f16", "shape": [1, 1, 8400, 1024]}));
    let nodes = vec![
        json!({"name": "pooled", "op": "pool_2d", "inputs": ["x"],
            "attrs": {"mode": "max", "kernel": [1, 1], "stride": [1, 1], "padding": [0, 0]}}),
        json!({"name": "last", "op": "slice", "inputs": ["pooled"],
            "attrs": {"axis": 2, "start": -1, "stop": 8400}}),
        json!({"name": "y", "op": "abs", "inputs": ["last"]}),
    ];
    let Some((outputs, calls)) = stand_in.calls("watch", x, nodes) else { return };
    let sizes = calls.lines().filter_map(|line| line.strip_prefix("dispatch ")?.parse().ok());
    assert_eq!(sizes.max(), Some(LIMIT), "{calls}");
    let on_the_cpu = opdock("exec --device cpu").arg(stand_in.0.path().join("graph.json"));
    assert_eq!(outputs, on_the_cpu.json()["outputs"]);
}

#[test]
fn long_work_is_cut_into_submissions_that_no_watchdog_would_end() {
    // A core does 17 billion operations in one submission, and so does each product here.
    let products = 10 * std::thread::available_parallelism().unwrap().get();
    let name = |at| match at {
        0 => "x".to_owned(),
        _ if at == products => "y".to_owned(),
        _ => format!("h{at}"),
    };
    let product = |at| json!({"name": name(at + 1), "op": "mul_mat", "inputs": ["x", name(at)]});
    let x = json!({"dtype": "f32", "shape": [2048, 2048]});
    let nodes = (0..products).map(product).collect();
    let Some((_, calls)) = StandIn::new().calls("idle", x, nodes) else { return };
    assert!(calls.matches("submission").count() >= 10, "{calls}");
}
