//! Matrix products.

use opdock_sdk::ops::Attrs;
use opdock_sdk::{DType, Role};

use crate::harness::{Graph, LEVELS, Setup, dot, swapped};

const EXACT: f64 = 1e-12;
const EIGHT_BITS: f64 = 5e-5;
const OPTIMISED: Setup = Setup { level: LEVELS[LEVELS.len() - 1], threads: 2, optimise: true };

fn product(w: &[f32], x: &[f32], k: usize) -> Vec<f64> {
    x.chunks(k).flat_map(|x| w.chunks(k).map(move |w| dot(w, x))).collect()
}

#[test]
fn every_dtype_streamed_and_tiled() {
    for &dtype in DType::ALL.iter().filter(|dtype| !dtype.is_int()) {
        for (m, n, k) in [(83, 2, 2304), (17, 3, 256), (17, 7, 2304), (83, 13, 256), (35, 21, 2304)]
        {
            let (mut graph, k) = (Graph::default(), if dtype.is_block() { k } else { k - 3 });
            let (w, weights) = graph.noise(Role::Constant, dtype, &[m, k]);
            // With 127 in each block, rounding to 8 bits changes nothing.
            let value = |i: usize| if i % 32 == 9 { 127.0 } else { (i * i % 255) as f32 - 127.0 };
            let values: Vec<_> = (0..n * k).map(value).collect();
            let x = graph.floats(&[n, k], &values);
            let out = graph.node("mul_mat", &[Some(&w), Some(&x)], Attrs::new(), Role::Output);
            graph.check(
                &format!("{dtype} {m}x{n}x{k}"),
                &out,
                &product(&weights, &values, k),
                EXACT,
            );
        }
    }
}

/// Each count cuts the tokens into other passes. The depth leaves part of a chunk and of a step.
#[test]
fn floats_are_right_for_every_small_batch() {
    let (m, k) = (35, 1027);
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        for n in 1..=17 {
            let mut graph = Graph::default();
            let (w, weights) = graph.noise(Role::Constant, dtype, &[m, k]);
            // These are exact in bf16 too.
            let values: Vec<_> = (0..n * k).map(|i| (i * i % 251) as f32 - 125.0).collect();
            let x = graph.floats(&[n, k], &values);
            let out = graph.node("mul_mat", &[Some(&w), Some(&x)], Attrs::new(), Role::Output);
            graph.check(&format!("{dtype}, {n}"), &out, &product(&weights, &values, k), EXACT);
        }
    }
}

#[test]
fn the_largest_codes_do_not_overflow() {
    for (dtype, code, largest) in
        [(DType::Q8_0, 0x80, -128.0), (DType::Q5_0, 0, -16.0), (DType::Q4_0, 0xff, 7.0)]
    {
        for (n, sign) in [1, 8, 17].into_iter().flat_map(|n| [(n, 1.0), (n, -1.0)]) {
            let (mut graph, mut block) = (Graph::default(), vec![code; dtype.block_bytes()]);
            block[..2].copy_from_slice(&half::f16::ONE.to_le_bytes());
            let w = graph.tensor(Role::Constant, dtype, &[16, 64], &block.repeat(32));
            let x = graph.floats(&[n, 64], &vec![sign * 127.0; n * 64]);
            let out = graph.node("mul_mat", &[Some(&w), Some(&x)], Attrs::new(), Role::Output);
            graph.check(
                dtype.name(),
                &out,
                &vec![f64::from(sign) * largest * 127.0 * 64.0; n * 16],
                0.0,
            );
        }
    }
}

