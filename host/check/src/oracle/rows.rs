//! The ops that work on each row as a whole.

use super::elementwise::broadcast;
use super::{Array, dot, maximum};

/// Joins what `f` makes of each row.
pub(super) fn each<R: IntoIterator<Item = f64>>(x: &Array, f: impl Fn(&[f64]) -> R) -> Vec<f64> {
    (0..x.rows()).flat_map(|row| f(&x.row(row))).collect()
}

pub(super) fn largest(row: &[f64]) -> f64 {
    row.iter().copied().fold(f64::NEG_INFINITY, maximum)
}

pub(super) fn mean(row: &[f64]) -> f64 {
    row.iter().sum::<f64>() / row.len() as f64
}

pub(super) fn cumsum(row: &[f64]) -> Vec<f64> {
    let mut sum = 0.0;
    let running = |x: &f64| {
        sum += x;
        sum
    };
    row.iter().map(running).collect()
}

/// A stable sort, with NaN as the largest value.
pub(super) fn argsort(row: &[f64], descending: bool) -> Vec<f64> {
    let ascending = |a: f64, b: f64| a.partial_cmp(&b).unwrap_or(a.is_nan().cmp(&b.is_nan()));
    let mut order: Vec<_> = (0..row.len()).collect();
    order.sort_by(|&i, &j| match descending {
        false => ascending(row[i], row[j]),
        true => ascending(row[j], row[i]),
    });
    order.into_iter().map(|i| i as f64).collect()
}

pub(super) fn top_k(row: &[f64], k: usize) -> Vec<f64> {
    argsort(row, true)[..k].to_vec()
}

fn divided(row: &[f64], by: f64) -> Vec<f64> {
    row.iter().map(|x| x / by).collect()
}

pub(super) fn rms_norm(row: &[f64], eps: f64) -> Vec<f64> {
    divided(row, (dot(row, row) / row.len() as f64 + eps).sqrt())
}

pub(super) fn norm(row: &[f64], eps: f64) -> Vec<f64> {
    let mean = mean(row);
    rms_norm(&Vec::from_iter(row.iter().map(|x| x - mean)), eps)
}

pub(super) fn l2_norm(row: &[f64], eps: f64) -> Vec<f64> {
    divided(row, maximum(dot(row, row).sqrt(), eps))
}

pub(super) fn group_norm(x: &Array, groups: usize, eps: f64) -> Vec<f64> {
    let [_, channels, height, width] = x.extents();
    let len = channels / groups * height * width;
    x.values().chunks(len.max(1)).flat_map(|group| norm(group, eps)).collect()
}

/// The softmax of `scores`, and their log-sum-exp.
pub(super) fn probabilities(scores: &[f64]) -> (Vec<f64>, f64) {
    let top = largest(scores);
    if top == f64::NEG_INFINITY {
        return (vec![0.0; scores.len()], top);
    }
    let weights: Vec<_> = scores.iter().map(|score| (score - top).exp()).collect();
    let total = weights.iter().sum();
    (divided(&weights, total), top + total.ln())
}

pub(super) fn soft_max(x: &Array, mask: Option<&Array>, scale: f64) -> Vec<f64> {
    let scores = match mask {
        Some(mask) => broadcast(x, mask, &x.shape, |x, mask| x * scale + mask),
        None => x.values().iter().map(|x| x * scale).collect(),
    };
    scores.chunks(x.row_len().max(1)).flat_map(|row| probabilities(row).0).collect()
}
