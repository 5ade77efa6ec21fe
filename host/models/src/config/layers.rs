//! The kinds of layer that some architectures mix with full attention.

use super::{Keys, Rope};
use crate::error::Result;

/// Which layers are of one kind. It repeats.
#[derive(Clone, Debug)]
pub(crate) struct Pattern(Vec<bool>);

impl Pattern {
    /// The layers that the settings list as `kind`. With no list, all but every `period`th layer;
    /// with no period either, all.
    fn read(keys: &Keys, kind: &str, period: Option<usize>) -> Result<Self> {
        const MAX_PERIOD: usize = 1 << 12;

        let listed =
            keys.get::<Vec<String>>("", &["layer_types"])?.filter(|kinds| !kinds.is_empty());
        Ok(Self(match (listed, period) {
            (Some(kinds), _) => kinds.iter().map(|listed| listed == kind).collect(),
            (None, Some(period @ 1..=MAX_PERIOD)) => {
                (1..=period).map(|layer| layer != period).collect()
            }
            (None, _) => vec![true],
        }))
    }

    pub(crate) fn has(&self, layer: Option<usize>) -> bool {
        layer.is_some_and(|layer| self.0[layer % self.0.len()])
    }
}

/// Attention that sees only the latest tokens.
#[derive(Clone, Debug)]
pub(crate) struct Window {
    pub(crate) layers: Pattern,
    /// Keys that a query sees, its own included.
    pub(crate) size: usize,
    pub(crate) rope: Rope,
}

impl Window {
    /// The window, if the model has one. `period` is the architecture's usual one.
    pub(crate) fn read(keys: &Keys, rope: Rope, period: Option<usize>) -> Result<Option<Self>> {
        let size = keys.get("attention.sliding_window", &["sliding_window"])?;
        let Some(size @ 1..) = size else { return Ok(None) };
        let period =
            keys.get("attention.sliding_window_pattern", &["sliding_window_pattern"])?.or(period);
        Ok(Some(Self { layers: Pattern::read(keys, "sliding_attention", period)?, size, rope }))
    }
}

/// Gated delta net layers.
#[derive(Clone, Debug)]
pub(crate) struct DeltaNet {
    pub(crate) layers: Pattern,
    pub(crate) key_heads: usize,
    pub(crate) key_size: usize,
    pub(crate) value_heads: usize,
    pub(crate) value_size: usize,
    /// The convolution's width.
    pub(crate) taps: usize,
    /// Value head `h` reads key head `h % key_heads`, as GGUF orders them; else neighbours share one.
    pub(crate) tiled: bool,
}

impl DeltaNet {
    pub(crate) fn read(keys: &Keys) -> Result<Self> {
        let key_heads = keys.count("ssm.group_count", &["linear_num_key_heads"])?;
        let value_heads = keys.count("ssm.time_step_rank", &["linear_num_value_heads"])?;
        if !value_heads.is_multiple_of(key_heads) {
            return Err(keys
                .settings
                .error(format!("{value_heads} value heads cannot share {key_heads} key heads")));
        }
        let values = keys.count("ssm.inner_size", &["linear_value_head_dim"])?;
        let period = keys.get("full_attention_interval", &["full_attention_interval"])?.or(Some(4));
        Ok(Self {
            layers: Pattern::read(keys, "linear_attention", period)?,
            key_heads,
            key_size: keys.count("ssm.state_size", &["linear_key_head_dim"])?,
            value_heads,
            // GGUF gives the size of all the heads together.
            value_size: if keys.is_gguf { values / value_heads } else { values },
            taps: keys.count("ssm.conv_kernel", &["linear_conv_kernel_dim"])?,
            tiled: keys.is_gguf,
        })
    }
}
