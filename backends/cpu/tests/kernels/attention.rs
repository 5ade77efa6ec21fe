//! `flash_attn`.

use opdock_sdk::ops::Attrs;
use opdock_sdk::{DType, Role};

use crate::harness::{Graph, dot, swapped};

#[test]
fn both_kernels_ignore_hidden_keys() {
    let (groups, keys, poisoned) = (2, 230, 100);
    let cases = [
        (1, 5, 64, DType::F16),
        (3, 2, 19, DType::F32),
        (2, 3, 32, DType::Q8_0),
        (37, 3, 64, DType::F16),
        (20, 1, 19, DType::BF16),
    ];
    for (tokens, per_group, width, dtype) in cases {
        let (mut graph, heads, v_width) = (Graph::default(), groups * per_group, 21);
        let (q, queries) = graph.noise(Role::Input, DType::F32, &[tokens, heads, width]);
        let (k, key_values) = graph.noise(Role::State, dtype, &[keys, groups, width]);
        let (_, mut values) = graph.noise(Role::State, DType::F32, &[groups, keys, v_width]);
        values[poisoned * v_width] = f32::NAN;
        let v = graph.floats(&[groups, keys, v_width], &values);
        let (_, mut biases) = graph.noise(Role::Input, DType::F32, &[tokens, keys]);
        biases.iter_mut().skip(poisoned).step_by(keys).for_each(|bias| *bias = f32::NEG_INFINITY);
        let mask = graph.floats(&[tokens, keys], &biases);
        // The second token sees nothing.
        let range = |token: usize| if token == 1 { 5..5 } else { 3 * token..keys - 2 * token };
        let bounds: Vec<_> = (0..tokens)
            .flat_map(|token| [range(token).start as i32, range(token).end as i32])
            .collect();
        let ranges = graph.ints(&[tokens, 2], &bounds);
        let (q, k) = (swapped(&q, 0, 1), swapped(&k, 0, 1));
        let inputs = [Some(&q), Some(&k), Some(&v), Some(&mask), Some(&ranges), None];
        let out = graph.node("flash_attn", &inputs, Attrs::new().with("scale", 0.75), Role::Output);

        let mut expected = Vec::new();
        for (index, query) in queries.chunks(width).enumerate() {
            let (token, group) = (index / heads, index % heads / per_group);
            let (mut sum, mut result) = (0.0, vec![0.0; v_width]);
            for key in range(token).filter(|&key| key != poisoned) {
                let score =
                    0.75 * dot(query, &key_values[(key * groups + group) * width..][..width]);
                let weight = (score + f64::from(biases[token * keys + key])).exp();
                sum += weight;
                for (result, &value) in
                    result.iter_mut().zip(&values[(group * keys + key) * v_width..])
                {
                    *result += weight * f64::from(value);
                }
            }
            expected.extend(result.iter().map(|result| if sum > 0.0 { result / sum } else { 0.0 }));
        }
        graph.check(&format!("{tokens} tokens of {dtype}"), &out, &expected, 1e-12);
    }
}
