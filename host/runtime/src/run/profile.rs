//! Measured times, beside what was predicted.

use std::sync::Arc;
use std::time::Instant;

use opdock_sdk::Timing;

use crate::Plan;
use crate::cost::{MAX_SECONDS, Work};
use crate::plan::schedule::{Split, Step};

/// A profile that no one takes stops growing here.
const MAX_SPANS: usize = 1 << 20;

/// A node, some fused nodes, or a copy.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct GroupInfo {
    /// The names of its nodes, or of the tensor that it copies.
    pub names: Vec<String>,
    /// Its nodes' ops; or `copy`, or `stream`.
    pub ops: Vec<String>,
    /// What the plugin calls the group; may be empty.
    pub fusion: String,
    /// The id of the device that runs it, or receives the copy.
    pub device: String,
    /// The bytes that its nodes read and write, but for those that the fusion never stores. For
    /// attention with ranges, this and `flops` assume that a quarter of the keys are visible.
    pub bytes: f64,
    /// The floating-point operations of its products.
    pub flops: f64,
    /// The sum of its nodes' predicted times.
    pub predicted_seconds: f64,
}

impl GroupInfo {
    pub(super) fn of_group(plan: &Plan, split: &Split, group: usize) -> Arc<Self> {
        let fusion = &split.groups[group].0;
        let nodes = || fusion.nodes.iter().map(|&node| &split.nodes[node]);
        let unstored = nodes()
            .flat_map(|node| node.tensors())
            .filter(|tensor| fusion.elided.contains(&tensor.storage));
        let predicted = fusion
            .nodes
            .iter()
            .filter_map(|node| plan.explanation.task_seconds[split.tasks.start + node]);
        Arc::new(Self {
            names: nodes().map(|node| node.name.clone()).collect(),
            ops: nodes().map(|node| node.op.clone()).collect(),
            fusion: fusion.label.clone(),
            device: plan.workspace.0.members[split.device].device.id().to_owned(),
            bytes: (nodes().map(|node| Work::of(node).bytes).sum::<f64>()
                - unstored.map(|tensor| tensor.bytes() as f64).sum::<f64>())
            .max(0.0),
            flops: nodes().map(|node| Work::of(node).flops).sum(),
            predicted_seconds: predicted.sum(),
        })
    }

    pub(super) fn of_copy(plan: &Plan, step: &Step, to: u32) -> Arc<Self> {
        let mut copies = plan
            .schedule
            .steps
            .iter()
            .filter(|step| !matches!(step, Step::Run(_)))
            .zip(plan.copies());
        let predicted =
            copies.find(|(other, _)| std::ptr::eq(*other, step)).and_then(|(_, copy)| copy.seconds);
        let local = plan.schedule.local(to);
        Arc::new(Self {
            names: vec![local.name.to_string()],
            ops: vec![
                if matches!(step, Step::Stream { .. }) { "stream" } else { "copy" }.to_owned(),
            ],
            fusion: String::new(),
            device: plan.workspace.0.members[local.device].device.id().to_owned(),
            bytes: local.bytes as f64,
            flops: 0.0,
            predicted_seconds: predicted.unwrap_or(0.0),
        })
    }
}

/// The time of groups that ran with no barrier between them. A barrier follows each span.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Span {
    /// Counts the workspace's runs, from 1.
    pub run: usize,
    /// Never empty; one group under [`ProfileMode::Serial`](crate::ProfileMode::Serial). A group with
    /// a barrier inside it is in several spans of one run.
    pub groups: Vec<Arc<GroupInfo>>,
    /// Seconds since the workspace was made.
    pub start: f64,
    /// How long they took.
    pub seconds: f64,
}

pub struct Recorder {
    epoch: Instant,
    run: usize,
    spans: Vec<Span>,
}

impl Default for Recorder {
    fn default() -> Self {
        Self { epoch: Instant::now(), run: 0, spans: Vec::new() }
    }
}

impl Recorder {
    pub fn begin_run(&mut self) {
        self.run += 1;
    }

    /// Notes an action that has just ended. Without sound timings from the device it is one span.
    pub fn record(&mut self, groups: &[Arc<GroupInfo>], start: Instant, timings: &[Timing]) {
        let whole = [Timing {
            groups: 0..groups.len(),
            start: 0.0,
            seconds: start.elapsed().as_secs_f64(),
        }];
        let (run, offset) = (self.run, start.duration_since(self.epoch).as_secs_f64());
        let is_sound = |timing: &Timing| {
            let is_time = |seconds| (0.0..=MAX_SECONDS).contains(seconds);
            let is_known = timing.groups.end <= groups.len() && !timing.groups.is_empty();
            is_known && is_time(&timing.start) && is_time(&timing.seconds)
        };
        let is_timed = timings.iter().any(is_sound);
        let timings = timings.iter().filter(|timing| is_sound(timing));
        let spans = timings.chain(whole.iter().filter(|_| !is_timed)).filter_map(|timing| {
            let groups =
                groups.get(timing.groups.clone()).filter(|groups| !groups.is_empty())?.to_vec();
            Some(Span { run, groups, start: offset + timing.start, seconds: timing.seconds })
        });
        let room = MAX_SPANS - self.spans.len();
        self.spans.extend(spans.take(room));
    }

    pub fn take(&mut self) -> Vec<Span> {
        std::mem::take(&mut self.spans)
    }
}
