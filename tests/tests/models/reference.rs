//! The default model gives transformers' tokens and logits, on each backend and split between two.

use std::path::Path;

use opdock::{Policy, Registry};
use opdock_models::{Checkpoint, Context, ContextOptions, Model};
use opdock_tests::{default_model, has_vulkan, opdock};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{assert_no_warning, smollm2_gguf};

/// How far a logit may be from transformers', for the f16 GGUF file and for the bf16 original.
const F16_TOLERANCE: f32 = 0.05;
const BF16_TOLERANCE: f32 = 0.15;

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
    let mut file: Value = include_str!("../../reference/smollm2-135m.json").parse().unwrap();
    serde_json::from_value(file["cases"].take()).unwrap()
}

/// With validation on, any message of Vulkan's validation layers is an error.
fn context(model: &Path, policy: &Policy) -> Context {
    let registry = Registry::builder().option("vulkan.validation", "on").build().unwrap();
    let model = Model::new(Checkpoint::open(model).unwrap()).unwrap();
    let options = ContextOptions::default().with_length(128);
    model.context(registry.workspace(policy).unwrap(), options).unwrap()
}

/// Follows transformers' greedy path. Each of its tokens must be our best too, unless transformers
/// itself came closer than the tolerance to another choice, and so do we.
fn check(context: &mut Context, case: &Case, tolerance: f32) {
    // All cases start with one system message, so the later ones also test a reused cache.
    let kept = context.keep_prefix(0, &case.prompt_ids).unwrap();
    let mut fed = &case.prompt_ids[kept..];
    for (step, token) in case.greedy_ids.iter().enumerate() {
        let logits = context.feed(0, fed).unwrap();
        assert!(logits.iter().all(|logit| logit.is_finite()), "{}: step {step}", case.prompt);
        for (&id, expected) in case.top_ids.iter().zip(&case.top_logits).filter(|_| step == 0) {
            let found = logits[id];
            assert!(
                (found - expected).abs() < tolerance,
                "{}: token {id} has {found}, not {expected}",
                case.prompt
            );
        }
        let behind = logits.iter().copied().fold(f32::MIN, f32::max) - logits[*token as usize];
        let is_close_call = case.smallest_margin.max(behind) < tolerance;
        assert!(behind == 0.0 || is_close_call, "{}: step {step} is {behind} behind", case.prompt);
        fed = std::slice::from_ref(token);
    }
}

/// Every case from the GGUF file, and the first `originals` from the safetensors. Gives the devices
/// that had weights.
fn check_both_formats(folder: &Path, policy: &Policy, originals: usize) -> Vec<String> {
    let mut converted = context(smollm2_gguf::converted(folder), policy);
    cases().iter().for_each(|case| check(&mut converted, case, F16_TOLERANCE));
    let mut original = context(folder, policy);
    cases().iter().take(originals).for_each(|case| check(&mut original, case, BF16_TOLERANCE));
    let used = converted.placement().memory().iter().filter(|used| used.weights > 0);
    used.map(|used| used.device.clone()).collect()
}

fn only(devices: &[&str]) -> Policy {
    Policy::default().with_devices(devices)
}

#[test]
fn on_the_cpu() {
    if let Some(folder) = default_model() {
        assert_eq!(check_both_formats(folder, &only(&["cpu"]), usize::MAX), ["cpu:0"]);
    }
}

// A software driver takes many seconds over each case, so the original gets only one.
#[test]
fn on_vulkan() {
    if let Some(folder) = default_model().filter(|_| has_vulkan()) {
        assert_eq!(check_both_formats(folder, &only(&["vulkan"]), 1), ["vulkan:0"]);
    }
}

#[test]
fn split_between_vulkan_and_the_cpu() {
    if let Some(folder) = default_model().filter(|_| has_vulkan()) {
        let policy = only(&["cpu", "vulkan"])
            .with_preferred("vulkan")
            .with_memory_limit("vulkan:0", 100 << 20);
        assert_eq!(check_both_formats(folder, &policy, 1), ["vulkan:0", "cpu:0"]);
    }
}

#[test]
fn run_gives_the_prompts_ids_and_the_greedy_text_from_either_format() {
    let Some(folder) = default_model() else { return };
    for (model, tolerance) in
        [(smollm2_gguf::converted(folder), F16_TOLERANCE), (folder, BF16_TOLERANCE)]
    {
        for case in cases() {
            let line = format!("run --temp 0 --device cpu -n {}", case.greedy_ids.len());
            let reply = opdock(&line).flag("-m", model).arg(&case.prompt).json();
            assert_eq!(reply["prompt_ids"], json!(case.prompt_ids));
            if case.smallest_margin > tolerance {
                assert_eq!(
                    [&reply["generated_ids"], &reply["text"]],
                    [&json!(case.greedy_ids), &json!(case.greedy_text)]
                );
            }
        }
    }
}

#[test]
fn the_readme_command_streams_the_answer_and_reports_on_it() {
    if default_model().is_some() {
        let outcome = opdock("run").arg("What is the capital of France?").succeeds();
        assert_eq!(outcome.stdout, "The capital of France is Paris.\n");
        assert!(
            outcome.stderr.contains(":0 runs") && outcome.stderr.contains("tokens/s"),
            "{}",
            outcome.stderr
        );
        assert_no_warning(&outcome.stderr);
    }
}
