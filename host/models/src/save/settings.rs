//! A model's settings in the format that it did not come in.
//!
//! One table gives each setting's two names and its value. What the table yields is then read back,
//! and a model that would run differently is refused.

use std::collections::BTreeMap;

use opdock::Constant;
use serde_json::{Map, Value, json};

use super::{EMBEDDINGS, OUTPUT, ROPE_FACTORS};
use crate::config::{Config, Pattern, Rope};
use crate::error::{Error, Result};
use crate::files::Settings;
use crate::model::Model;
use crate::weights::{Name, to_f32};

type Tensors = BTreeMap<Name, Constant>;
/// A setting's name in GGUF, its name in config.json, and its value. An empty name or a null value
/// leaves it out.
type Row = (&'static str, &'static str, Value);

/// GGUF metadata for a folder's model, or config.json for a GGUF file's. `tensors` are the model's,
/// and gain or lose the rope's factors, which only GGUF keeps among them.
pub(super) fn translate(model: &Model, tensors: &mut Tensors) -> Result<Map<String, Value>> {
    let (config, architecture) = (model.config(), model.architecture);
    let (path, to_gguf) = (model.checkpoint().path(), !model.checkpoint().is_gguf());
    let (other, advice) = match to_gguf {
        true => ("a GGUF file", "merge the adapter into a GGUF file of the model, if it has one"),
        false => ("config.json", "train an adapter, or the model's safetensors"),
    };
    let refusal =
        |what: &str| Error::file(path, format!("{other} cannot hold its {what}; {advice}"));
    if let Some(what) = beyond_peers(model, tensors, to_gguf) {
        return Err(refusal(what));
    }
    let old_factors = tensors.remove(&ROPE_FACTORS);
    // llama.cpp reads the tensor for no other architecture.
    let takes_factors = to_gguf && architecture.name == "llama" && config.rope.yarn.is_none();
    let new_factors = config.rope.factors.clone().filter(|_| takes_factors);
    tensors.extend(new_factors.clone().map(|factors| (ROPE_FACTORS, factors)));

    let (wanted, mut lost) = (behaviour(config, old_factors.as_ref()), "");
    for stretch in stretches(&config.rope, old_factors.as_ref()) {
        let mut values = Map::new();
        for (gguf, json, value) in table(model, tensors).into_iter().chain(stretch) {
            match (if to_gguf { gguf } else { json }, json.split_once('/')) {
                (name, _) if name.is_empty() || value.is_null() => {}
                (name, _) if to_gguf => {
                    _ = values.insert(format!("{}.{name}", architecture.name), value)
                }
                (_, Some((group, name))) => values.entry(group).or_insert(json!({}))[name] = value,
                (name, None) => _ = values.insert(name.into(), value),
            }
        }
        let settings = Settings { path: path.to_owned(), values };
        let read_back = Config::from_settings(&settings, to_gguf, architecture)?;
        let found = behaviour(&read_back, new_factors.as_ref());
        match wanted.iter().zip(found).find(|(wanted, found)| !is_close(&wanted.1, &found.1)) {
            None if read_back.activation.name == config.activation.name => {
                return Ok(settings.values);
            }
            differing => lost = differing.map_or("activation", |(wanted, _)| wanted.0),
        }
    }
    Err(refusal(lost))
}

