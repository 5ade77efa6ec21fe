//! Each limit of docs/limits.md on a file refuses it by name.

use std::fs::File;
use std::path::{Path, PathBuf};

use opdock::file::GraphFile;
use opdock_models::train::{Dataset, Saved, Settings};
use opdock_models::{Checkpoint, Model, Tokenizer};
use opdock_tests::gguf::{Gguf, Tensor, Value};
use opdock_tests::repository_path;
use serde_json::json;
use tempfile::{TempDir, tempdir};

use crate::assert_refused;

/// A file that starts with these bytes, and takes no room for the rest.
fn sparse(path: PathBuf, start: &[u8], len: u64) -> PathBuf {
    std::fs::write(&path, start).unwrap();
    File::options().write(true).open(&path).unwrap().set_len(len).unwrap();
    path
}

fn safetensors(header: &str) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()
}

fn model_folder() -> TempDir {
    let (folder, source) =
        (tempdir().unwrap(), repository_path("tests/reference/architectures/llama3"));
    for name in ["config.json", "model.safetensors"] {
        std::fs::copy(source.join(name), folder.path().join(name)).unwrap();
    }
    folder
}

fn model(path: &Path) -> opdock_models::Result<Model> {
    Model::new(Checkpoint::open(path)?)
}

fn nested() -> String {
    format!("{{\"a\": {}{}}}", "[".repeat(64), "]".repeat(64))
}

fn crowded(values: usize) -> String {
    format!("{{\"a\": [{}0]}}", "0,".repeat(values))
}

#[test]
fn gguf_files() {
    let (folder, small) = (tempdir().unwrap(), || Gguf::llama(8, 2, 8));
    let with_tensor = |name: &str, shape: &[usize]| {
        let mut file = small();
        file.tensors.insert(name.to_owned(), Tensor::f32(shape, &[0.0]));
        file
    };
    for (file, cause) in [
        (
            (0..4096).fold(small(), |file, key| file.with(&key.to_string(), 0u8)),
            "the limit is 4096",
        ),
        (small().with(&"k".repeat(1025), 0u8), "1025 bytes in a name"),
        (with_tensor(&"t".repeat(1025), &[1]), "1025 bytes in a name"),
        (with_tensor("t", &[1; 5]), "5 axes"),
        (small().with("split.count", 1025u16), "1025 parts"),
        (small().with("llama.block_count", 4097u32), "4097 layers"),
        (Gguf::default().with("general.alignment", 1u32 << 22), "general.alignment is 4194304"),
    ] {
        assert_refused(model(&file.write(&folder, "m.gguf")), cause);
    }
    let long_text = Gguf::default().with("k", Value(8, (64u64 << 20).to_le_bytes().into()));
    let path = sparse(folder.path().join("long.gguf"), &long_text.bytes(), 1 << 30);
    assert_refused(model(&path), "its header is larger than the limit, 64 MiB");

    let pieces = Vec::from_iter((1..=2048).map(|len| "a".repeat(len)));
    let file = (small().with("tokenizer.ggml.model", "llama"))
        .with("tokenizer.ggml.tokens", Value::from_iter(pieces.iter().map(String::as_str)));
    let checkpoint = Checkpoint::open(file.write(&folder, "m.gguf")).unwrap();
    assert_refused(Tokenizer::load(&checkpoint), "the limit is 256.0 MiB");
}

#[test]
fn a_folders_json() {
    let read = |folder: &TempDir| Tokenizer::load(&Checkpoint::open(folder)?);
    let index = "model.safetensors.index.json";
    for (name, mebibytes, values) in
        [("config.json", 16, 1 << 19), (index, 32, 262_208), ("tokenizer.json", 64, 1 << 23)]
    {
        let folder = model_folder();
        if name == index {
            std::fs::remove_file(folder.path().join("model.safetensors")).unwrap();
        }
        let path = sparse(folder.path().join(name), b"{", (mebibytes << 20) + 1);
        assert_refused(read(&folder), &format!("the limit is {mebibytes}.0 MiB"));
        std::fs::write(&path, nested()).unwrap();
        assert_refused(read(&folder), "nests more than 64 deep");
        std::fs::write(&path, crowded(values)).unwrap();
        assert_refused(read(&folder), &format!("more than {values} values"));
    }
}

