//! The fused choice of experts. Its shader numbers the steps as `RoutingStep` does.

use opdock_sdk::{Node, Routing};

use crate::driver::adapter::Caps;
use crate::launch::{Launch, Params, Selection, require};

/// The most experts whose keys one lane holds.
const MOST_PER_LANE: usize = 32;

pub fn select(nodes: &[&Node], _: &Caps) -> Selection {
    let Routing { logits, scoring, bias, ids, sharing, least_total, factor, shares, .. } =
        Routing::of(nodes)?;
    let (tokens, experts, used) = (logits.rows(), logits.row_len(), ids.row_len());
    let per_lane = experts.div_ceil(32).next_power_of_two();
    require(used <= 32 && per_lane <= MOST_PER_LANE)?;
    Ok(Launch::new("routing", tokens.div_ceil(4), 32 * tokens.min(4))
        .constant("BOUNDS", 128)
        .constant("PER_LANE", per_lane)
        .read("logits", logits)
        .read_optional("bias", bias)
        .write("ids", ids)
        .write("shares", shares)
        .uint("tokens", tokens)
        .uint("experts", experts)
        .uint("used", used)
        .uint("scoring", scoring as usize)
        .uint("sharing", sharing as usize)
        .float("least_total", least_total)
        .float("factor", factor)
        .into())
}
