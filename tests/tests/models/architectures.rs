//! Each architecture gives transformers' logits, from safetensors and from GGUF.
//! `reference/make_architectures.py` made the models.

use std::path::{Path, PathBuf};

use opdock_tests::gguf::{Gguf, Tensor};
use opdock_tests::{CPU_IN_F32, has_vulkan};

use crate::{
    CPU, VULKAN, assert_close, backends, logits, seeded_folder, seeded_gguf, seeded_tokens,
};

const MODELS: [&str; 10] = [
    "llama3",
    "mistral",
    "qwen2",
    "qwen3",
    "qwen3moe",
    "qwen35",
    "qwen35moe",
    "gemma3",
    "gpt-oss",
    "gpt2",
];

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
    MODELS.map(seeded_folder)
}

/// Mistral has none: a GGUF file cannot say that a Llama has a window.
fn folders_with_gguf() -> impl Iterator<Item = PathBuf> {
    folders().into_iter().filter(|folder| !folder.ends_with("mistral"))
}

#[test]
fn the_shared_experts_gate_may_be_a_matrix_of_one_row() {
    let (model, folder) = (seeded_gguf("qwen35moe"), tempfile::tempdir().unwrap());
    let mut file = Gguf::read(&model);
    let gates = file.tensors.iter_mut().filter(|(name, _)| name.contains("ffn_gate_inp_shexp"));
    assert!(gates.map(|(_, gate)| gate.shape.insert(0, 1)).count() > 0);
    let tokens = seeded_tokens(1, 5);
    assert_eq!(
        logits(&file.write(&folder, "row.gguf"), &tokens, CPU),
        logits(&model, &tokens, CPU)
    );
}

#[test]
fn from_safetensors_on_the_cpu() {
    for folder in folders() {
        check(&folder, "model.safetensors", &format!("{CPU_IN_F32} {PROMPT_THEN_TOKEN}"));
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

#[test]
fn from_safetensors_on_vulkan() {
    for folder in folders().into_iter().take_while(|_| has_vulkan()) {
        check(&folder, "model.safetensors", &format!("{VULKAN} {PROMPT_THEN_TOKEN}"));
    }
}

/// Puts the rows of `parts` into one tensor, `whole`, expert by expert if they are experts'.
fn join(model: &mut Gguf, layer: usize, whole: &str, parts: &[&str]) {
    let name = |part| format!("blk.{layer}.{part}.weight");
    let parts: Vec<_> =
        parts.iter().map(|&part| model.tensors.remove(&name(part)).unwrap()).collect();
    let mut shape = parts[0].shape.clone();
    let axis = shape.len() - 2;
    shape[axis] = parts.iter().map(|part| part.shape[axis]).sum();
    let experts: usize = shape[..axis].iter().product();
    let rows_of = |expert| {
        parts.iter().flat_map(move |part| part.bytes.chunks(part.bytes.len() / experts).nth(expert))
    };
    let bytes = (0..experts).flat_map(rows_of).flatten().copied().collect();
    model.tensors.insert(name(whole), Tensor { code: parts[0].code, shape, bytes });
}

#[test]
fn matrices_that_a_converter_joined_give_the_same_logits() {
    let (apart, folder) = (seeded_gguf("qwen35moe"), tempfile::tempdir().unwrap());
    let mut model = Gguf::read(&apart);
    join(&mut model, 0, "attn_qkv_gate", &["attn_qkv", "attn_gate"]);
    join(&mut model, 0, "ssm_beta_alpha", &["ssm_beta", "ssm_alpha"]);
    join(&mut model, 1, "attn_qkv", &["attn_q", "attn_k", "attn_v"]);
    join(&mut model, 1, "ffn_gate_up_exps", &["ffn_gate_exps", "ffn_up_exps"]);
    let joined = model.write(&folder, "joined.gguf");
    for device in backends() {
        let flags = format!("{device} {PROMPT_THEN_TOKEN} --kv-type f32,f32");
        let [found, expected] =
            [&joined, &apart].map(|file| logits(file, &seeded_tokens(1, 12), &flags));
        assert_close(&found, &expected, 1e-3, device);
    }
}
