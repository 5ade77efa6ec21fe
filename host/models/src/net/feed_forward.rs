//! The gated feed-forward: dense, or of experts, where each token is routed to a few and their
//! results are mixed.

use opdock::Value;

use super::{Glu, Net};
use crate::config::Experts;
use crate::error::Result;
use crate::weights::Name;

impl Net<'_> {
    /// down(glu(gate(x), up(x))). Where the model has experts, the weighted sum of that over each
    /// token's likeliest ones.
    pub(crate) fn gated_feed_forward(&mut self, x: Value, glu: Glu) -> Result<Value> {
        let width = Some(self.config.width);
        let Some(experts) = self.config.experts else {
            let gate = self.linear("ffn_gate", x, None)?;
            let up = self.linear("ffn_up", x, Some(self.row_len(gate)))?;
            let hidden = glu(self.graph.named("ffn_glu"), gate, up)?;
            return self.linear("ffn_down", hidden, width);
        };
        let tokens = self.shape(x)[0] as i64;
        let (ids, shares) = self.route(x, experts)?;
        let x = self.graph.reshape(x, vec![tokens, 1, -1])?;
        let gate = self.expert_linear("ffn_gate_exps", x, ids, experts, None)?;
        let up = self.expert_linear("ffn_up_exps", x, ids, experts, Some(self.row_len(gate)))?;
        let hidden = glu(self.graph.named("ffn_glu"), gate, up)?;
        let results = self.expert_linear("ffn_down_exps", hidden, ids, experts, width)?;
        // results[T, used, width] and shares[T, used, 1], summed over the experts.
        let mixed = self.graph.named("ffn_mix").out_prod(results, shares)?;
        Ok(self.graph.reshape(mixed, vec![tokens, -1])?)
    }

    /// As [`Self::linear`], with the matrix and the bias of the expert that each id names.
    fn expert_linear(
        &mut self,
        part: &'static str,
        x: Value,
        ids: Value,
        experts: Experts,
        outputs: Option<usize>,
    ) -> Result<Value> {
        let matrices = self.weight(part, &[Some(experts.count), outputs, Some(self.row_len(x))])?;
        let y = self.graph.named(part).mul_mat_id(matrices, x, ids)?;
        if !self.has(part, "bias") {
            return Ok(y);
        }
        let name = Name { layer: self.layer, part, kind: "bias" };
        let biases = self.tensor(name, &[Some(experts.count), Some(self.row_len(y))])?;
        Ok(self.graph.named(format!("{part}.add")).add_id(y, biases, ids)?)
    }

    /// Each token's experts, `[T, used]`, and their shares, `[T, used, 1]`.
    fn route(&mut self, x: Value, experts: Experts) -> Result<(Value, Value)> {
        let tokens = self.shape(x)[0] as i64;
        let scores = self.linear("ffn_gate_inp", x, Some(experts.count))?;
        let probabilities = self.graph.named("route.soft_max").soft_max(scores, None)?;
        let ids = self.graph.named("route.ids").top_k(probabilities, experts.used)?;
        let table = self.graph.reshape(probabilities, vec![tokens, -1, 1])?;
        let shares = self.graph.named("route.shares").get_rows(table, ids)?;
        if !experts.normalised {
            return Ok((ids, shares));
        }
        let shares = self.graph.reshape(shares, vec![tokens, -1])?;
        let total = self.graph.named("route.total").sum_rows(shares)?;
        let shares = self.graph.named("route.normalised").div(shares, total)?;
        Ok((ids, self.graph.reshape(shares, vec![tokens, -1, 1])?))
    }
}
