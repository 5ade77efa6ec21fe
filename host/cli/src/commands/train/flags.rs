//! The flags that are a fine-tune's settings. One that is left out keeps its value from the
//! checkpoint, or else its default.

use anyhow::Result;
use opdock_models::train::Settings;
use serde_json::Value;

#[derive(clap::Args, serde::Serialize)]
pub struct Flags {
    /// Updates in all [default: one pass over the data]
    #[arg(long, value_name = "N")]
    steps: Option<u32>,
    /// Sequences in a batch [default: 2]
    #[arg(long, value_name = "N")]
    batch: Option<usize>,
    /// Tokens in a sequence [default: 256]
    #[arg(long, value_name = "N")]
    seq: Option<usize>,
    /// Batches in a step [default: 1]
    #[arg(long, value_name = "N")]
    accumulate: Option<usize>,
    /// The peak learning rate [default: 2e-4, or 2e-5 for every weight]
    #[arg(long, value_name = "R", value_parser = finite)]
    lr: Option<f32>,
    /// Steps in which the rate rises [default: a twentieth of all, at most 100]
    #[arg(long, value_name = "N")]
    warmup: Option<u32>,
    /// How the rate then falls to zero [default: cosine]
    #[arg(long, value_parser = ["cosine", "linear", "none"])]
    decay: Option<String>,
    /// [default: adamw]
    #[arg(long, alias = "optimizer", value_parser = ["adamw", "sgd"])]
    optimiser: Option<String>,
    /// As in PyTorch's optimisers [default: 0]
    #[arg(long, value_name = "R", value_parser = finite)]
    weight_decay: Option<f32>,
    /// The largest norm of a step's gradients; 0 is no limit [default: 1]
    #[arg(long, value_name = "NORM", value_parser = finite)]
    clip: Option<f32>,
    /// The rank of a new adapter; 0 trains every weight [default: 8]
    #[arg(long, value_name = "N")]
    lora_rank: Option<usize>,
    /// A new adapter is scaled by this over its rank [default: twice the rank]
    #[arg(long, value_name = "A", value_parser = finite)]
    lora_alpha: Option<f32>,
    /// Of a new adapter, and of the order of the data [default: 0]
    #[arg(long, value_name = "S")]
    seed: Option<u64>,
    /// Take the data in the file's order
    #[arg(long = "no-shuffle", num_args = 0, default_missing_value = "false")]
    shuffle: Option<bool>,
    /// The share of the data, from its end, that is only evaluated [default: 0]
    #[arg(long, value_name = "SHARE", value_parser = finite)]
    holdout: Option<f32>,
    /// The dtype in which products read f32 weights; auto is bf16 on a GPU [default: auto]
    #[arg(long, value_parser = ["auto", "f32", "bf16", "f16"])]
    precision: Option<String>,
}

impl Flags {
    /// The settings, with those that are given here changed.
    pub fn over(&self, settings: &Settings) -> Result<Settings> {
        let (mut merged, given) = (serde_json::to_value(settings)?, serde_json::to_value(self)?);
        let given = given.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
        given.for_each(|(name, value)| merged[name] = Value::clone(value));
        Ok(serde_json::from_value(merged)?)
    }
}

fn finite(text: &str) -> Result<f32> {
    let number: f32 = text.parse()?;
    anyhow::ensure!(number.is_finite(), "it must be finite");
    Ok(number)
}
