//! Rotary position settings. Every way of stretching them comes down to a divisor for each pair.

use std::f32::consts::TAU;

use opdock::ops::RopePairs;
use opdock::{Array, Constant};

use super::Keys;
use crate::error::Result;
use crate::files::Setting;

/// The attributes of a model's `rope` nodes.
#[derive(Clone, Debug)]
pub(crate) struct Rope {
    pub(crate) base: f32,
    pub(crate) pairs: RopePairs,
    /// The values of a head that rotate.
    pub(crate) dims: usize,
    pub(crate) freq_scale: f32,
    /// What each pair's frequency is divided by, where the settings imply it.
    pub(crate) factors: Option<Constant>,
    /// The factor and the original context, if those came from YaRN.
    pub(crate) yarn: Option<[f32; 2]>,
    /// What the turned values' part of each score is multiplied by.
    pub(crate) score_scale: f32,
    /// The same as a gain for each of a query's values, where some do not turn.
    pub(crate) query_gains: Option<Constant>,
}

/// The rope settings, wherever one version of transformers or another puts them.
struct RopeKeys<'a> {
    keys: &'a Keys<'a>,
    layer_type: &'a str,
}

impl RopeKeys<'_> {
    fn get<T: Setting>(&self, gguf: &str, json: &str) -> Result<Option<T>> {
        let by_layer = format!("rope_parameters/{}/{json}", self.layer_type);
        let names =
            [&by_layer, &format!("rope_parameters/{json}"), &format!("rope_scaling/{json}"), json];
        self.keys.get(&format!("rope.{gguf}"), &names)
    }

    fn positive(&self, gguf: &str, json: &str) -> Result<Option<f32>> {
        Ok(self.get(gguf, json)?.filter(|&value| value > 0.0))
    }
}

impl Rope {
    pub(crate) fn read(
        keys: &Keys,
        layer_type: &str,
        head_size: usize,
        trained_context: usize,
        pairs: RopePairs,
    ) -> Result<Self> {
        let settings = keys.settings;
        let keys = RopeKeys { keys, layer_type };
        let base = keys.positive("freq_base", "rope_theta")?.unwrap_or(10_000.0);
        let share = keys.positive("", "partial_rotary_factor")?.unwrap_or(1.0);
        let dims = keys
            .get("dimension_count", "rotary_dim")?
            .unwrap_or((head_size as f32 * share) as usize);
        if dims > head_size {
            return Err(settings
                .error(format!("its rope turns {dims} values of a head that has {head_size}")));
        }
        let mut rope = Self::unscaled(base, pairs, dims);
        // What the turned values of queries and keys are each multiplied by.
        let mut magnitude = keys.positive("scaling.attn_factor", "")?.unwrap_or(1.0);

        let kind = keys.get::<String>("scaling.type", "rope_type")?.or(keys.get("", "type")?);
        let factor =
            keys.positive("scaling.factor", "factor")?.or(keys.positive("scale_linear", "factor")?);
        let original =
            keys.positive("scaling.original_context_length", "original_max_position_embeddings")?;
        let original = original.unwrap_or(trained_context as f32);
        let implied =
            if kind.as_deref() == Some("yarn") { trained_context as f32 / original } else { 1.0 };
        let factor = factor.unwrap_or(if keys.keys.is_gguf { 1.0 } else { implied });
        match kind.as_deref().unwrap_or("linear") {
            // Dynamic scaling changes nothing inside the trained context.
            "none" | "default" | "dynamic" => {}
            "linear" => rope.freq_scale = factor.recip(),
            "llama3" => {
                let low = keys.positive("", "low_freq_factor")?.unwrap_or(1.0);
                let high = keys.positive("", "high_freq_factor")?.unwrap_or(4.0);
                let turns = |pair: f32| original * base.powf(-2.0 * pair / dims as f32) / TAU;
                rope.stretch(factor, |pair| (high - turns(pair)) / (high - low))?;
            }
            "yarn" => {
                // The pair that turns this often over the original context.
                let pair_at =
                    |turns: f32| dims as f32 * (original / (turns * TAU)).ln() / (2.0 * base.ln());
                let mut first = pair_at(keys.positive("", "beta_fast")?.unwrap_or(32.0));
                let mut last = pair_at(keys.positive("", "beta_slow")?.unwrap_or(1.0));
                if keys.get("", "truncate")?.unwrap_or(true) {
                    (first, last) = (first.floor(), last.ceil());
                }
                let (first, last) = (first.max(0.0), last.min(dims as f32 - 1.0));
                rope.stretch(factor, |pair| (pair - first) / (last - first).max(0.001))?;
                rope.yarn = Some([factor, original]);
                let growth = |rate: f32| 1.0 + 0.1 * rate * factor.max(1.0).ln();
                let rates = keys.positive("", "mscale")?.zip(keys.positive("", "mscale_all_dim")?);
                let usual = rates.map_or(growth(1.0), |(own, all)| growth(own) / growth(all));
                magnitude *= keys.positive("", "attention_factor")?.unwrap_or(usual);
            }
            other => {
                return Err(settings.error(format!("the rope scaling {other:?} is not supported")));
            }
        }
        rope.score_scale = magnitude * magnitude;
        if magnitude != 1.0 && dims < head_size {
            let mut gains = vec![1.0; head_size];
            gains[..dims].fill(rope.score_scale);
            rope.query_gains = Some(Array::new([head_size], &gains)?.into());
        }
        Ok(rope)
    }

    /// The same pairs with another base and no stretching.
    pub(crate) fn plain(&self, base: f32) -> Self {
        Self::unscaled(base, self.pairs, self.dims)
    }

    fn unscaled(base: f32, pairs: RopePairs, dims: usize) -> Self {
        let (factors, yarn, query_gains) = (None, None, None);
        Self { base, pairs, dims, freq_scale: 1.0, factors, yarn, score_scale: 1.0, query_gains }
    }

    /// Slows each pair by `factor` where `share` reaches 1, not at all where it is 0, and blends between.
    fn stretch(&mut self, factor: f32, share: impl Fn(f32) -> f32) -> Result<()> {
        let divisor = |pair| {
            let share = share(pair as f32).clamp(0.0, 1.0);
            (1.0 - share + share / factor).recip()
        };
        let factors: Vec<f32> = (0..self.dims / 2).map(divisor).collect();
        self.factors = Some(Array::new([factors.len()], &factors)?.into());
        Ok(())
    }
}
