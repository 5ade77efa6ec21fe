//! Model files as they come: the odd ones give the plain one's logits, and the bad ones one clear line.

use std::fs;
use std::path::{Path, PathBuf};

use opdock_models::{Checkpoint, Message, Model, Tokenizer};
use opdock_tests::gguf::{Gguf, Tensor, Value};
use opdock_tests::opdock;
use safetensors::SafeTensors;
use serde_json::json;
use tempfile::{TempDir, tempdir};

use crate::{CPU, logits, seeded_folder};

fn logits_of(model: &Path) -> Vec<Vec<f32>> {
    logits(model, &[1, 20, 3, 4, 9], CPU)
}

fn logits_of_gguf(model: &Gguf) -> Vec<Vec<f32>> {
    let folder = tempdir().unwrap();
    logits_of(&model.write(&folder, "model.gguf"))
}

#[track_caller]
fn refused(model: &Path, words: &[&str]) {
    opdock("run hello --device cpu").flag("-m", model).fails_with(words);
}

#[track_caller]
fn bytes_refused(bytes: &[u8], cause: &str) {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join("bad.gguf"), bytes).unwrap();
    refused(&folder.path().join("bad.gguf"), &["bad.gguf", cause]);
}

/// The tiny model's bytes, with some overwritten.
fn patched(at: usize, patch: &[u8]) -> Vec<u8> {
    let mut bytes = Gguf::tiny_llama().bytes();
    bytes[at..][..patch.len()].copy_from_slice(patch);
    bytes
}

#[test]
fn odd_gguf_files_give_the_same_logits() {
    let tiny = Gguf::tiny_llama;
    let expected = logits_of_gguf(&tiny());
    for (what, model) in [
        ("wide alignment", tiny().with("general.alignment", 4096u32)),
        ("narrow alignment", tiny().with("general.alignment", 8u32)),
        (
            "other integer types",
            tiny().with("llama.block_count", 2u64).with("llama.embedding_length", 64i32),
        ),
        (
            "small integer types",
            tiny().with("llama.attention.head_count", 4u8).with("llama.rope.freq_base", 10_000u16),
        ),
        (
            "absent keys",
            tiny().without("llama.rope.freq_base").without("llama.rope.dimension_count"),
        ),
        ("no tokenizer", tiny().without("tokenizer.ggml.tokens")),
    ] {
        assert!(logits_of_gguf(&model) == expected, "{what}");
    }
    let folder = tempdir().unwrap();
    for (name, bytes) in [("sha256-0a1b", tiny().bytes()), ("mon modèle v2.gguf", patched(4, &[2]))]
    {
        fs::write(folder.path().join(name), bytes).unwrap();
        assert!(logits_of(&folder.path().join(name)) == expected, "{name}");
    }
}

#[test]
fn the_embedding_serves_as_a_missing_output_matrix() {
    let mut copied = Gguf::tiny_llama();
    copied.tensors.insert("output.weight".into(), copied.tensors["token_embd.weight"].clone());
    let tied = logits_of_gguf(&Gguf::tiny_llama().without("output.weight"));
    crate::assert_close(&tied, &logits_of_gguf(&copied), 1e-4, "tied");
}

#[test]
fn a_split_gguf_opens_from_any_part_and_a_missing_part_is_named() {
    let (folder, whole) = (tempdir().unwrap(), Gguf::tiny_llama());
    let write_part = |index: usize| {
        let keys = if index == 0 { whole.keys.clone() } else { Default::default() };
        let tensors = whole.tensors.clone().into_iter().skip(index).step_by(3).collect();
        let part = Gguf { keys, tensors }.with("split.no", index as u16).with("split.count", 3u16);
        part.write(&folder, &format!("tiny-{:05}-of-00003.gguf", index + 1))
    };
    let parts = [0, 1, 2].map(write_part);
    let expected = logits_of_gguf(&whole);
    assert!(parts.iter().all(|part| logits_of(part) == expected));

    let renamed = folder.path().join("renamed.gguf");
    fs::rename(&parts[1], &renamed).unwrap();
    refused(&parts[2], &["tiny-00002-of-00003.gguf", "missing"]);
    refused(&renamed, &["one of 3 parts"]);
}

