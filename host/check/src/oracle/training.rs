//! The gradients that have ops of their own, the loss, and the optimisers.

use opdock_ops::{IGNORED_LABEL, TensorType};

use super::array::position;
use super::rows::probabilities;
use super::{Array, BadIndex, dot, each_index, index_below};

/// Joins what `f` makes of each row of `grad` and the same row of `other`.
fn each_pair(grad: &Array, other: &Array, f: impl Fn(&[f64], &[f64]) -> Vec<f64>) -> Vec<f64> {
    (0..grad.rows()).flat_map(|row| f(&grad.row(row), &other.row(row))).collect()
}

pub(super) fn rms_norm_back(grad: &Array, x: &Array, eps: f64) -> Vec<f64> {
    each_pair(grad, x, |grad, x| {
        let len = x.len() as f64;
        let (square, along) = (dot(x, x) / len + eps, dot(grad, x) / len);
        grad.iter().zip(x).map(|(grad, x)| (grad - x * along / square) / square.sqrt()).collect()
    })
}

pub(super) fn soft_max_back(grad: &Array, y: &Array, scale: f64) -> Vec<f64> {
    each_pair(grad, y, |grad, y| {
        let along = dot(grad, y);
        grad.iter().zip(y).map(|(grad, y)| scale * y * (grad - along)).collect()
    })
}

pub(super) fn get_rows_back(
    grad: &Array,
    ids: &Array,
    ty: &TensorType,
) -> Result<Vec<f64>, BadIndex> {
    let (rows, mut table) = (ty.shape[ty.rank() - 2], vec![0.0; ty.len()]);
    for (i, id) in ids.values().into_iter().enumerate() {
        let row = i / ids.row_len() * rows + index_below(id, rows)?;
        let sums = table[row * ty.row_len()..].iter_mut();
        sums.zip(grad.row(i)).for_each(|(sum, value)| *sum += value);
    }
    Ok(table)
}

pub(super) fn repeat_back(grad: &Array, ty: &TensorType) -> Vec<f64> {
    let (values, mut sums) = (grad.values(), vec![0.0; ty.len()]);
    each_index(&grad.shape, |index| {
        let own = index[grad.rank() - ty.rank()..].iter().zip(&ty.shape);
        sums[position(&ty.shape, own.map(|(at, extent)| at % extent))] +=
            values[position(&grad.shape, index.iter().copied())];
    });
    sums
}

/// dq, dk and dv, each token by token.
pub(super) fn flash_attn_back(
    [grad, q, k, v, lse, delta]: [&Array; 6],
    mask: Option<&Array>,
    ranges: Option<&Array>,
    scale: f64,
    softcap: f64,
) -> Result<Vec<Vec<f64>>, BadIndex> {
    let ([heads, tokens, depth], [groups, keys, width]) = (q.extents(), v.extents());
    let [mut dq, mut dk, mut dv] = [q, k, v].map(|x| vec![0.0; x.len()]);
    let [k, v] = [k, v].map(|x| Vec::from_iter((0..x.rows()).map(|row| x.row(row))));
    let add = |sums: &mut [f64], factor: f64, row: &[f64]| {
        sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += factor * value);
    };
    for t in 0..tokens {
        let mask = mask.map_or(vec![0.0; keys], |mask| mask.row(t));
        let range = ranges.map_or(vec![0.0, keys as f64], |ranges| ranges.row(t));
        let range = index_below(range[0], keys + 1)?..index_below(range[1], keys + 1)?;
        let (lse, delta) = (lse.row(t), delta.row(t));
        for head in 0..heads {
            let (query, grad) = (q.row(head * tokens + t), grad.row(t * heads + head));
            let group = head / (heads / groups);
            for key in range.clone().filter(|&key| mask[key] != f64::NEG_INFINITY) {
                let (k, v) = (&k[group * keys + key], &v[group * keys + key]);
                let (mut score, mut slope) = (scale * dot(&query, k), scale);
                if softcap != 0.0 {
                    let squashed = (score / softcap).tanh();
                    (score, slope) = (softcap * squashed, scale * (1.0 - squashed * squashed));
                }
                let weight = (score + mask[key] - lse[head]).exp();
                let slope = slope * weight * (dot(&grad, v) - delta[head]);
                add(&mut dq[(t * heads + head) * depth..], slope, k);
                add(&mut dk[(key * groups + group) * depth..], slope, &query);
                add(&mut dv[(key * groups + group) * width..], weight, &grad);
            }
        }
    }
    Ok(vec![dq, dk, dv])
}

/// The rows that count, each with its label.
fn labelled(logits: &Array, labels: &Array) -> Result<Vec<(usize, usize)>, BadIndex> {
    let counted = labels.values().into_iter().enumerate();
    let counted = counted.filter(|&(_, label)| label != IGNORED_LABEL as f64);
    counted.map(|(row, label)| Ok((row, index_below(label, logits.row_len())?))).collect()
}

pub(super) fn cross_entropy_loss(logits: &Array, labels: &Array) -> Result<Vec<f64>, BadIndex> {
    let rows = labelled(logits, labels)?;
    let loss = |&(row, label): &(usize, usize)| {
        let scores = logits.row(row);
        probabilities(&scores).1 - scores[label]
    };
    Ok(vec![rows.iter().map(loss).sum::<f64>() / rows.len().max(1) as f64])
}

pub(super) fn cross_entropy_loss_back(
    [grad, logits, labels]: [&Array; 3],
) -> Result<Vec<f64>, BadIndex> {
    let (rows, mut out) = (labelled(logits, labels)?, vec![0.0; logits.len()]);
    let weight = grad.values()[0] / rows.len() as f64;
    for (row, label) in rows {
        for (column, share) in probabilities(&logits.row(row)).0.into_iter().enumerate() {
            out[row * logits.row_len() + column] = weight * (share - f64::from(column == label));
        }
    }
    Ok(out)
}

/// The gradient's values, times the factor.
fn scaled(grad: &Array, factor: Option<&Array>) -> Vec<f64> {
    let factor = factor.map_or(1.0, |factor| factor.values()[0]);
    grad.values().into_iter().map(|grad| grad * factor).collect()
}

pub(super) fn sgd(
    [param, grad, rate]: [&Array; 3],
    factor: Option<&Array>,
    decay: f64,
) -> Vec<f64> {
    let (pairs, rate) = (param.values().into_iter().zip(scaled(grad, factor)), rate.values()[0]);
    pairs.map(|(param, grad)| param - rate * (grad + decay * param)).collect()
}

/// The new parameter and moments.
pub(super) fn adamw(
    [param, grad, mean, variance, rate, step]: [&Array; 6],
    factor: Option<&Array>,
    [beta1, beta2, eps, decay]: [f64; 4],
) -> Vec<Vec<f64>> {
    let [mut param, mut mean, mut variance] = [param, mean, variance].map(Array::values);
    let (rate, step) = (rate.values()[0], step.values()[0]);
    for (i, grad) in scaled(grad, factor).into_iter().enumerate() {
        mean[i] = beta1 * mean[i] + (1.0 - beta1) * grad;
        variance[i] = beta2 * variance[i] + (1.0 - beta2) * grad * grad;
        let unbiased = [mean[i] / (1.0 - beta1.powf(step)), variance[i] / (1.0 - beta2.powf(step))];
        param[i] -= rate * (decay * param[i] + unbiased[0] / (unbiased[1].sqrt() + eps));
    }
    vec![param, mean, variance]
}
