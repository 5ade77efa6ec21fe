//! Today's host against ABI 1.0, as `tests/frozen` keeps it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::process::Command;

use abi_stable::StableAbi;
use opdock_tests::{Opdock, opdock, repository_path};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::header::{c_declarations, rust_declarations, rust_layout};

fn frozen(name: &str) -> PathBuf {
    repository_path("tests/frozen/1.0").join(name)
}

fn text(name: &str) -> String {
    std::fs::read_to_string(frozen(name)).unwrap()
}

#[test]
fn every_frozen_declaration_stands() {
    let (then, now) = (c_declarations(&text("opdock_plugin.h")), rust_declarations());
    let lost = Vec::from_iter(then.difference(&now));
    assert!(then.len() > 100 && lost.is_empty(), "changed or gone: {lost:#?}");
}

#[test]
fn every_frozen_table_keeps_its_layout() {
    let (then, now) = (text("layout.txt"), rust_layout());
    let lost = Vec::from_iter(then.lines().filter(|&fact| !now.iter().any(|x| x == fact)));
    assert!(then.lines().count() > 200 && lost.is_empty(), "no longer so: {lost:#?}");
    // The check of a Rust plugin's layout compares these too.
    let (package, version) = opdock_abi::Tables::LAYOUT.package_and_version();
    assert_eq!((package.as_str(), version.parsed().unwrap().major), ("opdock-abi", 1));
}

/// The quoted words in the first three columns of each of the manual's rows, by the first.
fn signatures(manual: &str) -> BTreeMap<&str, [Vec<&str>; 2]> {
    let rows = manual.lines().filter(|line| line.starts_with("| `"));
    let rows = rows.map(|row| Vec::from_iter(row.split('|')));
    rows.map(|row| (row[1], [2, 3].map(|at| row[at].split('`').skip(1).step_by(2).collect())))
        .collect()
}

#[test]
fn a_frozen_op_gains_only_what_may_be_left_out() {
    let (then, now) = (text("ops.md"), include_str!("../../../docs/ops.md"));
    let (then, now) = (signatures(&then), signatures(now));
    assert!(then.len() > 80);
    for (op, [inputs, attrs]) in then {
        let [all_inputs, all_attrs] = now.get(op).unwrap_or_else(|| panic!("{op} is gone"));
        let kept = all_inputs.starts_with(&inputs) && attrs.iter().all(|x| all_attrs.contains(x));
        assert!(kept, "{op} took {inputs:?} and {attrs:?}");
        let new_attrs = all_attrs.iter().filter(|attr| !attrs.contains(attr));
        for new in all_inputs[inputs.len()..].iter().chain(new_attrs) {
            assert!(new.contains(['?', ':']), "{op} now needs {new}");
        }
    }
}

/// The frozen plugin, built against the frozen header.
struct Plugin(TempDir);

impl Plugin {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut cc = Command::new("cc");
        cc.args(["-std=c99", "-shared", "-fPIC", "-o"]).arg(folder.path().join("frozen.so"));
        assert!(cc.arg(frozen("plugin.c")).status().unwrap().success());
        Self(folder)
    }

    fn opdock(&self, line: &str) -> Opdock {
        let mut command = opdock(line).flag("--plugin", self.0.path().join("frozen.so"));
        command.command().current_dir(frozen(""));
        command.env("XDG_CACHE_HOME", self.0.path())
    }
}

#[test]
fn the_frozen_plugin_is_understood() {
    let plugin = Plugin::new();
    let devices = plugin.opdock("devices --device frozen").json();
    let device = &devices["devices"][0];
    assert_eq!(device["name"], "a device of 1.0");
    assert_eq!(device["features"], json!(["old", "slow"]));
    let plan = plugin.opdock("plan plugin.json --device cpu,frozen --prefer frozen").succeeds();
    for words in ["frozen pair", "no tanh in the ice age", "125 ms"] {
        assert!(plan.stdout.contains(words), "no {words:?} in {}", plan.stdout);
    }
}

#[test]
fn the_frozen_plugin_passes_the_kit() {
    let line = "check --device frozen --op mul_mat,relu,frozen.blend --sample 400";
    let checked = Plugin::new().opdock(line).json();
    assert!(checked["passed"].as_u64() > Some(20) && checked["failed"] == 0, "{checked}");
}

#[test]
fn the_frozen_plugin_computes_through_every_function() {
    let plugin = Plugin::new();
    let values = |result: Value| -> Vec<f64> {
        let outputs = result["outputs"].as_array().unwrap().iter();
        let values = outputs.flat_map(|output| output["first_values"].as_array().unwrap());
        values.map(|value| value.as_f64().unwrap()).collect()
    };
    let alone = plugin.opdock("exec plugin.json --json --device cpu").succeeds();
    let (wanted, mut log) = (values(alone.json()), alone.stderr);
    for flags in ["", "--option frozen.import=off", "--profile", "--isolate frozen"] {
        let line = format!("exec plugin.json --json --device cpu,frozen --prefer frozen {flags}");
        let outcome = plugin.opdock(&line).succeeds();
        let found = values(outcome.json());
        let is_near = found.iter().zip(&wanted).all(|(a, b)| (a - b).abs() < 1e-5);
        assert!(is_near && found.len() == wanted.len(), "{flags}: {found:?}, not {wanted:?}");
        log += &outcome.stderr;
    }
    let called = log.split("called <").skip(1).map(|rest| rest.split('>').next().unwrap());
    let called = BTreeSet::from_iter(called);
    assert_eq!(called.len(), text("plugin.c").matches("    CALLED();").count(), "{called:?}");
}
