//! The commands that take a model, on a tiny one whose tokens are bytes.

use opdock_tests::gguf::Gguf;
use opdock_tests::{Opdock, has_vulkan, opdock};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::column;

pub struct Tiny(TempDir);

impl Tiny {
    pub fn new() -> Self {
        Self::of(&Gguf::tiny_llama())
    }

    pub fn of(model: &Gguf) -> Self {
        let folder = tempfile::tempdir().unwrap();
        model.write(&folder, "tiny.gguf");
        Self(folder)
    }

    pub fn command(&self, line: &str) -> Opdock {
        let mut command = opdock(&format!("{line} -m tiny.gguf --device cpu"));
        command.command().current_dir(&self.0);
        command
    }
}

fn len(list: &Value) -> usize {
    list.as_array().unwrap().len()
}

#[test]
fn run_applies_the_template_unless_raw_and_reads_a_pipe() {
    let tiny = Tiny::new();
    let raw = tiny.command("run --raw -n 5 cab").json();
    assert_eq!((&raw["prompt_ids"], len(&raw["generated_ids"])), (&json!([99, 256]), 5));
    assert_eq!(
        tiny.command("run --raw -n 5").stdin("cab\r\n").json()["generated_ids"],
        raw["generated_ids"]
    );
    assert_eq!(tiny.command("run -n 0 cab").json()["prompt_ids"][0], 257);
    let base_model = Tiny::of(&Gguf::tiny_llama().without("tokenizer.chat_template"));
    assert_eq!(base_model.command("run -n 0 cab").json()["prompt_ids"], raw["prompt_ids"]);
    tiny.command("run").fails_with(&["give a prompt"]);
    tiny.command("run --raw").arg("").fails_with(&["the prompt is empty"]);
}

#[test]
fn a_seed_repeats_the_draws() {
    let tiny = Tiny::new();
    let draw = |flags: &str| {
        tiny.command(&format!("run hello -n 12 {flags}")).json()["generated_ids"].take()
    };
    assert_eq!(draw("--temp 2 --seed 1"), draw("--temp 2 --seed 1"));
    assert_ne!(draw("--temp 2 --seed 1"), draw("--temp 2 --seed 2"));
    assert_eq!(draw("--temp 2 --top-k 1"), draw("--temp 0"));
}

#[test]
fn a_reply_stops_at_an_end_token_or_a_full_context() {
    let free = Tiny::new().command("run --raw abc -n 9").json();
    let ids = free["generated_ids"].as_array().unwrap();
    let full = Tiny::new().command("run --raw abc --context 5").json();
    assert_eq!((&full["generated_ids"], &full["stop"]), (&json!(ids[..4]), &json!("full context")));

    let ending = Gguf::tiny_llama().with("tokenizer.ggml.eot_token_id", ids[0].as_u64().unwrap());
    let ended = Tiny::of(&ending).command("run --raw abc").json();
    assert_eq!((&ended["generated_ids"], &ended["text"]), (&json!(ids[..1]), &json!("")));
}

#[test]
fn what_does_not_fit_is_one_line() {
    let tiny = Tiny::new();
    tiny.command("run --raw --context 4 hello").fails_with(&[
        "prompt is too long",
        "5 tokens",
        "context of 4",
    ]);
    tiny.command("run --raw").arg("x".repeat(1025)).fails_with(&["1025 tokens", "context of 1024"]);
    tiny.command("logits --tokens 1,2,3 --context 2 -o out.npy")
        .fails_with(&["3 tokens", "context of 2"]);
    tiny.command("logits --tokens 1,259 -o out.npy")
        .fails_with(&["token 259", "vocabulary of 259"]);
    tiny.command("logits --tokens 1 -o lost/out.npy").fails_with(&["cannot write lost/out.npy"]);
    tiny.command("bench --context 100").fails_with(&["512 tokens", "context of 100"]);
    tiny.command("run hello --context 99999999999").fails_with(&["99999999999"]);
    tiny.command("run hello --kv-type q4_k,f16").fails_with(&["cannot be q4_k"]);
    tiny.command("run hello --kv-type q8_0,f16").fails_with(&["heads of 16 values"]);
    tiny.command("run hello --memory-limit cpu=10KiB").fails_with(&["--memory-limit"]);
    assert!(!tiny.0.path().join("out.npy").exists());
}

