//! The `profile` option: the device's time between barriers, summed over stages that are alike.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::Arc;

use opdock_sdk::Result;

use crate::dispatch::Dispatch;
use crate::driver::commands::Timestamps;
use crate::driver::gpu::Gpu;

/// The times of one executable. It logs them when it is dropped.
pub struct Profile {
    /// One before the first stage, and one after each.
    pub timestamps: Timestamps,
    /// For each stage, its dispatches in words, and its shortest time so far.
    stages: Vec<(String, f64)>,
    runs: usize,
}

fn describe(dispatch: &Dispatch) -> String {
    let bytes: usize = dispatch.accesses.iter().map(|access| access.span.bytes.len()).sum();
    let Dispatch { program, groups, .. } = dispatch;
    format!("{} {groups}x{} {:.1}MB", program.shader.name, program.threads, bytes as f64 / 1e6)
}

impl Profile {
    pub fn new<'a>(
        gpu: &Arc<Gpu>,
        stages: impl Iterator<Item = impl Iterator<Item = &'a Dispatch>>,
    ) -> Result<Self> {
        let labels = stages.map(|stage| stage.map(describe).collect::<Vec<_>>().join(" + "));
        let stages: Vec<_> = labels.map(|label| (label, f64::INFINITY)).collect();
        Ok(Self { timestamps: Timestamps::new(gpu, stages.len() + 1)?, stages, runs: 0 })
    }

    /// Takes in the run that has just ended.
    pub fn add_run(&mut self) -> Result<()> {
        for ((_, best), seconds) in self.stages.iter_mut().zip(self.timestamps.intervals()?) {
            *best = best.min(seconds);
        }
        self.runs += 1;
        Ok(())
    }
}

impl Drop for Profile {
    fn drop(&mut self) {
        if self.runs == 0 {
            return;
        }
        let mut kinds = BTreeMap::<&str, (usize, f64)>::new();
        for (label, seconds) in &self.stages {
            let (count, micros) = kinds.entry(label).or_default();
            (*count, *micros) = (*count + 1, *micros + seconds * 1e6);
        }
        let mut kinds: Vec<_> = kinds.into_iter().collect();
        kinds.sort_by(|a, b| b.1.1.total_cmp(&a.1.1));
        let total: f64 = kinds.iter().map(|(_, (_, micros))| micros).sum();
        let mut table = format!(
            "{total:.1} us in {} stages, each the best of {} runs",
            self.stages.len(),
            self.runs
        );
        for (label, (count, micros)) in kinds {
            let _ = write!(
                table,
                "\n{micros:10.1} us = {count:3} x {:8.1}  {label}",
                micros / count as f64
            );
        }
        tracing::warn!("{table}");
    }
}
