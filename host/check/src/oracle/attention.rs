//! Rotary embeddings and attention.

use opdock_ops::RopePairs;

use super::rows::probabilities;
use super::{Array, BadIndex, dot, index_below};

pub(super) fn rope(
    x: &Array,
    positions: &Array,
    factors: Option<&Array>,
    base: f64,
    pairs: RopePairs,
    dims: usize,
    freq_scale: f64,
) -> Vec<f64> {
    let [_, heads, width] = x.extents();
    let factors = factors.map_or(vec![1.0; dims / 2], Array::values);
    let mut out = x.values();
    for (t, position) in positions.values().into_iter().enumerate() {
        for (i, factor) in factors.iter().enumerate() {
            let angle = position * freq_scale * base.powf(-2.0 * i as f64 / dims as f64) / factor;
            let (sin, cos) = angle.sin_cos();
            let (first, second) = match pairs {
                RopePairs::Adjacent => (2 * i, 2 * i + 1),
                RopePairs::Halves => (i, i + dims / 2),
            };
            for head in 0..heads {
                let row = &mut out[(t * heads + head) * width..];
                let (a, b) = (row[first], row[second]);
                (row[first], row[second]) = (a * cos - b * sin, a * sin + b * cos);
            }
        }
    }
    out
}

/// The attended values, then the log-sum-exp.
pub(super) fn flash_attn(
    [q, k, v]: [&Array; 3],
    mask: Option<&Array>,
    ranges: Option<&Array>,
    sinks: Option<&Array>,
    scale: f64,
    softcap: f64,
) -> Result<Vec<Vec<f64>>, BadIndex> {
    let ([heads, tokens, _], [groups, keys, width]) = (q.extents(), v.extents());
    let [k, v] = [k, v].map(|x| Vec::from_iter((0..x.rows()).map(|row| x.row(row))));
    let sinks = sinks.map(Array::values);
    let (mut out, mut log_sums) = (Vec::new(), Vec::new());
    for t in 0..tokens {
        let mask = mask.map_or(vec![0.0; keys], |mask| mask.row(t));
        let range = ranges.map_or(vec![0.0, keys as f64], |ranges| ranges.row(t));
        let range = index_below(range[0], keys + 1)?..index_below(range[1], keys + 1)?;
        let visible: Vec<_> = range.filter(|&key| mask[key] != f64::NEG_INFINITY).collect();
        for head in 0..heads {
            let (query, first) = (q.row(head * tokens + t), head / (heads / groups) * keys);
            let score = |&key: &usize| {
                let s = scale * dot(&query, &k[first + key]);
                mask[key] + if softcap == 0.0 { s } else { softcap * (s / softcap).tanh() }
            };
            let mut scores: Vec<_> = visible.iter().map(score).collect();
            scores.extend(sinks.as_ref().map(|sinks| sinks[head]));
            let (weights, log_sum) = probabilities(&scores);
            let mut sum = vec![0.0; width];
            for (key, weight) in visible.iter().zip(weights) {
                sum.iter_mut().zip(&v[first + key]).for_each(|(sum, v)| *sum += weight * v);
            }
            out.extend(sum);
            log_sums.push(log_sum);
        }
    }
    Ok(vec![out, log_sums])
}
