//! The sizes of a context, and the cache that they ask for.

use opdock::DType;

use crate::config::Config;
use crate::error::{Error, Result};
use crate::net::Cache;

/// The sizes of a [`Context`](super::Context).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ContextOptions {
    /// The most tokens in one sequence. The default is 4,096, or the trained context if that is less.
    pub length: Option<usize>,
    /// The dtypes of the cached keys and values.
    pub kv_types: [DType; 2],
    /// Independent sequences, each with its own part of the cache.
    pub sequences: usize,
    /// The most tokens in one step.
    pub batch: usize,
    /// Leave room for the logits of a whole batch, and not just of one token for each sequence.
    pub all_logits: bool,
    /// How many tokens [`feed_top`](super::Context::feed_top) chooses on the device; 0 is all.
    pub top_k: usize,
}

impl Default for ContextOptions {
    fn default() -> Self {
        Self {
            length: None,
            kv_types: [DType::F16; 2],
            sequences: 1,
            batch: 512,
            all_logits: false,
            top_k: 0,
        }
    }
}

impl ContextOptions {
    /// The length of a context, unless one is given or the model was trained on less.
    pub const DEFAULT_LENGTH: usize = 4096;

    /// Sets [`length`](Self::length).
    #[must_use]
    pub fn with_length(self, length: usize) -> Self {
        Self { length: Some(length), ..self }
    }

    /// Sets [`kv_types`](Self::kv_types).
    #[must_use]
    pub fn with_kv_types(self, kv_types: [DType; 2]) -> Self {
        Self { kv_types, ..self }
    }

    /// Sets [`sequences`](Self::sequences).
    #[must_use]
    pub fn with_sequences(self, sequences: usize) -> Self {
        Self { sequences, ..self }
    }

    /// Sets [`batch`](Self::batch).
    #[must_use]
    pub fn with_batch(self, batch: usize) -> Self {
        Self { batch, ..self }
    }

    /// Sets [`all_logits`](Self::all_logits).
    #[must_use]
    pub fn with_all_logits(self, all_logits: bool) -> Self {
        Self { all_logits, ..self }
    }

    /// Sets [`top_k`](Self::top_k).
    #[must_use]
    pub fn with_top_k(self, top_k: usize) -> Self {
        Self { top_k, ..self }
    }

    /// The cache for a model of these sizes, unless an option is out of range.
    pub(super) fn cache(&self, config: &Config) -> Result<Cache> {
        const MAX_SEQUENCES: usize = 1 << 12;

        let Self { length, kv_types, sequences, batch, .. } = *self;
        let length = length.unwrap_or(config.trained_context.min(Self::DEFAULT_LENGTH));
        if batch == 0 || !(1..=MAX_SEQUENCES).contains(&sequences) {
            return Err(Error::Invalid(format!(
                "a context needs a batch above 0, and 1 to {MAX_SEQUENCES} sequences"
            )));
        }
        let rows = length.saturating_mul(sequences);
        if !(1..=i32::MAX as usize).contains(&rows) {
            return Err(Error::Invalid(format!(
                "a cache holds 1 to {} tokens, not {rows}",
                i32::MAX
            )));
        }
        kv_types.into_iter().try_for_each(|dtype| check_kv_type(dtype, config.head_size))?;
        Ok(Cache { length, sequences, dtypes: kv_types, layers: Vec::new() })
    }
}

fn check_kv_type(dtype: DType, head_size: usize) -> Result<()> {
    let is_usable = |dtype: &&DType| dtype.is_float() || dtype.is_encodable();
    if !is_usable(&&dtype) {
        let usable = DType::ALL.iter().filter(is_usable).map(|dtype| dtype.name());
        let usable = usable.collect::<Vec<_>>().join(", ");
        return Err(Error::Invalid(format!("a cache cannot be {dtype}; it can be {usable}")));
    }
    let block = dtype.block_len();
    if !head_size.is_multiple_of(block) {
        return Err(Error::Invalid(format!(
            "heads of {head_size} values are not whole {dtype} blocks of {block}"
        )));
    }
    Ok(())
}
