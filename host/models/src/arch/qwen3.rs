//! Qwen3: Llama with each query and key head normalised. Qwen3-MoE has experts in its feed-forward.

use opdock::Value;

use super::Architecture;
use super::llama::QWEN2;
use crate::config::{Config, Keys, Pattern, Window};
use crate::error::Result;
use crate::net::Net;

pub(super) const QWEN3: Architecture = Architecture {
    name: "qwen3",
    model_types: &["qwen3"],
    class: "Qwen3ForCausalLM",
    defaults: &[("head_dim", 128.0)],
    build,
    ..QWEN2
};

pub(super) const QWEN3_MOE: Architecture = Architecture {
    name: "qwen3moe",
    model_types: &["qwen3_moe"],
    class: "Qwen3MoeForCausalLM",
    defaults: &[("norm_topk_prob", 0.0)],
    configure: slide_everywhere,
    build,
    ..QWEN2
};

/// Where Qwen3-MoE uses its window, every layer does.
fn slide_everywhere(keys: &Keys, config: &mut Config) -> Result<()> {
    if keys.get("", &["use_sliding_window"])? == Some(true) {
        config.window = Window::read(keys, config.rope.clone(), Pattern::From(0))?;
    }
    Ok(())
}

fn build(net: &mut Net) -> Result<Value> {
    let mut x = net.embed()?;
    while net.next_layer() {
        let h = net.rms_normalise("attn_norm", x)?;
        let [q, k, v] = net.project_heads(h, 1)?;
        let q = net.rms_normalise("attn_q_norm", q).and_then(|q| net.rotate("rope_q", q))?;
        let k = net.rms_normalise("attn_k_norm", k).and_then(|k| net.rotate("rope_k", k))?;
        let h = net.attend(q, k, v)?;
        x = net.add_attention(x, h)?;

        let h = net.rms_normalise("ffn_norm", x)?;
        let h = net.gated_feed_forward(h)?;
        x = net.graph.named("ffn_residual").add(h, x)?;
    }
    net.rms_normalise("output_norm", x)
}
