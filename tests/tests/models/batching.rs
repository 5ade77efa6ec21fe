//! A token's logits do not depend on how tokens are grouped into steps, nor on other sequences.

use std::path::Path;

use opdock_models::{Candidate, Checkpoint, Context, ContextOptions, Entry, Error, Model};
use opdock_tests::gguf::Gguf;
use opdock_tests::has_vulkan;

use crate::{
    CPU, VULKAN, assert_close, backends, logits, logits_together, seeded_gguf, seeded_tokens,
};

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

const TOP_K: usize = 5;

fn context(model: &Path, sequences: usize) -> Context {
    let model = Model::new(Checkpoint::open(model).unwrap()).unwrap();
    let options = ContextOptions::default().with_length(64).with_kv_types([opdock::DType::F32; 2]);
    let options = options.with_sequences(sequences).with_batch(16).with_top_k(TOP_K);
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

/// Layers with a window, experts, and a recurrent state.
const KINDS: [&str; 3] = ["gemma3", "qwen3moe", "qwen35"];

#[test]
fn sequences_decode_together_as_they_do_alone() {
    for model in KINDS.map(seeded_gguf) {
        let texts = [2, 28, 64].map(|len| seeded_tokens(len as u64, len));
        let mut context = context(&model, texts.len());
        let mut last = Vec::new();
        for (sequence, text) in texts.iter().enumerate() {
            let (&token, prompt) = text.split_last().unwrap();
            assert_as_alone(context.feed(sequence, prompt).unwrap(), &model, prompt);
            last.insert(0, Entry::new(sequence, token));
        }
        let vocabulary = context.vocabulary();
        let rows = context.feed_batch(&last).unwrap().chunks(vocabulary);
        for (found, text) in rows.rev().zip(&texts) {
            assert_as_alone(found, &model, text);
        }
    }
}

#[test]
fn nine_sequences_of_different_lengths_share_their_steps_on_each_backend() {
    // Nine tokens are padded to ten. At the end, one sequence has several tokens in a step.
    let texts = [3, 3, 3, 11, 3, 3, 3, 3, 3].into_iter().zip(1..);
    let texts: Vec<_> = texts.map(|(len, seed)| seeded_tokens(seed, len)).collect();
    let texts: Vec<_> = texts.iter().map(Vec::as_slice).collect();
    for model in KINDS.map(seeded_gguf) {
        let mut alone = context(&model, 1);
        let mut expected = Vec::new();
        for text in &texts {
            alone.truncate(0, 0).unwrap();
            expected.extend(text.iter().map(|&token| alone.feed(0, &[token]).unwrap().to_vec()));
        }
        for device in backends() {
            let found =
                logits_together(&model, &texts, &format!("{device} --kv-type f32,f32 --batch 10"));
            assert_close(&found, &expected, 1e-3, &format!("{} {device}", model.display()));
        }
    }
}

#[test]
fn a_shared_prefix_is_kept_and_the_rest_forgotten() {
    let first = seeded_tokens(1, 43);
    let second = [&first[..25], &seeded_tokens(2, 5)].concat();
    // A recurrent model goes back only to its mark, which is after the ninth token.
    for (model, kept) in [("llama3", [0, 9, 25, 29, 4]), ("qwen35", [0, 9, 9, 9, 0])] {
        let model = seeded_gguf(model);
        let mut context = context(&model, 2);
        context.feed(0, &second[..29]).unwrap();
        for (text, kept) in
            [&first[..9], &first, &second, &second, &first[..5]].into_iter().zip(kept)
        {
            assert_eq!(context.keep_prefix(1, text).unwrap(), kept);
            assert_as_alone(context.feed(1, &text[kept..]).unwrap(), &model, text);
            assert_eq!(context.tokens(1), text);
            if text.len() == 9 {
                context.mark(1).unwrap();
            }
        }
        context.truncate(1, 3).unwrap();
        assert_as_alone(context.feed(1, &first[3..7]).unwrap(), &model, &first[..7]);
        assert_as_alone(context.feed(0, &second[29..]).unwrap(), &model, &second);
    }
}

#[test]
fn the_device_chooses_the_likeliest_tokens_of_each_row() {
    let (model, prompt) = (seeded_gguf("llama3"), seeded_tokens(1, 19));
    let likeliest = |logits: &[f32]| {
        let mut all: Vec<_> =
            (0..).zip(logits).map(|(token, &logit)| Candidate { token, logit }).collect();
        all.sort_by(|a, b| b.logit.total_cmp(&a.logit));
        all[..TOP_K].to_vec()
    };
    let [mut whole, mut top] = [(); 2].map(|()| context(&model, 2));
    assert_eq!(top.feed_top(1, &prompt).unwrap(), likeliest(whole.feed(1, &prompt).unwrap()));
    let entries: Vec<_> = (0..9).map(|token| Entry::new(token as usize % 2, token)).collect();
    let rows = whole.feed_batch(&entries).unwrap().chunks(top.vocabulary());
    assert_eq!(top.feed_batch_top(&entries).unwrap(), rows.flat_map(likeliest).collect::<Vec<_>>());
}

#[test]
fn a_refused_step_changes_nothing() {
    let model = seeded_gguf("llama3");
    let mut context = context(&model, 1);
    context.feed(0, &[5, 6]).unwrap();
    assert!(matches!(
        context.feed(0, &[7; 63]),
        Err(Error::ContextFull { tokens: 65, context: 64, .. })
    ));
    assert!(matches!(context.feed(0, &[7, 32]), Err(Error::Invalid(_))));
    let stray = [0, 1].map(|sequence| Entry::new(sequence, 9));
    assert!(matches!(context.feed_batch(&stray), Err(Error::Invalid(_))));
    assert_as_alone(context.feed(0, &[7]).unwrap(), &model, &[5, 6, 7]);
}