#[test]
fn bench_gives_both_rates() {
    for flags in ["", "--depth 20 --parallel 3"] {
        let rates = Tiny::new().command(&format!("bench -p 9 -n 3 -r 2 {flags}")).json();
        assert!(
            ["prefill_tps", "decode_tps"].iter().all(|key| rates[key].as_f64().unwrap() > 0.0),
            "{rates}"
        );
    }
    assert_eq!(Tiny::new().command("bench -p 0 -n 2").json()["prefill_tps"], Value::Null);
}

#[test]
fn plan_needs_no_tokenizer_and_counts_the_cache() {
    let tiny = Tiny::of(&Gguf::tiny_llama().without("tokenizer.ggml.tokens"));
    let plan = tiny.command("plan --context 1024").json();
    assert_eq!(
        column(&plan["nodes"], "op").iter().filter(|op| **op == "mul_mat").count(),
        2 * 7 + 1
    );
    assert!(
        column(&plan["nodes"], "reason")
            .iter()
            .all(|reason| reason.as_str().is_some_and(|text| !text.is_empty()))
    );
    assert_eq!(plan["copies"], json!([]));

    // Two layers of 1,024 rows of 32 values, two bytes wider, for keys and for values.
    let wide = tiny.command("plan --context 1024 --kv-type f32,f32").json();
    let memory = |plan: &Value| plan["memory"]["cpu:0"].as_u64().unwrap();
    assert!((memory(&wide) - memory(&plan)).abs_diff(2 * 1024 * 32 * 2 * 2) < 16 << 10);
    assert!(tiny.command("plan").succeeds().stdout.contains("layers 0-1"));
}

#[test]
fn inspect_describes_even_a_model_that_cannot_run() {
    let report = Tiny::new().command("inspect").json();
    assert_eq!([&report["metadata"]["llama.block_count"], &report["types"][0]["tensors"]], [2, 21]);
    assert_eq!(report["devices"][0]["runs"], true);
    let foreign = Tiny::of(&Gguf::tiny_llama().with("general.architecture", "mamba"))
        .command("inspect")
        .succeeds();
    assert!(foreign.stdout.contains("unknown architecture"), "{}", foreign.stdout);
}

#[test]
fn a_model_that_knows_nothing_is_as_perplexed_as_its_vocabulary_is_large() {
    let mut model = Gguf::tiny_llama();
    model.tensors.get_mut("output.weight").unwrap().bytes.fill(0);
    let tiny = Tiny::of(&model);
    std::fs::write(tiny.0.path().join("text.txt"), "x".repeat(70)).unwrap();
    let result = tiny.command("perplexity text.txt --context 32 --batch 4").json();
    assert_eq!(result["tokens"], 2 * 15);
    assert!((result["perplexity"].as_f64().unwrap() - 259.0).abs() < 1e-6);

    std::fs::write(tiny.0.path().join("windows.txt"), "\u{feff}one\r\ntwo\r\n").unwrap();
    let outcome = tiny.command("perplexity windows.txt --json").succeeds();
    assert!(
        outcome.json()["tokens"] == 4 && outcome.stderr.contains("carriage returns"),
        "{outcome:?}"
    );
    std::fs::write(tiny.0.path().join("empty.txt"), "").unwrap();
    tiny.command("perplexity empty.txt").fails_with(&["empty.txt has 0 tokens"]);
}

#[test]
fn a_split_says_which_device_took_which_part() {
    if has_vulkan() {
        let tiny = Tiny::new();
        let mut command =
            opdock("run hi -n 1 --device cpu,vulkan --prefer vulkan --memory-limit vulkan=300KiB");
        command = command.flag("-m", tiny.0.path().join("tiny.gguf"));
        let notes = command.succeeds().stderr;
        let parts = |device: &str| {
            notes.lines().find_map(|line| line.strip_prefix(device)).unwrap_or_default()
        };
        assert!(
            parts("vulkan:0 runs ").contains("layer") && parts("cpu:0 runs ").contains("layer"),
            "{notes}"
        );
    }
}
