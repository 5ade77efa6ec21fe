//! The gated feed-forward: dense, or of experts, where each token is routed to a few and their
//! results are mixed.

use opdock::Value;

use super::Net;
use crate::config::Experts;
use crate::error::Result;
use crate::weights::Name;

impl Net<'_> {
    /// down(glu(gate(x), up(x))). Where the layer has experts, the weighted sum of that over each
    /// token's likeliest ones, and over the one that all share if there is one.
    pub(crate) fn gated_feed_forward(&mut self, x: Value) -> Result<Value> {
        let experts = self.config.experts.filter(|_| !self.has("ffn_gate", "weight"));
        let Some(experts) = experts else {
            return self.dense(["ffn_gate", "ffn_up", "ffn_down"], x);
        };
        let mixed = self.mixture(x, experts)?;
        if !self.has("ffn_gate_shexp", "weight") {
            return Ok(mixed);
        }
        let shared = self.dense(["ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp"], x)?;
        // Converters write this one row as a vector or as a matrix.
        let width = Some(self.config.width);
        let as_matrix = self.weight("ffn_gate_inp_shexp", &[Some(1), width]);
        let gate = as_matrix.or_else(|_| self.weight("ffn_gate_inp_shexp", &[width]))?;
        let gate = self.graph.reshape(gate, vec![1, -1])?;
        let share = self.graph.named("ffn_gate_inp_shexp").mul_mat(gate, x)?;
        let share = self.graph.named("ffn_shared.share").sigmoid(share)?;
        let shared = self.graph.named("ffn_shared").mul(shared, share)?;
        Ok(self.graph.named("ffn_shared.add").add(mixed, shared)?)
    }

    fn dense(&mut self, [gate, up, down]: [&'static str; 3], x: Value) -> Result<Value> {
        let gate = self.linear(gate, x, None)?;
        let up = self.linear(up, x, Some(self.row_len(gate)))?;
        let hidden = (self.config.activation.gated)(self.graph.named("ffn_glu"), gate, up)?;
        self.linear(down, hidden, Some(self.config.width))
    }

    fn mixture(&mut self, x: Value, experts: Experts) -> Result<Value> {
        let (tokens, width) = (self.shape(x)[0] as i64, Some(self.config.width));
        let (ids, shares) = self.route(x, experts)?;
        let x = self.graph.reshape(x, vec![tokens, 1, -1])?;
        let [gate, up] = self.expert_gate_and_up(x, ids, experts)?;
        let hidden = (self.config.activation.gated)(self.graph.named("ffn_glu_exps"), gate, up)?;
        let results = self.expert_linear("ffn_down_exps", hidden, ids, experts, width)?;
        // results[T, used, width] and shares[T, used, 1], summed over the experts.
        let mixed = self.graph.named("ffn_mix").out_prod(results, shares)?;
        Ok(self.graph.reshape(mixed, vec![tokens, -1])?)
    }

    /// Some files keep the two matrices as one, the gate's rows first.
    fn expert_gate_and_up(&mut self, x: Value, ids: Value, experts: Experts) -> Result<[Value; 2]> {
        if self.has("ffn_gate_exps", "weight") || !self.has("ffn_gate_up_exps", "weight") {
            let gate = self.expert_linear("ffn_gate_exps", x, ids, experts, None)?;
            let up =
                self.expert_linear("ffn_up_exps", x, ids, experts, Some(self.row_len(gate)))?;
            return Ok([gate, up]);
        }
        let both = self.expert_linear("ffn_gate_up_exps", x, ids, experts, None)?;
        let end = self.row_len(both) as i64;
        Ok([self.graph.slice(both, 2, 0, end / 2)?, self.graph.slice(both, 2, end / 2, end)?])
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
        let matrices = self.narrowed(matrices)?;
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
