//! Plugins that fail, crash and hang. The host gives an error or the right result, and goes on.

mod drivers;
mod each_call;
mod isolation;
mod surroundings;

use std::path::{Path, PathBuf};
use std::process::Command;

use opdock::{Builder, Policy, Registry};
use opdock_models::train::{Dataset, FineTune, Settings};
use opdock_models::{Checkpoint, ContextOptions, Model};
use opdock_tests::gguf::Gguf;
use opdock_tests::{plugin_path, repository_path};

/// Compiles one of this folder's C files.
fn build_library(source: &str, library: &Path, flags: &[&str]) {
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC"]).arg(repository_path("tests/tests/faults").join(source));
    assert!(cc.args(flags).arg("-ldl").arg("-o").arg(library).status().unwrap().success());
}

/// Only `saboteur:0`, which is the CPU plugin but for what these options say.
fn sabotaged(options: &[(&str, &str)]) -> Builder {
    let builder = Registry::builder().search(false).built_in(false).cache_dir(None);
    let builder = builder.plugin(plugin_path("opdock-saboteur"));
    let builder = builder.option("saboteur.victim", plugin_path("opdock-cpu").to_str().unwrap());
    options
        .iter()
        .fold(builder, |all, (name, value)| all.option(format!("saboteur.{name}"), *value))
}

/// A tiny model's files, and a whole life's work with it.
struct Job {
    _folder: tempfile::TempDir,
    model: PathBuf,
    data: PathBuf,
}

impl Job {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let data = folder.path().join("data.jsonl");
        std::fs::write(&data, "{\"tokens\": [1, 2, 3, 4, 5]}\n").unwrap();
        let model = Gguf::llama(32, 2, 32).with("llama.block_count", 1u32);
        Self { model: model.write(&folder, "tiny.gguf"), data, _folder: folder }
    }

    /// Loads, plans, runs and trains. Gives the logits after a prompt, then two steps' losses.
    fn run(&self, registry: &Registry, policy: &Policy) -> opdock_models::Result<Vec<f32>> {
        let model = Model::new(Checkpoint::open(&self.model)?)?;
        let options = ContextOptions::default().with_length(8).with_batch(4);
        let mut context = model.context(registry.workspace(policy)?, options)?;
        let mut results = context.feed(0, &[1, 2, 3, 4, 5])?.to_vec();
        let mut settings = Settings::default();
        (settings.steps, settings.lr, settings.lora_rank) = (Some(2), Some(0.05), 2);
        (settings.batch, settings.seq) = (1, 4);
        let data = Dataset::read(&self.data, &model, &settings)?;
        let mut tune = FineTune::new(model, registry.workspace(policy)?, data, settings)?;
        results.extend([tune.step()?.loss, tune.step()?.loss]);
        Ok(results)
    }

    fn expected(&self) -> Vec<f32> {
        self.run(&sabotaged(&[]).build().unwrap(), &Policy::default()).unwrap()
    }
}

/// Another plan may round a cache or order a sum otherwise.
#[track_caller]
fn assert_right(found: &[f32], expected: &[f32], what: &str) {
    assert_eq!(found.len(), expected.len(), "{what}");
    for (found, expected) in found.iter().zip(expected) {
        assert!((found - expected).abs() < 2e-3, "{what}: {found}, not {expected}");
    }
}
