//! Llama, and those that differ from it only in settings: Mistral, SmolLM2 and Qwen2.

use opdock::Value;
use opdock::ops::RopePairs;

use super::Architecture;
use crate::config::{Activation, Config, Keys, Pattern, Window};
use crate::error::Result;
use crate::net::Net;
use crate::weights::Layout;

pub(super) const LLAMA: Architecture = Architecture {
    name: "llama",
    model_types: &["llama", "mistral", "ministral"],
    class: "LlamaForCausalLM",
    activation: Activation::SILU,
    defaults: &[],
    gguf_pairs: RopePairs::Adjacent,
    layout: Layout::LLAMA,
    configure,
    build,
};

/// Its queries, keys and values have biases, which `Net::linear` adds wherever it finds one.
pub(super) const QWEN2: Architecture = Architecture {
    name: "qwen2",
    model_types: &["qwen2"],
    class: "Qwen2ForCausalLM",
    gguf_pairs: RopePairs::Halves,
    configure: qwen_window,
    ..LLAMA
};

/// Mistral slides whenever it has a window, and Llama never does.
fn configure(keys: &Keys, config: &mut Config) -> Result<()> {
    if keys.get::<String>("", &["model_type"])?.is_some_and(|name| name != "llama") {
        config.window = Window::read(keys, config.rope.clone(), Pattern::From(0))?;
    }
    Ok(())
}

/// Qwen has a window, and says whether to use it, and from which layer on.
fn qwen_window(keys: &Keys, config: &mut Config) -> Result<()> {
    if keys.get("", &["use_sliding_window"])? == Some(true) {
        let first = keys.get("", &["max_window_layers"])?.unwrap_or(28);
        config.window = Window::read(keys, config.rope.clone(), Pattern::From(first))?;
    }
    Ok(())
}

fn build(net: &mut Net) -> Result<Value> {
    build_with(net, "ffn_norm")
}

/// Llama's graph, with this gain before each feed-forward.
pub(super) fn build_with(net: &mut Net, ffn_norm: &'static str) -> Result<Value> {
    let mut x = net.embed()?;
    while net.next_layer() {
        let h = net.rms_normalise("attn_norm", x)?;
        let [q, k, v] = net.project_heads(h, 1)?;
        let (q, k) = (net.rotate("rope_q", q)?, net.rotate("rope_k", k)?);
        let h = net.attend(q, k, v)?;
        x = net.add_attention(x, h)?;

        let h = net.rms_normalise(ffn_norm, x)?;
        let h = net.gated_feed_forward(h)?;
        x = net.graph.named("ffn_residual").add(h, x)?;
    }
    net.rms_normalise("output_norm", x)
}
