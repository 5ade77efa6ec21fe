//! What a fine-tune does, and the learning rate of each step.

use std::f32::consts::PI;

use opdock::train::{Method, Optimiser};
use serde::{Deserialize, Serialize};

use super::Shard;
use crate::error::{Error, Result};

/// The most tokens in one batch, and the largest rank.
const MAX_BATCH_TOKENS: usize = 1 << 20;
const MAX_RANK: usize = 1 << 10;

/// How the rate falls, from the end of the warm-up to zero after the last step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Decay {
    /// Along half a cosine.
    Cosine,
    /// Along a line.
    Linear,
    /// It stays.
    None,
}

/// The dtype of the keys and values, and of the copies of f32 weights that products read. What is
/// trained, its gradient and its moments are always f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
#[non_exhaustive]
pub enum Precision {
    /// bf16 if the best device is a GPU, else f32.
    Auto,
    F32,
    Bf16,
    F16,
}

/// The method of the optimiser, with PyTorch's default betas.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
#[non_exhaustive]
pub enum OptimiserKind {
    AdamW,
    Sgd,
}

/// The settings of a fine-tune. Their names are those of `opdock train`'s flags. Start from the
/// default, and assign to the fields that differ.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Settings {
    /// Updates in all. The default is one pass over the data.
    pub steps: Option<u32>,
    /// Sequences in a batch.
    pub batch: usize,
    /// Tokens in a sequence.
    pub seq: usize,
    /// Batches in a step.
    pub accumulate: usize,
    /// The peak rate. The default is 2e-4 for LoRA, and 2e-5 for every weight.
    pub lr: Option<f32>,
    /// Steps in which the rate rises. The default is a twentieth of all, and at most 100.
    pub warmup: Option<u32>,
    /// How it falls then.
    pub decay: Decay,
    /// AdamW or SGD.
    pub optimiser: OptimiserKind,
    /// As in PyTorch's optimisers, for every trained tensor.
    pub weight_decay: f32,
    /// The largest norm of a step's gradients; 0 is no limit.
    pub clip: f32,
    /// 0 trains every weight. A model that has an adapter keeps that one's ranks and alphas.
    pub lora_rank: usize,
    /// An update is scaled by this over the rank. The default is twice the rank.
    pub lora_alpha: Option<f32>,
    /// Of the new adapter, and of the order of the data.
    pub seed: u64,
    /// Whether each pass takes the sequences in another order, and not in the file's.
    pub shuffle: bool,
    /// The share of the data, from its end, that is only evaluated.
    pub holdout: f32,
    /// Mixed precision.
    pub precision: Precision,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            steps: None,
            batch: 2,
            seq: 256,
            accumulate: 1,
            lr: None,
            warmup: None,
            decay: Decay::Cosine,
            optimiser: OptimiserKind::AdamW,
            weight_decay: 0.0,
            clip: 1.0,
            lora_rank: 8,
            lora_alpha: None,
            seed: 0,
            shuffle: true,
            holdout: 0.0,
            precision: Precision::Auto,
        }
    }
}

impl Settings {
    pub(super) fn check(&self) -> Result<()> {
        let Self { batch, seq, accumulate, lora_rank, holdout, .. } = *self;
        let amounts = [
            ("lr", self.lr),
            ("weight-decay", Some(self.weight_decay)),
            ("clip", Some(self.clip)),
            ("lora-alpha", self.lora_alpha),
        ];
        let is_wrong =
            |(_, amount): &(_, Option<f32>)| amount.is_some_and(|x| !(0.0..=f32::MAX).contains(&x));
        let fault = if let Some((name, _)) = amounts.into_iter().find(is_wrong) {
            format!("--{name} must be finite, and not negative")
        } else if !(1..=MAX_BATCH_TOKENS).contains(&batch.saturating_mul(seq)) {
            format!("a batch holds 1 to {MAX_BATCH_TOKENS} tokens, not {batch} × {seq}")
        } else if !(1..=MAX_BATCH_TOKENS).contains(&accumulate.saturating_mul(batch)) {
            format!("a step takes 1 to {MAX_BATCH_TOKENS} sequences, not {accumulate} × {batch}")
        } else if lora_rank > MAX_RANK {
            format!("--lora-rank is at most {MAX_RANK}, not {lora_rank}")
        } else if !(0.0..1.0).contains(&holdout) {
            format!("--holdout is a share from 0 up to 1, not {holdout}")
        } else {
            return Ok(());
        };
        Err(Error::Invalid(fault))
    }

    /// Over all the shards. The settings have been checked.
    pub(super) fn sequences_in_step(&self, Shard { index, count }: Shard) -> Result<usize> {
        match (self.batch * self.accumulate).saturating_mul(count) {
            _ if index >= count => Err(format!("there is no shard {index} among {count}")),
            all @ ..=MAX_BATCH_TOKENS => Ok(all),
            _ => Err(format!("{count} shards take over {MAX_BATCH_TOKENS} sequences in a step")),
        }
        .map_err(Error::Invalid)
    }

    pub(super) fn optimiser(&self) -> Optimiser {
        let usual = Optimiser::default();
        let method = if self.optimiser == OptimiserKind::Sgd { Method::Sgd } else { usual.method };
        let optimiser = usual.with_method(method).with_weight_decay(self.weight_decay);
        if self.clip > 0.0 { optimiser.with_clip(self.clip) } else { optimiser }
    }

    /// The rate of the step that follows `done` others, out of `steps`.
    pub(super) fn rate(&self, done: u32, steps: u32) -> f32 {
        let peak = self.lr.unwrap_or(if self.lora_rank == 0 { 2e-5 } else { 2e-4 });
        let warmup = self.warmup.unwrap_or((steps / 20).min(100));
        let Some(since) = done.checked_sub(warmup) else {
            return peak * (done + 1) as f32 / (warmup as f32 + 1.0);
        };
        let progress = (since as f32 / steps.saturating_sub(warmup).max(1) as f32).min(1.0);
        match self.decay {
            Decay::Cosine => peak * 0.5 * (1.0 + (PI * progress).cos()),
            Decay::Linear => peak * (1.0 - progress),
            Decay::None => peak,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_rises_and_then_falls() {
        let rates = |decay| {
            let settings =
                Settings { lr: Some(6.0), warmup: Some(2), decay, ..Settings::default() };
            [0, 1, 2, 3, 4].map(|done| (settings.rate(done, 5) * 100.0).round() / 100.0)
        };
        assert_eq!(rates(Decay::None), [2.0, 4.0, 6.0, 6.0, 6.0]);
        assert_eq!(rates(Decay::Linear), [2.0, 4.0, 6.0, 4.0, 2.0]);
        assert_eq!(rates(Decay::Cosine), [2.0, 4.0, 6.0, 4.5, 1.5]);
    }
}
