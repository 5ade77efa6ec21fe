//! What `export` and a full fine-tune write opens again, and is the model that was meant.
//! `bench/compare_saved.py` has other programs read the same files.

use std::path::{Path, PathBuf};

use opdock::DType;
use opdock_models::{Checkpoint, Message, Tokenizer};
use opdock_tests::gguf::{Gguf, Tensor};
use opdock_tests::{CPU_IN_F32, default_model, opdock};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;

use crate::{CPU, assert_close, logits, seeded_folder, seeded_gguf, seeded_tokens};

/// The models that come in both formats.
const MODELS: [&str; 9] =
    ["llama3", "qwen2", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "gemma3", "gpt-oss", "gpt2"];
const TEXT: &str = "<|im_start|>It's 1234  naïve cabs,\n\n中文!<|im_end|>";

fn run(model: &Path, adapter: Option<&Path>) -> Vec<Vec<f32>> {
    let lora = adapter.map(|folder| format!("--lora {}", folder.display())).unwrap_or_default();
    logits(model, &seeded_tokens(1, 8), &format!("{CPU_IN_F32} --kv-type f32 {lora}"))
}

/// Takes one step, and gives the loss that its data has after it.
fn train(base: &Path, out: &Path, flags: &str) -> f32 {
    let data = out.with_extension("jsonl");
    std::fs::write(&data, json!({ "tokens": seeded_tokens(1, 8) }).to_string()).unwrap();
    let line = format!("train {CPU} --steps 1 --batch 1 --seq 8 --decay none {flags}");
    let command = opdock(&line).flag("--data", &data).flag("--holdout-data", &data);
    command.flag("-m", base).flag("-o", out).json()["holdout_loss"].as_f64().unwrap() as f32
}

fn export(base: &Path, folder: impl AsRef<Path>, flags: &str) -> PathBuf {
    let out = folder.as_ref().join("out.gguf");
    let report = opdock(&format!("export {flags}")).flag("-m", base).flag("-o", &out).json();
    assert_eq!(report["bytes"], out.metadata().unwrap().len());
    out
}

