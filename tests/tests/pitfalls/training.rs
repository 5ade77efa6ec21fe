//! Loss curves, against those that `reference/make_losses.py` had from PyTorch.

use opdock_tests::{opdock, repository_path};
use serde_json::{Value, json};

use crate::backends;

#[test]
fn each_backend_follows_pytorchs_losses() {
    let reference: Value = include_str!("../../reference/losses.json").parse().unwrap();
    let folder = tempfile::tempdir().unwrap();
    let data = folder.path().join("data.jsonl");
    std::fs::write(&data, json!({ "tokens": reference["tokens"] }).to_string()).unwrap();
    let curves = reference["losses"].as_object().unwrap();
    // A software driver takes seconds to compile a step, so it gets one model.
    let runs = backends().flat_map(|device| {
        curves.iter().take(if device == "cpu" { usize::MAX } else { 1 }).map(move |x| (device, x))
    });
    for (device, (model, expected)) in runs {
        let expected = expected.as_array().unwrap();
        let method = "--lora-rank 0 --batch 1 --seq 16 --warmup 0 --decay none --precision f32";
        let (steps, lr) = (expected.len(), &reference["lr"]);
        let lines = opdock(&format!("train --json --overwrite --no-self-test {method}"))
            .flag("--device", device)
            .flag("--steps", steps.to_string())
            .flag("--lr", lr.to_string())
            .flag("-m", repository_path("tests/reference/architectures").join(model))
            .flag("--data", &data)
            .flag("-o", folder.path().join("out"))
            .succeeds()
            .stdout;
        assert_eq!(lines.lines().count(), steps);
        for (line, expected) in lines.lines().zip(expected) {
            let found = line.parse::<Value>().unwrap()["loss"].as_f64().unwrap();
            let is_near = (found / expected.as_f64().unwrap() - 1.0).abs() < 1e-3;
            assert!(is_near, "{model} on {device}: {found}, not {expected}");
        }
    }
}
