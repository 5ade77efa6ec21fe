//! The kinds of layer that some architectures mix with full attention.

use super::{Keys, Rope};
use crate::error::Result;

/// Which layers are of one kind.
#[derive(Clone, Debug)]
pub(crate) enum Pattern {
    /// Whether each is; the list repeats.
    Listed(Vec<bool>),
    /// All but every `n`th; with 0, all.
    AllButEvery(usize),
    /// This one and all that follow.
    From(usize),
}

impl Pattern {
    /// The layers that config.json lists as `kind`, or that GGUF marks in the list `flags`.
    fn listed(keys: &Keys, kind: &str, flags: &str) -> Result<Option<Self>> {
        let listed = match keys.get::<Vec<String>>("", &["layer_types"])? {
            Some(kinds) => Some(kinds.iter().map(|listed| listed == kind).collect()),
            None if keys.is_compound(flags) => keys.get::<Vec<bool>>(flags, &[])?,
            None => None,
        };
        Ok(listed.filter(|listed| !listed.is_empty()).map(Self::Listed))
    }

    pub(crate) fn has(&self, layer: Option<usize>) -> bool {
        layer.is_some_and(|layer| match self {
            Self::Listed(listed) => listed[layer % listed.len()],
            Self::AllButEvery(period) => !(layer + 1).is_multiple_of(*period),
            Self::From(first) => layer >= *first,
        })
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
    /// The window, if the model has one. It is in the `usual` layers unless the settings name others.
    pub(crate) fn read(keys: &Keys, rope: Rope, usual: Pattern) -> Result<Option<Self>> {
        const PATTERN: &str = "attention.sliding_window_pattern";

        let size = keys.get("attention.sliding_window", &["sliding_window"])?;
        let Some(size @ 1..) = size else { return Ok(None) };
        let layers = match Pattern::listed(keys, "sliding_attention", PATTERN)? {
            Some(listed) => listed,
            None => {
                keys.get(PATTERN, &["sliding_window_pattern"])?.map_or(usual, Pattern::AllButEvery)
            }
        };
        Ok(Some(Self { layers, size, rope }))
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
        let period = keys.get("full_attention_interval", &["full_attention_interval"])?;
        let listed = Pattern::listed(keys, "linear_attention", "attention.recurrent_layers")?;
        Ok(Self {
            layers: listed.unwrap_or(Pattern::AllButEvery(period.unwrap_or(4))),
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