/// An adapter of rank 1 for one matrix. Its second half is `size` throughout, with mixed signs.
fn write_adapter(folder: &Path, module: &str, [rows, columns]: [usize; 2], size: f32) -> String {
    let down = Vec::from_iter((0..columns).map(|at| (at as f32).sin()));
    let up = Vec::from_iter((0..rows).map(|at| if at % 3 == 0 { size } else { -size }));
    let halves =
        [("A", [1, columns], &down), ("B", [rows, 1], &up)].map(|(half, shape, values)| {
            let view = TensorView::new(Dtype::F32, shape.into(), bytemuck::cast_slice(values));
            (format!("base_model.model.{module}.lora_{half}.weight"), view.unwrap())
        });
    safetensors::serialize_to_file(halves, None, &folder.join("adapter_model.safetensors"))
        .unwrap();
    std::fs::write(folder.join("adapter_config.json"), r#"{"r": 1, "lora_alpha": 1}"#).unwrap();
    format!("--lora {}", folder.display())
}

fn assert_same_text(found: &Path, expected: &Path) {
    let [found, expected] = [found, expected].map(|model| {
        let tokenizer = Tokenizer::load(&Checkpoint::open(model).unwrap()).unwrap();
        let (plain, chat) = (tokenizer.encode(TEXT), [Message::new("user", "Hi")]);
        let plain = plain.unwrap();
        let ends = Vec::from_iter(plain.iter().map(|&token| tokenizer.is_end(token)));
        (tokenizer.decode(&plain).unwrap(), plain, ends, tokenizer.encode_chat(&chat).unwrap())
    });
    assert_eq!(found, expected);
}

#[test]
fn a_folder_is_exported_as_the_reference_converter_writes_it() {
    for name in MODELS {
        let folder = tempfile::tempdir().unwrap();
        let out = export(&seeded_folder(name), &folder, "--type f32");
        let [found, expected] = [&out, &seeded_gguf(name)].map(|file| Gguf::read(file).tensors);
        assert!(found.keys().eq(expected.keys()), "{name}: {:?}", found.keys());
        assert_close(&run(&out, None), &run(&seeded_gguf(name), None), 1e-3, name);
    }
}

#[test]
fn a_merged_adapter_gives_the_logits_of_lora() {
    for name in MODELS {
        let folder = tempfile::tempdir().unwrap();
        let adapter = folder.path().join("adapter");
        train(&seeded_gguf(name), &adapter, "--lr 0.02");
        let expected = run(&seeded_gguf(name), Some(&adapter));
        for base in [seeded_folder(name), seeded_gguf(name)] {
            let out = export(&base, &folder, &format!("--type f32 --lora {}", adapter.display()));
            assert_close(&run(&out, None), &expected, 1e-3, &base.to_string_lossy());
        }
    }
}

#[test]
fn a_tied_output_under_an_adapter_gets_its_own_matrix() {
    let folder = tempfile::tempdir().unwrap();
    let lora = write_adapter(folder.path(), "lm_head", [32, 32], 0.2);
    for base in [seeded_folder("qwen2"), seeded_gguf("qwen2")] {
        let out = export(&base, &folder, &format!("--type f32 {lora}"));
        assert_close(&run(&out, None), &run(&base, Some(folder.path())), 1e-3, "tied");
    }
}

#[test]
fn a_split_quantised_base_keeps_what_the_adapter_leaves_alone() {
    const MERGED: &str = "blk.1.attn_q.weight";

    let (folder, other) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let floats = Gguf::tiny_llama().with("general.alignment", 64u32).write(&other, "floats.gguf");
    let whole = export(&floats, &other, "--type q4_0");
    let mut first = Gguf { tensors: Gguf::read(&whole).tensors, ..Gguf::tiny_llama() };
    let second = Gguf { tensors: first.tensors.split_off("blk.1"), ..Gguf::default() };
    let [first, second] = [(first, 1), (second, 2)].map(|(part, number)| {
        part.with("split.count", 2u16).write(&folder, &format!("m-0000{number}-of-00002.gguf"))
    });
    let lora = write_adapter(folder.path(), "model.layers.1.self_attn.q_proj", [64, 64], 0.1);
    let out = export(&second, &folder, &lora);

    let [found, base] = [&out, &first].map(|file| Checkpoint::open(file).unwrap());
    for (name, tensor) in base.tensors().iter().filter(|(name, _)| *name != MERGED) {
        assert!(found.tensors()[name].bytes() == tensor.bytes(), "{name}");
    }
    assert_eq!([&base, &found].map(|x| x.tensors()[MERGED].dtype), [DType::Q4_0, DType::F16]);
    assert_eq!(found.metadata()["general.file_type"], 2);
    assert!(!found.metadata().contains_key("split.count"));
    assert_same_text(&out, &first);
    assert_close(&run(&out, None), &run(&first, Some(folder.path())), 0.1, "split");
    opdock("export").flag("-m", &first).flag("-o", &second).fails_with(&["the model itself"]);
}

#[test]
fn a_failed_export_names_its_cause_and_leaves_the_files_alone() {
    let folder = tempfile::tempdir().unwrap();
    let base = Gguf::tiny_llama().write(&folder, "base.gguf");
    let [old, notes] = ["old.gguf", "notes.txt"].map(|name| folder.path().join(name));
    std::fs::write(&old, "GGUF of old").unwrap();
    std::fs::write(&notes, "notes").unwrap();
    let lora = write_adapter(folder.path(), "lm_head", [259, 64], 1e6);
    for (model, out, flags, cause) in [
        (&base, &base, "", "the model itself"),
        (&base, &notes, "", "not a GGUF file"),
        (&base, &old, "--type q4_k", "cannot export as q4_k"),
        (&base, &old, &format!("--type f16 {lora}"), "output.weight has a value too large"),
        (&seeded_folder("mistral"), &old, "", "cannot hold its sliding window"),
    ] {
        opdock(&format!("export {flags}")).flag("-m", model).flag("-o", out).fails_with(&[cause]);
    }
    assert_eq!(std::fs::read(old).unwrap(), b"GGUF of old");
    assert_eq!(folder.path().read_dir().unwrap().count(), 5);
}

#[test]
fn a_full_fine_tune_saves_the_model_that_was_trained() {
    let folders = MODELS.into_iter().chain(["mistral"]).map(seeded_folder);
    for base in folders.chain(MODELS.map(seeded_gguf)) {
        let folder = tempfile::tempdir().unwrap();
        let out = folder.path().join("whole");
        let expected = train(&base, &out, "--lora-rank 0 --lr 0.002");
        let losses = run(&out, None).into_iter().zip(seeded_tokens(1, 8).split_off(1));
        let losses = losses.map(|(row, next)| {
            row.iter().map(|logit| logit.exp()).sum::<f32>().ln() - row[next as usize]
        });
        let loss = losses.sum::<f32>() / 7.0;
        assert!((loss - expected).abs() < 1e-4, "{}: {loss}, not {expected}", base.display());
        assert_eq!(Checkpoint::open(&out).unwrap().metadata()["dtype"], "float32");
    }
}

#[test]
fn a_tokenizer_goes_from_gguf_to_a_folder_and_back() {
    let folder = tempfile::tempdir().unwrap();
    let model = Gguf::tiny_llama().with("tokenizer.ggml.add_bos_token", true);
    let model = model.with("tokenizer.ggml.bos_token_id", 257u32);
    let whole = folder.path().join("whole");
    let names = ["default", "gpt-2", "smollm", "llama-bpe", "smaug-bpe", "qwen2", "qwen35"];
    for name in
        names.into_iter().chain(["gpt-4o", "tekken", "falcon", "deepseek-coder", "deepseek-v3"])
    {
        let base = model.clone().with("tokenizer.ggml.pre", name).write(&folder, "base.gguf");
        train(&base, &whole, "--lora-rank 0 --overwrite");
        let out = export(&whole, &folder, "");
        assert_eq!(Checkpoint::open(&out).unwrap().metadata()["tokenizer.ggml.pre"], name);
        assert_same_text(&whole, &base);
        assert_same_text(&out, &base);
    }
}

#[test]
fn the_default_model_keeps_its_tokenizer() {
    let (Some(base), folder) = (default_model(), tempfile::tempdir().unwrap()) else { return };
    assert_same_text(&export(base, &folder, ""), base);
}

#[test]
fn what_a_folder_cannot_hold_is_refused_before_training() {
    let folder = tempfile::tempdir().unwrap();
    let mut model = Gguf::tiny_llama();
    let factors = Tensor::f32(&[8], &[1.0, 9.0, 2.0, 8.0, 3.0, 7.0, 4.0, 6.0]);
    model.tensors.insert("rope_freqs.weight".into(), factors);
    let (base, out) = (model.write(&folder, "base.gguf"), folder.path().join("whole"));
    let data = folder.path().join("data.jsonl");
    std::fs::write(&data, r#"{"tokens": [1, 2, 3]}"#).unwrap();
    let command = opdock(&format!("train {CPU} --lora-rank 0")).flag("--data", data);
    command.flag("-m", base).flag("-o", &out).fails_with(&["cannot hold its rope scaling"]);
    assert!(!out.exists());
}
