//! Where GGUF keeps a tensor's rows or columns in another order than transformers.

use opdock::ops::RopePairs;

use super::Name;
use crate::model::Model;

/// For each place along an axis in GGUF, its place in transformers.
pub(crate) struct Order(Vec<usize>);

impl Order {
    /// The order of a tensor's first axis, of `len` places.
    pub(crate) fn of_rows(model: &Model, name: Name, len: usize) -> Self {
        let size = model.config().head_size;
        match name.part {
            "attn_q" | "attn_k" if model.architecture.gguf_pairs == RopePairs::Adjacent => {
                let place = |row| row / size * size + row % 2 * (size / 2) + row % size / 2;
                Self((0..len).map(place).collect())
            }
            "attn_qkv" | "attn_gate" | "ssm_conv1d" => Self::of_value_heads(model, len, false),
            "ssm_alpha" | "ssm_beta" | "ssm_a" | "ssm_dt" => Self::of_value_heads(model, len, true),
            _ => Self((0..len).collect()),
        }
    }

    /// The order of a matrix's second axis.
    pub(crate) fn of_columns(model: &Model, name: Name, len: usize) -> Self {
        match name.part {
            "ssm_out" => Self::of_value_heads(model, len, false),
            _ => Self((0..len).collect()),
        }
    }

    /// An axis that ends in a delta net's value heads. Those of one key head are neighbours in
    /// transformers, and GGUF goes through the key heads again and again.
    fn of_value_heads(model: &Model, len: usize, one_each: bool) -> Self {
        let Some(net) = &model.config().delta_net else { return Self((0..len).collect()) };
        let size = if one_each { 1 } else { net.value_size };
        let (first, copies) = (len - net.value_heads * size, net.value_heads / net.key_heads);
        let place = |at: usize| {
            let head = at / size;
            first + (head % net.key_heads * copies + head / net.key_heads) * size + at % size
        };
        Self((0..first).chain((0..len - first).map(place)).collect())
    }

    /// Whether the two formats agree.
    pub(crate) fn is_same(&self) -> bool {
        self.0.is_sorted()
    }

    /// Reorders that axis, whose places lie `step` values apart, as GGUF has it.
    pub(crate) fn to_gguf<T: Copy>(&self, values: &[T], step: usize) -> Vec<T> {
        let slices = values.chunks(step * self.0.len());
        let runs = slices.flat_map(|slice| self.0.iter().map(|&at| &slice[at * step..][..step]));
        runs.flatten().copied().collect()
    }

    /// Undoes [`Self::to_gguf`].
    pub(crate) fn to_transformers<T: Copy>(&self, values: &[T], step: usize) -> Vec<T> {
        let mut inverse = Vec::from_iter(0..self.0.len());
        inverse.sort_by_key(|&place| self.0[place]);
        Self(inverse).to_gguf(values, step)
    }
}
