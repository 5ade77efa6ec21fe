//! gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamped GLU.

use opdock::ops::RopePairs;
use opdock::{Graph, Op, Unary, Value};

use super::Architecture;
use crate::config::{Activation, Config, Keys, Pattern, Window};
use crate::error::Result;
use crate::net::Net;
use crate::weights::{Form, Layout, Name};

pub(super) const GPT_OSS: Architecture = Architecture {
    name: "gpt-oss",
    model_types: &["gpt_oss"],
    class: "GptOssForCausalLM",
    activation: CLAMPED,
    defaults: &[
        ("sliding_window", 128.0),
        ("head_dim", 64.0),
        ("rope_theta", 150_000.0),
        ("rms_norm_eps", 1e-5),
    ],
    gguf_pairs: RopePairs::Halves,
    layout: Layout {
        renames: &[
            ("attn_sinks.weight", "self_attn.sinks"),
            ("ffn_gate_inp", "mlp.router"),
            ("ffn_gate_exps.weight", "mlp.experts.gate_up_proj"),
            ("ffn_gate_exps.bias", "mlp.experts.gate_up_proj_bias"),
            ("ffn_up_exps.weight", "mlp.experts.gate_up_proj"),
            ("ffn_up_exps.bias", "mlp.experts.gate_up_proj_bias"),
            ("ffn_down_exps.weight", "mlp.experts.down_proj"),
            ("ffn_down_exps.bias", "mlp.experts.down_proj_bias"),
        ],
        form,
        ..Layout::LLAMA
    },
    configure,
    build,
};

const CLAMPED: Activation =
    Activation { name: "clamped", plain: Graph::gelu_quick, gated: clamped_glu };

/// The gate's outputs alternate with up's. The experts' matrices are `[inputs, outputs]`, unless
/// they are quantised.
fn form(name: Name) -> Form {
    let (first, step) = match name.part {
        "ffn_gate_exps" => (0, 2),
        "ffn_up_exps" => (1, 2),
        "ffn_down_exps" => (0, 1),
        _ => return Form::Same,
    };
    if name.kind == "bias" {
        Form::Strided { first, step }
    } else {
        Form::Transposed { first, step }
    }
}

fn configure(keys: &Keys, config: &mut Config) -> Result<()> {
    // Its config.json names silu, which transformers does not use either.
    config.activation = CLAMPED;
    config.window = Window::read(keys, config.rope.clone(), Pattern::AllButEvery(2))?;
    Ok(())
}

/// gelu_quick(gate)·(up + 1), each of them clamped first.
fn clamped_glu(graph: &mut Graph, gate: Value, up: Value) -> opdock::Result<Value> {
    const LIMIT: f32 = 7.0;

    let gate = graph.named("ffn_gate.clamp").clamp(gate, f32::NEG_INFINITY, LIMIT)?;
    let gate = graph.named("ffn_gate.gelu").gelu_quick(gate)?;
    let up = graph.named("ffn_up.clamp").clamp(up, -LIMIT, LIMIT)?;
    let up = graph
        .named("ffn_up.shift")
        .op(Op::Unary { f: Unary::Scale { scale: 1.0, bias: 1.0 }, x: up })?;
    graph.named("ffn_glu").mul(gate, up)
}

fn build(net: &mut Net) -> Result<Value> {
    super::llama::build_with(net, "post_attention_norm")
}
