//! The recurrent ops.

use opdock_ops::TensorType;

use super::array::tabulate;
use super::{Array, BadIndex, dot, index_below};

/// The outputs, then the new state.
pub(super) fn gated_delta_net(
    [q, k, v, g, beta, state]: [&Array; 6],
    slots: Option<&Array>,
    lengths: Option<&Array>,
) -> Result<Vec<Vec<f64>>, BadIndex> {
    let ([tokens, heads, depth], width) = (q.extents(), v.row_len());
    let slot_count = if slots.is_some() { state.shape[0] } else { 1 };
    let slots = slots.map_or(vec![0.0], Array::values);
    let run_len = tokens / slots.len();
    let lengths = lengths.map_or(vec![run_len as f64; slots.len()], Array::values);
    let (g, beta) = (g.values(), beta.values());
    let (mut out, mut state) = (vec![0.0; v.len()], state.values());
    for (run, &slot) in slots.iter().enumerate().filter(|&(_, &slot)| slot != -1.0) {
        let slot = index_below(slot, slot_count)?;
        for t in run * run_len..run * run_len + index_below(lengths[run], run_len + 1)? {
            for head in 0..heads {
                let row = t * heads + head;
                let (q, k, v) = (q.row(row), k.row(row), v.row(row));
                let s = &mut state[(slot * heads + head) * depth * width..][..depth * width];
                let decay = g[row].exp();
                s.iter_mut().for_each(|s| *s *= decay);
                for j in 0..width {
                    let recalled: f64 = (0..depth).map(|i| s[i * width + j] * k[i]).sum();
                    let change = beta[row] * (v[j] - recalled);
                    (0..depth).for_each(|i| s[i * width + j] += k[i] * change);
                    let read: f64 = (0..depth).map(|i| s[i * width + j] * q[i]).sum();
                    out[row * width + j] = read / (depth as f64).sqrt();
                }
            }
        }
    }
    Ok(vec![out, state])
}

pub(super) fn ssm_conv(x: &Array, w: &Array, ty: &TensorType) -> Vec<f64> {
    let (length, taps, x, w) = (x.row_len(), w.row_len(), x.values(), w.values());
    tabulate(&ty.shape, |[t, c]| dot(&x[c * length + t..][..taps], &w[c * taps..][..taps]))
}
