//! `opdock train`, on small seeded models.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use opdock_tests::gguf::Gguf;
use opdock_tests::{CPU_IN_F32, Opdock, has_vulkan, opdock, repository_path};
use serde_json::{Value, json};
use tempfile::TempDir;

const CHECKPOINT: &str = "checkpoint.safetensors";

/// A model, a data file and an output folder.
struct Job {
    model: PathBuf,
    folder: TempDir,
}

impl Job {
    /// With six records of up to 16 tokens.
    fn new(model: &str) -> Self {
        let model = repository_path("tests/reference/architectures").join(model);
        let job = Self { model, folder: tempfile::tempdir().unwrap() };
        let record =
            |n: u32| json!({ "tokens": Vec::from_iter((n..16).map(|at| (at * 7 + n) % 32)) });
        job.write(Vec::from_iter((0..6).map(|n| record(n).to_string())).join("\n"));
        job
    }

    fn write(&self, data: impl AsRef<[u8]>) {
        std::fs::write(self.path("data"), data).unwrap();
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn train(&self, flags: &str) -> Opdock {
        let device = if flags.contains("--device") { "" } else { CPU_IN_F32 };
        opdock(&format!("train --json --seq 16 {device} {flags}"))
            .flag("-m", &self.model)
            .flag("--data", self.path("data"))
            .flag("-o", self.path("out"))
    }

    #[track_caller]
    fn steps(&self, flags: &str) -> Vec<Value> {
        let lines = self.train(flags).succeeds().stdout;
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    fn losses(&self, flags: &str) -> Vec<f64> {
        self.steps(&format!("--overwrite {flags}")).iter().map(loss).collect()
    }

    /// The mean loss of a record, from `opdock logits`.
    fn loss_of(&self, tokens: &[usize], adapter: Option<&Path>) -> f64 {
        let command = opdock(&format!("logits {CPU_IN_F32} --kv-type f32")).flag("-m", &self.model);
        let command = adapter.into_iter().fold(command, |command, x| command.flag("--lora", x));
        command.flag("--tokens", format!("{tokens:?}")).flag("-o", self.path("npy")).succeeds();
        let file = std::fs::read(self.path("npy")).unwrap();
        let logits = Vec::from_iter(
            file[128..].as_chunks().0.iter().map(|&x| f64::from(f32::from_le_bytes(x))),
        );
        let rows = logits.chunks(logits.len() / tokens.len()).zip(&tokens[1..]);
        let nats =
            rows.map(|(row, &next)| row.iter().map(|x| x.exp()).sum::<f64>().ln() - row[next]);
        nats.sum::<f64>() / (tokens.len() - 1) as f64
    }
}

fn loss(step: &Value) -> f64 {
    step["loss"].as_f64().unwrap()
}

#[track_caller]
fn assert_near(found: &[f64], wanted: &[f64], share: f64) {
    let is_near = found.iter().zip(wanted).all(|(a, b)| (a / b - 1.0).abs() < share);
    assert!(is_near && found.len() == wanted.len(), "{found:?} is not {wanted:?}");
}

#[test]
fn every_architecture_trains_the_loss_that_inference_then_gives() {
    let tokens = [3, 9, 27, 17, 19, 25, 11, 1, 3, 4];
    let names = "llama3 mistral qwen2 qwen3 qwen3moe qwen35 qwen35moe gemma3 gpt-oss gpt2";
    for model in names
        .split(' ')
        .map(str::to_owned)
        .chain(["llama3", "qwen35"].map(|x| format!("{x}/model.gguf")))
    {
        let job = Job::new(&model);
        job.write(json!({ "tokens": tokens }).to_string());
        let steps = job.steps("--steps 6 --lr 0.01");
        assert_near(&[loss(&steps[0])], &[job.loss_of(&tokens, None)], 1e-4);
        let trained = job.loss_of(&tokens, Some(&job.path("out")));
        assert!(trained < 0.8 * loss(&steps[0]), "{model}: {trained} after {steps:?}");
        let next = job.steps("--resume --steps 7");
        assert_near(&[loss(&next[0])], &[trained], 1e-4);

        let whole = job.losses("--steps 6 --lr 0.01 --lora-rank 0");
        assert!(whole[5] < 0.8 * whole[0], "{model}: {whole:?}");
        let saved = Job { model: job.path("out"), ..Job::new("") }.loss_of(&tokens, None);
        assert_near(&[loss(&job.steps("--resume --steps 7")[0])], &[saved], 1e-3);
    }
}

#[test]
fn accumulating_recomputing_and_narrow_products_keep_the_losses() {
    let job = Job::new("llama3");
    for method in ["--lr 0.01", "--lr 0.1 --lora-rank 0 --optimiser sgd --weight-decay 0.1"] {
        let losses = |flags: &str| job.losses(&format!("--steps 5 {method} {flags}"));
        let plain = losses("--batch 4");
        assert_near(&losses("--batch 1 --accumulate 4"), &plain, 1e-4);
        assert_near(&losses("--batch 4 --precision bf16"), &plain, 3e-2);
        if has_vulkan() {
            assert_near(&losses("--batch 4 --device vulkan"), &plain, 1e-3);
        }
    }
    let flags = "--overwrite --steps 3 --lr 0.01 --batch 64";
    let roomy = job.train(flags).succeeds();
    let held = roomy.stderr.split("cpu:0 holds ").nth(1).unwrap().lines().next().unwrap();
    let limit = held.parse::<opdock::Bytes>().unwrap().0 * 9 / 10;
    let short = job.train(&format!("{flags} --memory-limit cpu={limit}")).succeeds();
    assert!(short.stderr.contains("computed again") && !roomy.stderr.contains("computed again"));
    let losses = |out: &str| Vec::from_iter(out.lines().map(|x| loss(&x.parse().unwrap())));
    assert_near(&losses(&short.stdout), &losses(&roomy.stdout), 1e-5);
}

#[test]
fn a_run_that_is_stopped_or_killed_resumes_with_the_same_losses() {
    let (job, flags) = (Job::new("llama3"), "--steps 1500 --lr 0.001 --holdout 0.2");
    let whole = job.losses(flags);
    std::fs::remove_dir_all(job.path("out")).unwrap();
    let mut done = 0;
    // The steps fill the pipe, so the child cannot end before its signal.
    for (signal, every) in
        [("-KILL", 1000), ("-INT", 1000), ("-KILL", 1), ("-KILL", 2), ("-TERM", 7)]
    {
        let mut command = job.train(&format!("{flags} --resume --save-every {every}"));
        let mut child =
            command.command().stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        for (count, line) in BufReader::new(child.stdout.take().unwrap()).lines().enumerate() {
            let step: Value = line.unwrap().parse().unwrap();
            let number = step["step"].as_u64().unwrap() as usize;
            assert_eq!(loss(&step), whole[number - 1], "step {number}");
            assert!(number > done, "step {number} was saved, and is taken again");
            done = if signal == "-KILL" { done } else { number };
            if count == 5 {
                Command::new("sh")
                    .arg("-c")
                    .arg(format!("kill {signal} {}", child.id()))
                    .status()
                    .unwrap();
            }
        }
        child.wait().unwrap();
    }
    let rest = job.steps("--resume");
    assert!(done > 0 && Vec::from_iter(rest.iter().map(loss)) == whole[done..]);
    let curve = std::fs::read_to_string(job.path("out/loss.svg")).unwrap();
    assert_eq!(curve.matches("<polyline").count(), 2, "{curve}");
}

#[test]
fn divergence_stops_the_run_and_keeps_the_checkpoint() {
    let job = Job::new("llama3");
    job.steps("--steps 2 --optimiser sgd --clip 0");
    let good = std::fs::read(job.path("out").join(CHECKPOINT)).unwrap();
    let failed = job.train("--resume --steps 50 --lr 1e38 --decay none").run();
    assert_eq!(failed.status, 1);
    assert!(
        failed.stderr.contains("not finite") && failed.stderr.contains("keeps step 2"),
        "{failed:?}"
    );
    assert!(std::fs::read(job.path("out").join(CHECKPOINT)).unwrap() == good);

    let flags =
        "--overwrite --steps 50 --lora-rank 0 --optimiser sgd --clip 0 --lr 1e3 --save-every 1";
    assert!(job.train(flags).run().stderr.contains("not finite"));
    assert!(!job.steps("--resume --lr 0").is_empty());
}

#[test]
fn earlier_work_is_neither_replaced_nor_mixed_up() {
    let job = Job::new("llama3");
    job.steps("--steps 3");
    job.train("--overwrite --steps 9 --optimiser sgd --clip 0 --lr 1e38").run();
    assert_eq!(job.steps("--resume --steps 1 --lr 0.01").len(), 1, "the replaced run is gone");
    job.train("").fails_with(&["--resume or --overwrite"]);
    job.train("--resume --seed 1").fails_with(&[CHECKPOINT, "--seed"]);
    job.train("--resume --lora-rank 4").fails_with(&["--lora-rank"]);
    let other =
        opdock("logits --tokens 1").flag("-o", job.path("npy")).flag("--lora", job.path("out"));
    other.flag("-m", Job::new("gpt2").model).fails_with(&["adapter_model.safetensors"]);

    let path = job.path("out").join(CHECKPOINT);
    let mut file = std::fs::read(&path).unwrap();
    job.write(r#"{"tokens": [1, 2, 3]}"#);
    job.train("--resume").fails_with(&["the data"]);
    let note = br#""opdock.version":""#;
    let version = file.windows(note.len()).position(|at| at == note).unwrap() + note.len();
    file[version] = b'9';
    std::fs::write(&path, &file).unwrap();
    job.train("--resume").fails_with(&["version is 9"]);
    std::fs::write(&path, &file[..file.len() / 2]).unwrap();
    job.train("--resume").fails_with(&["cut short"]);
}

#[test]
fn data_is_read_as_people_save_it_and_a_bad_line_is_named() {
    let job = Job::new("llama3");
    let [a, b] =
        [r#"{"tokens": [1, 2, 3, 4]}"#, r#"{"id": 7, "text": null, "tokens": [5.0, 6, 7]}"#];
    let wide = |text: &str| Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    let forms = [
        format!("{a}\n{b}\n").into_bytes(),
        format!("\u{feff}{a}\r\n\r\n\u{feff}{b}").into_bytes(),
        format!("{}\r{b}", a.replace(", ", ",\n  ")).into_bytes(),
        format!(r#"{a} {{"input_ids": [0, 5, 6, 7, 9], "attention_mask": [0, 1, 1, 1, 1], "labels": [-100, 5, 6, 7, -100]}}"#).into_bytes(),
        format!("[\n{a},\n{b}\n]").into_bytes(),
        wide(&format!("\u{feff}{a}\r\n{b}\r\n")),
    ];
    let losses = forms.map(|form| {
        job.write(form);
        job.losses("--steps 2")
    });
    assert!(losses.iter().all(|other| *other == losses[0]), "{losses:?}");
    std::fs::remove_dir_all(job.path("out")).unwrap();
    for (line, cause) in [
        (&br#"{"tokens": [1, 2"#[..], "bad JSON"),
        (br#"{"tokens": [1, -2]}"#, "-2 is no token id"),
        (br#"{"tokens": [1, 5000]}"#, "outside the vocabulary"),
        (br#"{"prompt": "hello"}"#, "\"text\", \"tokens\" or \"messages\""),
        (br#"{"messages": [{"role": "user"}]}"#, "message 1 has no text"),
        (br#"{"messages": [{"role": "asistant", "content": "a"}]}"#, "unknown role"),
        (br#"{"tokens": [1, 2], "labels": [2, 3]}"#, "label 1 must be its token"),
        (b"{\"text\": \"caf\xe9\"}", "not UTF-8"),
    ] {
        job.write([a.as_bytes(), b"", line, b.as_bytes()].join(&b'\n'));
        job.train("").fails_with(&["line 3", cause]);
    }
    job.write(r#"{"tokens": [1]}"#);
    job.train("").fails_with(&["nothing to learn"]);
}

#[test]
fn only_the_assistants_turns_and_their_end_tokens_are_scored() {
    let template = "{% for m in messages %}{{ m.role }}:{{ m.content | trim }}<|im_end|>\n{% endfor %}\
         {% if add_generation_prompt %}assistant:{% endif %}";
    let model = Gguf::tiny_llama()
        .with_special_tokens(&["<|im_end|>"])
        .with("tokenizer.chat_template", template);
    let mut job = Job::new("llama3");
    job.model = model.write(&job.folder, "chat.gguf");
    let turns = [("user", "abc"), ("assistant", " abc "), ("user", "d"), ("assistant", "ef")];
    job.write(json!({ "messages": turns.map(|(role, content)| json!({ "role": role, "content": content })) }).to_string());
    let notes = job.train("--steps 1").succeeds().stderr;
    assert!(notes.contains("with 6 scored tokens"), "{notes}");

    let thinking = "{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %}[{{ m.reasoning_content }}]\
                    {% endif %}{{ m.content }}<|im_end|>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}";
    job.model = model.with("tokenizer.chat_template", thinking).write(&job.folder, "think.gguf");
    let (user, skipped) = (
        json!({ "role": "user", "content": "x" }),
        json!({ "role": "assistant", "content": "no", "weight": 0 }),
    );
    job.write(json!({ "messages": [user, skipped, user, { "role": "assistant", "content": "z", "reasoning_content": "hm" }] }).to_string());
    let notes = job.train("--overwrite --steps 1").succeeds().stderr;
    assert!(
        notes.contains("with 6 scored tokens") && notes.contains("records (1) are cut"),
        "{notes}"
    );
    job.write("plain\r\ntext");
    let notes = job.train("--overwrite").succeeds().stderr;
    assert!(notes.contains("with 9 scored tokens"), "{notes}");
}
