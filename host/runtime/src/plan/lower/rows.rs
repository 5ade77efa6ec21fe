//! Row ops, in terms of elementwise ops, a row sum and a row maximum.

use super::Sketch;
use crate::{Op, Result, Value};

/// A product with a row of ones.
pub fn sum_rows(s: &mut Sketch, x: Value) -> Result<Value> {
    let ty = s.ty(x)?.clone();
    let (w, x) = (s.table(&[1, ty.row_len()], |_| 1f32)?, s.view(x, &[ty.rows(), ty.row_len()])?);
    let sums = s.op(Op::MulMat { w, x, precise: false })?;
    s.view(sums, &[ty.outer_shape(), &[1]].concat())
}

pub fn sum(s: &mut Sketch, x: Value) -> Result<Value> {
    let len = s.ty(x)?.len();
    let row = s.view(x, &[len])?;
    s.sum_rows(row)
}

pub fn mean(s: &mut Sketch, x: Value) -> Result<Value> {
    let len = s.ty(x)?.row_len();
    let (sums, len) = (s.sum_rows(x)?, s.number(len as f32)?);
    s.div(sums, len)
}

pub fn rms_norm(s: &mut Sketch, x: Value, eps: f32) -> Result<Value> {
    let squares = s.sqr(x)?;
    let mean = s.mean(squares)?;
    let padded = s.affine(mean, 1.0, eps)?;
    let root = s.sqrt(padded)?;
    s.div(x, root)
}

pub fn norm(s: &mut Sketch, x: Value, eps: f32) -> Result<Value> {
    let mean = s.mean(x)?;
    let centred = s.sub(x, mean)?;
    s.rms_norm(centred, eps)
}

pub fn l2_norm(s: &mut Sketch, x: Value, eps: f32) -> Result<Value> {
    let squares = s.sqr(x)?;
    let sum = s.sum_rows(squares)?;
    let length = s.sqrt(sum)?;
    let length = s.at_least(length, eps)?;
    s.div(x, length)
}

pub fn group_norm(s: &mut Sketch, x: Value, groups: usize, eps: f32) -> Result<Value> {
    let shape = s.shape(x)?;
    let rows = s.reshape(x, vec![(shape[0] * groups) as i64, -1])?;
    let normalised = s.norm(rows, eps)?;
    s.view(normalised, &shape)
}

pub fn soft_max(s: &mut Sketch, mut x: Value, mask: Option<Value>, scale: f32) -> Result<Value> {
    if scale != 1.0 {
        x = s.scale(x, scale)?;
    }
    if let Some(mask) = mask {
        x = s.add(x, mask)?;
    }
    Ok(Exponentials::of(s, x, None)?.shares)
}

/// A softmax and its parts.
pub struct Exponentials {
    pub shares: Value,
    /// What was taken from each row before `exp`.
    pub peak: Value,
    /// Each row's sum after it.
    pub total: Value,
}

impl Exponentials {
    /// `extra` is one more score for each row, which counts only in the total.
    pub fn of(s: &mut Sketch, x: Value, extra: Option<Value>) -> Result<Self> {
        let peak = s.max_rows(x)?;
        // With a finite peak and a positive divisor, a row that is all −∞ gives zeros.
        let mut peak = s.at_least(peak, f32::MIN)?;
        if let Some(extra) = extra {
            peak = s.maximum(peak, extra)?;
        }
        let mut power = |x| s.sub(x, peak).and_then(|lowered| s.exp(lowered));
        let (powers, extra) = (power(x)?, extra.map(power).transpose()?);
        let mut total = s.sum_rows(powers)?;
        if let Some(extra) = extra {
            total = s.add(total, extra)?;
        }
        let divisor = s.at_least(total, f32::MIN_POSITIVE)?;
        Ok(Self { shares: s.div(powers, divisor)?, peak, total })
    }
}
