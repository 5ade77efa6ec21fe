//! A token's logits do not depend on how tokens are grouped into steps, nor on other sequences.

use std::path::{Path, PathBuf};

use opdock_models::{Checkpoint, Context, ContextOptions, Entry, Error, Model};
use opdock_tests::gguf::Gguf;
use opdock_tests::{has_vulkan, repository_path};

use crate::{CPU, VULKAN, assert_close, logits};

fn seeded_tokens(seed: u64, count: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| random.u32(..32)).collect()
}

fn batches_agree(device: &str) {
    let folder = tempfile::tempdir().unwrap();
    let model = Gguf::tiny_llama().write(&folder, "tiny.gguf");
    // A full batch, then a padded one.
    let tokens = seeded_tokens(1, 512 + 37);
    let expected = logits(&model, &tokens, &format!("{CPU} --kv-type f32,f32 --batch 1"));
    for (flags, count, share) in [
        ("--kv-type f32,f32 --batch 1", 70, 1e-3),
        ("--kv-type f32,f32 --batch 7", 150, 1e-3),
        ("--kv-type f32,f32 --batch 512", tokens.len(), 1e-3),
        ("--kv-type f16,f32", 70, 0.03),
    ] {
        let found = logits(&model, &tokens[..count], &format!("{device} {flags}"));
        assert_close(&found, &expected[..count], share, flags);
    }
}

#[test]
fn batches_agree_on_the_cpu() {
    batches_agree(CPU);
}

#[test]
fn batches_agree_on_vulkan() {
    if has_vulkan() {
        batches_agree(VULKAN);
    }
}

fn context(model: &Path, sequences: usize) -> Context {
    let model = Model::new(Checkpoint::open(model).unwrap()).unwrap();
    let kv_types = [opdock::DType::F32; 2];
    let options =
        ContextOptions { length: Some(64), kv_types, sequences, batch: 16, ..Default::default() };
    let workspace = opdock::Registry::discover().unwrap().workspace(&Default::default()).unwrap();
    model.context(workspace, options).unwrap()
}

/// Checks `found` against the logits after `tokens`, fed one at a time into an empty cache.
#[track_caller]
fn assert_as_alone(found: &[f32], model: &Path, tokens: &[u32]) {
    let mut context = context(model, 1);
    let expected = tokens.iter().map(|&token| context.feed(0, &[token]).unwrap().to_vec()).last();
    assert_close(
        &[found.to_vec()],
        &[expected.unwrap()],
        1e-3,
        &format!("{} tokens", tokens.len()),
    );
}

fn seeded_model(name: &str) -> PathBuf {
    repository_path("tests/reference/architectures").join(name).join("model.gguf")
}

#[test]
fn sequences_decode_together_as_they_do_alone() {
    // It has layers with a window and layers without.
    let model = seeded_model("gemma3");
    let texts = [2, 28, 64].map(|len| seeded_tokens(len as u64, len));
    let mut context = context(&model, texts.len());
    let mut last = Vec::new();
    for (sequence, text) in texts.iter().enumerate() {
        let (&token, prompt) = text.split_last().unwrap();
        assert_as_alone(context.feed(sequence, prompt).unwrap(), &model, prompt);
        last.push(Entry { sequence, token });
    }
    let vocabulary = context.vocabulary();
    for (found, text) in context.feed_batch(&last).unwrap().chunks(vocabulary).zip(&texts) {
        assert_as_alone(found, &model, text);
    }
}

#[test]
fn a_shared_prefix_is_kept_and_the_rest_forgotten_even_by_a_recurrent_model() {
    let first = seeded_tokens(1, 43);
    let second = [&first[..25], &seeded_tokens(2, 5)].concat();
    for model in ["llama3", "qwen35"].map(seeded_model) {
        let mut context = context(&model, 1);
        for (text, kept) in [(&first[..9], 0), (&first, 9), (&second, 25), (&second, 29)] {
            assert_eq!(context.keep_prefix(0, text).unwrap(), kept);
            assert_as_alone(context.feed(0, &text[kept..]).unwrap(), &model, text);
            assert_eq!(context.tokens(0), text);
        }
    }
}

#[test]
fn a_refused_step_changes_nothing() {
    let model = seeded_model("llama3");
    let mut context = context(&model, 1);
    context.feed(0, &[5, 6]).unwrap();
    assert!(matches!(
        context.feed(0, &[7; 63]),
        Err(Error::ContextFull { tokens: 65, context: 64 })
    ));
    assert!(matches!(context.feed(0, &[7, 32]), Err(Error::Invalid(_))));
    let stray = [0, 1].map(|sequence| Entry { sequence, token: 9 });
    assert!(matches!(context.feed_batch(&stray), Err(Error::Invalid(_))));
    assert_as_alone(context.feed(0, &[7]).unwrap(), &model, &[5, 6, 7]);
}
