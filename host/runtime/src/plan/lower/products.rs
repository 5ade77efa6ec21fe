//! Products, in terms of `mul_mat`.

use super::Sketch;
use crate::{Op, Result, Value};

pub fn out_prod(s: &mut Sketch, a: Value, b: Value, precise: bool) -> Result<Value> {
    let (w, x) = (s.transpose(a)?, s.transpose(b)?);
    s.op(Op::MulMat { w, x, precise })
}

/// `geometry` is the stride, the padding and the dilation.
pub fn conv_2d(
    s: &mut Sketch,
    w: Value,
    x: Value,
    geometry: [[usize; 2]; 3],
    precise: bool,
) -> Result<Value> {
    let ([filters, _, height, width], [stride, padding, dilation]) = (s.extents(w)?, geometry);
    let columns = s.im2col(x, [height, width], stride, padding, dilation)?;
    let [images, down, across, depth] = s.extents(columns)?;
    let (w, x) = (s.view(w, &[filters, depth])?, s.view(columns, &[images, down * across, depth])?);
    let pixels = s.op(Op::MulMat { w, x, precise })?;
    let planes = s.transpose(pixels)?;
    s.view(planes, &[images, filters, down, across])
}

/// Gathers each row's expert, so it is for few rows only: its memory says so to the planner.
pub fn mul_mat_id(s: &mut Sketch, w: Value, x: Value, ids: Value, precise: bool) -> Result<Value> {
    let ([experts, m, k], [tokens, used]) = (s.extents(w)?, s.extents(ids)?);
    let [_, inputs, _] = s.extents(x)?;
    let (table, ids) = (s.view(w, &[experts, m * k])?, s.view(ids, &[tokens * used])?);
    let chosen = s.get_rows(table, ids)?;
    let w = s.view(chosen, &[tokens * inputs, used / inputs * m, k])?;
    let x = s.view(x, &[tokens * inputs, 1, k])?;
    let results = s.op(Op::MulMat { w, x, precise })?;
    s.view(results, &[tokens, used, m])
}

pub fn add_id(s: &mut Sketch, x: Value, bias: Value, ids: Value) -> Result<Value> {
    let (shape, ids) = (s.shape(x)?, s.reshape(ids, vec![-1])?);
    let chosen = s.get_rows(bias, ids)?;
    let chosen = s.view(chosen, &shape)?;
    s.add(x, chosen)
}
