//! Llama, and those that differ from it only in settings: Mistral, SmolLM2 and Qwen2.

use opdock::ops::RopePairs;
use opdock::{Graph, Value};

use super::Architecture;
use crate::config::{Config, Keys, Window};
use crate::error::Result;
use crate::net::{Glu, Net};
use crate::weights::Layout;

pub(super) const LLAMA: Architecture = Architecture {
    name: "llama",
    model_types: &["llama", "mistral"],
    activations: &["silu", "swish"],
    defaults: &[],
    gguf_pairs: RopePairs::Adjacent,
    layout: Layout::LLAMA,
    configure,
    build,
};

/// Its queries, keys and values have biases, which `Net::linear` adds wherever it finds one.
pub(super) const QWEN2: Architecture =
    Architecture { name: "qwen2", model_types: &["qwen2"], gguf_pairs: RopePairs::Halves, ..LLAMA };

fn configure(keys: &Keys, config: &mut Config) -> Result<()> {
    // Mistral slides whenever it has a window; Qwen has one, and says whether to use it.
    let is_mistral = keys.get::<String>("", &["model_type"])?.is_some_and(|name| name == "mistral");
    if keys.get("", &["use_sliding_window"])?.unwrap_or(is_mistral) {
        if !is_mistral && keys.get::<Vec<String>>("", &["layer_types"])?.is_none() {
            return Err(keys
                .settings
                .error("use_sliding_window needs layer_types, to say which layers slide"));
        }
        config.window = Window::read(keys, config.rope.clone(), None)?;
    }
    Ok(())
}

fn build(net: &mut Net) -> Result<Value> {
    build_with(net, "ffn_norm", Graph::swiglu)
}

/// Llama's graph, with this gain before each feed-forward and this GLU inside it.
pub(super) fn build_with(net: &mut Net, ffn_norm: &'static str, glu: Glu) -> Result<Value> {
    let mut x = net.embed()?;
    while net.next_layer() {
        let h = net.rms_normalise("attn_norm", x)?;
        let [q, k, v] = net.project_heads(h)?;
        let (q, k) = (net.rotate("rope_q", q)?, net.rotate("rope_k", k)?);
        let h = net.attend(q, k, v)?;
        x = net.add_attention(x, h)?;

        let h = net.rms_normalise(ffn_norm, x)?;
        let h = net.gated_feed_forward(h, glu)?;
        x = net.graph.named("ffn_residual").add(h, x)?;
    }
    let x = net.rms_normalise("output_norm", x)?;
    net.logits(x)
}
