//! `devices`, `ops` and `supports`, and the flags that every command takes.

use std::process::Stdio;

use opdock::ops::SCHEMAS;
use opdock_tests::{Opdock, opdock, repository_path};
use serde_json::json;

use crate::column;

#[test]
fn devices_describes_the_cpu_and_says_why_a_file_was_skipped() {
    let listing =
        opdock("devices --device cpu").flag("--plugin", repository_path("Cargo.toml")).json();
    let cpu = &listing["devices"][0];
    assert_eq!([&cpu["id"], &cpu["kind"], &cpu["plugin"]], ["cpu:0", "cpu", "cpu"]);
    assert!(cpu["buffers"]["alignment"].as_u64().unwrap().is_power_of_two());
    assert!(cpu["buffers"]["max_size"].is_u64() && cpu["buffers"].get("host_import").is_some());
    let skipped = &listing["skipped"][0];
    assert!(
        skipped["path"].as_str().unwrap().ends_with("Cargo.toml") && skipped["reason"].is_string()
    );
    assert!(opdock("devices").succeeds().stdout.contains("cpu.threads"));
}

#[test]
fn without_a_vulkan_driver_the_cpu_runs_and_devices_says_why() {
    let hidden = |line| {
        opdock(line)
            .env("VK_DRIVER_FILES", "/nonexistent")
            .env("VK_ICD_FILENAMES", "/nonexistent")
            .env("CUDA_VISIBLE_DEVICES", "")
    };
    let listing = hidden("devices").json();
    assert_eq!(column(&listing["devices"], "id"), ["cpu:0"]);
    assert_eq!(
        column(&listing["skipped"], "path"),
        ["builtin:cuda", "builtin:vulkan", "builtin:ggml"]
    );
    assert_eq!(hidden("exec").arg(repository_path("examples/linear.json")).succeeds().stderr, "");
    hidden("ops --device vulkan").fails_with(&["vulkan has no devices"]);
}

#[test]
fn the_program_works_alone_with_no_environment() {
    let folder = tempfile::tempdir().unwrap();
    let copy = folder.path().join("opdock");
    // Written by a child: a descriptor of ours could leak into another test's fork and make the file busy.
    assert!(
        std::process::Command::new("cp")
            .arg(Opdock::program())
            .arg(&copy)
            .status()
            .unwrap()
            .success()
    );
    let mut command = Opdock::at(&copy, "exec").arg(repository_path("examples/linear.json"));
    command.command().env_clear().env("HOME", "/proc/no-home").current_dir(&folder);
    assert_eq!(command.json()["outputs"][0]["shape"], json!([4, 64]));
}

#[test]
fn ops_asks_about_every_op_and_each_no_has_a_reason() {
    let listing = opdock("ops --device cpu").json();
    let entries = listing["ops"].as_array().unwrap();
    let answer = |op: &str, dtype: &str| {
        entries.iter().find(|entry| entry["op"] == op && entry["dtype"] == dtype).unwrap()
    };
    for schema in SCHEMAS {
        let entry = answer(schema.name, "f32");
        assert!(entry["supported"] == true && entry["device"] == "cpu:0", "{entry}");
    }
    assert_eq!(
        [answer("out_prod", "f16"), answer("mul_mat", "q4_k"), answer("neg", "i32")]
            .map(|entry| &entry["supported"]),
        [true, true, false]
    );
    assert!(entries.iter().all(|entry| entry["supported"] == true
        || entry["reason"].as_str().is_some_and(|why| !why.is_empty())));

    let markdown = opdock("ops --device cpu --markdown").succeeds().stdout;
    assert!(
        markdown.starts_with("| op | cpu:0 |\n|---|---|\n")
            && markdown.contains("| `neg` | f32 f16 bf16 |\n")
    );
}

#[test]
fn supports_answers_for_a_valid_node_and_explains_an_invalid_one() {
    for node in [
        "out_prod f16[16,256] F32[16,4]",
        "flash_attn f32[4,1,64] f16[2,9,64] q8_0[2,9,64] null i32[1,2] --attr scale=0.125",
        "pool_2d f32[1,1,8,8] --attr mode=max --attr kernel=2,2 --attr stride=[2,2] --attr padding=0,0",
        "reshape f32[] --attr shape=1",
        "clamp f32[3] --attr min=-inf --attr max=1",
    ] {
        let answer = opdock(&format!("supports --device cpu {node}")).json();
        assert_eq!(
            answer,
            json!({ "devices": [{ "id": "cpu:0", "supported": true, "reason": null }] }),
            "{node}"
        );
    }
    let huge = opdock("supports --device cpu neg f32[4000000,4000000]").json();
    assert!(huge["devices"][0]["reason"].as_str().unwrap().contains("largest buffer"), "{huge}");
    opdock("supports mul_mat f16[8,16] f32[4,32]").fails_with(&["mul_mat", "last axes"]);
    opdock("supports mulmat f32[1]").fails_with(&["did you mean `mul_mat`"]);
    opdock("supports rms_norm f32[8]").fails_with(&["`eps` is required"]);
}

#[test]
fn an_unknown_device_or_option_fails_and_a_wrong_command_line_has_status_2() {
    for command in ["run hello", "logits --tokens 1 -o out.npy", "bench", "plan", "devices", "ops"]
    {
        opdock(&format!("{command} --device tpu")).fails_with(&["unknown device \"tpu\""]);
    }
    opdock("plan --prefer cpu:7").fails_with(&["unknown device \"cpu:7\""]);
    opdock("devices --option cpu.speed=11").fails_with(&["no option \"speed\""]);
    for line in [
        "",
        "fly",
        "devices --threads 0",
        "plan --memory-limit cpu=lots",
        "run hello --temp=-1",
        "run hello --kv-type f16,f7",
        "logits --tokens 1,x -o out.npy",
        "logits --tokens 1 --batch 0 -o out.npy",
        "supports neg f32(3)",
        "bench --graph a.json -m b.gguf",
    ] {
        let outcome = opdock(line).run();
        assert_eq!((outcome.status, outcome.stdout.as_str()), (2, ""), "{line}");
    }
}

#[test]
fn a_closed_pipe_is_harmless() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = opdock("ops --device cpu");
    command.command().stdout(writer).stderr(Stdio::piped());
    assert!(!command.succeeds().stderr.contains("error"));
}
