//! How large a model's files may be. docs/limits.md lists these, with what real models need.

use opdock::Bytes;

pub(crate) const MAX_TENSORS: usize = 1 << 18;
/// The files that one model's tensors lie in.
pub(crate) const MAX_PARTS: usize = 1 << 10;

/// The bytes of a JSON text, and the members of its lists and objects.
#[derive(Clone, Copy)]
pub(crate) struct JsonLimit {
    pub(crate) bytes: usize,
    pub(crate) values: usize,
}

impl JsonLimit {
    pub(crate) const SETTINGS: Self = Self { bytes: 16 << 20, values: 1 << 19 };
    pub(crate) const INDEX: Self = Self { bytes: 32 << 20, values: MAX_TENSORS + 64 };
    pub(crate) const TOKENIZER: Self = Self { bytes: 64 << 20, values: 1 << 23 };
    /// A safetensors header. A checkpoint's has a line of history for each step.
    pub(crate) const TENSOR_TABLE: Self = Self { bytes: 64 << 20, values: 1 << 20 };

    pub(crate) fn check(self, json: &[u8]) -> Result<(), String> {
        check_size(json.len(), self.bytes, "JSON")?;
        opdock::file::check_outline(json, self.values).map_err(|error| error.to_string())
    }
}

pub(crate) fn check_count(count: usize, limit: usize, things: &str) -> Result<usize, String> {
    if count <= limit {
        Ok(count)
    } else {
        Err(format!("it has {count} {things}, and the limit is {limit}"))
    }
}

pub(crate) fn check_size(len: usize, limit: usize, what: &str) -> Result<(), String> {
    if len <= limit {
        Ok(())
    } else {
        Err(format!("it has {len} bytes of {what}, and the limit is {}", Bytes(limit)))
    }
}
