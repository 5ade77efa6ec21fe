//! The fused choice of experts. Its shader numbers the steps as `RoutingStep` does.

use opdock_sdk::{Node, Routing};
use opdock_shaders as shaders;

use crate::dispatch::{Dispatch, Selection, require};
use crate::driver::adapter::Caps;

/// The most experts whose keys one lane holds.
const MOST_PER_LANE: usize = 32;

pub fn select(nodes: &[&Node], caps: &Caps) -> Selection {
    let Routing { logits, scoring, bias, ids, sharing, least_total, factor, shares, .. } =
        Routing::of(nodes)?;
    let (tokens, experts, used) = (logits.rows(), logits.row_len(), ids.row_len());
    let lanes = caps.subgroup_size;
    let per_lane = experts.div_ceil(lanes).next_power_of_two();
    require(used <= lanes && per_lane <= MOST_PER_LANE)?;
    Ok(Dispatch::new(&shaders::ROUTING, tokens.div_ceil(Dispatch::THREADS / lanes))
        .constants([
            lanes as u32,
            scoring as u32,
            sharing as u32,
            bias.is_some().into(),
            per_lane as u32,
        ])
        .read(logits)
        .read_optional(bias)
        .write(ids)
        .write(shares)
        .uints([tokens, experts, used])
        .float(least_total)
        .float(factor)
        .into())
}
