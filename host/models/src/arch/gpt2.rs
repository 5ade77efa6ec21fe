//! GPT-2: learned positions, layer norms, and one product for queries, keys and values.

use opdock::Value;
use opdock::ops::RopePairs;

use super::Architecture;
use crate::config::{Activation, Config, Keys};
use crate::error::Result;
use crate::net::Net;
use crate::weights::{Form, Layout, Name};

pub(super) const GPT2: Architecture = Architecture {
    name: "gpt2",
    model_types: &["gpt2"],
    class: "GPT2LMHeadModel",
    activation: Activation::GELU,
    defaults: &[("layer_norm_epsilon", 1e-5), ("n_positions", 1024.0)],
    gguf_pairs: RopePairs::Halves,
    layout: Layout {
        layers: "h",
        renames: &[
            ("token_embd", "wte"),
            ("position_embd", "wpe"),
            ("output_norm", "ln_f"),
            ("attn_norm", "ln_1"),
            ("attn_qkv", "attn.c_attn"),
            ("attn_output", "attn.c_proj"),
            ("ffn_norm", "ln_2"),
            ("ffn_up", "mlp.c_fc"),
            ("ffn_down", "mlp.c_proj"),
        ],
        form,
    },
    configure,
    build,
};

/// The layers' matrices are `[inputs, outputs]`.
fn form(name: Name) -> Form {
    let is_matrix = name.layer.is_some() && name.kind == "weight" && !name.part.ends_with("norm");
    if is_matrix { Form::Transposed { first: 0, step: 1 } } else { Form::Same }
}

fn configure(keys: &Keys, config: &mut Config) -> Result<()> {
    config.scales_by_depth = keys.get("", &["scale_attn_by_inverse_layer_idx"])? == Some(true);
    if keys.get("", &["scale_attn_weights"])? == Some(false) {
        config.attention_scale = 1.0;
    }
    Ok(())
}

fn build(net: &mut Net) -> Result<Value> {
    let (tokens, positions) = (net.embed()?, net.embed_positions()?);
    let mut x = net.graph.add(tokens, positions)?;
    while net.next_layer() {
        let h = net.normalise("attn_norm", x)?;
        let [q, k, v] = net.project_heads(h, 1)?;
        let h = net.attend(q, k, v)?;
        x = net.add_attention(x, h)?;

        let h = net.normalise("ffn_norm", x)?;
        let h = net.linear("ffn_up", h, None)?;
        let h = (net.config.activation.plain)(net.graph.named("ffn_act"), h)?;
        let h = net.linear("ffn_down", h, Some(net.config.width))?;
        x = net.graph.named("ffn_residual").add(h, x)?;
    }
    net.normalise("output_norm", x)
}
