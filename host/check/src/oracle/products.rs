//! Matrix products, and the experts' biases.

use opdock_ops::TensorType;

use super::array::position;
use super::{Array, BadIndex, dot, each_index, index_below};

/// For each matrix of the result, the matrix of `first` that it reads: batches divide.
fn first_batches(first: &Array, result: &TensorType) -> Vec<usize> {
    let (own, all) = (&first.shape[..first.rank() - 2], &result.shape[..result.rank() - 2]);
    let extra = all.len() - own.len();
    let mut batches = Vec::new();
    each_index(all, |index| {
        let divided = |axis: usize| index[extra + axis] / (all[extra + axis] / own[axis]);
        batches.push(position(own, (0..own.len()).map(divided)));
    });
    batches
}

/// N and M of a result `[…,N,M]`.
fn matrix(ty: &TensorType) -> (usize, usize) {
    (ty.shape[ty.rank() - 2], ty.row_len())
}

pub(super) fn mul_mat(w: &Array, x: &Array, ty: &TensorType) -> Vec<f64> {
    let (rows, columns) = matrix(ty);
    let x: Vec<_> = (0..x.rows()).map(|row| x.row(row)).collect();
    let mut out = vec![0.0; ty.len()];
    for (batch, w_batch) in first_batches(w, ty).into_iter().enumerate() {
        for m in 0..columns {
            let weights = w.row(w_batch * columns + m);
            for n in batch * rows..(batch + 1) * rows {
                out[n * columns + m] = dot(&weights, &x[n]);
            }
        }
    }
    out
}

pub(super) fn out_prod(a: &Array, b: &Array, ty: &TensorType) -> Vec<f64> {
    let ((rows, columns), (depth, _)) = (matrix(ty), matrix(a));
    let mut out = vec![0.0; ty.len()];
    for (batch, a_batch) in first_batches(a, ty).into_iter().enumerate() {
        for k in 0..depth {
            let (a, b) = (a.row(a_batch * depth + k), b.row(batch * depth + k));
            for n in 0..rows {
                for m in 0..columns {
                    out[(batch * rows + n) * columns + m] += a[m] * b[n];
                }
            }
        }
    }
    out
}

fn expert_ids(ids: &Array, experts: usize) -> Result<Vec<usize>, BadIndex> {
    ids.values().into_iter().map(|id| index_below(id, experts)).collect()
}

pub(super) fn mul_mat_id(w: &Array, x: &Array, ids: &Array) -> Result<Vec<f64>, BadIndex> {
    let ([experts, columns, _], [_, used]) = (w.extents(), ids.extents());
    let ids = expert_ids(ids, experts)?;
    let row_of = |slot: usize| x.row(if x.shape[1] == 1 { slot / used } else { slot });
    let x: Vec<_> = (0..ids.len()).map(row_of).collect();
    let mut out = vec![0.0; ids.len() * columns];
    for expert in (0..experts).filter(|expert| ids.contains(expert)) {
        for m in 0..columns {
            let weights = w.row(expert * columns + m);
            for slot in (0..ids.len()).filter(|&slot| ids[slot] == expert) {
                out[slot * columns + m] = dot(&weights, &x[slot]);
            }
        }
    }
    Ok(out)
}

pub(super) fn add_id(x: &Array, bias: &Array, ids: &Array) -> Result<Vec<f64>, BadIndex> {
    let slots = expert_ids(ids, bias.shape[0])?.into_iter().enumerate();
    let pairs = slots.flat_map(|(slot, expert)| x.row(slot).into_iter().zip(bias.row(expert)));
    Ok(pairs.map(|(x, bias)| x + bias).collect())
}