#[test]
fn foreign_and_cut_files_are_named_for_what_they_are() {
    let whole = Gguf::tiny_llama().bytes();
    bytes_refused(b"", "empty");
    bytes_refused(b"\n<!DOCTYPE html><html>Sign in</html>", "HTML page");
    bytes_refused(
        b"version https://git-lfs.github.com/spec/v1\noid sha256:5af5\nsize 269060552\n",
        "Git LFS pointer",
    );
    bytes_refused(b"PK\x03\x04\0\0\0\0archive/data.pkl", "PyTorch");
    bytes_refused(b"\x7fELF and so on", "not a GGUF file");
    for len in [6, 300, whole.len() / 2, whole.len() - 1] {
        bytes_refused(&whole[..len], "cut short");
    }
    bytes_refused(&patched(4, &3u32.to_be_bytes()), "big-endian");
    bytes_refused(&patched(4, &[1]), "version 1");
    bytes_refused(&patched(8, &u64::MAX.to_le_bytes()), "18446744073709551615 tensors");
    bytes_refused(&patched(16, &(1u64 << 40).to_le_bytes()), "1099511627776 metadata keys");
    refused(Path::new("lost.gguf"), &["lost.gguf", "no such file"]);
    refused(Path::new("models/lost.gguf"), &["models/lost.gguf", "no such file"]);
    refused(tempdir().unwrap().path(), &["no config.json"]);
}

#[test]
fn a_gguf_that_cannot_run_says_why() {
    let tiny = Gguf::tiny_llama;
    let with_output = |code, shape: &[usize]| {
        let mut model = tiny();
        model.tensors.insert(
            "output.weight".into(),
            Tensor { code, shape: shape.to_vec(), bytes: vec![0; 1 << 17] },
        );
        model
    };
    for (model, cause) in [
        (tiny().with("general.architecture", "mamba"), "unknown architecture \"mamba\""),
        (tiny().with("general.architecture", "a\nb\x1b[2J"), "a\\nb\\u{1b}[2J"),
        (tiny().with("tokenizer.ggml.pre", "klingon"), "unknown pre-tokenizer \"klingon\""),
        (tiny().with("tokenizer.ggml.model", "bert"), "unknown tokenizer \"bert\""),
        (tiny().without("tokenizer.ggml.tokens"), "no tokenizer"),
        (tiny().without("llama.embedding_length"), "llama.embedding_length is missing"),
        (tiny().with("llama.block_count", -1i32), "llama.block_count is -1"),
        (tiny().with("llama.block_count", 4096u32), "blk.2.attn_norm.weight is missing"),
        (tiny().with("llama.attention.head_count_kv", 0u32), "cannot share 0"),
        (tiny().with("llama.attention.head_count_kv", 4u32), "blk.0.attn_k.weight is [32, 64]"),
        (tiny().with("llama.rope.scaling.type", "longrope"), "\"longrope\" is not supported"),
        (tiny().with("general.alignment", 0u32), "general.alignment"),
        (with_output(16, &[259, 64]), "iq2_xxs"),
        (with_output(99, &[259, 64]), "unknown type 99"),
        (with_output(12, &[259, 64]), "cannot be q4_k"),
        (with_output(0, &[1 << 62, 64]), "damaged"),
    ] {
        bytes_refused(&model.bytes(), cause);
    }
    let folder = tempfile::tempdir().unwrap();
    let foreign = with_output(16, &[259, 64]).write(&folder, "foreign.gguf");
    let found = opdock("inspect --device cpu").flag("-m", foreign).json();
    assert_eq!(found["metadata"]["general.architecture"], "llama");
    assert!(found["types"].to_string().contains("iq2_xxs") && found["devices"][0]["runs"] == false);
}

