//! The ops on whole rows.

use opdock_sdk::{Refusal, Tensor};

use super::movement::{tile, tiling};
use crate::builder::{Builder, Made};
use crate::library::RawTensor;

/// The CPU adds a running sum's terms one after another, in f32. Up to here that is exact enough.
const SHORT_SUM: usize = 4096;
/// The longest row that early versions sort in reasonable time: enough for a router's experts.
const SHORT_SORT: usize = 1024;
/// Vulkan gives `rms_norm` a workgroup for each step along each axis, and may have only so many.
const MAX_WORKGROUPS: usize = 65_535;

fn is_vulkan(b: &Builder) -> bool {
    b.adapter.name.starts_with("Vulkan")
}

/// The sums of runs of `len` values.
pub fn sum(b: &mut Builder, x: &Tensor, len: usize) -> Result<RawTensor, Refusal> {
    let x = b.floats(x, [1, 1, x.len() / len, len])?;
    b.sum_rows(x)
}

pub fn mean(b: &mut Builder, x: &Tensor) -> Result<RawTensor, Refusal> {
    let sums = sum(b, x, x.row_len())?;
    b.scale_bias(sums, 1.0 / x.row_len() as f32, 0.0)
}

pub fn cumsum(b: &mut Builder, x: &Tensor) -> Result<RawTensor, Refusal> {
    // Vulkan lays the rows out in a cube of this side, and would write those that fill it up too.
    let is_whole = |side: &usize| x.rows() <= *side || x.rows().is_multiple_of(*side);
    if is_vulkan(b) && ![512, 512 * 512].iter().all(is_whole) {
        return Err(Refusal::because("ggml's Vulkan would write past this many rows"));
    }
    if x.row_len() > SHORT_SUM {
        b.reduce_precision();
    }
    let x = b.matrix(x)?;
    b.cumsum(x)
}

pub fn argmax(b: &mut Builder, x: &Tensor) -> Result<RawTensor, Refusal> {
    let x = b.matrix(x)?;
    b.argmax(x)
}

/// The first `count` indices of each sorted row. ggml's own `top_k` leaves them in any order.
pub fn sort(
    b: &mut Builder,
    x: &Tensor,
    descending: bool,
    count: usize,
) -> Result<RawTensor, Refusal> {
    if b.adapter.ggml.version.is_early() && x.row_len() > SHORT_SORT {
        return Err(Refusal::because("this ggml sorts in quadratic time"));
    }
    if is_vulkan(b) && x.row_len() > SHORT_SORT {
        return Err(Refusal::because("ggml's Vulkan can hang on rows this long"));
    }
    let matrix = b.matrix(x)?;
    let order = b.argsort(matrix, descending.into())?;
    if count == x.row_len() {
        return Ok(order);
    }
    let first = b.view(order, [1, 1, x.rows(), count], order.strides(), 0);
    b.cont(first)
}

/// Normalises runs of `len` values.
pub fn norm<'a>(
    b: &mut Builder<'a>,
    op: fn(&mut Builder<'a>, RawTensor, f32) -> Result<RawTensor, Refusal>,
    x: &Tensor,
    len: usize,
    eps: f32,
) -> Result<RawTensor, Refusal> {
    b.reduce_precision_off_cpu();
    let rows = x.len() / len;
    let most = if b.is_cpu() { rows } else { MAX_WORKGROUPS };
    let planes = (rows.div_ceil(most)..=most).find(|&planes| rows.is_multiple_of(planes));
    let planes = planes.ok_or(Refusal::because("the rows do not fit in a GPU's grid"))?;
    let x = b.floats(x, [1, planes, rows / planes, len])?;
    op(b, x, positive(eps)?)
}

/// Some versions assert that ε is above 0.
pub fn positive(eps: f32) -> Result<f32, Refusal> {
    if eps > 0.0 { Ok(eps) } else { Err(Refusal::because("ggml needs an eps above 0")) }
}

pub fn soft_max(
    b: &mut Builder,
    x: &Tensor,
    mask: Option<&Tensor>,
    scale: f32,
) -> Result<RawTensor, Refusal> {
    b.reduce_precision_off_cpu();
    let matrix = [1, 1, x.rows(), x.row_len()];
    let scores = b.floats(x, matrix)?;
    let mask = match mask {
        None => None,
        Some(mask) => {
            let (whole, [part]) = tiling(&x.shape, [&mask.shape])?;
            let part = b.floats(mask, part)?;
            let tiled = tile(b, part, whole)?;
            Some(b.reshape(tiled, matrix))
        }
    };
    let shares = b.soft_max_ext(scores, mask, scale, 0.0)?;
    // A row that is all −∞ would give NaN. A sink far below any real score takes its whole share.
    let sink = b.literal(f32::MIN);
    if b.set_sinks(Made::SoftMax(shares), Some(sink)).is_ok() && !b.adapter.supports(shares) {
        b.set_sinks(Made::SoftMax(shares), None)?;
    }
    Ok(shares)
}
