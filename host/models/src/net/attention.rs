//! Attention over the cache: heads, rope, the cache's update, and the residual.

use opdock::{Op, State, Value};

use super::{Input, Net};
use crate::config::Window;
use crate::error::Result;
use crate::weights::Name;

impl<'a> Net<'a> {
    /// Queries, keys and values, each `[T, its heads, head_size]`.
    pub(crate) fn project_heads(&mut self, x: Value) -> Result<[Value; 3]> {
        let (heads, kv_heads, size) =
            (self.config.heads, self.config.kv_heads, self.config.head_size);
        let q = self.linear("attn_q", x, Some(heads * size))?;
        let k = self.linear("attn_k", x, Some(kv_heads * size))?;
        let v = self.linear("attn_v", x, Some(kv_heads * size))?;
        Ok([self.split_heads(q)?, self.split_heads(k)?, self.split_heads(v)?])
    }

    /// As [`Self::project_heads`], from one matrix that holds all three.
    pub(crate) fn project_heads_at_once(&mut self, x: Value) -> Result<[Value; 3]> {
        let (heads, kv_heads) = (self.config.heads, self.config.kv_heads);
        let all =
            self.linear("attn_qkv", x, Some((heads + 2 * kv_heads) * self.config.head_size))?;
        let all = self.split_heads(all)?;
        let mut take = |start: usize, count: usize| {
            self.graph.slice(all, 1, start as i64, (start + count) as i64)
        };
        Ok([take(0, heads)?, take(heads, kv_heads)?, take(heads + kv_heads, kv_heads)?])
    }

    /// Turns queries or keys by their positions.
    pub(crate) fn rotate(&mut self, name: &str, x: Value) -> Result<Value> {
        let rope = self.window().map_or(&self.config.rope, |window| &window.rope);
        let positions = self.input(Input::Positions);
        // A GGUF file brings Llama 3's factors as a tensor; config.json only implies them.
        let stored = Name { layer: None, part: "rope_freqs", kind: "weight" };
        let factors = match &rope.factors {
            Some(implied) => Some(self.graph.constant(&stored.to_string(), implied)),
            None if self.weights.has(stored) => Some(self.tensor(stored, &[Some(rope.dims / 2)])?),
            None => None,
        };
        let (base, pairs, freq_scale) = (rope.base, rope.pairs, rope.freq_scale);
        let dims = (rope.dims != self.config.head_size).then_some(rope.dims);
        let x = self.graph.named(name).op(Op::Rope {
            x,
            positions,
            factors,
            base,
            pairs,
            dims,
            freq_scale,
        })?;
        if rope.magnitude == 1.0 {
            Ok(x)
        } else {
            Ok(self.graph.named(format!("{name}.scale")).scale(x, rope.magnitude)?)
        }
    }

    /// Stores the keys and values, attends over the cache, and projects back to `[rows, width]`.
    pub(crate) fn attend(&mut self, q: Value, k: Value, v: Value) -> Result<Value> {
        let [keys, values] = self.layer_cache()?;
        let k = self.remember("cache_k", &keys, k)?;
        let v = self.remember("cache_v", &values, v)?;
        let q = self.graph.permute(q, vec![1, 0, 2])?;
        let ranges = self.input(Input::Ranges {
            window: self.window().map_or(usize::MAX, |window| window.size),
        });
        let scale = self.config.attention_scale;
        let heads =
            self.graph.named("attn").flash_attn(q, k, v, None, Some(ranges), None, scale)?;
        let joined = self.graph.reshape(heads, vec![self.bucket.tokens as i64, -1])?;
        let joined = self.wanted_rows("attn_rows", joined)?;
        self.linear("attn_output", joined, Some(self.config.width))
    }

    /// Adds what [`Self::attend`] gave to the residual stream `x`.
    pub(crate) fn add_attention(&mut self, x: Value, attention: Value) -> Result<Value> {
        let x = self.wanted_rows("residual_rows", x)?;
        Ok(self.graph.named("attn_residual").add(attention, x)?)
    }

    /// After the last layer's attention, a token whose logits nobody wants has no more work to do.
    fn wanted_rows(&mut self, name: &str, x: Value) -> Result<Value> {
        if !self.bucket.one_row || self.layer != Some(self.config.layers - 1) {
            return Ok(x);
        }
        let row = self.input(Input::Row);
        Ok(self.graph.named(name).get_rows(x, row)?)
    }

    /// Writes this step's rows into a cache, and gives all of it as `[kv_heads, rows, head_size]`.
    fn remember(&mut self, name: &str, cache: &State, heads: Value) -> Result<Value> {
        let cache =
            self.graph.state(&format!("blk.{}.{name}", self.layer.unwrap_or_default()), cache);
        let rows = self.graph.reshape(heads, vec![self.bucket.tokens as i64, -1])?;
        let slots = self.input(Input::Slots);
        let cache = self.graph.named(format!("{name}.set")).set_rows(cache, rows, slots)?;
        let cache = self.split_heads(cache)?;
        Ok(self.graph.permute(cache, vec![1, 0, 2])?)
    }

    /// Made on first use, so that a layer count from a damaged file is never trusted for a size.
    fn layer_cache(&mut self) -> Result<[State; 2]> {
        let layer = self.layer.unwrap_or_default();
        if layer == self.cache.layers.len() {
            let shape = [self.cache.rows, self.config.kv_heads * self.config.head_size];
            let [k, v] = self.cache.dtypes.map(|dtype| State::zeros(dtype, shape));
            self.cache.layers.push([k?, v?]);
        }
        Ok(self.cache.layers[layer].clone())
    }

    fn split_heads(&mut self, x: Value) -> Result<Value> {
        let tokens = self.shape(x)[0] as i64;
        Ok(self.graph.reshape(x, vec![tokens, -1, self.config.head_size as i64])?)
    }

    fn window(&self) -> Option<&'a Window> {
        self.config
            .window
            .as_ref()
            .filter(|window| self.layer.is_some_and(|layer| window.covers(layer)))
    }
}
