//! The default model gives transformers' tokens and logits, on each backend and split between two.

use std::path::Path;

use opdock_tests::{default_model, has_vulkan, opdock};
use serde::Deserialize;

use crate::{CPU, VULKAN, assert_no_warning, logits, smollm2_gguf};

const SPLIT: &str = "--device cpu,vulkan --prefer vulkan --memory-limit vulkan:0=100MiB --option vulkan.validation=on";

#[derive(Deserialize)]
struct Case {
    prompt: String,
    prompt_ids: Vec<u32>,
    top_ids: Vec<usize>,
    top_logits: Vec<f32>,
    greedy_ids: Vec<u32>,
    greedy_text: String,
    smallest_margin: f32,
}

fn cases() -> Vec<Case> {
    let mut file: serde_json::Value =
        serde_json::from_str(include_str!("../../reference/smollm2-135m.json")).unwrap();
    serde_json::from_value(file["cases"].take()).unwrap()
}

fn check(model: &Path, device: &str, tolerance: f32, cases: &[Case]) {
    for case in cases {
        let last = logits(model, &case.prompt_ids, device).pop().unwrap();
        for (&id, expected) in case.top_ids.iter().zip(&case.top_logits) {
            assert!(
                (last[id] - expected).abs() < tolerance,
                "{}: token {id} has {}, not {expected}",
                case.prompt,
                last[id]
            );
        }

        let line = format!("run --json --temp 0 -n {} {device}", case.greedy_ids.len());
        let outcome = opdock(&line).flag("-m", model).arg(&case.prompt).succeeds();
        assert_no_warning(&outcome.stderr);
        let reply = outcome.json();
        assert_eq!(reply["prompt_ids"], serde_json::json!(case.prompt_ids));
        let generated: Vec<u32> = serde_json::from_value(reply["generated_ids"].clone()).unwrap();
        match generated.iter().zip(&case.greedy_ids).position(|(found, expected)| found != expected)
        {
            None => assert_eq!(
                (&generated, reply["text"].as_str()),
                (&case.greedy_ids, Some(&*case.greedy_text))
            ),
            // The paths may part only where the two tokens are closer than the tolerance.
            Some(step) => {
                let row = logits(model, &[&case.prompt_ids, &generated[..step]].concat(), CPU)
                    .pop()
                    .unwrap();
                let margin =
                    (row[generated[step] as usize] - row[case.greedy_ids[step] as usize]).abs();
                assert!(
                    case.smallest_margin.max(margin) < tolerance,
                    "{}: {}",
                    case.prompt,
                    reply["text"]
                );
            }
        }
    }
}

/// Every case from the f16 GGUF file, and the first `originals` from the bf16 safetensors.
fn check_both_formats(device: &str, originals: usize) {
    let (Some(folder), cases) = (default_model(), cases()) else { return };
    check(smollm2_gguf::converted(folder), device, 0.05, &cases);
    check(folder, device, 0.15, &cases[..originals.min(cases.len())]);
}

#[test]
fn on_the_cpu() {
    check_both_formats(CPU, usize::MAX);
}

// A software driver takes many seconds over each case.
#[test]
fn on_vulkan() {
    if has_vulkan() {
        check_both_formats(VULKAN, 1);
    }
}

#[test]
fn split_between_vulkan_and_the_cpu() {
    let Some(folder) = default_model().filter(|_| has_vulkan()) else { return };
    let plan = opdock(&format!("plan {SPLIT}")).flag("-m", folder).json();
    let products = plan["nodes"].as_array().unwrap().iter().filter(|node| node["op"] == "mul_mat");
    for device in ["cpu:0", "vulkan:0"] {
        assert!(products.clone().any(|node| node["device"] == device), "no product on {device}");
    }
    assert!(plan["memory"]["vulkan:0"].as_u64().unwrap() <= 100 << 20);
    check_both_formats(SPLIT, 1);
}

#[test]
fn the_readme_command_streams_the_answer_and_reports_on_it() {
    if default_model().is_some() {
        let outcome = opdock("run").arg("What is the capital of France?").succeeds();
        assert_eq!(outcome.stdout, "The capital of France is Paris.\n");
        assert!(
            outcome.stderr.contains(":0") && outcome.stderr.contains("tokens/s"),
            "{}",
            outcome.stderr
        );
    }
}
