//! A checkpoint and an adapter of version 1, from a run that was stopped part of the way.

use opdock_tests::{opdock, repository_path};
use serde_json::Value;

const FROZEN: &str = "tests/frozen/1.0";

/// The steps of the same run, had it not been stopped.
fn whole_run() -> Vec<Value> {
    let lines = std::fs::read_to_string(repository_path(FROZEN).join("steps.jsonl")).unwrap();
    lines.lines().map(|line| line.parse().unwrap()).collect()
}

/// The steps that `opdock train` takes in a copy of the stopped run's folder.
fn train(flags: &str) -> Vec<Value> {
    let (frozen, folder) = (repository_path(FROZEN), tempfile::tempdir().unwrap());
    for file in frozen.join("stopped").read_dir().unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    let mut command = opdock(&format!("train --json --device cpu -m model {flags}"));
    command.command().current_dir(frozen);
    let lines = command.flag("-o", folder.path()).succeeds().stdout;
    lines.lines().map(|line| line.parse().unwrap()).collect()
}

#[track_caller]
fn assert_near(found: &Value, wanted: &Value) {
    let share = found.as_f64().unwrap() / wanted.as_f64().unwrap();
    assert!((share - 1.0).abs() < 1e-4, "{found}, not {wanted}");
}

#[test]
fn the_frozen_checkpoint_goes_on_as_its_run_did() {
    let (found, wanted) =
        (train("--data data.jsonl --holdout-data holdout.jsonl --resume --steps 10"), whole_run());
    assert_eq!((found.len(), wanted.len()), (6, 10));
    for (found, wanted) in found.iter().zip(&wanted[4..]) {
        ["step", "loss", "lr"].into_iter().for_each(|key| assert_near(&found[key], &wanted[key]));
    }
    assert_near(&found[5]["holdout_loss"], &wanted[9]["holdout_loss"]);
}

#[test]
fn the_frozen_adapter_gives_its_loss() {
    let found =
        train("--data holdout.jsonl --lora stopped --overwrite --steps 1 --batch 1 --seq 16");
    assert_near(&found[0]["loss"], &whole_run()[3]["holdout_loss"]);
}
