//! The architectures. Each is a short file that builds one step's graph from the pieces in `net`.

mod gemma3;
mod gpt2;
mod gpt_oss;
mod llama;
mod qwen3;
mod qwen35;

use opdock::Value;
use opdock::ops::RopePairs;

use crate::config::{Activation, Config, Keys};
use crate::error::Result;
use crate::files::Checkpoint;
use crate::net::Net;
use crate::weights::Layout;

const ARCHITECTURES: [&Architecture; 9] = [
    &llama::LLAMA,
    &llama::QWEN2,
    &qwen3::QWEN3,
    &qwen3::QWEN3_MOE,
    &qwen35::QWEN35,
    &qwen35::QWEN35_MOE,
    &gemma3::GEMMA3,
    &gpt_oss::GPT_OSS,
    &gpt2::GPT2,
];

/// A family of models.
pub(crate) struct Architecture {
    /// Its `general.architecture` in a GGUF file.
    pub(crate) name: &'static str,
    /// Its values of `model_type` in config.json.
    pub(crate) model_types: &'static [&'static str],
    /// The class in transformers that runs the first of those.
    pub(crate) class: &'static str,
    /// The function in its feed-forward, unless config.json names another.
    pub(crate) activation: Activation,
    /// What transformers assumes where config.json is silent.
    pub(crate) defaults: &'static [(&'static str, f64)],
    /// How its GGUF files pair values for rope. Safetensors always pair the halves.
    pub(crate) gguf_pairs: RopePairs,
    /// How its safetensors differ from its GGUF tensors.
    pub(crate) layout: Layout,
    /// Reads the settings that are its own.
    pub(crate) configure: fn(&Keys, &mut Config) -> Result<()>,
    /// Builds one step, and gives the rows that `Net::logits` turns into logits.
    pub(crate) build: fn(&mut Net) -> Result<Value>,
}

impl Architecture {
    /// The architecture that a checkpoint says it has.
    pub(crate) fn of(checkpoint: &Checkpoint) -> Result<&'static Self> {
        let settings = &checkpoint.settings;
        let key = if checkpoint.is_gguf() { "general.architecture" } else { "model_type" };
        let name: String = settings.require(key)?;
        let names = |known: &'static Self| {
            if checkpoint.is_gguf() { std::slice::from_ref(&known.name) } else { known.model_types }
        };
        ARCHITECTURES.into_iter().find(|known| names(known).contains(&name.as_str())).ok_or_else(
            || {
                let known = ARCHITECTURES.map(names).concat().join(", ");
                settings.error(format!("unknown architecture \"{name:.60}\"; opdock runs {known}"))
            },
        )
    }
}
