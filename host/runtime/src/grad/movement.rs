//! The gradients of the views, and of the ops that copy and convert.

use opdock_ops::{axis_index, slice_range};

use super::{IS_FLAT, Rule, Tape};
use crate::{Op, Result, Value};

pub fn rule(t: &mut Tape, op: Op<Value>, g: Value) -> Result<Rule> {
    let rank = t.ty(g)?.rank();
    match op {
        Op::Cast { dtype, .. } if !dtype.is_float() => return Ok(IS_FLAT),
        Op::SetRows { dst, .. } if t.ty(dst)?.dtype.is_block() => return Ok(IS_FLAT),
        Op::Reshape { x, .. } | Op::Cast { x, .. } | Op::Cont { x } => t.give(x, |_| Ok(g))?,
        Op::Permute { x, axes } => {
            let mut back = vec![0; rank];
            for (position, axis) in (0..).zip(axes) {
                back[axis_index(axis, rank)?] = position;
            }
            t.give(x, |t| t.permute(g, back))?;
        }
        Op::Slice { x, axis, start, stop } => {
            let axis = axis_index(axis, rank)?;
            let extent = t.ty(x)?.shape[axis];
            let (mut before, mut after) = (vec![0; rank], vec![0; rank]);
            let range = slice_range(start, stop, extent);
            (before[axis], after[axis]) = (range.start, extent - range.start - range.len());
            t.give(x, |t| t.pad(g, before, after))?;
        }
        Op::Concat { a, b, axis } => {
            let axis = axis_index(axis, rank)?;
            let (seam, end) = (t.ty(a)?.shape[axis], t.ty(g)?.shape[axis]);
            t.give(a, |t| t.part(g, axis, 0..seam))?;
            t.give(b, |t| t.part(g, axis, seam..end))?;
        }
        Op::Repeat { x, .. } => t.give_summed(x, |_| Ok(g))?,
        Op::Pad { x, before, .. } => {
            let mut axes = before.into_iter().zip(t.shape(x)?).enumerate();
            t.give(x, |t| {
                axes.try_fold(g, |g, (axis, (start, len))| t.part(g, axis, start..start + len))
            })?;
        }
        Op::GetRows { table, ids } => {
            let rows = t.ty(table)?.shape[rank - 2];
            t.give(table, |t| t.forward(ids).and_then(|ids| t.get_rows_back(g, ids, rows)))?;
        }
        Op::SetRows { dst, src, ids } => {
            let ids = t.forward(ids)?;
            t.give(dst, |t| t.zeros_like(src).and_then(|zeros| t.set_rows(g, zeros, ids)))?;
            t.give(src, |t| t.rows_or_zeros(g, ids))?;
        }
        _ => return Ok(IS_FLAT),
    }
    Ok(Rule::Given)
}