/// Streamed alone, streamed with others, in a tile of registers or on AMX.
#[test]
fn a_block_format_gives_a_token_the_same_bits_in_any_batch() {
    let (m, k) = (40, 2304);
    for &dtype in DType::ALL.iter().filter(|dtype| dtype.is_block()) {
        let mut graph = Graph::default();
        let (w, _) = graph.noise(Role::Constant, dtype, &[m, k]);
        let (_, values) = graph.noise(Role::Input, DType::F32, &[19, k]);
        let outs = [1, 2, 4, 8, 19].map(|n| {
            let x = graph.floats(&[n, k], &values[..n * k]);
            graph.node("mul_mat", &[Some(&w), Some(&x)], Attrs::new(), Role::Output)
        });
        for &level in LEVELS {
            let mut compiled = graph.compile(Setup { level, ..OPTIMISED });
            compiled.run().unwrap();
            let all = compiled.read(&outs[4]);
            for out in &outs[..4] {
                assert!(all.starts_with(&compiled.read(out)), "{dtype} {:?} at {level}", out.shape);
            }
        }
    }
}

#[test]
fn a_nan_survives_rounding_to_8_bits() {
    let mut graph = Graph::default();
    let (w, _) = graph.noise(Role::Constant, DType::Q4_0, &[16, 64]);
    let mut values = [1.0; 128];
    values[37] = f32::NAN;
    let x = graph.floats(&[2, 64], &values);
    let out = graph.node("mul_mat", &[Some(&w), Some(&x)], Attrs::new(), Role::Output);
    for &level in LEVELS {
        let mut compiled = graph.compile(Setup { level, ..OPTIMISED });
        compiled.run().unwrap();
        let is_nan: Vec<_> = compiled.read(&out).into_iter().map(f32::is_nan).collect();
        assert_eq!(is_nan, [[true; 16], [false; 16]].concat(), "{level}");
    }
}

#[test]
fn out_prod_broadcasts_by_division() {
    let (mut graph, m, n, k) = (Graph::default(), 70, 37, 21);
    let (a, weights) = graph.noise(Role::Input, DType::F16, &[3, k, m]);
    let (b, values) = graph.noise(Role::Input, DType::F32, &[6, k, n]);
    let out = graph.node("out_prod", &[Some(&a), Some(&b)], Attrs::new(), Role::Output);
    let entry = |index: usize| {
        let (batch, token, row) = (index / (n * m), index / m % n, index % m);
        let term = |i| weights[(batch / 2 * k + i) * m + row] * values[(batch * k + i) * n + token];
        (0..k).map(term).map(f64::from).sum()
    };
    graph.check("plain", &out, &(0..out.len()).map(entry).collect::<Vec<_>>(), EXACT);
    let again = graph.node(
        "mul_mat",
        &[Some(&swapped(&a, 1, 2)), Some(&swapped(&b, 1, 2))],
        Attrs::new(),
        Role::Output,
    );
    graph.check("as mul_mat", &again, &(0..out.len()).map(entry).collect::<Vec<_>>(), EXACT);
}