fn table(model: &Model, tensors: &Tensors) -> Vec<Row> {
    let (config, architecture) = (model.config(), model.architecture);
    let Config { layers, head_size, ref rope, .. } = *config;
    let is_gpt2 = architecture.name == "gpt2";
    let or_gpt2 = |usual, gpt2| if is_gpt2 { gpt2 } else { usual };
    let inputs = |part| find(tensors, part, "weight").map(|matrix| matrix.row_len());
    let hidden = inputs("ffn_down").or(inputs("ffn_down_exps"));
    let flags = |pattern: &Pattern| Vec::from_iter((0..layers).map(|at| pattern.has(Some(at))));
    let kinds = |pattern, kind| {
        flags(pattern).into_iter().map(|is| if is { kind } else { "full_attention" }).collect()
    };
    let mut rows = vec![
        ("", "architectures", json!([architecture.class])),
        ("", "model_type", json!(architecture.model_types[0])),
        // Without a version, transformers warns that a large vocabulary may be a faulty Mistral's.
        ("", "transformers_version", json!("5.0.0")),
        ("", "tie_word_embeddings", json!(!tensors.contains_key(&OUTPUT))),
        ("vocab_size", "vocab_size", json!(tensors[&EMBEDDINGS].rows())),
        ("block_count", or_gpt2("num_hidden_layers", "n_layer"), json!(layers)),
        (
            "context_length",
            or_gpt2("max_position_embeddings", "n_positions"),
            json!(config.trained_context),
        ),
        ("embedding_length", or_gpt2("hidden_size", "n_embd"), json!(config.width)),
        ("feed_forward_length", or_gpt2("intermediate_size", "n_inner"), json!(hidden)),
        ("attention.head_count", or_gpt2("num_attention_heads", "n_head"), json!(config.heads)),
    ];
    if is_gpt2 {
        rows.push(("attention.layer_norm_epsilon", "layer_norm_epsilon", decimal(config.eps)));
        return rows;
    }
    let share = (rope.dims != head_size).then_some(rope.dims as f64 / head_size as f64);
    let scalar = (architecture.name == "gemma3").then(|| config.attention_scale.powi(-2).round());
    rows.extend([
        ("attention.layer_norm_rms_epsilon", "rms_norm_eps", decimal(config.eps)),
        ("attention.head_count_kv", "num_key_value_heads", json!(config.kv_heads)),
        ("attention.key_length", "head_dim", json!(head_size)),
        ("attention.value_length", "", json!(head_size)),
        ("rope.freq_base", "rope_theta", decimal(rope.base)),
        // A stretch replaces this. Without either, transformers gives gpt-oss YaRN.
        ("", "rope_scaling/rope_type", json!("default")),
        ("rope.dimension_count", "", json!(rope.dims)),
        ("final_logit_softcapping", "final_logit_softcapping", json!(config.logit_cap)),
        ("", "partial_rotary_factor", json!(share)),
        ("", "query_pre_attn_scalar", json!(scalar.map(|scalar| scalar as usize))),
        ("", "attention_bias", json!(find(tensors, "attn_output", "bias").is_some())),
        ("", "mlp_bias", json!(find(tensors, "ffn_down", "bias").map(|_| true))),
    ]);
    if let Some(experts) = config.experts {
        let count =
            if architecture.name == "gpt-oss" { "num_local_experts" } else { "num_experts" };
        let (own, shared) = (inputs("ffn_down_exps"), inputs("ffn_down_shexp"));
        rows.extend([
            ("expert_count", count, json!(experts.count)),
            ("expert_used_count", "num_experts_per_tok", json!(experts.used)),
            ("expert_feed_forward_length", "moe_intermediate_size", json!(own)),
            ("expert_shared_feed_forward_length", "shared_expert_intermediate_size", json!(shared)),
            ("", "norm_topk_prob", json!(experts.normalised)),
        ]);
    }
    if let Some(window) = &config.window {
        rows.extend([
            ("attention.sliding_window", "sliding_window", json!(window.size)),
            ("rope.freq_base_swa", "rope_local_base_freq", decimal(window.rope.base)),
            ("attention.sliding_window_pattern", "", json!(flags(&window.layers))),
            ("", "layer_types", kinds(&window.layers, "sliding_attention")),
        ]);
    }
    if let Some(net) = &config.delta_net {
        // The pairs that an image's time, height and width turn, in turn. Text turns them alike.
        let sections = [2, 1, 0].map(|extra| (rope.dims / 2 + extra) / 3);
        rows.extend([
            ("ssm.conv_kernel", "linear_conv_kernel_dim", json!(net.taps)),
            ("ssm.group_count", "linear_num_key_heads", json!(net.key_heads)),
            ("ssm.state_size", "linear_key_head_dim", json!(net.key_size)),
            ("ssm.time_step_rank", "linear_num_value_heads", json!(net.value_heads)),
            ("ssm.inner_size", "", json!(net.value_heads * net.value_size)),
            ("", "linear_value_head_dim", json!(net.value_size)),
            ("rope.dimension_sections", "", json!([&sections[..], &[0]].concat())),
            ("attention.recurrent_layers", "", json!(flags(&net.layers))),
            ("", "layer_types", kinds(&net.layers, "linear_attention")),
        ]);
    }
    rows
}

