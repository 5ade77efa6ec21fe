//! Gemma 3's text model: a norm on both sides of each block, and a window in five layers of six.

use opdock::Value;
use opdock::ops::RopePairs;

use super::Architecture;
use crate::config::{Activation, Config, Keys, Pattern, Rope, Window};
use crate::error::Result;
use crate::net::Net;
use crate::weights::{Form, Layout, Name};

pub(super) const GEMMA3: Architecture = Architecture {
    name: "gemma3",
    model_types: &["gemma3_text", "gemma3"],
    class: "Gemma3ForCausalLM",
    activation: Activation::GELU,
    defaults: &[
        ("hidden_size", 2304.0),
        ("num_hidden_layers", 26.0),
        ("sliding_window", 4096.0),
        ("num_attention_heads", 8.0),
        ("num_key_value_heads", 4.0),
        ("head_dim", 256.0),
        ("query_pre_attn_scalar", 256.0),
        ("max_position_embeddings", 131_072.0),
        ("rope_theta", 1e6),
    ],
    gguf_pairs: RopePairs::Halves,
    layout: Layout {
        renames: &[
            ("ffn_norm", "pre_feedforward_layernorm"),
            ("post_ffw_norm", "post_feedforward_layernorm"),
        ],
        form: gains_from_zero,
        ..Layout::LLAMA
    },
    configure,
    build,
};

/// A norm's stored gain is what is added to 1.
pub(super) fn gains_from_zero(name: Name) -> Form {
    if name.part.ends_with("norm") { Form::FromZero } else { Form::Same }
}

fn configure(keys: &Keys, config: &mut Config) -> Result<()> {
    /// GGUF does not record the attention's scale, which is unusual only in the model of this depth.
    const LAYERS_OF_27B: usize = 62;

    let usual =
        if config.layers == LAYERS_OF_27B { config.width / config.heads } else { config.head_size };
    let scalar = keys.get("", &["query_pre_attn_scalar"])?.unwrap_or(usual as f32);
    if scalar <= 0.0 {
        return Err(keys.settings.error(format!("query_pre_attn_scalar is {scalar}, not above 0")));
    }
    config.attention_scale = scalar.powf(-0.5);
    let rope = if keys.is_compound("rope_parameters/sliding_attention") {
        let Config { head_size, trained_context, .. } = *config;
        Rope::read(keys, "sliding_attention", head_size, trained_context, config.rope.pairs)?
    } else {
        let base = keys.get("rope.freq_base_swa", &["rope_local_base_freq"])?;
        config.rope.plain(base.unwrap_or(10_000.0))
    };
    config.window = Window::read(keys, rope, Pattern::AllButEvery(6))?;
    Ok(())
}

fn build(net: &mut Net) -> Result<Value> {
    let x = net.embed()?;
    let mut x = net.graph.scale(x, (net.config.width as f32).sqrt())?;
    while net.next_layer() {
        let h = net.rms_normalise("attn_norm", x)?;
        let [q, k, v] = net.project_heads(h, 1)?;
        let q = net.rms_normalise("attn_q_norm", q).and_then(|q| net.rotate("rope_q", q))?;
        let k = net.rms_normalise("attn_k_norm", k).and_then(|k| net.rotate("rope_k", k))?;
        let h = net.attend(q, k, v)?;
        let h = net.rms_normalise("post_attention_norm", h)?;
        x = net.add_attention(x, h)?;

        let h = net.rms_normalise("ffn_norm", x)?;
        let h = net.gated_feed_forward(h)?;
        let h = net.rms_normalise("post_ffw_norm", h)?;
        x = net.graph.named("ffn_residual").add(h, x)?;
    }
    net.rms_normalise("output_norm", x)
}
