//! `--profile` and `--trace`: what the devices really took, for `run`, `exec` and `bench`.

mod phase;
mod text;
mod trace;

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result};
use opdock::{ProfileMode, Registry, Span, Workspace};
use serde_json::Value as Json;

use self::phase::Phase;
use crate::global::Global;
use crate::{output, result_file};

#[derive(clap::Args)]
pub struct ProfileArgs {
    /// Show each op's or fused group's measured time beside its prediction
    #[arg(long, value_name = "MODE", num_args = 0..=1, require_equals = true, default_missing_value = "ops")]
    profile: Option<Mode>,
    /// Write what ran when, as a trace that Perfetto opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Mode {
    /// Each op or fused group runs alone, so that its time is its own
    Ops,
    /// They overlap as in an ordinary run; adds a log of the barriers
    Overlapped,
}

/// A workspace, and what has been timed there. Without either flag it times nothing.
pub struct Profiler {
    pub registry: Registry,
    pub workspace: Workspace,
    shown: Option<Mode>,
    trace: Option<(File, PathBuf)>,
    /// What is neither kept nor discarded yet.
    pending: Vec<Span>,
    phases: Vec<Phase>,
}

impl ProfileArgs {
    /// Makes the workspace. A trace that cannot be written fails here, before the work.
    pub fn start(&self, global: &Global) -> Result<Profiler> {
        let mut policy = global.policy();
        policy.profile = match self.profile {
            Some(Mode::Ops) => Some(ProfileMode::Serial),
            mode => (mode.is_some() || self.trace.is_some()).then_some(ProfileMode::Overlapped),
        };
        let registry = global.registry()?;
        let workspace = registry.workspace(&policy)?;
        let create = |path: &PathBuf| result_file::create(path).map(|file| (file, path.clone()));
        let trace = self.trace.as_ref().map(create).transpose()?;
        Ok(Profiler {
            registry,
            workspace,
            shown: self.profile,
            trace,
            pending: Vec::new(),
            phases: Vec::new(),
        })
    }
}

impl Profiler {
    pub fn is_on(&self) -> bool {
        self.shown.is_some() || self.trace.is_some()
    }

    /// Forgets the runs that are not kept yet, such as a warm-up.
    pub fn discard(&mut self) {
        self.pending.clear();
        self.workspace.take_profile();
    }

    /// Keeps all the runs that are left, under this name.
    pub fn keep(&mut self, name: &'static str) {
        self.keep_first(usize::MAX, name);
    }

    /// Keeps the earliest runs that are left, under this name.
    pub fn keep_first(&mut self, runs: usize, name: &'static str) {
        self.pending.extend(self.workspace.take_profile());
        let spans: usize =
            self.pending.chunk_by(|a, b| a.run == b.run).take(runs).map(<[_]>::len).sum();
        if spans > 0 {
            self.phases.push(Phase::new(name, self.pending.drain(..spans)));
        }
    }

    /// Writes the command's JSON value with the profile in it; or else, where the command has
    /// written its results as text, the profile after them. It writes the trace too.
    pub fn finish(self, results: Option<Json>) -> Result<()> {
        if let Some((file, path)) = self.trace {
            trace::write(file, &self.phases)
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        match (results, self.shown) {
            (Some(mut results), shown) => {
                if shown.is_some() {
                    results["profile"] = self.phases.iter().map(Phase::to_json).collect();
                }
                Ok(output::json(&results)?)
            }
            (None, Some(mode)) => self
                .phases
                .iter()
                .try_for_each(|phase| text::write(phase, mode == Mode::Overlapped)),
            (None, None) => Ok(()),
        }
    }
}