#[test]
fn a_gguf_that_breaks_the_specification_is_refused() {
    let tiny = Gguf::tiny_llama;
    let with_tensors = |code, names: &[&str]| {
        let tensor = Tensor { code, shape: vec![32], bytes: vec![0; 128] };
        let mut model = tiny();
        model.tensors.extend(names.iter().map(|&name| (name.to_owned(), tensor.clone())));
        model
    };
    let replaced = |model: Gguf, from: &[u8], to: &[u8]| {
        let mut bytes = model.bytes();
        let at = bytes.windows(from.len()).position(|window| window == from).unwrap();
        bytes[at..][..to.len()].copy_from_slice(to);
        bytes
    };
    // Its name, rank, extent and type. It is the first tensor, so its offset is 0.
    let row = b"a.0\x01\0\0\0\x20\0\0\0\0\0\0\0\0\0\0\0";
    let scored = tiny().with("tokenizer.ggml.model", "llama");
    for (bytes, cause) in [
        (tiny().with("general.alignment", 12u32).bytes(), "not a multiple of 8"),
        (tiny().with("a.flag", Value(7, vec![2])).bytes(), "a bool of 2"),
        (replaced(tiny().with("a.0", 0u8).with("a.1", 1u8), b"a.1", b"a.0"), "two keys named a.0"),
        (replaced(with_tensors(0, &["a.0", "a.1"]), b"a.1", b"a.0"), "two tensors named a.0"),
        (replaced(with_tensors(24, &["a.0", "a.1"]), b"a.1", b"a.0"), "two tensors named a.0"),
        (
            replaced(with_tensors(0, &["a.0"]), row, &[row, &[4][..]].concat()),
            "starts at 4, which is no multiple of 32",
        ),
        (
            with_tensors(8, &["a.0"]).with("general.quantization_version", 3u32).bytes(),
            "general.quantization_version is 3",
        ),
        (
            tiny().with("tokenizer.ggml.token_type", Value::from_iter([1, 1])).bytes(),
            "token_type has 2 values for 259 tokens",
        ),
        (
            scored.with("tokenizer.ggml.scores", Value::from_iter([0f32])).bytes(),
            "scores has 1 values for 259 tokens",
        ),
    ] {
        bytes_refused(&bytes, cause);
    }
}

#[test]
fn a_damaged_header_never_panics() {
    let (folder, whole) = (tempdir().unwrap(), Gguf::tiny_llama().bytes());
    let registry = opdock::Registry::discover().unwrap();
    let header_len = whole.len()
        - Gguf::tiny_llama().tensors.values().map(|tensor| tensor.bytes.len()).sum::<usize>();
    let mut random = fastrand::Rng::with_seed(1);
    let mut refusals = 0;
    for round in 0..400 {
        let mut bytes = whole.clone();
        bytes[random.usize(..header_len)] = random.choice([0, 1, 9, 127, 255]).unwrap();
        let path = folder.path().join(format!("{round}.gguf"));
        fs::write(&path, bytes).unwrap();
        let opened = Checkpoint::open(&path).and_then(Model::new).and_then(|model| {
            Tokenizer::load(model.checkpoint())?.encode("abc")?;
            model.context(registry.workspace(&Default::default())?, Default::default())
        });
        refusals += usize::from(opened.is_err());
        fs::remove_file(path).unwrap();
    }
    assert!((1..400).contains(&refusals), "{refusals} refusals");
}

/// A copy of a model that transformers saved.
fn saved_folder() -> (TempDir, PathBuf, PathBuf) {
    let folder = tempdir().unwrap();
    let [config, weights] = ["config.json", "model.safetensors"].map(|name| {
        fs::copy(seeded_folder("llama3").join(name), folder.path().join(name)).unwrap();
        folder.path().join(name)
    });
    (folder, config, weights)
}

#[test]
fn shards_give_the_same_logits_and_stay_in_their_folder() {
    let (folder, _, weights) = saved_folder();
    let expected = logits_of(folder.path());
    assert!(logits_of(&weights) == expected, "the weights stand for their folder");

    let bytes = fs::read(&weights).unwrap();
    fs::remove_file(weights).unwrap();
    let mut weight_map = serde_json::Map::new();
    for (index, shard) in SafeTensors::deserialize(&bytes).unwrap().tensors().chunks(8).enumerate()
    {
        let file = format!("part-{index}.safetensors");
        safetensors::serialize_to_file(shard.to_vec(), None, &folder.path().join(&file)).unwrap();
        weight_map.extend(shard.iter().map(|(name, _)| (name.clone(), json!(file))));
    }
    let index = folder.path().join("model.safetensors.index.json");
    fs::write(&index, json!({ "weight_map": weight_map }).to_string()).unwrap();
    assert!(logits_of(folder.path()) == expected);

    fs::remove_file(folder.path().join("part-1.safetensors")).unwrap();
    refused(folder.path(), &["part-1.safetensors", "no such file"]);
    fs::write(&index, json!({ "weight_map": { "a": "../other.safetensors" } }).to_string())
        .unwrap();
    refused(folder.path(), &["outside the model's folder"]);
}

