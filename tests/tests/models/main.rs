//! Language models, from their files to their text.

mod accuracy;
mod architectures;
mod batching;
mod files;
mod formats;
mod generating;
mod hub;
mod plans;
mod reference;
mod saving;
mod smollm2_gguf;
mod text;

use std::path::{Path, PathBuf};

use opdock_tests::{has_vulkan, opdock, repository_path};

/// The flags that put a model on each backend. On Vulkan, the validation layers watch.
const CPU: &str = "--device cpu";
const VULKAN: &str = "--device vulkan --option vulkan.validation=on";

/// The flags of each backend that this machine has.
fn backends() -> impl Iterator<Item = &'static str> {
    [CPU, VULKAN].into_iter().filter(|&flags| flags == CPU || has_vulkan())
}

/// The folder of a model that `reference/make_architectures.py` made.
fn seeded_folder(name: &str) -> PathBuf {
    repository_path("tests/reference/architectures").join(name)
}

fn seeded_gguf(name: &str) -> PathBuf {
    seeded_folder(name).join("model.gguf")
}

/// Ids that every seeded model knows.
fn seeded_tokens(seed: u64, count: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| random.u32(..32)).collect()
}

/// What `opdock logits` writes for these tokens: a row for each. No warning may come with it.
#[track_caller]
fn logits(model: &Path, tokens: &[u32], flags: &str) -> Vec<Vec<f32>> {
    logits_together(model, &[tokens], flags)
}

/// As [`logits`], for sequences that are fed together.
#[track_caller]
fn logits_together(model: &Path, sequences: &[&[u32]], flags: &str) -> Vec<Vec<f32>> {
    let folder = tempfile::tempdir().unwrap();
    let (out, tokens) = (folder.path().join("logits.npy"), sequences.concat());
    let outcome = sequences
        .iter()
        .fold(opdock(&format!("logits {flags}")), |command, ids| {
            command.flag("--tokens", format!("{ids:?}"))
        })
        .flag("-m", model)
        .flag("-o", &out)
        .succeeds();
    assert_no_warning(&outcome.stderr);

    let file = std::fs::read(out).unwrap();
    let (header, data) = file.split_at(10 + usize::from(u16::from_le_bytes([file[8], file[9]])));
    let values: Vec<_> =
        data.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect();
    let vocabulary = values.len() / tokens.len();
    let expected = format!(
        "{{'descr': '<f4', 'fortran_order': False, 'shape': ({}, {vocabulary})}}",
        tokens.len()
    );
    assert_eq!(
        (&header[..8], header[10..].trim_ascii_end()),
        (&b"\x93NUMPY\x01\0"[..], expected.as_bytes())
    );
    values.chunks(vocabulary).map(<[f32]>::to_vec).collect()
}

#[track_caller]
fn assert_no_warning(stderr: &str) {
    assert!(!["warning", "error", "VUID"].iter().any(|word| stderr.contains(word)), "{stderr}");
}

/// Checks that no logit is further from its expected value than `share` of their standard deviation.
#[track_caller]
fn assert_close(found: &[Vec<f32>], expected: &[Vec<f32>], share: f32, what: &str) {
    let (found, expected) = (found.concat(), expected.concat());
    assert_eq!(found.len(), expected.len(), "{what}");
    let mean = expected.iter().sum::<f32>() / expected.len() as f32;
    let spread =
        (expected.iter().map(|x| (x - mean).powi(2)).sum::<f32>() / expected.len() as f32).sqrt();
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!(
            (found - expected).abs() < share * spread,
            "{what}: logit {index} is {found}, not {expected}"
        );
    }
}
