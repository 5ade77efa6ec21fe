//! The gradients of `rope` and `flash_attn`. Only a mask's needs the matrix of all scores.

use opdock_ops::RopePairs;

use super::{IS_GRADIENT, Rule, Tape};
use crate::{DType, Op, Result, Value};

/// `lse_g` is the gradient of attention's second result.
pub fn rule(t: &mut Tape, op: Op<Value>, y: Value, g: Value, lse_g: Option<Value>) -> Result<Rule> {
    let again = |t: &mut Tape, value: Option<Value>| value.map(|x| t.forward(x)).transpose();
    match op {
        Op::Rope { x, positions, factors, base, pairs, dims, freq_scale } => {
            let positions = t.forward(positions)?;
            t.give(x, |t| {
                let factors = again(t, factors)?;
                t.op(Op::RopeBack { grad: g, positions, factors, base, pairs, dims, freq_scale })
            })?;
            let Some(factors) = factors else { return Ok(Rule::Given) };
            // An angle is position·frequency / factor.
            t.give(factors, |t| {
                let ([count], [tokens]) = (t.extents(factors)?, t.extents(positions)?);
                let turns = t.wide(y).and_then(|y| angle_gradients(t, y, g, pairs, count))?;
                let positions = t.cast(positions, DType::F32)?;
                let weighted = t.view(positions, &[tokens, 1, 1]).and_then(|p| t.mul(turns, p))?;
                let sums = t.repeat_back(weighted, vec![1, count])?;
                let frequency =
                    move |_, pair| -freq_scale * base.powf(-(pair as f32) / count as f32);
                let sums = t.table([1, count], frequency).and_then(|table| t.mul(sums, table))?;
                t.wide(factors).and_then(|f| t.sqr(f)).and_then(|square| t.div(sums, square))
            })?;
        }
        Op::FlashAttn { q, k, v, mask, ranges, sinks, scale, softcap, precise, .. } => {
            let out = t.forward(y)?;
            let lse = t.log_sum_exp(out)?;
            let mut delta = t.dots(g, out).and_then(|dots| t.shaped_like(dots, lse))?;
            if let Some(lse_g) = lse_g {
                delta = t.sub(delta, lse_g)?;
            }
            let (wanted, learned_mask) = ([q, k, v], mask);
            let (q, k, v) = (t.forward(q)?, t.decoded(k)?, t.decoded(v)?);
            let (grad, mask, ranges) = (g, again(t, mask)?, again(t, ranges)?);
            let back = Op::FlashAttnBack {
                grad,
                q,
                k,
                v,
                lse,
                delta,
                mask,
                ranges,
                scale,
                softcap,
                precise,
            };
            let first = t.op(back.clone())?;
            for (index, input) in wanted.into_iter().enumerate() {
                t.give(input, |t| {
                    t.result(first, index).and_then(|g| t.permute(g, vec![1, 0, 2]))
                })?;
            }
            if let Some(sinks) = sinks {
                t.give_summed(sinks, |t| {
                    let shares = t.wide(sinks).and_then(|sinks| weights(t, sinks, lse))?;
                    t.mul(shares, delta).and_then(|pull| t.neg(pull))
                })?;
            }
            if let Some(mask) = learned_mask {
                t.give_summed(mask, |t| score_gradients(t, back))?;
            }
        }
        _ => return Ok(IS_GRADIENT),
    }
    Ok(Rule::Given)
}

/// `[T,H,count]`: the gradient of the angle of each pair of `y`.
fn angle_gradients(
    t: &mut Tape,
    y: Value,
    g: Value,
    pairs: RopePairs,
    count: usize,
) -> Result<Value> {
    let [tokens, heads, _] = t.extents(y)?;
    let mut member = |x, which: usize| match pairs {
        RopePairs::Adjacent => {
            let turned = t.part(x, 2, 0..2 * count)?;
            let paired = t.view(turned, &[tokens, heads, count, 2])?;
            t.part(paired, 3, which..which + 1).and_then(|x| t.view(x, &[tokens, heads, count]))
        }
        _ => t.part(x, 2, which * count..(which + 1) * count),
    };
    let [a, b, a_g, b_g] = [member(y, 0)?, member(y, 1)?, member(g, 0)?, member(g, 1)?];
    let [forwards, backwards] = [t.mul(b_g, a)?, t.mul(a_g, b)?];
    t.sub(forwards, backwards)
}

/// exp(score − lse), and 0 for a score of −∞, even where no key is seen and lse is −∞ too.
fn weights(t: &mut Tape, scores: Value, lse: Value) -> Result<Value> {
    let lse = t.clamp(lse, f32::MIN, f32::INFINITY)?;
    let exponents = t.sub(scores, lse).and_then(|x| t.clamp(x, f32::NEG_INFINITY, 0.0))?;
    t.exp(exponents)
}

/// `[H,T,S]`: the gradient of each score, from the operands of `flash_attn_back`.
fn score_gradients(t: &mut Tape, back: Op<Value>) -> Result<Value> {
    let Op::FlashAttnBack { grad, q, k, v, lse, delta, mask, ranges, scale, softcap, precise } =
        back
    else {
        unreachable!("the caller has just built it");
    };
    let ([heads, tokens, _], [_, keys, _]) = (t.extents(q)?, t.extents(k)?);
    let mut by_head = |x| t.transpose(x).and_then(|x| t.view(x, &[heads, tokens, 1]));
    let (lse, delta) = (by_head(lse)?, by_head(delta)?);
    let mut scores = t.op(Op::MulMat { w: k, x: q, precise }).and_then(|x| t.scale(x, scale))?;
    if softcap != 0.0 {
        let squashed = t.scale(scores, softcap.recip()).and_then(|x| t.tanh(x))?;
        scores = t.scale(squashed, softcap)?;
    }
    let scores = mask.map_or(Ok(scores), |mask| t.add(scores, mask))?;
    let mut shares = weights(t, scores, lse)?;
    if let Some(ranges) = ranges {
        let (ranges, key) = (t.cast(ranges, DType::F32)?, t.arange(0.5, keys as f64, 1.0)?);
        let [start, end] = [t.part(ranges, 1, 0..1)?, t.part(ranges, 1, 1..2)?];
        for inside in [t.greater(key, start)?, t.greater(end, key)?] {
            shares = t.mul(shares, inside)?;
        }
    }
    let x = t.permute(grad, vec![1, 0, 2])?;
    let pulls = t.op(Op::MulMat { w: v, x, precise }).and_then(|dots| t.sub(dots, delta))?;
    t.mul(shares, pulls)
}
