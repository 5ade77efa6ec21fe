//! The gradients of the ops on images.

use opdock_ops::UpscaleMode;

use super::{IS_GRADIENT, Rule, Tape};
use crate::{Op, Result, Value};

pub fn rule(t: &mut Tape, op: Op<Value>, y: Value, g: Value) -> Result<Rule> {
    match op {
        Op::Im2col { x, kernel, stride, padding, dilation } => {
            let [_, _, height, width] = t.extents(x)?;
            t.give(x, |t| t.im2col_back(g, [height, width], kernel, stride, padding, dilation))?;
        }
        Op::Im2colBack { columns, kernel, stride, padding, dilation, .. } => {
            t.give(columns, |t| t.im2col(g, kernel, stride, padding, dilation))?;
        }
        Op::Conv2d { w, x, stride, padding, dilation, precise } => {
            let ([filters, channels, height, width], [images, _, rows, columns]) =
                (t.extents(w)?, t.extents(y)?);
            let windows = t.im2col(x, [height, width], stride, padding, dilation)?;
            let (w, x) = (t.view(w, &[filters, channels * height * width])?, t.as_matrix(windows)?);
            let pixels = t.op(Op::MulMat { w, x, precise })?;
            let pixels = t.view(pixels, &[images, rows, columns, filters])?;
            return Ok(Rule::StandIn(vec![t.permute(pixels, vec![0, 3, 1, 2])?]));
        }
        Op::Pool2d { x, mode, kernel, stride, padding } => t.give(x, |t| {
            t.forward(x).and_then(|x| t.pool_2d_back(g, x, mode, kernel, stride, padding))
        })?,
        // Resizing is a matrix along each axis.
        Op::Upscale { x, size, mode } => t.give(x, |t| {
            let [_, _, height, width] = t.extents(x)?;
            [[width, size[1]], [height, size[0]]].into_iter().try_fold(g, |g, sizes| {
                let matrix = t.table(sizes, move |from, to| share(mode, sizes, from, to))?;
                t.mul_mat(matrix, g).and_then(|g| t.transpose(g))
            })
        })?,
        _ => return Ok(IS_GRADIENT),
    }
    Ok(Rule::Given)
}

/// How much of place `to` comes from place `from`, where `old` places become `new`.
fn share(mode: UpscaleMode, [old, new]: [usize; 2], from: usize, to: usize) -> f32 {
    let (scale, last) = (old as f32 / new as f32, (old - 1) as f32);
    let source = match mode {
        UpscaleMode::Nearest => (to as f32 * scale).floor(),
        _ => (to as f32 + 0.5) * scale - 0.5,
    };
    (1.0 - (source.clamp(0.0, last) - from as f32).abs()).max(0.0)
}
