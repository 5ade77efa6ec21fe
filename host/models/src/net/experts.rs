//! A feed-forward of experts: route each token to a few, and mix what they give.

use opdock::Value;

use super::Net;
use crate::config::Experts;
use crate::error::Result;

impl Net<'_> {
    /// The weighted sum, over each token's likeliest experts, of down(silu(gate(x))·up(x)).
    pub(crate) fn mixture(&mut self, x: Value, experts: Experts) -> Result<Value> {
        let (tokens, width) = (self.shape(x)[0] as i64, self.config.width);
        let (ids, shares) = self.route(x, experts)?;
        let x = self.graph.reshape(x, vec![tokens, 1, -1])?;
        let product = |net: &mut Self, part: &'static str, x, outputs| -> Result<Value> {
            let matrices =
                net.weight(part, &[Some(experts.count), outputs, Some(net.row_len(x))])?;
            Ok(net.graph.named(part).mul_mat_id(matrices, x, ids)?)
        };
        let gate = product(self, "ffn_gate_exps", x, None)?;
        let up = product(self, "ffn_up_exps", x, Some(self.row_len(gate)))?;
        let hidden = self.graph.named("ffn_glu").swiglu(gate, up)?;
        let results = product(self, "ffn_down_exps", hidden, Some(width))?;
        // results[T, used, width] and shares[T, used, 1], summed over the experts.
        let mixed = self.graph.named("ffn_mix").out_prod(results, shares)?;
        Ok(self.graph.reshape(mixed, vec![tokens, -1])?)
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
