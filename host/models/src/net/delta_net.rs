//! The gated delta net: a layer that folds the past into a state of fixed size, in place of a cache.

use opdock::{DType, Value};

use super::{Input, Net};
use crate::config::DeltaNet;
use crate::error::Result;
use crate::weights::Name;

impl Net<'_> {
    /// The layer's result for `x[T, width]`, before its output product: `[T, value_heads · value_size]`.
    pub(crate) fn delta_net(&mut self, x: Value, sizes: &DeltaNet) -> Result<Value> {
        let DeltaNet { key_heads, key_size, value_heads, value_size, taps, .. } = *sizes;
        let (keys, values) = (2 * key_heads * key_size, value_heads * value_size);
        let mixed = self.linear("attn_qkv", x, Some(keys + values))?;
        let [recent, memory] = self.layer_state([
            ("recent", DType::F32, &[taps - 1, keys + values]),
            ("memory", DType::F32, &[value_heads, key_size, value_size]),
        ])?;
        let mixed = self.convolve(mixed, recent, taps)?;

        let [q, k] = self.unit_keys(mixed, sizes)?;
        let v = self.graph.slice(mixed, 1, keys as i64, (keys + values) as i64)?;
        let v = self.split_heads(v, value_size)?;
        let decay = self.decay(x, value_heads)?;
        let beta = self.linear("ssm_beta", x, Some(value_heads))?;
        let beta = self.graph.named("ssm_beta.sigmoid").sigmoid(beta)?;
        let length = self.input(Input::Length);
        let heads = self.graph.named("ssm").gated_delta_net(
            q,
            k,
            v,
            decay,
            beta,
            memory,
            None,
            Some(length),
        )?;

        let heads = self.rms_normalise("ssm_norm", heads)?;
        let heads = self.join_heads(heads)?;
        let gate = self.linear("attn_gate", x, Some(values))?;
        Ok(self.graph.named("ssm_gated").swiglu(gate, heads)?)
    }

    /// A causal convolution over time, then silu. `recent` holds the last `taps − 1` rows fed.
    fn convolve(&mut self, x: Value, recent: Value, taps: usize) -> Result<Value> {
        let kernel = self.weight("ssm_conv1d", &[Some(self.row_len(x)), Some(taps)])?;
        let window = self.graph.named("ssm_window").concat(recent, x, 0)?;
        let last = self.input(Input::LastRows { count: taps - 1 });
        let all = self.input(Input::FirstRows { count: taps - 1 });
        let tail = self.graph.named("ssm_tail").get_rows(window, last)?;
        self.graph.named("recent.set").set_rows(recent, tail, all)?;

        let by_channel = self.graph.permute(window, vec![1, 0])?;
        let y = self.graph.named("ssm_conv1d").ssm_conv(by_channel, kernel)?;
        Ok(self.graph.named("ssm_conv1d.silu").silu(y)?)
    }

    /// The queries and keys at the start of each row, of length 1, repeated for each value head.
    fn unit_keys(&mut self, mixed: Value, sizes: &DeltaNet) -> Result<[Value; 2]> {
        /// Added to the squared length, as transformers does; `l2_norm` would only bound the length.
        const EPS: f32 = 1e-6;

        let DeltaNet { key_heads, key_size, value_heads, tiled, .. } = *sizes;
        let (tokens, copies, size) = (self.bucket.tokens, value_heads / key_heads, key_size as f32);
        let x = self.graph.slice(mixed, 1, 0, (2 * key_heads * key_size) as i64)?;
        let x = self.split_heads(x, key_size)?;
        let x = self.graph.named("ssm_keys.norm").rms_norm(x, EPS / size)?;
        let mut x = self.graph.named("ssm_keys").scale(x, size.powf(-0.5))?;
        if copies > 1 {
            let shape = |copies| match tiled {
                true => [tokens, 2, copies, key_heads, key_size],
                false => [tokens, 2, key_heads, copies, key_size],
            };
            x = self.graph.reshape(x, shape(1).map(|extent| extent as i64).into())?;
            x = self.graph.named("ssm_keys.repeat").repeat(x, shape(copies).into())?;
            x = self.split_heads(x, key_size)?;
        }
        let heads = value_heads as i64;
        Ok([self.graph.slice(x, 1, 0, heads)?, self.graph.slice(x, 1, heads, 2 * heads)?])
    }

    /// The logarithm of how much of its state each head keeps: a·softplus(alpha(x) + dt).
    fn decay(&mut self, x: Value, heads: usize) -> Result<Value> {
        let rate =
            self.tensor(Name { layer: self.layer, part: "ssm_a", kind: "" }, &[Some(heads)])?;
        let bias =
            self.tensor(Name { layer: self.layer, part: "ssm_dt", kind: "bias" }, &[Some(heads)])?;
        let step = self.linear("ssm_alpha", x, Some(heads))?;
        let step = self.graph.named("ssm_dt").add(step, bias)?;
        let step = self.graph.named("ssm_dt.softplus").softplus(step)?;
        Ok(self.graph.named("ssm_decay").mul(step, rate)?)
    }
}
