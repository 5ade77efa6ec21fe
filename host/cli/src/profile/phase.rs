//! The runs of one kind, such as a model's decode steps, added up.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use opdock::{GroupInfo, Span};
use serde_json::{Value as Json, json};

use crate::placement::layer_of;

pub struct Phase {
    pub name: &'static str,
    /// The stages of each run. Never empty.
    pub runs: Vec<Vec<Stage>>,
}

/// What one device did between two barriers.
pub struct Stage {
    /// Never empty.
    pub groups: Vec<Arc<GroupInfo>>,
    pub start: f64,
    pub seconds: f64,
}

/// The totals of work that is the same in each run, and in each of a model's layers.
#[derive(Default)]
pub struct Tally {
    pub work: Work,
    pub calls: usize,
    pub seconds: f64,
    pub predicted_seconds: f64,
    pub bytes: f64,
    pub flops: f64,
}

/// Groups that ran together, in words that leave their layer out.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Work {
    pub device: String,
    pub names: Vec<String>,
    /// For each group, its plugin's name for it, or else its ops.
    pub kernels: Vec<String>,
}

impl Phase {
    pub fn new(name: &'static str, spans: impl Iterator<Item = Span>) -> Self {
        let (mut runs, mut current) = (Vec::<Vec<Stage>>::new(), None);
        for Span { run, groups, start, seconds, .. } in spans {
            if current.replace(run) != Some(run) {
                runs.push(Vec::new());
            }
            let stages = runs.last_mut().expect("the run has begun");
            match stages.last_mut() {
                // A plugin that reorders groups gives one stage as several spans with its times.
                Some(last) if (last.start, last.seconds) == (start, seconds) && seconds > 0.0 => {
                    last.groups.extend(groups);
                }
                _ => stages.push(Stage { groups, start, seconds }),
            }
        }
        Self { name, runs }
    }

    /// The slowest first.
    pub fn tallies(&self) -> Vec<Tally> {
        let mut tallies: HashMap<Work, Tally> = HashMap::new();
        for stages in self.runs.iter().flat_map(|run| inseparable(run)) {
            let mut seen = HashSet::new();
            let groups = stages.iter().flat_map(|stage| &stage.groups);
            let groups: Vec<_> =
                groups.filter(|group| seen.insert(Arc::as_ptr(group))).cloned().collect();
            let tally = tallies.entry(Work::of(&groups)).or_default();
            tally.calls += 1;
            tally.seconds += stages.iter().map(|stage| stage.seconds).sum::<f64>();
            for group in groups {
                tally.predicted_seconds += group.predicted_seconds;
                tally.bytes += group.bytes;
                tally.flops += group.flops;
            }
        }
        let mut tallies =
            Vec::from_iter(tallies.into_iter().map(|(work, tally)| Tally { work, ..tally }));
        tallies.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        tallies
    }

    /// The stages of the last run, which is the warmest.
    pub fn last_run(&self) -> &[Stage] {
        &self.runs[self.runs.len() - 1]
    }

    /// The mean time of a run, from the start of its first stage to the end of its last.
    pub fn seconds(&self) -> f64 {
        self.runs.iter().map(|run| end(run) - run[0].start).sum::<f64>() / self.runs.len() as f64
    }

    pub fn to_json(&self) -> Json {
        let tally = |tally: &Tally| {
            let Work { device, names, kernels } = &tally.work;
            let each = |total: f64| total / tally.calls as f64;
            json!({
                "device": device, "names": names, "kernels": kernels, "calls": tally.calls,
                "seconds": each(tally.seconds), "predicted_seconds": each(tally.predicted_seconds),
                "bytes": each(tally.bytes), "flops": each(tally.flops),
                "gb_per_second": tally.bytes / tally.seconds / 1e9,
                "gflop_per_second": tally.flops / tally.seconds / 1e9,
            })
        };
        let stage = |stage: &Stage| {
            let (device, start) = (&stage.groups[0].device, stage.start - self.last_run()[0].start);
            json!({ "device": device, "names": stage.names(), "start": start, "seconds": stage.seconds })
        };
        json!({
            "phase": self.name,
            "runs": self.runs.len(),
            "seconds": self.seconds(),
            "groups": Vec::from_iter(self.tallies().iter().map(tally)),
            "barriers": Vec::from_iter(self.last_run().iter().map(stage)),
        })
    }
}

impl Stage {
    pub fn names(&self) -> Vec<&str> {
        self.groups.iter().flat_map(|group| &group.names).map(String::as_str).collect()
    }
}

impl Work {
    pub fn of(groups: &[Arc<GroupInfo>]) -> Self {
        let in_any_layer = |name: &String| match (layer_of(name), name.splitn(3, '.').nth(2)) {
            (Some(_), Some(rest)) => format!("blk.*.{rest}"),
            _ => name.clone(),
        };
        let kernel = |group: &Arc<GroupInfo>| {
            if group.fusion.is_empty() { group.ops.join("+") } else { group.fusion.clone() }
        };
        Self {
            device: groups[0].device.clone(),
            names: groups.iter().flat_map(|group| &group.names).map(in_any_layer).collect(),
            kernels: groups.iter().map(kernel).collect(),
        }
    }
}

/// When the last of these stages ends.
pub fn end(stages: &[Stage]) -> f64 {
    stages.iter().map(|stage| stage.start + stage.seconds).fold(0.0, f64::max)
}

/// Cuts a run wherever no group spans the cut. A group with a barrier inside it is in several
/// stages, and its bytes and operations belong to their time together.
fn inseparable(run: &[Stage]) -> Vec<&[Stage]> {
    let mut last_stage = HashMap::new();
    for (index, stage) in run.iter().enumerate() {
        last_stage.extend(stage.groups.iter().map(|group| (Arc::as_ptr(group), index)));
    }
    let (mut pieces, mut first, mut last) = (Vec::new(), 0, 0);
    for (index, stage) in run.iter().enumerate() {
        last =
            stage.groups.iter().map(|group| last_stage[&Arc::as_ptr(group)]).fold(last, usize::max);
        if last == index {
            pieces.push(&run[first..=last]);
            first = last + 1;
        }
    }
    pieces
}
