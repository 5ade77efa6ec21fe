//! What each op means, as plain f64 loops. Nothing here is shared with a backend.

mod array;
mod attention;
pub(crate) mod blocks;
pub(crate) mod elementwise;
pub(crate) mod floats;
mod images;
pub(crate) mod movement;
mod products;
mod recurrent;
mod rows;
mod training;

use opdock_ops::{Op, TensorType, axis_index, slice_range};

pub use array::Array;
pub(crate) use array::each_index;
use images::Window;

/// One result of an op.
#[derive(Clone, Debug)]
pub struct Answer {
    /// The result as a device should store it.
    pub stored: Array,
    /// Its values before the store rounded them; `None` where the op only moves bits.
    pub unrounded: Option<Vec<f64>>,
}

/// An id, range, slot or length is out of range, so the run must fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BadIndex;

/// `value` as an index below `count`.
fn index_below(value: f64, count: usize) -> Result<usize, BadIndex> {
    if (0.0..count as f64).contains(&value) { Ok(value as usize) } else { Err(BadIndex) }
}

/// The larger value, or NaN if either is NaN.
fn maximum(a: f64, b: f64) -> f64 {
    if a.is_nan() || a > b { a } else { b }
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Computes a valid op, whose results have the given types.
///
/// # Panics
///
/// On an op that the oracle does not know.
pub fn evaluate(op: &Op<&Array>, types: &[TensorType]) -> Result<Vec<Answer>, BadIndex> {
    let ty = &types[0];
    let moved = |stored| Ok(vec![Answer { stored, unrounded: None }]);
    let computed = |results: Vec<Vec<f64>>| {
        let answer = |(ty, values): (&TensorType, Vec<f64>)| Answer {
            stored: Array::from_values(ty.clone(), &values),
            unrounded: Some(values),
        };
        Ok(types.iter().zip(results).map(answer).collect())
    };
    let axis_of = |axis| axis_index(axis, ty.rank()).expect("the op is valid");

    let values = match op.clone() {
        Op::Unary { f, x } => x.values().into_iter().map(|x| elementwise::unary(f, x)).collect(),
        Op::Binary { f, a, b } => {
            elementwise::broadcast(a, b, &ty.shape, |a, b| elementwise::binary(f, a, b))
        }

        Op::Reshape { x, .. } | Op::Cont { x } => {
            return moved(Array { ty: ty.clone(), bytes: x.bytes.clone() });
        }
        Op::Permute { x, axes } => {
            return moved(movement::permute(x, &Vec::from_iter(axes.into_iter().map(axis_of))));
        }
        Op::Slice { x, axis, start, stop } => {
            let axis = axis_of(axis);
            return moved(movement::slice(x, axis, slice_range(start, stop, x.shape[axis])));
        }
        Op::Concat { a, b, axis } => return moved(movement::concat(a, b, axis_of(axis), ty)),
        Op::Repeat { x, .. } => return moved(movement::repeat(x, ty)),
        Op::Pad { x, before, .. } => return moved(movement::pad(x, &before, ty, 0)),
        Op::Cast { x, dtype } => {
            return Ok(vec![Answer {
                stored: movement::cast(x, dtype),
                unrounded: Some(x.values()),
            }]);
        }
        Op::SetRows { dst, src, ids } => return Ok(vec![movement::set_rows(dst, src, ids)?]),
        Op::GetRows { table, ids } => movement::get_rows(table, ids)?,
        Op::Fill { value, .. } => vec![value; ty.len()],
        Op::Arange { start, step, .. } => (0..ty.len()).map(|i| start + i as f64 * step).collect(),

        Op::SumRows { x } => rows::each(x, |row| [row.iter().sum()]),
        Op::MaxRows { x } => rows::each(x, |row| [rows::largest(row)]),
        Op::Mean { x } => rows::each(x, |row| [rows::mean(row)]),
        Op::Sum { x } => vec![x.values().iter().sum()],
        Op::Cumsum { x } => rows::each(x, rows::cumsum),
        Op::Argsort { x, descending } => rows::each(x, |row| rows::argsort(row, descending)),
        Op::Argmax { x } => rows::each(x, |row| rows::top_k(row, 1)),
        Op::TopK { x, k } => rows::each(x, |row| rows::top_k(row, k)),
        Op::Norm { x, eps } => rows::each(x, |row| rows::norm(row, eps.into())),
        Op::RmsNorm { x, eps } => rows::each(x, |row| rows::rms_norm(row, eps.into())),
        Op::L2Norm { x, eps } => rows::each(x, |row| rows::l2_norm(row, eps.into())),
        Op::GroupNorm { x, groups, eps } => rows::group_norm(x, groups, eps.into()),
        Op::SoftMax { x, mask, scale } => rows::soft_max(x, mask, scale.into()),

        Op::MulMat { w, x, .. } => products::mul_mat(w, x, ty),
        Op::OutProd { a, b, .. } => products::out_prod(a, b, ty),
        Op::MulMatId { w, x, ids, .. } => products::mul_mat_id(w, x, ids)?,
        Op::AddId { x, bias, ids } => products::add_id(x, bias, ids)?,

        Op::Rope { x, positions, factors, base, pairs, dims, freq_scale } => {
            let dims = dims.unwrap_or(x.row_len());
            attention::rope(x, positions, factors, base.into(), pairs, dims, freq_scale.into())
        }
        Op::FlashAttn { q, k, v, mask, ranges, sinks, scale, softcap, .. } => {
            let (scale, softcap) = (scale.into(), softcap.into());
            return computed(attention::flash_attn(
                [q, k, v],
                mask,
                ranges,
                sinks,
                scale,
                softcap,
            )?);
        }
        Op::GatedDeltaNet { q, k, v, g, beta, state, slots, lengths } => {
            return computed(recurrent::gated_delta_net(
                [q, k, v, g, beta, state],
                slots,
                lengths,
            )?);
        }
        Op::SsmConv { x, w } => recurrent::ssm_conv(x, w, ty),

        Op::Im2col { x, kernel, stride, padding, dilation } => {
            images::im2col(x, Window { kernel, stride, padding, dilation }, ty)
        }
        Op::Im2colBack { columns, kernel, stride, padding, dilation, .. } => {
            images::im2col_back(columns, Window { kernel, stride, padding, dilation }, ty)
        }
        Op::Conv2d { w, x, stride, padding, dilation, .. } => {
            let kernel = [w.shape[2], w.shape[3]];
            images::conv_2d(w, x, Window { kernel, stride, padding, dilation }, ty)
        }
        Op::Pool2d { x, mode, kernel, stride, padding } => {
            images::pool_2d(x, mode, Window { kernel, stride, padding, dilation: [1, 1] }, ty)
        }
        Op::Upscale { x, mode, .. } => images::upscale(x, mode, ty),

        Op::RmsNormBack { grad, x, eps } => training::rms_norm_back(grad, x, eps.into()),
        Op::SoftMaxBack { grad, y, scale } => training::soft_max_back(grad, y, scale.into()),
        Op::RopeBack { grad, positions, factors, base, pairs, dims, freq_scale } => {
            let (dims, backwards) = (dims.unwrap_or(grad.row_len()), -f64::from(freq_scale));
            attention::rope(grad, positions, factors, base.into(), pairs, dims, backwards)
        }
        Op::GetRowsBack { grad, ids, .. } => training::get_rows_back(grad, ids, ty)?,
        Op::RepeatBack { grad, .. } => training::repeat_back(grad, ty),
        Op::Pool2dBack { grad, x, mode, kernel, stride, padding } => images::pool_2d_back(
            grad,
            x,
            mode,
            Window { kernel, stride, padding, dilation: [1, 1] },
        ),
        Op::FlashAttnBack { grad, q, k, v, lse, delta, mask, ranges, scale, softcap, .. } => {
            let (operands, scale) = ([grad, q, k, v, lse, delta], scale.into());
            return computed(training::flash_attn_back(
                operands,
                mask,
                ranges,
                scale,
                softcap.into(),
            )?);
        }
        Op::CrossEntropyLoss { logits, labels } => training::cross_entropy_loss(logits, labels)?,
        Op::CrossEntropyLossBack { grad, logits, labels } => {
            training::cross_entropy_loss_back([grad, logits, labels])?
        }
        Op::OptStepSgd { param, grad, rate, factor, weight_decay } => {
            training::sgd([param, grad, rate], factor, weight_decay.into())
        }
        Op::OptStepAdamw {
            param,
            grad,
            mean,
            variance,
            rate,
            step,
            factor,
            beta1,
            beta2,
            eps,
            weight_decay,
        } => {
            let (operands, settings) = (
                [param, grad, mean, variance, rate, step],
                [beta1, beta2, eps.into(), weight_decay.into()],
            );
            return computed(training::adamw(operands, factor, settings));
        }

        _ => panic!("the oracle lacks {}", op.schema().name),
    };
    computed(vec![values])
}
