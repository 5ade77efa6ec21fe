//! Stand-ins for the recurrent ops.
//!
//! A gated delta net takes its tokens a chunk at a time. With γ the running sum of g in a chunk,
//! Γ[t,j] = exp(γ[t] − γ[j]) for j ≤ t, and S the state before the chunk, what the tokens write is
//!
//! ```text
//! U = (I + L)⁻¹ · β·(V − exp(γ)·K S)      L = β·Γ·K Kᵀ, below the diagonal
//! out = (exp(γ)·Q S + (Γ·Q Kᵀ) U) / √D    S ← exp(γ[last])·S + Kᵀ (Γ[last,·]·U)
//! ```

use super::{IS_GRADIENT, Rule, Tape};
use crate::{DType, Op, Result, Value};

/// A power of two. A state is kept for each chunk, and a token's work grows with it.
const CHUNK: usize = 64;
/// A stand-in has nodes of its own for each tap or chunk.
const MAX_STEPS: usize = 1024;

pub fn rule(t: &mut Tape, op: Op<Value>) -> Result<Rule> {
    let results = match op {
        Op::SsmConv { x, w } => {
            let ([channels, length], [_, taps]) = (t.extents(x)?, t.extents(w)?);
            if taps > MAX_STEPS {
                return Ok(Rule::Refused("it has more than 1,024 taps"));
            }
            let (x, tokens) = (t.converted(x, DType::F32)?, length + 1 - taps);
            let mut sum = t.fill(vec![channels, tokens], 0.0, DType::F32)?;
            for tap in 0..taps {
                let [x, w] = [t.part(x, 1, tap..tap + tokens)?, t.part(w, 1, tap..tap + 1)?];
                sum = t.mul(x, w).and_then(|term| t.add(sum, term))?;
            }
            vec![t.transpose(sum)?]
        }
        Op::GatedDeltaNet { q, k, v, g, beta, state, slots, lengths } => {
            let runs = slots.map_or(Ok([1]), |slots| t.extents(slots))?[0];
            if t.ty(q)?.shape[0] / runs > MAX_STEPS * CHUNK {
                return Ok(Rule::Refused("a run has more than 65,536 tokens"));
            }
            delta_net(t, [q, k, v, g, beta], state, runs, slots, lengths)?
        }
        _ => return Ok(IS_GRADIENT),
    };
    Ok(Rule::StandIn(results))
}

fn delta_net(
    t: &mut Tape,
    operands: [Value; 5],
    state: Value,
    runs: usize,
    slots: Option<Value>,
    lengths: Option<Value>,
) -> Result<Vec<Value>> {
    let ([tokens, heads, depth], [_, _, width]) =
        (t.extents(operands[0])?, t.extents(operands[2])?);
    let run_len = tokens / runs;
    let chunk = run_len.next_power_of_two().min(CHUNK);
    let chunks = run_len.div_ceil(chunk).max(1);

    // A token that does not count has zeros for all five, and so reads and changes nothing.
    let mut counts = t.fill(vec![runs, run_len], 1.0, DType::F32)?;
    let place = t.arange(0.0, run_len as f64, 1.0)?;
    let no_slot = t.fill(vec![], -1.0, DType::F32)?;
    for (limits, bound) in [(lengths, place), (slots, no_slot)] {
        if let Some(limits) = limits {
            let limits = t.cast(limits, DType::F32).and_then(|x| t.view(x, &[runs, 1]))?;
            counts = t.greater(limits, bound).and_then(|inside| t.mul(counts, inside))?;
        }
    }
    let counts = t.view(counts, &[runs, run_len, 1, 1])?;
    let mut chunked = |x: Value, len: usize| {
        let x = t.view(x, &[runs, run_len, heads, len]).and_then(|x| t.mul(counts, x))?;
        let x = t.pad(x, vec![0; 4], vec![0, chunks * chunk - run_len, 0, 0])?;
        let x = t.view(x, &[runs, chunks, chunk, heads, len])?;
        let x = t.permute(x, vec![1, 0, 3, 2, 4])?;
        t.view(x, &[chunks, runs * heads, chunk, len])
    };
    let [q, k, v, g, beta] = operands;
    let operands = [
        chunked(q, depth)?,
        chunked(k, depth)?,
        chunked(v, width)?,
        chunked(g, 1)?,
        chunked(beta, 1)?,
    ];

    let state_len = heads * depth * width;
    let held = if slots.is_some() { t.ty(state)?.shape[0] } else { 1 };
    let table = t.view(state, &[held, state_len])?;
    let first = slots.map_or(Ok(table), |slots| t.rows_or_zeros(table, slots))?;
    let first = t.view(first, &[1, runs * heads, depth, width])?;
    let (out, last) = scan(t, operands, first)?;

    let out = t.view(out, &[chunks, runs, heads, chunk, width])?;
    let out = t.permute(out, vec![1, 0, 3, 2, 4])?;
    let out = t.view(out, &[runs, chunks * chunk, heads, width])?;
    let out = t.part(out, 1, 0..run_len).and_then(|out| t.view(out, &[tokens, heads, width]))?;
    let mut last = t.view(last, &[runs, state_len])?;
    if let Some(slots) = slots {
        // The copy keeps the op's own state from being updated a second time.
        last = t.cont(table).and_then(|table| t.set_rows(table, last, slots))?;
    }
    Ok(vec![t.scale(out, (depth as f32).powf(-0.5))?, t.shaped_like(last, state)?])
}

