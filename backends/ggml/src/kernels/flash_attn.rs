//! Attention. ggml knows only masks, so our ranges become one, over just the keys that some query
//! sees.

use opdock_sdk::{DType, Op, Refusal, Tensor};

use super::movement::tile;
use crate::builder::{Builder, Made, sliced};
use crate::library::RawTensor;
use crate::tables::Table;

pub fn flash_attn(b: &mut Builder, op: Op<&Tensor>) -> Result<RawTensor, Refusal> {
    let Op::FlashAttn { q, k, v, mask, ranges, sinks, scale, softcap, lse, precise } = op else {
        return Err(Refusal::NoKernel);
    };
    let is_f32 = k.dtype == DType::F32 && v.dtype == DType::F32 && mask.is_none();
    if lse {
        return Err(Refusal::because("ggml's attention gives no log-sum-exp"));
    } else if precise && !is_f32 {
        return Err(Refusal::because("ggml's attention is precise only in f32, with no mask"));
    } else if !is_f32 || !b.is_cpu() {
        b.reduce_precision();
    }
    let (tokens, keys) = (q.shape[1], k.shape[1]);
    let rows = tokens.next_multiple_of(b.adapter.ggml.version.mask_rows());
    let outside = ranges.map(|ranges| Table::Mask { ranges: ranges.clone(), keys, rows });
    let form = outside.as_ref().map(|table| b.form(table));
    let seen = form.as_ref().map_or(0..keys, |form| form.span.clone());

    let mut hidden = outside.map(|table| b.table(&table, [1, 1, rows, seen.len()]));
    if let Some(mask) = mask {
        hidden = Some(joined(b, &sliced(mask, 1, seen.clone()), hidden, rows)?);
    }
    // With no mask, the CPU caps the −∞ that fills its last tile of keys, and so gives those a share.
    if hidden.is_none() && softcap != 0.0 {
        let zero = b.table(&Table::Literal(DType::F16, vec![0; 2]), [1; 4]);
        hidden = Some(tile(b, zero, [1, 1, rows, keys])?);
    }
    let queries = if q.dtype == DType::F32 { b.rows(q)? } else { b.shaped(q)? };
    let (k, v) = (b.rows(&sliced(k, 1, seen.clone()))?, b.rows(&sliced(v, 1, seen))?);
    let mut sinks = sinks.map(|sinks| b.shaped(sinks)).transpose()?;
    // Early versions give NaN where a mask hides every key. A sink far below any score takes that row.
    if sinks.is_none() && mask.is_some() && b.adapter.ggml.version.is_early() {
        let lowest = b.literal(f32::MIN);
        sinks = Some(tile(b, lowest, [1, 1, 1, q.shape[0]])?);
    }
    let result = b.flash_attn_ext(queries, k, v, hidden, scale, 0.0, softcap)?;
    b.accumulate_in_f32(Made::FlashAttn(result));
    if sinks.is_some() {
        b.set_sinks(Made::FlashAttn(result), sinks)?;
    }
    match ranges.filter(|_| form.is_some_and(|form| form.irregular)) {
        None => Ok(result),
        Some(ranges) => zero_the_blind(b, result, ranges),
    }
}

/// Some backends divide 0 by 0 for a query that sees no key. It gets a row of zeros instead.
fn zero_the_blind(
    b: &mut Builder,
    result: RawTensor,
    ranges: &Tensor,
) -> Result<RawTensor, Refusal> {
    let [_, tokens, heads, len] = result.shape();
    let by_token = b.reshape(result, [1, 1, tokens, heads * len]);
    let with_zeros = b.pad(by_token, 0, 1, 0, 0)?;
    let picks = b.table(&Table::Sighted { ranges: ranges.clone() }, [1, 1, 1, tokens]);
    b.get_rows(with_zeros, picks)
}

/// The node's own mask plus that of its ranges, in f16, with so many rows.
fn joined(
    b: &mut Builder,
    mask: &Tensor,
    ranges: Option<RawTensor>,
    rows: usize,
) -> Result<RawTensor, Refusal> {
    let mut sum = b.matrix(mask)?;
    if rows > mask.rows() {
        sum = b.pad(sum, 0, (rows - mask.rows()) as i32, 0, 0)?;
    }
    if let Some(ranges) = ranges {
        let floats = b.temporary(DType::F32, ranges.shape());
        let floats = b.cpy(ranges, floats)?;
        sum = b.add(sum, floats)?;
    }
    let halves = b.temporary(DType::F16, sum.shape());
    b.cpy(sum, halves)
}
