//! `rope` and `flash_attn`, in terms of products, gathers and elementwise ops.

use opdock_ops::RopePairs;

use super::Sketch;
use super::rows::Exponentials;
use crate::{DType, Op, Result, Value};

/// x·cos + partner(x)·sin. A pair's first value turns by the negated angle, which gives its sine the
/// minus sign; a value past `dims` turns by none.
pub fn rope(s: &mut Sketch, op: Op<Value>) -> Result<Option<Vec<Value>>> {
    let Op::Rope { x, positions, factors, base, pairs, dims, freq_scale } = op else {
        return Ok(None);
    };
    let [tokens, heads, width] = s.extents(x)?;
    let (dims, half) = (dims.unwrap_or(width), dims.unwrap_or(width) / 2);
    let pair_and_partner = |column: usize| match pairs {
        _ if column >= dims => (0, column),
        RopePairs::Adjacent => (column / 2, column ^ 1),
        RopePairs::Halves => (column % half, (column + half) % dims),
    };
    let mut frequencies = s.table(&[width], |column| {
        let (pair, partner) = pair_and_partner(column);
        let frequency =
            f64::from(freq_scale) * f64::from(base).powf(-(pair as f64) / half.max(1) as f64);
        f32::from(column.cmp(&partner) as i8) * frequency as f32
    })?;
    if let Some(factors) = factors.filter(|_| half > 0) {
        let (factors, pairs) = (
            s.view(factors, &[half, 1])?,
            s.table(&[width], |column| pair_and_partner(column).0 as i32)?,
        );
        let factors = s.get_rows(factors, pairs)?;
        let factors = s.view(factors, &[width])?;
        frequencies = s.div(frequencies, factors)?;
    }
    let positions = s.cast(positions, DType::F32)?;
    let positions = s.view(positions, &[tokens, 1, 1])?;
    let angles = s.mul(positions, frequencies)?;

    let rows = s.view(x, &[tokens * heads, width])?;
    let (columns, order) =
        (s.transpose(rows)?, s.table(&[width], |column| pair_and_partner(column).1 as i32)?);
    let swapped = s.get_rows(columns, order)?;
    let swapped = s.transpose(swapped)?;
    let partners = s.view(swapped, &[tokens, heads, width])?;

    let (cos, sin) = (s.cos(angles)?, s.sin(angles)?);
    let (kept, turned) = (s.mul(x, cos)?, s.mul(partners, sin)?);
    Ok(Some(vec![s.add(kept, turned)?]))
}

/// Holds the whole `[H,T,S]` matrix of scores. A hidden key gets a share of zero, so unlike the
/// op itself this needs hidden rows of K and V to be finite.
pub fn flash_attn(s: &mut Sketch, op: Op<Value>) -> Result<Option<Vec<Value>>> {
    let Op::FlashAttn { q, k, v, mask, ranges, sinks, scale, softcap, lse, precise } = op else {
        return Ok(None);
    };
    let ([heads, tokens, _], [_, keys, _]) = (s.extents(q)?, s.extents(k)?);
    let products = s.op(Op::MulMat { w: k, x: q, precise })?;
    let mut scores = s.scale(products, if softcap == 0.0 { scale } else { scale / softcap })?;
    if softcap != 0.0 {
        let capped = s.tanh(scores)?;
        scores = s.scale(capped, softcap)?;
    }
    let outside = ranges.map(|ranges| range_mask(s, ranges, tokens, keys)).transpose()?;
    for mask in [mask, outside].into_iter().flatten() {
        scores = s.add(scores, mask)?;
    }
    let mut results = Vec::new();
    let shares = if sinks.is_none() && !lse {
        s.soft_max(scores, None)?
    } else {
        let sinks = sinks.map(|sinks| s.view(sinks, &[heads, 1, 1])).transpose()?;
        let Exponentials { shares, peak, total } = Exponentials::of(s, scores, sinks)?;
        if lse {
            let logarithm = s.log(total)?;
            let sums = s.add(peak, logarithm)?;
            let sums = s.view(sums, &[heads, tokens])?;
            results.push(s.transpose(sums)?);
        }
        shares
    };
    let w = s.transpose(v)?;
    let mixed = s.op(Op::MulMat { w, x: shares, precise })?;
    results.insert(0, s.permute(mixed, vec![1, 0, 2])?);
    Ok(Some(results))
}

/// `[T,S]`: 0 inside each query's range, −∞ outside.
fn range_mask(s: &mut Sketch, ranges: Value, tokens: usize, keys: usize) -> Result<Value> {
    // Looking the bounds up, rather than casting them, reports those that are out of range.
    let (numbers, ranges) =
        (s.table(&[keys + 1, 1], |index| index as f32)?, s.view(ranges, &[2 * tokens])?);
    let bounds = s.get_rows(numbers, ranges)?;
    let bounds = s.view(bounds, &[tokens, 2])?;
    let (starts, ends) = (s.slice(bounds, 1, 0, 1)?, s.slice(bounds, 1, 1, 2)?);
    let (negated, following) =
        (s.table(&[keys], |key| -(key as f32))?, s.table(&[keys], |key| key as f32 + 1.0)?);
    let (early, late) = (s.add(starts, negated)?, s.sub(following, ends)?);
    let distance = s.maximum(early, late)?;
    let distance = s.relu(distance)?;
    // Multiplying by an infinity would turn the zeros into NaN; overflowing leaves them.
    let huge = s.scale(distance, f32::MIN)?;
    s.scale(huge, 2.0)
}
