//! GPT-2: learned positions, layer norms, and one product for queries, keys and values.

use opdock::Value;
use opdock::ops::RopePairs;

use super::Architecture;
use crate::config::{Activation, Config, Keys};
use crate::error::Result;
use crate::files::StoredTensor;
use crate::net::Net;
use crate::weights::{Converted, Layout, Name};

pub(super) const GPT2: Architecture = Architecture {
    name: "gpt2",
    model_types: &["gpt2"],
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
        convert,
    },
    configure,
    build,
};

/// The layers' matrices are `[inputs, outputs]`.
fn convert(name: Name, tensor: &StoredTensor) -> Option<Result<Converted>> {
    (name.layer.is_some() && tensor.shape.len() == 2)
        .then(|| Converted::copied(tensor).map(Converted::transposed))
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
