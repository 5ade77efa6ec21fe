//! A plan as plain data, for people and for programs.

use opdock_sdk::{Precision, Role};

use super::commit::Memory;
use super::fit::Draft;
use super::place::{Choice, Why};
use super::schedule::{Kind, Step};
use crate::Graph;
use crate::error::list;
use crate::workspace::Member;

/// Where one node runs, and why.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct PlannedNode {
    /// Its name.
    pub name: String,
    /// Its op.
    pub op: String,
    /// The device's id.
    pub device: String,
    /// One line that includes the refusals.
    pub reason: String,
    /// The ids of the devices that were tried first, each with its reason.
    pub refusals: Vec<(String, String)>,
    /// How exactly the device computes it.
    pub precision: Precision,
    /// Whether the planner added it, as it does a `cont` for strides that a device refuses.
    pub inserted: bool,
    /// Its group's place in the running order; fused nodes share one. `None` for a node that needs
    /// no kernel: a view, or one with empty results.
    pub group: Option<usize>,
    /// What the plugin calls its group; may be empty.
    pub fusion: String,
}

/// A tensor that moves between devices in each run.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PlannedCopy {
    /// Its name.
    pub tensor: String,
    /// The id of the device that has it.
    pub from: String,
    /// The id of the device that needs it.
    pub to: String,
    /// Its size.
    pub bytes: usize,
}

/// What a plan uses on one device, in bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUse {
    /// The device's id.
    pub device: String,
    /// Constants, as the device stores them.
    pub weights: usize,
    /// State.
    pub state: usize,
    /// Inputs, outputs, intermediates and scratch.
    pub working: usize,
}

impl MemoryUse {
    /// All of it.
    pub fn total(&self) -> usize {
        self.weights + self.state + self.working
    }
}

pub(super) struct Report {
    pub nodes: Vec<PlannedNode>,
    pub copies: Vec<PlannedCopy>,
    pub memory: Vec<MemoryUse>,
}

impl Report {
    pub fn new(graph: &Graph, draft: &Draft, memory: &Memory, members: &[Member]) -> Self {
        let schedule = &draft.schedule;
        let id = |local| members[schedule.local(local).device].device.id().to_owned();
        let copies = schedule.steps.iter().filter_map(|step| match *step {
            Step::Copy { from, to } => {
                let local = schedule.local(from);
                Some(PlannedCopy {
                    tensor: local.name.clone(),
                    from: id(from),
                    to: id(to),
                    bytes: local.bytes,
                })
            }
            Step::Run(_) => None,
        });
        Self {
            nodes: nodes(graph, draft, members),
            copies: copies.collect(),
            memory: uses(draft, memory, members),
        }
    }
}

/// In the graph's order, with what the planner added before the node that it serves.
fn nodes(graph: &Graph, draft: &Draft, members: &[Member]) -> Vec<PlannedNode> {
    let mut nodes = Vec::new();
    let groups = draft
        .schedule
        .splits()
        .flat_map(|split| split.groups.iter().map(move |(fusion, _)| (split, fusion)));
    for (group, (split, fusion)) in groups.enumerate() {
        for index in fusion.nodes.iter().map(|&node| split.tasks[node]) {
            let (task, choice) = (&draft.program.tasks[index], &draft.choices[index]);
            let named = |(device, why): &(usize, String)| {
                (members[*device].device.id().to_owned(), why.clone())
            };
            let refusals: Vec<_> = choice.refusals.iter().map(named).collect();
            let node = PlannedNode {
                name: task.node.name.clone(),
                op: task.node.op.clone(),
                device: members[choice.device].device.id().to_owned(),
                reason: reason(choice, &refusals, members),
                refusals,
                precision: choice.precision,
                inserted: task.inserted,
                group: Some(group),
                fusion: fusion.label.clone(),
            };
            nodes.push(((task.source, index), node));
        }
    }
    let anywhere = draft.choices.first().map_or(0, |choice| choice.device);
    for idle in &draft.program.idle {
        let source = &graph.nodes()[idle.source];
        let device = draft.schedule.first_device[idle.storage as usize].unwrap_or(anywhere);
        let reason = if source.schema.is_view() {
            "a view: no work"
        } else {
            "its result is empty: no work"
        };
        let node = PlannedNode {
            name: source.name.clone(),
            op: source.schema.name.to_owned(),
            device: members[device].device.id().to_owned(),
            reason: reason.to_owned(),
            refusals: Vec::new(),
            precision: Precision::Full,
            inserted: false,
            group: None,
            fusion: String::new(),
        };
        nodes.push(((idle.source, usize::MAX), node));
    }
    nodes.sort_by_key(|(order, _)| *order);
    nodes.into_iter().map(|(_, node)| node).collect()
}

fn reason(choice: &Choice, refusals: &[(String, String)], members: &[Member]) -> String {
    let mut reason = match &choice.why {
        Why::Pinned => "pinned".to_owned(),
        Why::Holds(name) => format!("it holds {name}"),
        Why::Follows => "beside its neighbours".to_owned(),
        Why::Ranked if !refusals.is_empty() => list(refusals),
        Why::Ranked if members[choice.device].preferred => "preferred".to_owned(),
        Why::Ranked if members.len() == 1 => "the only device".to_owned(),
        Why::Ranked => "the highest-ranked device".to_owned(),
    };
    if choice.precision == Precision::Reduced {
        reason += " (reduced precision)";
    }
    reason
}

fn uses(draft: &Draft, memory: &Memory, members: &[Member]) -> Vec<MemoryUse> {
    let blank = |member: &Member| {
        let arenas = memory.arenas.iter().filter(|region| region.slab.device == member.device);
        let working = arenas.map(|region| region.len).sum();
        MemoryUse { device: member.device.id().to_owned(), working, ..MemoryUse::default() }
    };
    let mut uses: Vec<_> = members.iter().map(blank).collect();
    for local in &draft.schedule.locals {
        if let Kind::Resident { resident, .. } = &local.kind {
            let used = &mut uses[local.device];
            *(if resident.role() == Role::State { &mut used.state } else { &mut used.weights }) +=
                local.bytes;
        }
    }
    uses.retain(|used| used.total() > 0);
    uses
}
