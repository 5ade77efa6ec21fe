//! Each architecture gives transformers' logits, from safetensors and from GGUF.
//! `reference/make_architectures.py` made the models.

use opdock_tests::{has_vulkan, repository_path};

use crate::{CPU, VULKAN, assert_close, logits};

const MODELS: [&str; 9] =
    ["llama3", "mistral", "qwen2", "qwen3", "qwen3moe", "qwen35", "gemma3", "gpt-oss", "gpt2"];

fn match_transformers(device: &str) {
    for name in MODELS {
        let folder = repository_path("tests/reference/architectures").join(name);
        let reference: serde_json::Value =
            serde_json::from_slice(&std::fs::read(folder.join("logits.json")).unwrap()).unwrap();
        let tokens: Vec<u32> = serde_json::from_value(reference["tokens"].clone()).unwrap();
        let expected: Vec<Vec<f32>> = serde_json::from_value(reference["logits"].clone()).unwrap();
        // The safetensors are bf16, whose products may round their other side; the GGUF is f32.
        // A GGUF file cannot say that a Llama has a window.
        let gguf = (name != "mistral").then(|| (folder.join("model.gguf"), 1e-3));
        for (model, share) in gguf.into_iter().chain([(folder, 0.1)]) {
            // Eleven tokens are a padded step in the middle of the text.
            for batch in [1, 11] {
                let found =
                    logits(&model, &tokens, &format!("{device} --kv-type f32,f32 --batch {batch}"));
                assert_close(
                    &found,
                    &expected,
                    share,
                    &format!("{} in batches of {batch}", model.display()),
                );
            }
        }
    }
}

#[test]
fn on_the_cpu() {
    match_transformers(CPU);
}

#[test]
fn on_vulkan() {
    if has_vulkan() {
        match_transformers(VULKAN);
    }
}
