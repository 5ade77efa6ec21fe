//! Quantised inference stays close to an f32 run of the same weights. `bench/accuracy.py` measures
//! every format, on every backend.

use std::path::Path;

use half::f16;
use opdock::DType;
use opdock::ops::blocks::{decode, encode};
use opdock_models::{Checkpoint, Tokenizer};
use opdock_tests::gguf::{Gguf, Tensor};
use opdock_tests::{default_model, repository_path};

use crate::{logits, smollm2_gguf};

/// 1.5 times the mean KL divergence that llama.cpp has on 512 tokens.
const Q8_0_LIMIT: f64 = 0.0042;

/// The f16 file with its matrices in q8_0, and with exactly those values in f32.
fn quantised_and_exact(f16_file: &Path) -> [Gguf; 2] {
    let mut quantised = Gguf::read(f16_file);
    let mut exact = Gguf { keys: quantised.keys.clone(), ..Gguf::default() };
    for (name, tensor) in &mut quantised.tensors {
        let mut plain = tensor.clone();
        if tensor.code == DType::F16.code() {
            let halves = tensor.bytes.as_chunks().0.iter();
            let mut values = Vec::from_iter(halves.map(|&x| f16::from_le_bytes(x).to_f32()));
            (tensor.code, tensor.bytes) =
                (DType::Q8_0.code(), vec![0; DType::Q8_0.row_bytes(values.len())]);
            encode(DType::Q8_0, &values, &mut tensor.bytes);
            decode(DType::Q8_0, &tensor.bytes, &mut values);
            plain = Tensor::f32(&tensor.shape, &values);
        }
        exact.tensors.insert(name.clone(), plain);
    }
    [quantised, exact]
}

fn divergence(expected: &[f32], found: &[f32]) -> f64 {
    let log_sum = |row: &[f32]| row.iter().map(|&x| f64::from(x).exp()).sum::<f64>().ln();
    let (p, q) = (log_sum(expected), log_sum(found));
    let pairs = expected.iter().zip(found).map(|(&a, &b)| (f64::from(a) - p, f64::from(b) - q));
    pairs.map(|(p, q)| p.exp() * (p - q)).sum()
}

#[test]
fn q8_0_on_the_cpu_is_within_its_limit_of_divergence() {
    let Some(model) = default_model() else { return };
    let text = std::fs::read_to_string(repository_path("bench/prose.txt")).unwrap();
    let tokens = Tokenizer::load(&Checkpoint::open(model).unwrap()).unwrap().encode(&text).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let run = |file: Gguf, flags| logits(&file.write(&folder, "model.gguf"), &tokens[..512], flags);
    let [quantised, exact] = quantised_and_exact(smollm2_gguf::converted(model));
    let (found, expected) =
        (run(quantised, "--device cpu"), run(exact, "--device cpu --kv-type f32"));
    let mean = expected.iter().zip(&found).map(|(p, q)| divergence(p, q)).sum::<f64>() / 512.0;
    println!("the mean KL divergence is {mean:.5}");
    assert!(0.0 < mean && mean <= Q8_0_LIMIT, "{mean}");
}
