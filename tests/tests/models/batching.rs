//! A token's logits do not depend on how tokens are grouped into steps, nor on other sequences.

use opdock_models::{Checkpoint, Context, ContextOptions, Entry, Error, Model};
use opdock_tests::gguf::Gguf;
use opdock_tests::has_vulkan;

use crate::{CPU, VULKAN, assert_close, logits};

fn seeded_tokens(seed: u64, count: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| random.u32(..259)).collect()
}

fn batches_agree(device: &str) {
    let folder = tempfile::tempdir().unwrap();
    let model = Gguf::tiny_llama().write(&folder, "tiny.gguf");
    // A full batch, then a padded one.
    let tokens = seeded_tokens(1, 512 + 37);
    let expected = logits(&model, &tokens, &format!("{CPU} --kv-type f32,f32 --batch 1"));
    for (flags, share) in [
        ("--kv-type f32,f32 --batch 1", 1e-3),
        ("--kv-type f32,f32 --batch 7", 1e-3),
        ("--kv-type f32,f32 --batch 512", 1e-3),
        ("--kv-type f16,f32", 0.03),
        ("--kv-type f16,f16", 0.03),
    ] {
        assert_close(
            &logits(&model, &tokens, &format!("{device} {flags}")),
            &expected,
            share,
            flags,
        );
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

fn tiny_context(sequences: usize) -> Context {
    let folder = tempfile::tempdir().unwrap();
    let model =
        Model::new(Checkpoint::open(Gguf::tiny_llama().write(&folder, "tiny.gguf")).unwrap())
            .unwrap();
    let kv_types = [opdock::DType::F32; 2];
    let options =
        ContextOptions { length: Some(64), kv_types, sequences, batch: 16, ..Default::default() };
    model
        .context(
            opdock::Registry::discover().unwrap().workspace(&Default::default()).unwrap(),
            options,
        )
        .unwrap()
}

/// The logits after `tokens`, fed one at a time into an empty cache.
fn alone(tokens: &[u32]) -> Vec<f32> {
    let mut context = tiny_context(1);
    tokens.iter().map(|&token| context.feed(0, &[token]).unwrap().to_vec()).last().unwrap()
}

#[test]
fn sequences_decode_together_as_they_do_alone() {
    let texts = [2, 28, 64].map(|len| seeded_tokens(len as u64, len));
    let mut context = tiny_context(texts.len());
    let mut last = Vec::new();
    for (sequence, text) in texts.iter().enumerate() {
        let (&token, prompt) = text.split_last().unwrap();
        assert_close(
            &[context.feed(sequence, prompt).unwrap().to_vec()],
            &[alone(prompt)],
            1e-3,
            "the prompt",
        );
        last.push(Entry { sequence, token });
    }
    let together = context.feed_batch(&last).unwrap().to_vec();
    assert_close(&[together], &texts.map(|text| alone(&text)), 1e-3, "the shared step");
}

#[test]
fn a_shared_prefix_is_kept_and_the_rest_forgotten() {
    let first = seeded_tokens(1, 40);
    let second = [&first[..25], &seeded_tokens(2, 5)].concat();
    let mut context = tiny_context(1);
    for (text, kept) in [(&first, 0), (&second, 25), (&second, 29)] {
        assert_eq!(context.keep_prefix(0, text), kept);
        assert_close(
            &[context.feed(0, &text[kept..]).unwrap().to_vec()],
            &[alone(text)],
            1e-3,
            "the new text",
        );
        assert_eq!(context.tokens(0), text);
    }
}

#[test]
fn a_refused_step_changes_nothing() {
    let mut context = tiny_context(1);
    context.feed(0, &[5, 6]).unwrap();
    assert!(matches!(
        context.feed(0, &[7; 63]),
        Err(Error::ContextFull { tokens: 65, context: 64 })
    ));
    assert!(matches!(context.feed(0, &[7, 259]), Err(Error::Invalid(_))));
    assert!(matches!(context.feed(1, &[7]), Err(Error::Invalid(_))));
    assert_close(
        &[context.feed(0, &[7]).unwrap().to_vec()],
        &[alone(&[5, 6, 7])],
        1e-3,
        "the next step",
    );
}
