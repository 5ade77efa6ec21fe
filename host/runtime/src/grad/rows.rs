//! The gradients of the ops over rows, and of the loss.

use super::{IS_FLAT, Rule, Tape};
use crate::{DType, Op, Result, Value};

pub fn rule(t: &mut Tape, op: Op<Value>, y: Value, g: Value) -> Result<Rule> {
    let spread = |t: &mut Tape, g, x| t.shape(x).and_then(|shape| t.repeat(g, shape));
    match op {
        Op::SumRows { x } => t.give(x, |t| spread(t, g, x))?,
        Op::Sum { x } => t.give(x, |t| t.view(g, &[]).and_then(|g| spread(t, g, x)))?,
        Op::Mean { x } => {
            let share = (t.ty(x)?.row_len() as f32).recip();
            t.give(x, |t| t.scale(g, share).and_then(|g| spread(t, g, x)))?;
        }
        Op::MaxRows { x } => t.give(x, |t| {
            let (rows, len) = (t.ty(g)?.len(), t.ty(x)?.row_len());
            let ids = t.forward(x).and_then(|x| t.argmax(x))?;
            let (g, ids) = (t.view(g, &[rows, 1, 1])?, t.view(ids, &[rows, 1])?);
            t.get_rows_back(g, ids, len)
        })?,
        // The sum from each place to the row's end.
        Op::Cumsum { x } => t.give(x, |t| {
            let (total, before) = (t.sum_rows(g)?, t.cumsum(g).and_then(|sums| t.sub(sums, g))?);
            t.sub(total, before)
        })?,
        Op::RmsNorm { x, eps } => {
            t.give(x, |t| t.forward(x).and_then(|x| t.rms_norm_back(g, x, eps)))?;
        }
        Op::Norm { x, eps } => return Ok(Rule::StandIn(vec![centred_norm(t, x, eps)?])),
        Op::GroupNorm { x, groups, eps } => {
            let [images, channels, height, width] = t.extents(x)?;
            let rows = t.view(x, &[images * groups, channels / groups * height * width])?;
            let normalised = centred_norm(t, rows, eps)?;
            return Ok(Rule::StandIn(vec![t.shaped_like(normalised, x)?]));
        }
        Op::L2Norm { x, eps } => {
            let x = t.converted(x, DType::F32)?;
            let floor = (eps * eps).max(f32::MIN_POSITIVE);
            let square = t.dots(x, x).and_then(|square| t.clamp(square, floor, f32::INFINITY))?;
            return Ok(Rule::StandIn(vec![t.sqrt(square).and_then(|length| t.div(x, length))?]));
        }
        Op::SoftMax { x, mask, scale } => {
            let y = t.forward(y)?;
            t.give(x, |t| t.op(Op::SoftMaxBack { grad: g, y, scale }))?;
            mask.map_or(Ok(()), |mask| t.give_summed(mask, |t| t.soft_max_back(g, y)))?;
        }
        Op::CrossEntropyLoss { logits, labels } => t.give(logits, |t| {
            // A loss that is recomputed is taken now, so that its logits can go with their gradient.
            t.forward(y)?;
            let [logits, labels] = [t.forward(logits)?, t.forward(labels)?];
            t.cross_entropy_loss_back(g, logits, labels)
        })?,
        _ => return Ok(IS_FLAT),
    }
    Ok(Rule::Given)
}

fn centred_norm(t: &mut Tape, x: Value, eps: f32) -> Result<Value> {
    let x = t.converted(x, DType::F32)?;
    let centred = t.mean(x).and_then(|mean| t.sub(x, mean))?;
    t.rms_norm(centred, eps)
}
