//! Attention over the cache: heads, rope, the cache's update, and the residual.

use opdock::{Op, Value};

use super::{Input, Net};
use crate::config::{Config, Rope, Window};
use crate::error::Result;
use crate::weights::Name;

impl<'a> Net<'a> {
    /// The product with the matrix `part`, as `[T, heads, size]`.
    fn project(
        &mut self,
        part: &'static str,
        x: Value,
        heads: usize,
        size: usize,
    ) -> Result<Value> {
        let joined = self.linear(part, x, Some(heads * size))?;
        self.split_heads(joined, size)
    }

    /// Queries, keys and values, each `[T, its heads, head_size]`, from three matrices or from one
    /// that holds them all. There are `parts` rows for each query head.
    pub(crate) fn project_heads(&mut self, x: Value, parts: usize) -> Result<[Value; 3]> {
        let Config { heads, kv_heads, head_size, .. } = *self.config;
        let heads = heads * parts;
        if !self.has("attn_qkv", "weight") {
            return Ok([
                self.project("attn_q", x, heads, head_size)?,
                self.project("attn_k", x, kv_heads, head_size)?,
                self.project("attn_v", x, kv_heads, head_size)?,
            ]);
        }
        let all = self.project("attn_qkv", x, heads + 2 * kv_heads, head_size)?;
        let mut take = |start: usize, count: usize| {
            self.graph.slice(all, 1, start as i64, (start + count) as i64)
        };
        Ok([take(0, heads)?, take(heads, kv_heads)?, take(heads + kv_heads, kv_heads)?])
    }

    /// Turns queries or keys by their positions.
    pub(crate) fn rotate(&mut self, name: &str, x: Value) -> Result<Value> {
        let rope = self.rope();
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
        let op = Op::Rope { x, positions, factors, base, pairs, dims, freq_scale };
        Ok(self.graph.named(name).op(op)?)
    }

    /// [`Self::attend_heads`], projected back to the residual stream's width.
    pub(crate) fn attend(&mut self, q: Value, k: Value, v: Value) -> Result<Value> {
        let heads = self.attend_heads(q, k, v)?;
        self.project_back("attn_output", heads)
    }

    /// Stores the keys and values, and attends over the cache: `[T, heads, head_size]`.
    pub(crate) fn attend_heads(&mut self, q: Value, k: Value, v: Value) -> Result<Value> {
        let Config { heads, kv_heads, head_size, .. } = *self.config;
        let (shape, [k_type, v_type]) =
            ([self.cache.rows(), kv_heads * head_size], self.cache.dtypes);
        let [keys, values] =
            self.layer_state([("cache_k", k_type, &shape), ("cache_v", v_type, &shape)])?;
        let k = self.remember("cache_k.set", keys, k)?;
        let v = self.remember("cache_v.set", values, v)?;
        let (q, scale) = self.scale_scores(q)?;
        let q = self.graph.permute(q, vec![1, 0, 2])?;
        let window = self.window().map_or(usize::MAX, |window| window.size);
        let ranges = Some(self.input(Input::Ranges { window }));
        let sinks = self
            .has("attn_sinks", "weight")
            .then(|| self.weight("attn_sinks", &[Some(heads)]))
            .transpose()?;
        Ok(self.graph.named("attn").flash_attn(q, k, v, None, ranges, sinks, scale)?)
    }

    /// The queries, and what their products with keys are multiplied by.
    fn scale_scores(&mut self, q: Value) -> Result<(Value, f32)> {
        let depth =
            if self.config.scales_by_depth { self.layer.unwrap_or_default() + 1 } else { 1 };
        let (scale, rope) = (self.config.attention_scale / depth as f32, self.rope());
        let Some(gains) = &rope.query_gains else { return Ok((q, scale * rope.score_scale)) };
        let gains = self.graph.constant("rope_gains", gains);
        Ok((self.graph.named("rope_q.mul").mul(q, gains)?, scale))
    }

    /// The product of the joined heads with the matrix `part`, for the tokens that have work left.
    pub(crate) fn project_back(&mut self, part: &'static str, heads: Value) -> Result<Value> {
        let joined = self.join_heads(heads)?;
        let joined = self.wanted_rows("attn_rows", joined)?;
        self.linear(part, joined, Some(self.config.width))
    }

    /// Adds what [`Self::project_back`] gave to the residual stream `x`.
    pub(crate) fn add_attention(&mut self, x: Value, attention: Value) -> Result<Value> {
        let x = self.wanted_rows("residual_rows", x)?;
        Ok(self.graph.named("attn_residual").add(attention, x)?)
    }

    /// After the last layer's attention, a token whose logits nobody wants has no more work to do.
    fn wanted_rows(&mut self, name: &str, x: Value) -> Result<Value> {
        if !self.bucket.one_row || self.layer != Some(self.config.layers - 1) {
            return Ok(x);
        }
        let row = self.input(Input::LastToken);
        Ok(self.graph.named(name).get_rows(x, row)?)
    }

    /// Writes this step's rows into a cache, and gives all of it as `[kv_heads, rows, head_size]`.
    /// In training those rows are all.
    fn remember(&mut self, name: &str, cache: Value, heads: Value) -> Result<Value> {
        if self.tuning.is_some() {
            let heads = self.converted(heads, self.graph.ty(cache)?.dtype)?;
            return Ok(self.graph.permute(heads, vec![1, 0, 2])?);
        }
        let (rows, slots) = (self.join_heads(heads)?, self.input(Input::Slots));
        let cache = self.graph.named(name).set_rows(cache, rows, slots)?;
        let cache = self.split_heads(cache, self.config.head_size)?;
        Ok(self.graph.permute(cache, vec![1, 0, 2])?)
    }

    fn rope(&self) -> &'a Rope {
        self.window().map_or(&self.config.rope, |window| &window.rope)
    }

    fn window(&self) -> Option<&'a Window> {
        self.config.window.as_ref().filter(|window| window.layers.has(self.layer))
    }
}
