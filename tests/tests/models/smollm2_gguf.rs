//! Converts the default model to an f16 GGUF file, as llama.cpp's converter lays it out.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use half::{bf16, f16};
use opdock_models::Checkpoint;
use opdock_tests::gguf::{Gguf, Tensor, Value};

const HEAD_SIZE: usize = 64;
const NAMES: [(&str, &str); 12] = [
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("model.layers", "blk"),
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

/// The converted file, written once in each run of the tests.
pub fn converted(folder: &Path) -> &'static Path {
    static PATH: OnceLock<PathBuf> = OnceLock::new();
    PATH.get_or_init(|| convert(folder).write(env!("CARGO_TARGET_TMPDIR"), "smollm2-135m-f16.gguf"))
}

fn convert(folder: &Path) -> Gguf {
    let read = |name| {
        serde_json::from_slice::<serde_json::Value>(&std::fs::read(folder.join(name)).unwrap())
            .unwrap()
    };
    let tokenizer = read("tokenizer.json");
    let mut tokens: Vec<_> = tokenizer["model"]["vocab"].as_object().unwrap().iter().collect();
    tokens.sort_by_key(|(_, id)| id.as_u64());
    let specials = tokenizer["added_tokens"].as_array().unwrap().len();
    let merges = tokenizer["model"]["merges"]
        .as_array()
        .unwrap()
        .iter()
        .map(|merge| merge.as_str().unwrap());
    let mut model = Gguf::default()
        .with("general.architecture", "llama")
        .with("llama.block_count", 30u32)
        .with("llama.context_length", 8192u32)
        .with("llama.embedding_length", 576u32)
        .with("llama.attention.head_count", 9u32)
        .with("llama.attention.head_count_kv", 3u32)
        .with("llama.attention.layer_norm_rms_epsilon", 1e-5f32)
        .with("llama.rope.freq_base", 100_000f32)
        .with("tokenizer.ggml.model", "gpt2")
        .with("tokenizer.ggml.pre", "smollm")
        .with(
            "tokenizer.ggml.tokens",
            Value::from_iter(tokens.iter().map(|(token, _)| token.as_str())),
        )
        .with(
            "tokenizer.ggml.token_type",
            Value::from_iter((0..tokens.len()).map(|id| if id < specials { 3 } else { 1 })),
        )
        .with("tokenizer.ggml.merges", Value::from_iter(merges))
        .with("tokenizer.ggml.eos_token_id", 2u32)
        .with(
            "tokenizer.chat_template",
            read("tokenizer_config.json")["chat_template"].as_str().unwrap(),
        );

    for (name, stored) in Checkpoint::open(folder).unwrap().tensors() {
        let values: Vec<f32> =
            bytemuck::cast_slice::<_, bf16>(stored.bytes()).iter().map(|x| x.to_f32()).collect();
        let tensor = match stored.shape[..] {
            [rows, width] => {
                // GGUF's rope turns adjacent values, and transformers' a head's two halves.
                let rotated = name.contains("q_proj") || name.contains("k_proj");
                let halves = |row| {
                    row / HEAD_SIZE * HEAD_SIZE + row % 2 * HEAD_SIZE / 2 + row % HEAD_SIZE / 2
                };
                let mut bytes = Vec::with_capacity(2 * values.len());
                for row in (0..rows).map(|row| if rotated { halves(row) } else { row }) {
                    bytes.extend(
                        values[row * width..][..width]
                            .iter()
                            .flat_map(|&x| f16::from_f32(x).to_le_bytes()),
                    );
                }
                Tensor { code: 1, shape: stored.shape.clone(), bytes }
            }
            _ => Tensor::f32(&stored.shape, &values),
        };
        model.tensors.insert(
            NAMES.iter().fold(name.clone(), |name, (from, to)| name.replace(from, to)),
            tensor,
        );
    }
    model
}
