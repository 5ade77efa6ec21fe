//! The input is the start of a GGUF file. Zeros follow it, so that it need not hold any weights.

use std::io::Write;

use opdock::Registry;
use opdock_models::{Checkpoint, ContextOptions, Message, Model, Tokenizer};

use super::{Depth, on};
use crate::gguf::{Gguf, Value};

const PADDING: u64 = 1 << 17;

/// The headers of a small model of each architecture, and of both kinds of tokenizer.
pub fn seeds() -> Vec<Vec<u8>> {
    let folders = std::fs::read_dir(crate::repository_path("tests/reference/architectures"));
    let mut paths = Vec::from_iter(
        folders.expect("it exists").flatten().map(|folder| folder.path().join("model.gguf")),
    );
    paths.sort();
    let files = paths.iter().filter_map(|path| std::fs::read(path).ok());

    let byte_level = Gguf::llama(8, 2, 8).with("tokenizer.ggml.pre", "default");
    let pieces = ["<unk>", "<s>", "</s>", "<0x41>", "\u{2581}", "a", "b", "ab", "\u{2581}ab"];
    let sentence_piece = (byte_level.clone().without("tokenizer.ggml.merges"))
        .with("tokenizer.ggml.model", "llama")
        .with("tokenizer.ggml.tokens", Value::from_iter(pieces))
        .with("tokenizer.ggml.scores", Value::from_iter((0..9).map(|id| -id as f32)))
        .with("tokenizer.ggml.token_type", Value::from_iter([2, 3, 3, 6, 1, 1, 1, 1, 1]))
        .with("tokenizer.ggml.eos_token_id", 2u32)
        .with("general.alignment", 64u32);
    files.chain([byte_level.bytes(), sentence_piece.bytes()]).map(header).collect()
}

fn header(mut bytes: Vec<u8>) -> Vec<u8> {
    let checkpoint = Checkpoint::open(on_disk(&bytes, 0).path()).expect("a seed is sound");
    let data: usize = checkpoint.tensors().values().map(|tensor| tensor.size()).sum();
    bytes.truncate((bytes.len() - data).next_multiple_of(8));
    bytes
}

fn on_disk(bytes: &[u8], padding: u64) -> tempfile::NamedTempFile {
    let mut file = tempfile::NamedTempFile::new().expect("a temporary file");
    file.write_all(bytes).expect("it is writable");
    file.as_file().set_len(bytes.len() as u64 + padding).expect("it can grow");
    file
}

/// Opens it, uses its tokenizer, and plans and runs a step of its model.
pub fn check(registry: &Registry, bytes: &[u8]) -> Depth {
    let file = on_disk(bytes, if bytes.len() % 8 == 7 { 0 } else { PADDING });
    let Ok(checkpoint) = Checkpoint::open(file.path()) else { return Depth::Refused };
    for tensor in checkpoint.tensors().values() {
        assert_eq!(tensor.bytes().len(), tensor.size());
    }
    if let Ok(tokenizer) = Tokenizer::load(&checkpoint) {
        let tokens = tokenizer.encode("ab A\u{e9}\n").unwrap_or_default();
        let _ = tokenizer.decode(&[&tokens[..], &[0, 3, u32::MAX]].concat());
        let _ = tokenizer.encode_chat(&[Message::new("user", "ab")]);
    }
    let Ok(model) = Model::new(checkpoint) else { return Depth::Read };
    let workspace = registry.workspace(&on("cpu")).expect("it opens");
    let options = ContextOptions::default().with_length(4).with_batch(1);
    let Ok(mut context) = model.context(workspace, options) else { return Depth::Built };
    let vocabulary = context.vocabulary();
    let Ok(logits) = context.feed(0, &[0]) else { return Depth::Planned };
    assert_eq!(logits.len(), vocabulary);
    Depth::Ran
}
