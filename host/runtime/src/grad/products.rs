//! The gradients of the matrix products. A weight stays in its dtype, and the product that gives
//! its gradient is as precise as the one that used it.

use super::{IS_GRADIENT, Rule, Tape};
use crate::{DType, Op, Result, Value};

/// Rows below this length, such as those of a low-rank update, do not fill a kernel's tiles.
const SHORT_ROW: usize = 64;

pub fn rule(t: &mut Tape, op: Op<Value>, g: Value) -> Result<Rule> {
    let out_prod = |t: &mut Tape, a, b, precise| t.op(Op::OutProd { a, b, precise });
    match op {
        Op::MulMat { w, x, precise } => {
            t.give(w, |t| {
                let (mut x, mut g) = (rounded_for(t, w, x, precise)?, g);
                let ty = t.ty(w)?;
                if ty.shape[..ty.rank() - 2].iter().all(|&extent| extent == 1) {
                    (x, g) = (t.as_matrix(x)?, t.as_matrix(g)?);
                    // A product runs along its first input's rows, so those should not be tiny.
                    let (x_type, outputs) = (t.ty(x)?, t.ty(g)?.row_len());
                    if x_type.dtype == DType::F32 && x_type.row_len() < outputs.min(SHORT_ROW) {
                        return out_prod(t, g, x, precise).and_then(|swapped| t.transpose(swapped));
                    }
                    return out_prod(t, x, g, precise);
                }
                out_prod(t, x, g, precise).and_then(|each| fold_batches(t, each, w))
            })?;
            t.give(x, |t| {
                let (w, g) = (t.forward(w)?, t.transpose(g)?);
                out_prod(t, w, g, precise)
            })?;
        }
        Op::OutProd { a, b, precise } => {
            t.give(a, |t| {
                let b = t.forward(b).and_then(|b| t.transpose(b))?;
                out_prod(t, g, b, precise).and_then(|each| fold_batches(t, each, a))
            })?;
            t.give(b, |t| {
                let w = t.forward(a)?;
                t.op(Op::MulMat { w, x: g, precise }).and_then(|swapped| t.transpose(swapped))
            })?;
        }
        Op::MulMatId { w, x, ids, precise } => {
            let ([experts, m, _], [tokens, rows, _]) = (t.extents(w)?, t.extents(x)?);
            let ([_, used], ids) = (t.extents(ids)?, t.forward(ids)?);
            t.give(w, |t| {
                // Each row of x meets every expert, with zeros for those that it did not choose.
                let (rows, choices) = (tokens * rows, used / rows.max(1));
                let (g, ids) = (t.view(g, &[rows, choices, m])?, t.view(ids, &[rows, choices])?);
                let spread = t.get_rows_back(g, ids, experts)?;
                let spread = t.view(spread, &[rows, experts * m])?;
                let x = rounded_for(t, w, x, precise).and_then(|x| t.as_matrix(x))?;
                out_prod(t, x, spread, precise)
            })?;
            t.give_summed(x, |t| {
                let w = t.decoded(w).and_then(|w| t.transpose(w))?;
                t.op(Op::MulMatId { w, x: g, ids, precise })
            })?;
        }
        Op::AddId { x, bias, ids } => {
            t.give(x, |_| Ok(g))?;
            t.give(bias, |t| {
                let ([experts, _], count) = (t.extents(bias)?, t.ty(ids)?.len());
                let ids = t.forward(ids).and_then(|ids| t.view(ids, &[count]))?;
                t.as_matrix(g).and_then(|g| t.get_rows_back(g, ids, experts))
            })?;
        }
        _ => return Ok(IS_GRADIENT),
    }
    Ok(Rule::Given)
}

/// x as a product with w may round it, which lets w's gradient use the same matrix units.
fn rounded_for(t: &mut Tape, w: Value, x: Value, precise: bool) -> Result<Value> {
    match t.ty(w)?.dtype {
        narrow @ (DType::F16 | DType::BF16) if !precise => t.forward_as(x, narrow),
        _ => t.wide(x),
    }
}

/// Sums the neighbouring batches that read one batch of `first`.
fn fold_batches(t: &mut Tape, mut each: Value, first: Value) -> Result<Value> {
    let (mut shape, own) = (t.shape(each)?, t.shape(first)?);
    let padding = shape.len() - own.len();
    for axis in 0..shape.len() - 2 {
        let batches = axis.checked_sub(padding).map_or(1, |axis| own[axis]);
        if batches != shape[axis] {
            let outer = shape[..axis].iter().product::<usize>() * batches;
            let inner = shape[axis + 1..].iter().product();
            let grouped = t.view(each, &[outer, shape[axis] / batches, inner])?;
            each = t.repeat_back(grouped, vec![outer, 1, inner])?;
            shape[axis] = batches;
        }
    }
    Ok(each)
}
