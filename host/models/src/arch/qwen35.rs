//! Qwen3.5's text model: gated delta nets, with gated attention in every fourth layer.

use opdock::Value;

use super::Architecture;
use super::llama::QWEN2;
use crate::config::{Config, DeltaNet, Keys};
use crate::error::Result;
use crate::net::Net;
use crate::weights::{Form, Layout, Name};

pub(super) const QWEN35: Architecture = Architecture {
    name: "qwen35",
    model_types: &["qwen3_5_text", "qwen3_5"],
    class: "Qwen3_5ForCausalLM",
    defaults: &[("head_dim", 256.0), ("partial_rotary_factor", 0.25)],
    layout: Layout {
        renames: &[
            ("attn_qkv", "linear_attn.in_proj_qkv"),
            ("attn_gate", "linear_attn.in_proj_z"),
            ("ssm_alpha", "linear_attn.in_proj_a"),
            ("ssm_beta", "linear_attn.in_proj_b"),
            ("ssm_conv1d", "linear_attn.conv1d"),
            ("ssm_a", "linear_attn.A_log"),
            ("ssm_dt.bias", "linear_attn.dt_bias"),
            ("ssm_norm", "linear_attn.norm"),
            ("ssm_out", "linear_attn.out_proj"),
        ],
        form,
        ..Layout::LLAMA
    },
    configure,
    build,
    ..QWEN2
};

/// It has experts, and one more that every token visits.
pub(super) const QWEN35_MOE: Architecture = Architecture {
    name: "qwen35moe",
    model_types: &["qwen3_5_moe_text", "qwen3_5_moe"],
    class: "Qwen3_5MoeForCausalLM",
    ..QWEN35
};

fn form(name: Name) -> Form {
    match name.part {
        "ssm_a" => Form::Logarithm,
        "ssm_conv1d" => Form::ExtraAxis(1),
        "ffn_gate_inp_shexp" => Form::ExtraAxis(0),
        "ssm_norm" => Form::Same,
        _ => super::gemma3::gains_from_zero(name),
    }
}

fn configure(keys: &Keys, config: &mut Config) -> Result<()> {
    // GGUF counts the layers that only draft further tokens.
    let drafting = keys.get("nextn_predict_layers", &[])?.unwrap_or(0);
    config.layers = config.layers.saturating_sub(drafting).max(1);
    config.delta_net = Some(DeltaNet::read(keys)?);
    Ok(())
}

fn build(net: &mut Net) -> Result<Value> {
    let mut x = net.embed()?;
    while net.next_layer() {
        let h = net.rms_normalise("attn_norm", x)?;
        let h = match net.delta_net_sizes() {
            Some(sizes) => net.delta_net(h, sizes).and_then(|h| net.project_back("ssm_out", h))?,
            None => gated_attention(net, h)?,
        };
        x = net.add_attention(x, h)?;

        let h = net.rms_normalise("post_attention_norm", x)?;
        let h = net.gated_feed_forward(h)?;
        x = net.graph.named("ffn_residual").add(h, x)?;
    }
    net.rms_normalise("output_norm", x)
}

/// Each query head comes with a gate, which scales that head's result.
fn gated_attention(net: &mut Net, x: Value) -> Result<Value> {
    let Config { heads, head_size, .. } = *net.config;
    let [q_and_gate, k, v] = net.project_heads(x, 2)?;
    let q_and_gate = net.graph.reshape(q_and_gate, vec![-1, heads as i64, 2 * head_size as i64])?;
    let q = net.graph.slice(q_and_gate, 2, 0, head_size as i64)?;
    let q = net.rms_normalise("attn_q_norm", q).and_then(|q| net.rotate("rope_q", q))?;
    let k = net.rms_normalise("attn_k_norm", k).and_then(|k| net.rotate("rope_k", k))?;
    let attended = net.attend_heads(q, k, v)?;

    let gate = net.graph.slice(q_and_gate, 2, head_size as i64, 2 * head_size as i64)?;
    let gate = net.graph.named("attn_gate").sigmoid(gate)?;
    let gated = net.graph.named("attn_gated").mul(attended, gate)?;
    net.project_back("attn_output", gated)
}
