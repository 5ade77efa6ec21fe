//! A tensor's name in GGUF, and what transformers calls it.

use std::fmt;

use super::Layout;
use crate::model::Model;

/// A `*` stands for an expert's number. A tensor may have several names.
const USUAL_NAMES: &[(&str, &str)] = &[
    ("token_embd", "embed_tokens"),
    ("output_norm", "norm"),
    ("output", "lm_head"),
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("attn_output", "self_attn.o_proj"),
    ("ffn_norm", "post_attention_layernorm"),
    ("post_attention_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
    ("ffn_gate_inp", "mlp.gate"),
    ("ffn_gate_exps", "mlp.experts.*.gate_proj"),
    ("ffn_up_exps", "mlp.experts.*.up_proj"),
    ("ffn_down_exps", "mlp.experts.*.down_proj"),
    ("ffn_gate_up_exps.weight", "mlp.experts.gate_up_proj"),
    ("ffn_down_exps.weight", "mlp.experts.down_proj"),
    ("ffn_gate_inp_shexp", "mlp.shared_expert_gate"),
    ("ffn_gate_shexp", "mlp.shared_expert.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_expert.up_proj"),
    ("ffn_down_shexp", "mlp.shared_expert.down_proj"),
];

/// What may stand before a name, depending on the class that saved the model.
pub(crate) const PREFIXES: [&str; 6] = [
    "",
    "model.",
    "transformer.",
    "language_model.",
    "language_model.model.",
    "model.language_model.",
];

/// A name in GGUF's terms: `blk.{layer}.{part}.{kind}`.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Name {
    pub(crate) layer: Option<usize>,
    pub(crate) part: &'static str,
    /// `weight`, `bias`, or nothing.
    pub(crate) kind: &'static str,
}

impl Name {
    /// The names that it may have in safetensors, without a prefix; the usual one first.
    pub(crate) fn in_transformers(self, layout: &Layout) -> Vec<String> {
        let whole = Self { layer: None, ..self }.to_string();
        let layer =
            self.layer.map(|layer| format!("{}.{layer}.", layout.layers)).unwrap_or_default();
        let rename = |&(ours, theirs): &(&str, &str)| match ours {
            _ if ours == whole => Some(format!("{layer}{theirs}")),
            _ if ours == self.part => Some(format!("{layer}{theirs}.{}", self.kind)),
            _ => None,
        };
        let own: Vec<_> = layout.renames.iter().filter_map(rename).collect();
        if own.is_empty() { USUAL_NAMES.iter().filter_map(rename).collect() } else { own }
    }

    /// Its usual name in the model's safetensors, without a prefix. Matrices that a converter has
    /// joined have none.
    pub(crate) fn usual(self, model: &Model) -> Option<String> {
        // A delta net's own matrix has the name of an attention layer's joined ones.
        let attends = model.config().delta_net.as_ref().is_some_and(|x| !x.layers.has(self.layer));
        let usual = self.in_transformers(&model.architecture.layout).into_iter().next();
        usual.filter(|_| !(attends && self.part == "attn_qkv"))
    }

    /// That name in whole, in the class that transformers generates text with.
    pub(crate) fn whole(self, model: &Model) -> Option<String> {
        let sees_images = model.checkpoint().settings.value("text_config").is_some();
        let prefix = match model.architecture() {
            _ if self.part == "output" => "",
            "gpt2" => "transformer.",
            "gemma3" if sees_images => "model.language_model.",
            _ => "model.",
        };
        Some(format!("{prefix}{}", self.usual(model)?))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(layer) = self.layer {
            write!(f, "blk.{layer}.")?;
        }
        write!(f, "{}{}{}", self.part, if self.kind.is_empty() { "" } else { "." }, self.kind)
    }
}
