//! Each architecture gives transformers' logits, from safetensors and from GGUF.
//! `reference/make_architectures.py` made the models.

use std::path::{Path, PathBuf};

use opdock_tests::{has_vulkan, repository_path};

use crate::{CPU, VULKAN, assert_close, logits};

const MODELS: [&str; 9] =
    ["llama3", "mistral", "qwen2", "qwen3", "qwen3moe", "qwen35", "gemma3", "gpt-oss", "gpt2"];

/// Checks the logits of a model's first twelve tokens, to within a thousandth of their spread.
fn check(folder: &Path, file: &str, flags: &str) {
    #[derive(serde::Deserialize)]
    struct Reference {
        tokens: Vec<u32>,
        logits: Vec<Vec<f32>>,
    }

    let expected: Reference =
        serde_json::from_slice(&std::fs::read(folder.join("logits.json")).unwrap()).unwrap();
    let model = folder.join(file);
    let found = logits(&model, &expected.tokens[..12], &format!("{flags} --kv-type f32,f32"));
    assert_close(&found, &expected.logits[..12], 1e-3, &format!("{} {flags}", model.display()));
}

/// A padded prompt, then a single token.
const PROMPT_THEN_TOKEN: &str = "--batch 11";

fn folders() -> [PathBuf; MODELS.len()] {
    MODELS.map(|name| repository_path("tests/reference/architectures").join(name))
}

/// Mistral has none: a GGUF file cannot say that a Llama has a window.
fn folders_with_gguf() -> impl Iterator<Item = PathBuf> {
    folders().into_iter().filter(|folder| !folder.ends_with("mistral"))
}

#[test]
fn from_safetensors() {
    for folder in folders() {
        check(&folder, "model.safetensors", &format!("{CPU} {PROMPT_THEN_TOKEN}"));
    }
}

#[test]
fn from_gguf_on_the_cpu() {
    for folder in folders_with_gguf() {
        for batch in [PROMPT_THEN_TOKEN, "--batch 1"] {
            check(&folder, "model.gguf", &format!("{CPU} {batch}"));
        }
    }
}

#[test]
fn from_gguf_on_vulkan() {
    for folder in folders_with_gguf().take_while(|_| has_vulkan()) {
        check(&folder, "model.gguf", &format!("{VULKAN} {PROMPT_THEN_TOKEN}"));
    }
}