#[test]
fn config_json_is_read_as_people_and_older_versions_save_it() {
    let (folder, path, _) = saved_folder();
    let expected = logits_of(folder.path());
    let mut config: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    config["rope_scaling"] = config["rope_parameters"].take();
    config["rope_theta"] = config["rope_scaling"]["rope_theta"].take();
    fs::write(&path, format!("\u{feff}{config:#}").replace('\n', "\r\n")).unwrap();
    assert!(logits_of(folder.path()) == expected);
}

#[test]
fn a_folder_gives_its_template_and_end_tokens_as_people_save_them() {
    let (folder, ..) = saved_folder();
    let write = |name: &str, text: &str| fs::write(folder.path().join(name), text).unwrap();
    let vocab =
        json!({ "a": 0, "b": 1, "</s>": 2, "\n": 3, "\r": 4, "<s>": 5, "<": 6, "s": 7, ">": 8 });
    write(
        "tokenizer.json",
        &json!({ "model": { "type": "BPE", "vocab": vocab, "merges": [] } }).to_string(),
    );
    write("tokenizer_config.json", r#"{"bos_token": {"content": "b"}, "eos_token": "<s>"}"#);
    write("generation_config.json", "\u{feff}{\r\n\"eos_token_id\": [7, 8.0, -1]}");
    write("chat_template.jinja", "\u{feff}{{ bos_token }}\r\n{{ messages[0].content }}\rb\r\n");
    let tokenizer = Tokenizer::load(&Checkpoint::open(folder.path()).unwrap()).unwrap();
    assert_eq!(tokenizer.encode_chat(&[Message::new("user", "a\r")]).unwrap(), [1, 3, 0, 4, 3, 1]);
    assert_eq!(Vec::from_iter((0..9).filter(|&id| tokenizer.is_end(id))), [2, 5, 7, 8]);

    write("generation_config.json", r#"{"eos_token_id": "</s>"}"#);
    refused(folder.path(), &["generation_config.json", "must be a token id"]);
}

#[test]
fn a_scale_of_attention_that_would_give_nan_is_refused() {
    let (folder, config, _) = saved_folder();
    let gemma = "\"gemma3_text\", \"query_pre_attn_scalar\": 0";
    fs::write(&config, fs::read_to_string(&config).unwrap().replacen("\"llama\"", gemma, 1))
        .unwrap();
    refused(folder.path(), &["config.json", "query_pre_attn_scalar is 0"]);
}

#[test]
fn a_bad_folder_says_why() {
    let (folder, config, weights) = saved_folder();
    refused(folder.path(), &["no tokenizer.json"]);
    let text = fs::read_to_string(&config).unwrap();
    for (from, to, cause) in [
        ("\"llama\"", "\"rwkv\"", "unknown architecture \"rwkv\""),
        ("\"silu\"", "\"mish\"", "activation \"mish\""),
        ("\"hidden_size\": 32", "\"hidden_size\": \"wide\"", "hidden_size is \"wide\""),
        ("{", "", "bad JSON"),
    ] {
        fs::write(&config, text.replacen(from, to, 1)).unwrap();
        refused(folder.path(), &["config.json", cause]);
    }
    fs::write(&config, text).unwrap();
    fs::File::options().write(true).open(&weights).unwrap().set_len(9000).unwrap();
    refused(folder.path(), &["model.safetensors", "cut short"]);
    fs::write(&weights, "version https://git-lfs.github.com/spec/v1\n").unwrap();
    refused(folder.path(), &["model.safetensors", "Git LFS pointer"]);
    fs::remove_file(&weights).unwrap();
    refused(folder.path(), &["no weights"]);
}
