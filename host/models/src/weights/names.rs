//! A tensor's name in GGUF, and what transformers calls it.

use std::fmt;

use super::Layout;

/// A `*` stands for an expert's number.
const USUAL_NAMES: [(&str, &str); 19] = [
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
];

/// What may stand before a name, depending on the class that saved the model.
pub(super) const PREFIXES: [&str; 6] = [
    "",
    "model.",
    "transformer.",
    "language_model.",
    "language_model.model.",
    "model.language_model.",
];

/// A name in GGUF's terms: `blk.{layer}.{part}.{kind}`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Name {
    pub(crate) layer: Option<usize>,
    pub(crate) part: &'static str,
    /// `weight`, `bias`, or nothing.
    pub(crate) kind: &'static str,
}

impl Name {
    /// The name in safetensors, without a prefix.
    pub(super) fn in_transformers(self, layout: &Layout) -> Option<String> {
        let renamed =
            |ours: &str| layout.renames.iter().chain(&USUAL_NAMES).find(|entry| entry.0 == ours);
        let name = match renamed(&Self { layer: None, ..self }.to_string()) {
            Some((_, whole)) => whole.to_string(),
            None => format!("{}.{}", renamed(self.part)?.1, self.kind),
        };
        Some(self.layer.map(|layer| format!("{}.{layer}.{name}", layout.layers)).unwrap_or(name))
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