/// The operands are `[chunks, heads, chunk, …]`. Gives the results, unscaled, and the last state.
fn scan(t: &mut Tape, [q, k, v, g, beta]: [Value; 5], mut state: Value) -> Result<(Value, Value)> {
    let [chunks, _, chunk, _] = t.extents(q)?;
    let seen = t.table([chunk; 2], |token, earlier| (earlier <= token).into())?;
    let along = t.transpose(g).and_then(|g| t.cumsum(g))?;
    let sums = t.transpose(along)?;
    let exponents = t.sub(sums, along).and_then(|x| t.mul(x, seen))?;
    let decays = t.exp(exponents).and_then(|x| t.mul(x, seen))?;
    let (kept, reads) = (t.exp(sums)?, t.mul_mat(k, q).and_then(|dots| t.mul(dots, decays))?);
    let lower = t.mul_mat(k, k).and_then(|x| t.mul(x, decays)).and_then(|x| t.mul(x, beta))?;
    let inverse = invert(t, lower, chunk)?;
    let to_end = t.part(decays, 2, chunk - 1..chunk).and_then(|last| t.transpose(last))?;

    let mut outs = Vec::new();
    for index in 0..chunks {
        let all = [q, k, v, beta, kept, reads, inverse, to_end];
        let [q, k, v, beta, kept, reads, inverse, to_end] =
            all.map(|x| t.part(x, 0, index..index + 1));
        let (k, kept) = (k?, kept?);
        let known = times(t, k, state).and_then(|x| t.mul(x, kept))?;
        let news = t.sub(v?, known).and_then(|x| t.mul(x, beta?))?;
        let written = times(t, inverse?, news)?;
        let old = times(t, q?, state).and_then(|x| t.mul(x, kept))?;
        outs.push(times(t, reads?, written).and_then(|new| t.add(old, new))?);
        let added = t.mul(written, to_end?).and_then(|written| t.out_prod(written, k))?;
        let faded = t.part(kept, 2, chunk - 1..chunk).and_then(|last| t.mul(state, last))?;
        state = t.add(faded, added)?;
    }
    let out = outs[1..].iter().try_fold(outs[0], |all, &next| t.concat(all, next, 0))?;
    Ok((out, state))
}

/// (I + L)⁻¹, where L is what `lower` has below its diagonal. Each round doubles the diagonal blocks
/// that are inverted, which is as stable as substitution.
fn invert(t: &mut Tape, lower: Value, size: usize) -> Result<Value> {
    let identity = t.table([size; 2], |row, column| (row == column).into())?;
    let mut inverse = t.shape(lower).and_then(|shape| t.repeat(identity, shape))?;
    for level in 0..size.ilog2() {
        let joins = move |row: usize, column: usize| row > column && (row ^ column) >> level == 1;
        let corners = t.table([size; 2], move |row, column| joins(row, column).into())?;
        let term = t.mul(lower, corners).and_then(|corners| times(t, inverse, corners))?;
        inverse = times(t, term, inverse).and_then(|term| t.sub(inverse, term))?;
    }
    Ok(inverse)
}

/// The ordinary product of two stacks of matrices.
fn times(t: &mut Tape, left: Value, right: Value) -> Result<Value> {
    t.transpose(left).and_then(|left| t.out_prod(right, left))
}
