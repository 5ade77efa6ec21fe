//! `gated_delta_net` and `ssm_conv`.

use opdock_sdk::{Refusal, Tensor};

use crate::launch::{Launch, Params, Selection};

/// The most values of a column that one lane holds.
const MOST_OWN: usize = 32;
const THREADS: usize = 128;

/// The state is updated where it lies.
pub fn gated_delta_net(
    [q, k, v, g, beta]: [&Tensor; 5],
    [slots, lengths]: [Option<&Tensor>; 2],
    [out, state]: [&Tensor; 2],
) -> Selection {
    let (tokens, heads, k_len, v_len) = (q.shape[0], q.shape[1], q.shape[2], v.shape[2]);
    let (runs, slot_count) = slots.map_or((1, 1), |slots| (slots.len(), state.shape[0]));
    // Eight values a lane balance its arithmetic against the shuffles that sum a column.
    let shards = k_len.div_ceil(8).next_power_of_two().clamp(8, 32);
    let own = k_len.div_ceil(shards).next_power_of_two().max(8);
    if own > MOST_OWN {
        return Err(Refusal::because(format!("D may be at most {}", shards * MOST_OWN)));
    }
    Ok(Launch::new(
        "gated_delta_net",
        runs * heads * v_len.div_ceil(THREADS / shards).max(1),
        THREADS,
    )
    .constant("BOUNDS", THREADS)
    .constant("SHARDS", shards)
    .constant("OWN", own)
    .dtype("Q_DTYPE", q.dtype)
    .dtype("K_DTYPE", k.dtype)
    .view("q", q)
    .view("k", k)
    .view("v", v)
    .view("g", g)
    .view("beta", beta)
    .view("slots", slots)
    .view("lengths", lengths)
    .write("state", state)
    .write("out", out)
    .size("slot_count", slot_count)
    .uint("run_len", tokens / runs)
    .uint("heads", heads)
    .uint("k_len", k_len)
    .uint("v_len", v_len)
    .float("scale", (k_len as f64).powf(-0.5) as f32)
    .operations(8 * out.len() * k_len)
    .into())
}

pub fn ssm_conv(x: &Tensor, w: &Tensor, out: &Tensor) -> Selection {
    Ok(Launch::over("ssm_conv", out.len())
        .needs_cache()
        .view("x", x)
        .view("w", w)
        .write("out", out)
        .size("len", out.len())
        .size("channels", out.row_len())
        .size("taps", w.row_len())
        .operations(2 * out.len() * w.row_len())
        .into())
}