/// The settings that may stretch the rope as it is. Llama 3's `factors` do not say which original
/// context made them, so there is one guess for each.
fn stretches(rope: &Rope, factors: Option<&Constant>) -> Vec<Vec<Row>> {
    let stretch = |kind: &str, factor: f32, original: Option<f32>| {
        let original = json!(original.map(|tokens| tokens as usize));
        let mut rows = vec![
            ("rope.scaling.type", "rope_scaling/rope_type", json!(kind)),
            ("rope.scaling.factor", "rope_scaling/factor", decimal(factor)),
            (
                "rope.scaling.original_context_length",
                "rope_scaling/original_max_position_embeddings",
                original,
            ),
        ];
        if kind == "llama3" {
            rows.push(("", "rope_scaling/low_freq_factor", json!(1.0)));
            rows.push(("", "rope_scaling/high_freq_factor", json!(4.0)));
        }
        rows
    };
    match (rope.yarn, factors) {
        (Some([factor, original]), _) => vec![stretch("yarn", factor, Some(original))],
        (None, Some(factors)) => {
            let factor = to_f32(factors).into_iter().fold(1.0, f32::max);
            (4..20).map(|power| stretch("llama3", factor, Some(2f32.powi(power)))).collect()
        }
        _ if rope.freq_scale != 1.0 => vec![stretch("linear", rope.freq_scale.recip(), None)],
        _ => vec![Vec::new()],
    }
}

/// What opdock would run from the other format, and llama.cpp or transformers would not.
fn beyond_peers(model: &Model, tensors: &Tensors, to_gguf: bool) -> Option<&'static str> {
    let (config, name) = (model.config(), model.architecture());
    let has = |part, kind| find(tensors, part, kind).is_some();
    let has_experts = name.ends_with("moe") || name == "gpt-oss";
    let odd_biases = match (name, has("attn_q", "bias"), has("attn_output", "bias")) {
        ("gpt2", ..) => false,
        ("qwen2", inputs, output) => !inputs || output,
        ("llama" | "gpt-oss", inputs, output) => inputs != output,
        (_, inputs, output) => inputs != output || (output && to_gguf),
    };
    let odd_heads = config.delta_net.as_ref().is_some_and(|net| net.key_size != net.value_size);
    let limits = [
        ("biases", odd_biases || has("output", "bias")),
        ("experts", config.experts.is_some() && !has_experts),
        ("layers without experts", has_experts && has("ffn_down", "weight")),
        ("partial rope", config.rope.dims != config.head_size && config.delta_net.is_none()),
        ("delta nets, whose keys and values differ in size", odd_heads && to_gguf),
    ];
    limits.into_iter().find(|(_, is_beyond)| *is_beyond).map(|(what, _)| what)
}

/// The effects of those settings that one format says more freely than the other.
fn behaviour(config: &Config, factors: Option<&Constant>) -> [(&'static str, Vec<f32>); 4] {
    let context = config.trained_context;
    let windows = (0..config.layers)
        .map(|layer| config.window.as_ref().filter(|window| window.layers.has(Some(layer))));
    let reach = windows.clone().map(|x| x.map_or(context, |x| x.size.min(context)) as f32);
    let frequencies = |rope: &Rope| {
        let pairs = rope.dims / 2;
        let factors = rope.factors.as_ref().or(factors).map_or(vec![1.0; pairs], to_f32);
        let turn = |pair| rope.freq_scale * rope.base.powf(-(pair as f32) / pairs as f32);
        let each = factors.iter().enumerate().map(|(pair, factor)| turn(pair) / factor);
        Vec::from_iter(each.chain([rope.score_scale]))
    };
    let ropes = windows.flat_map(|x| frequencies(x.map_or(&config.rope, |window| &window.rope)));
    let normalised = config.experts.map(|experts| experts.normalised.into());
    [
        ("sliding window", reach.collect()),
        ("rope scaling", ropes.collect()),
        ("attention's scale", vec![config.attention_scale, config.scales_by_depth.into()]),
        ("experts' weights, which do not sum to 1", Vec::from_iter(normalised)),
    ]
}

fn is_close(a: &[f32], b: &[f32]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| (a - b).abs() <= 1e-4 * a.abs())
}

/// The first layer's tensor of this part and kind, among those that have one.
fn find<'a>(tensors: &'a Tensors, part: &str, kind: &str) -> Option<&'a Constant> {
    tensors.iter().find(|(name, _)| name.part == part && name.kind == kind).map(|(_, found)| found)
}

/// The shortest decimal that reads as this number.
fn decimal(number: f32) -> Value {
    number.to_string().parse::<f64>().ok().into()
}
