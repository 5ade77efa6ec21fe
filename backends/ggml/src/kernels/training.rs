//! The gradients that ggml has ops for.

use opdock_sdk::{Refusal, Tensor};

use super::movement::tiling;
use super::rows::positive;
use crate::builder::Builder;
use crate::library::RawTensor;

pub fn rms_norm_back(
    b: &mut Builder,
    grad: &Tensor,
    x: &Tensor,
    eps: f32,
) -> Result<RawTensor, Refusal> {
    b.reduce_precision_off_cpu();
    let (grad, x) = (b.matrix(grad)?, b.matrix(x)?);
    b.rms_norm_back(grad, x, positive(eps)?)
}

pub fn soft_max_back(
    b: &mut Builder,
    grad: &Tensor,
    y: &Tensor,
    scale: f32,
) -> Result<RawTensor, Refusal> {
    let (grad, y) = (b.matrix(grad)?, b.matrix(y)?);
    b.soft_max_ext_back(grad, y, scale, 0.0)
}

pub fn get_rows_back(
    b: &mut Builder,
    grad: &Tensor,
    ids: &Tensor,
    rows: usize,
) -> Result<RawTensor, Refusal> {
    if ids.rows() > 1 {
        return Err(Refusal::because("ggml has this op for one table only"));
    }
    let like = b.pattern([1, 1, rows, grad.row_len()]);
    let (grad, ids) = (b.matrix(grad)?, b.ids(ids, rows, [1, 1, 1, ids.len()]));
    b.get_rows_back(grad, ids, like)
}

pub fn repeat_back(b: &mut Builder, grad: &Tensor, out: &Tensor) -> Result<RawTensor, Refusal> {
    let (whole, [part]) = tiling(&grad.shape, [&out.shape])?;
    let (grad, like) = (b.floats(grad, whole)?, b.pattern(part));
    b.repeat_back(grad, like)
}
