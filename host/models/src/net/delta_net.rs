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
        let inputs = [("attn_qkv", keys + values), ("attn_gate", values)];
        let [mixed, gate] = self.linear_pair("attn_qkv_gate", inputs, x)?;
        let rates = [("ssm_beta", value_heads), ("ssm_alpha", value_heads)];
        let [beta, alpha] = self.linear_pair("ssm_beta_alpha", rates, x)?;
        let sequences = self.cache.sequences;
        let [recent, memory] = self.layer_state([
            ("recent", DType::F32, &[sequences * (taps - 1), keys + values]),
            ("memory", DType::F32, &[sequences, value_heads, key_size, value_size]),
        ])?;
        let mixed = self.convolve(mixed, recent, taps)?;

        let [q, k] = self.unit_keys(mixed, sizes)?;
        let v = self.graph.slice(mixed, 1, keys as i64, (keys + values) as i64)?;
        let v = self.split_heads(v, value_size)?;
        let decay = self.decay(alpha, value_heads)?;
        let beta = self.graph.named("ssm_beta.sigmoid").sigmoid(beta)?;
        let [slots, lengths] =
            [Input::Sequences, Input::Lengths].map(|input| Some(self.input(input)));
        let heads = self
            .graph
            .named("ssm")
            .gated_delta_net(q, k, v, decay, beta, memory, slots, lengths)?;

        let heads = self.rms_normalise("ssm_norm", heads)?;
        let heads = self.join_heads(heads)?;
        Ok(self.graph.named("ssm_gated").swiglu(gate, heads)?)
    }

    /// The products with two matrices of so many rows each. Some files keep the two as one, `joined`.
    fn linear_pair(
        &mut self,
        joined: &'static str,
        [(first, middle), (second, rest)]: [(&'static str, usize); 2],
        x: Value,
    ) -> Result<[Value; 2]> {
        if !self.has(joined, "weight") {
            return Ok([self.linear(first, x, Some(middle))?, self.linear(second, x, Some(rest))?]);
        }
        let both = self.linear(joined, x, Some(middle + rest))?;
        let (middle, end) = (middle as i64, (middle + rest) as i64);
        Ok([self.graph.slice(both, 1, 0, middle)?, self.graph.slice(both, 1, middle, end)?])
    }

    /// A causal convolution over time, then the activation. `recent` holds the last `taps − 1` rows
    /// that each sequence was fed.
    fn convolve(&mut self, x: Value, recent: Value, taps: usize) -> Result<Value> {
        let (count, channels, (runs, run_len)) = (taps - 1, self.row_len(x), self.bucket.runs());
        let kernel = self.weight("ssm_conv1d", &[Some(channels), Some(taps)])?;
        let by_run = |rows: usize| [runs, rows, channels].map(|extent| extent as i64).to_vec();
        let [held, updated] = [0, -1].map(|padding| self.input(Input::HeldRows { count, padding }));
        let older = self.graph.named("ssm_older").get_rows(recent, held)?;
        let older = self.graph.reshape(older, by_run(count))?;
        let x = self.graph.reshape(x, by_run(run_len))?;
        let window = self.graph.named("ssm_window").concat(older, x, 1)?;
        let window = self.graph.reshape(window, vec![-1, channels as i64])?;
        let last = self.input(Input::LastRows { count });
        let tail = self.graph.named("ssm_tail").get_rows(window, last)?;
        self.graph.named("recent.set").set_rows(recent, tail, updated)?;

        let by_channel = self.graph.permute(window, vec![1, 0])?;
        let mut y = self.graph.named("ssm_conv1d").ssm_conv(by_channel, kernel)?;
        if runs > 1 {
            // The other rows straddle two runs.
            let whole = self.input(Input::FirstRows { count });
            y = self.graph.named("ssm_conv1d.rows").get_rows(y, whole)?;
        }
        Ok((self.config.activation.plain)(self.graph.named("ssm_conv1d.act"), y)?)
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

    /// The logarithm of how much of its state each head keeps: a·softplus(alpha + dt).
    fn decay(&mut self, alpha: Value, heads: usize) -> Result<Value> {
        let rate =
            self.tensor(Name { layer: self.layer, part: "ssm_a", kind: "" }, &[Some(heads)])?;
        let bias =
            self.tensor(Name { layer: self.layer, part: "ssm_dt", kind: "bias" }, &[Some(heads)])?;
        let step = self.graph.named("ssm_dt").add(alpha, bias)?;
        let step = self.graph.named("ssm_dt.softplus").softplus(step)?;
        Ok(self.graph.named("ssm_decay").mul(step, rate)?)
    }
}
