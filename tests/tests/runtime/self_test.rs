//! A device that computes garbage loses a tier or its place, before any plan relies on it.

use std::hash::{DefaultHasher, Hasher};
use std::path::Path;

use opdock::{Constant, Policy, Registry, SelfTest};
use opdock_tests::plugin_path;
use serde_json::{Value as Json, json};

use crate::support::{array, assert_close, assert_error, builder, device_of, layers, logs, on};

fn registry(device: Json, cache: Option<&Path>) -> Registry {
    builder()
        .self_test(true)
        .cache_dir(cache.map(Path::to_owned))
        .plugin(plugin_path("opdock-mock"))
        .option("mock.devices", json!([device]).to_string())
        .build()
        .unwrap()
}

/// Runs a product with the mock preferred, checks it, and gives the device that took it.
fn multiply(registry: &Registry) -> String {
    let (graph, x, y) = layers(&[Constant::from(array(1, &[16, 16]))], 3);
    let run = |policy: &Policy| {
        let plan = registry.workspace(policy).unwrap().plan(&graph, [y]).unwrap();
        let [result] = plan.compile().unwrap().run([(x, &array(2, &[3, 16]))]).unwrap();
        (result, device_of(&plan, "layer0").to_owned())
    };
    let (actual, device) = run(&on("cpu,mock").with_preferred("mock"));
    assert_close(&actual, &run(&on("cpu")).0, 1e-5, "the product");
    device
}

fn verdict(registry: &Registry) -> Option<SelfTest> {
    registry.device("mock").unwrap().self_test()
}

#[test]
fn a_sound_device_is_tested_on_first_use_and_keeps_its_work() {
    let registry = registry(json!({}), None);
    assert_eq!(verdict(&registry), None);
    assert_eq!(multiply(&registry), "mock:0");
    let verdict = verdict(&registry).unwrap();
    assert!(verdict.fault.is_none() && verdict.kernels > 0, "{verdict}");
}

#[test]
fn only_the_tier_that_is_wrong_is_dropped() {
    for tier in ["wide", "fast"] {
        let device =
            json!({"features": ["wide", "fast"], "wrong_op": "mul_mat", "wrong_with": tier});
        let registry = registry(device, None);
        let lines = logs(|| assert_eq!(multiply(&registry), "mock:0"));
        assert_eq!(verdict(&registry).unwrap().tiers_off, [tier]);
        let warning = format!("passed only without {tier}");
        assert!(lines.iter().any(|line| line.contains(&warning)), "{lines:?}");
    }
}

#[test]
fn a_device_that_is_wrong_in_every_tier_is_not_used() {
    let registry = registry(json!({"features": ["fast"], "wrong_op": "mul_mat"}), None);
    assert_eq!(multiply(&registry), "cpu:0");
    assert!(!verdict(&registry).unwrap().is_usable());
    let (graph, _, y) = layers(&[Constant::from(array(1, &[16, 16]))], 3);
    assert_error(registry.workspace(&on("mock")).unwrap().plan(&graph, [y]), &["self-test"]);
}

#[test]
fn a_test_that_ran_out_of_time_goes_on_at_the_next_use() {
    let cache = tempfile::tempdir().unwrap();
    let after_use = || {
        let registry = registry(json!({}), Some(cache.path()));
        multiply(&registry);
        verdict(&registry).unwrap()
    };
    let whole = after_use();
    let file = cache
        .path()
        .join("mock")
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .find(|path| path.to_string_lossy().contains("self-test-"))
        .unwrap();
    let text = std::fs::read_to_string(&file).unwrap();
    assert!(text.contains(r#""cut_off": 0"#), "{text}");
    // The first line holds a hash of the others.
    let rest = text.split_once('\n').unwrap().1.replace(r#""cut_off": 0"#, r#""cut_off": 3"#);
    let mut sum = DefaultHasher::new();
    sum.write(rest.as_bytes());
    std::fs::write(&file, format!("{{ \"sum\": \"{:016x}\",\n{rest}", sum.finish())).unwrap();

    let resumed = after_use();
    assert_eq!((resumed.kernels, resumed.cut_off), (whole.kernels, 0));
}

#[test]
fn a_verdict_is_remembered_until_the_driver_changes() {
    let cache = tempfile::tempdir().unwrap();
    let with =
        |driver| registry(json!({"wrong_op": "mul_mat", "driver": driver}), Some(cache.path()));
    assert_eq!(multiply(&with("1.0")), "cpu:0");
    assert!(verdict(&with("1.0")).unwrap().fault.unwrap().contains("product"));
    assert_eq!(verdict(&with("1.1")), None);
}
