//! The flags and the output of the command.

use std::process::Command;

use opdock_tests::{opdock, repository_path};

use crate::{check_faulty, counts};

#[test]
fn a_failure_prints_the_command_that_reproduces_it_alone() {
    let outcome =
        check_faulty("--op top_k --sample=40 --seed 9 --option faulty.fault=top-k-ties").run();
    let lines: Vec<_> = outcome.stdout.lines().collect();
    assert!(outcome.status == 1 && lines[0].starts_with("FAILED faulty:0 top_k/"), "{outcome:?}");

    let again = Command::new("sh").args(["-c", lines[2]]).output().expect("the shell starts");
    let stdout = String::from_utf8_lossy(&again.stdout);
    let expected = [&lines[..3], &["faulty:0: 0 passed, 1 failed, 0 unsupported"]].concat();
    assert_eq!(stdout.lines().take(4).collect::<Vec<_>>(), expected);
    assert_eq!(again.status.code(), Some(1));
}

#[test]
fn a_failure_in_json_names_its_device_op_case_and_error() {
    let report =
        check_faulty("--json --case sqr/0 --option faulty.fault=write-past-end").run().json();
    let failure = &report["failures"][0];
    assert_eq!(
        [&failure["device"], &failure["op"], &failure["case"]],
        ["faulty:0", "sqr", "sqr/0"]
    );
    assert!(failure["error"].is_string() && counts(&report) == [0, 1, 0], "{report}");
}

#[test]
fn a_named_plugin_that_does_not_load_fails_the_check() {
    let outcome = opdock("check --plugin absent.so --case neg/0 --device cpu").run();
    assert!(
        outcome.status == 1 && outcome.stderr.contains("cannot check absent.so"),
        "{outcome:?}"
    );
}

#[test]
fn workers_and_one_process_agree() {
    let run = |flags: &str| counts(&check_faulty(&format!("--sample 500 {flags}")).json());
    assert_eq!(run("--jobs 3"), run("--in-process"));
}

#[test]
fn an_op_brings_the_patterns_that_hold_it() {
    let listing = opdock("check --list --op RMS_NORM").succeeds().stdout;
    assert!(listing.lines().all(|line| line.contains("rms_norm(")));
    assert!(["rms_norm/0: ", "fused_layer/0: "].iter().all(|id| listing.contains(id)));
}

#[test]
fn wrong_names_are_errors() {
    opdock("check --op mulmat").fails_with(&["unknown op", "mul_mat"]);
    opdock("check --case neg/99999").fails_with(&["no case", "neg/99999"]);
    opdock("check --case neg --op abs").fails_with(&["none of these cases holds abs"]);
    opdock("check --device tpu").fails_with(&["unknown device", "tpu"]);
}

#[test]
fn a_model_is_checked_in_its_own_shapes() {
    for name in ["llama3", "qwen3moe", "gemma3", "gpt2"] {
        let model = repository_path(&format!("tests/reference/architectures/{name}/model.gguf"));
        let check = |flags: &str| opdock(&format!("check --device cpu {flags}")).flag("-m", &model);
        let listing = check("--list").succeeds().stdout;
        assert!(
            ["model/0: ", "flash_attn(", "mul_mat(", "set_rows("]
                .iter()
                .all(|part| listing.contains(part))
        );
        assert_eq!(counts(&check("").json()), [listing.lines().count() as u64, 0, 0], "{name}");
    }
}