#[test]
fn a_feed_forward_block_is_two_groups() {
    for (dtype, tolerance) in [(DType::F16, EXACT), (DType::Q5_0, 10.0 * EIGHT_BITS)] {
        for tokens in [1, 70] {
            let (mut graph, width, hidden) = (Graph::default(), 64, 96);
            let (x, values) = graph.noise(Role::Input, DType::F32, &[tokens, width]);
            let (gain, gains) = graph.noise(Role::Constant, DType::F32, &[width]);
            let [gate, up] = [0; 2].map(|_| graph.noise(Role::Constant, dtype, &[hidden, width]));
            let down = graph.noise(Role::Constant, dtype, &[width, hidden]);
            let normed = graph.node(
                "rms_norm",
                &[Some(&x)],
                Attrs::new().with("eps", 0.5),
                Role::Intermediate,
            );
            let mut node = |op, a, b, role| graph.node(op, &[Some(a), Some(b)], Attrs::new(), role);
            let gained = node("mul", &normed, &gain, Role::Intermediate);
            let gates = node("mul_mat", &gate.0, &gained, Role::Intermediate);
            let ups = node("mul_mat", &up.0, &gained, Role::Intermediate);
            let gated = node("swiglu", &gates, &ups, Role::Intermediate);
            let downs = node("mul_mat", &down.0, &gated, Role::Intermediate);
            let out = node("add", &x, &downs, Role::Output);

            let expected = values.chunks(width).flat_map(|x| {
                let factor = (dot(x, x) / width as f64 + 0.5).sqrt().recip() as f32;
                let gained: Vec<_> =
                    x.iter().zip(&gains).map(|(x, gain)| x * factor * gain).collect();
                let pairs = product(&gate.1, &gained, width)
                    .into_iter()
                    .zip(product(&up.1, &gained, width));
                let gated: Vec<_> =
                    pairs.map(|(gate, up)| (gate / (1.0 + (-gate).exp()) * up) as f32).collect();
                product(&down.1, &gated, hidden)
                    .into_iter()
                    .zip(x)
                    .map(|(down, &x)| down + f64::from(x))
            });
            graph.check(
                &format!("{dtype}, {tokens}"),
                &out,
                &expected.collect::<Vec<_>>(),
                tolerance,
            );
            let sizes: Vec<_> = graph
                .compile(OPTIMISED)
                .subgraph
                .groups
                .iter()
                .map(|group| group.nodes.len())
                .collect();
            assert_eq!(sizes, [5, 2]);
        }
    }
}

#[test]
fn experts_get_their_own_rows() {
    [DType::Q8_0, DType::BF16].into_iter().for_each(route_to_experts);
}

fn route_to_experts(dtype: DType) {
    let (experts, m, k, tokens) = (4, 20, 32, 300);
    let mut graph = Graph::default();
    let (w, weights) = graph.noise(Role::Constant, dtype, &[experts, m, k]);
    let (x, values) = graph.noise(Role::Input, DType::F32, &[tokens, 1, k]);
    // One expert has more rows than a job holds, one has a single row, and one has none.
    let choices: Vec<_> =
        (0..2 * tokens).map(|i| if i == 7 { 3 } else { i32::from(i % 10 == 0) }).collect();
    let ids = graph.ints(&[tokens, 2], &choices);
    let out =
        graph.node("mul_mat_id", &[Some(&w), Some(&x), Some(&ids)], Attrs::new(), Role::Output);
    let row = |(i, &id): (usize, &i32)| {
        product(&weights[id as usize * m * k..][..m * k], &values[i / 2 * k..][..k], k)
    };
    graph.check(
        "experts",
        &out,
        &choices.iter().enumerate().flat_map(row).collect::<Vec<_>>(),
        EIGHT_BITS,
    );

    let bad = graph.ints(&[tokens, 1], &vec![4; tokens]);
    graph.node("mul_mat_id", &[Some(&w), Some(&x), Some(&bad)], Attrs::new(), Role::Output);
    let message = graph.compile(OPTIMISED).run().unwrap_err().message;
    assert!(
        message.contains("mul_mat_id \"tested\"") && message.contains("out of range"),
        "{message}"
    );
}

#[test]
fn a_tied_embedding_is_packed_and_still_gives_its_rows() {
    for &dtype in DType::ALL.iter().filter(|dtype| !dtype.is_int()) {
        let mut graph = Graph::default();
        let (table, values) = graph.noise(Role::Constant, dtype, &[20, 512]);
        let ids = graph.ints(&[3], &[19, 0, 6]);
        let rows = graph.node("get_rows", &[Some(&table), Some(&ids)], Attrs::new(), Role::Output);
        graph.node("mul_mat", &[Some(&table), Some(&rows)], Attrs::new(), Role::Output);
        let mut compiled = graph.compile(OPTIMISED);
        compiled.run().unwrap();
        assert!(
            compiled.subgraph.nodes().all(|node| node.tensors().any(|tensor| tensor.layout != 0))
        );
        assert_eq!(
            compiled.read(&rows),
            [19, 0, 6].map(|row| &values[row * 512..][..512]).concat(),
            "{dtype}"
        );
    }
}