#[test]
fn a_tokenizers_steps() {
    let folder = model_folder();
    let load = |key: &str, steps: serde_json::Value| {
        let model = json!({ "type": "BPE", "vocab": { "a": 0 }, "merges": [] });
        let json = json!({ "added_tokens": [], "model": model, key: steps });
        std::fs::write(folder.path().join("tokenizer.json"), json.to_string()).unwrap();
        Tokenizer::load(&Checkpoint::open(&folder)?)
    };
    let doubling = |list: &str, times| {
        let step = json!({ "type": "Replace", "pattern": { "String": "a" }, "content": "aa" });
        json!({ "type": "Sequence", list: vec![step; times] })
    };
    assert_eq!(
        load("normalizer", doubling("normalizers", 3)).unwrap().encode("a").unwrap(),
        [0; 8]
    );
    assert_refused(load("normalizer", doubling("normalizers", 64)), "1024 times as long");
    assert_refused(load("decoder", doubling("decoders", 64)), "1024 times as long");

    let unknown = json!([{ "SpecialToken": { "id": "<s>", "type_id": 0 } }]);
    let template = json!({ "type": "TemplateProcessing", "single": unknown, "pair": [], "special_tokens": {} });
    assert_refused(load("post_processor", template).and_then(|x| x.encode("a")), "contradict");
}

#[test]
fn shards_stay_few_and_in_their_folder() {
    let folder = model_folder();
    let inner = folder.path().join("inner");
    std::fs::create_dir(&inner).unwrap();
    std::fs::copy(folder.path().join("config.json"), inner.join("config.json")).unwrap();
    let open = |shards: serde_json::Value| {
        let index = json!({ "weight_map": shards }).to_string();
        std::fs::write(inner.join("model.safetensors.index.json"), index).unwrap();
        Checkpoint::open(&inner)
    };
    let outer = folder.path().join("model.safetensors");
    for name in ["../model.safetensors", "a/../../model.safetensors", outer.to_str().unwrap(), ""] {
        assert_refused(open(json!({ "w": name })), "outside the model's folder");
    }
    assert_refused(
        open((0..1025).map(|n| (n.to_string(), n.to_string())).collect()),
        "1025 shards",
    );
}

#[test]
fn safetensors_of_models_adapters_and_checkpoints() {
    let sound = model(model_folder().path()).unwrap();
    let deep = json!({ "t": { "dtype": "F32", "shape": ([0; 9]), "data_offsets": [0, 0] } });
    let long = ((64u64 << 20) + 1).to_le_bytes().to_vec();
    for (start, padding, cause) in [
        (safetensors(&deep.to_string()), 0, "9 axes"),
        (safetensors(&crowded(1 << 20)), 0, "more than 1048576 values"),
        (safetensors(&nested()), 0, "nests more than 64 deep"),
        (long, 1 << 30, "the limit is 64.0 MiB"),
    ] {
        let folder = model_folder();
        for name in ["model", "adapter_model", "checkpoint"] {
            let path = folder.path().join(format!("{name}.safetensors"));
            sparse(path, &start, start.len() as u64 + padding);
        }
        std::fs::write(folder.path().join("adapter_config.json"), "{}").unwrap();
        assert_refused(Checkpoint::open(&folder), cause);
        assert_refused(sound.clone().with_adapter(&folder), cause);
        assert_refused(Saved::find(&folder), cause);
    }
}

#[test]
fn graph_files() {
    let folder = tempdir().unwrap();
    let path = sparse(folder.path().join("graph.json"), b"{", (64 << 20) + 1);
    assert_refused(GraphFile::read(path), "at most 64 MiB");
    assert_refused(" ".repeat((64 << 20) + 1).parse::<GraphFile>(), "at most 64 MiB");
    assert_refused(nested().parse::<GraphFile>(), "nests more than 64 deep");
    assert_refused(crowded(1 << 21).parse::<GraphFile>(), "more than 2097152 values");
}

#[test]
fn training_data() {
    let folder = model_folder();
    let (model, path) = (model(folder.path()).unwrap(), folder.path().join("data.jsonl"));
    let read = || Dataset::read(&path, &model, &Settings::default());
    sparse(path.clone(), b"text", (4 << 30) + 1);
    assert_refused(read(), "the limit is 4.0 GiB");
    let turns = vec![json!({ "role": "user", "content": "a" }); 1025];
    std::fs::write(&path, json!({ "messages": turns }).to_string()).unwrap();
    assert_refused(read(), "line 1: it has 1025 messages");
    std::fs::write(&path, "[".repeat(1 << 20)).unwrap();
    assert_refused(read(), "recursion limit");
}
