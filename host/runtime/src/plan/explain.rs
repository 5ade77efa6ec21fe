//! Puts a finished plan into words and figures.

use opdock_sdk::{Precision, Role, Tensor, Usage};

use super::commit::Memory;
use super::fit::Draft;
use super::memory::{Layout, Needs};
use super::place::{Choice, Placed, Verdict, Why};
use super::program::Program;
use super::schedule::{Kind, Local, Schedule, Step};
use super::{Estimate, MemoryUse, PlannedCopy, PlannedNode};
use crate::error::list;
use crate::workspace::{Form, Member};
use crate::{Device, Link};

pub struct Explanation {
    pub copies: Vec<PlannedCopy>,
    pub memory: Vec<MemoryUse>,
    pub seconds: Option<f64>,
    /// Each task's predicted time.
    pub task_seconds: Vec<Option<f64>>,
}

pub fn explain(draft: &Draft, memory: &Memory, members: &[Member]) -> Explanation {
    let task_seconds: Vec<_> = draft.placed.choices.iter().map(|choice| choice.seconds).collect();
    let compute: Option<f64> = task_seconds.iter().copied().sum();
    let narrator = Narrator::new(&draft.placed, &draft.schedule, members);
    let copies = narrator.copies();
    Explanation {
        seconds: compute.map(|compute| {
            compute
                + narrator.overheads()
                + copies.iter().filter_map(|copy| copy.seconds).sum::<f64>()
        }),
        copies,
        memory: narrator.memory(&draft.layout, memory),
        task_seconds,
    }
}

pub struct Narrator<'a> {
    placed: &'a Placed,
    schedule: &'a Schedule,
    members: &'a [Member],
    timed: bool,
}

impl<'a> Narrator<'a> {
    pub fn new(placed: &'a Placed, schedule: &'a Schedule, members: &'a [Member]) -> Self {
        let timed = placed.choices.iter().all(|choice| choice.seconds.is_some());
        Self { placed, schedule, members, timed }
    }

    fn id(&self, device: usize) -> String {
        self.members[device].device.id().to_owned()
    }

    fn local(&self, id: u32) -> (&Local, &Device) {
        let local = self.schedule.local(id);
        (local, &self.members[local.device].device)
    }

    /// In the graph's order, with what the planner added before the node that it serves.
    pub fn nodes(&self, program: &Program) -> Vec<PlannedNode> {
        let Self { placed, schedule, .. } = self;
        let name = |tensor: &Tensor| schedule.local(tensor.storage).name.to_string();
        let mut nodes = Vec::new();
        let groups = schedule
            .splits()
            .flat_map(|split| split.groups.iter().map(move |(fusion, _)| (split, fusion)));
        for (group, (split, fusion)) in groups.enumerate() {
            for &index in &fusion.nodes {
                let (node, task) = (&split.nodes[index], split.tasks.start + index);
                let choice = &placed.choices[task];
                let refusals = self.refusals(choice);
                let estimates = choice.bids.iter().filter_map(|bid| {
                    Some(Estimate { seconds: bid.seconds?, device: self.id(bid.device) })
                });
                let planned = PlannedNode {
                    name: node.name.clone(),
                    op: node.op.clone(),
                    device: self.id(choice.device),
                    reason: self.reason(choice, &refusals),
                    refusals,
                    seconds: choice.seconds,
                    alternatives: estimates.collect(),
                    precision: choice.precision,
                    source: choice.source,
                    inserted: choice.inserted,
                    lowered_from: choice.lowered.as_ref().map(|(op, _)| op.clone()),
                    group: Some(group),
                    fusion: fusion.label.clone(),
                    inputs: node.inputs.iter().flatten().map(name).collect(),
                    outputs: node.outputs.iter().map(name).collect(),
                };
                nodes.push(((choice.source, task), Box::new(planned)));
            }
        }
        let anywhere = placed.choices.first().map_or(0, |choice| choice.device);
        for idle in &program.idle {
            let planned = PlannedNode {
                name: idle.name.clone(),
                op: idle.op.to_owned(),
                device: self.id(schedule.first_device[idle.storage as usize].unwrap_or(anywhere)),
                reason: if idle.is_view {
                    "a view: no work"
                } else {
                    "its result is empty: no work"
                }
                .to_owned(),
                refusals: Vec::new(),
                seconds: self.timed.then_some(0.0),
                alternatives: Vec::new(),
                precision: Precision::Full,
                source: idle.source,
                inserted: false,
                lowered_from: None,
                group: None,
                fusion: String::new(),
                inputs: Vec::new(),
                outputs: Vec::new(),
            };
            nodes.push(((idle.source, usize::MAX), Box::new(planned)));
        }
        nodes.sort_by_key(|(order, _)| *order);
        nodes.into_iter().map(|(_, node)| *node).collect()
    }

    fn refusals(&self, choice: &Choice) -> Vec<(String, String)> {
        let refusal = |bid: &super::place::Bid| match &bid.verdict {
            Verdict::Refused(reason) => Some((self.id(bid.device), reason.to_string())),
            Verdict::NoRoom => Some((self.id(bid.device), "no room".to_owned())),
            Verdict::Reserve | Verdict::Able => None,
        };
        choice.bids.iter().filter_map(refusal).collect()
    }

    fn reason(&self, choice: &Choice, refusals: &[(String, String)]) -> String {
        let rival = || {
            let timed = choice.bids.iter().filter_map(|bid| Some((bid.device, bid.seconds?)));
            timed
                .min_by(|a, b| a.1.total_cmp(&b.1))
                .map_or_else(String::new, |(device, _)| self.id(device))
        };
        let verdict = match choice.why {
            Why::Pinned => "pinned".to_owned(),
            Why::Preferred => "preferred".to_owned(),
            Why::Fastest => "fastest here".to_owned(),
            Why::Holds(storage) => {
                format!("{} lives here", self.placed.storages.all[storage as usize].name)
            }
            Why::Crowded => {
                format!("{} is faster, but other weights gain more from its memory", rival())
            }
            Why::Neighbours => format!(
                "beside its neighbours: {} would not repay the copies and the launch",
                rival()
            ),
            Why::Alone if !refusals.is_empty() => String::new(),
            Why::Alone if choice.bids.is_empty() => "the only device".to_owned(),
            Why::Alone => "a software device gets only what the others cannot take".to_owned(),
        };
        let lowered = choice.lowered.as_ref().map(|(op, refusal)| match refusal {
            Some(refusal) => format!("part of {op}, lowered ({refusal})"),
            None => format!("part of {op}, lowered"),
        });
        let reduced =
            (choice.precision == Precision::Reduced).then(|| "reduced precision".to_owned());
        let streamed = (!choice.streamed.is_empty()).then(|| "its weights are streamed".to_owned());
        let others = [Some(list(refusals)), lowered, streamed, reduced]
            .into_iter()
            .flatten()
            .filter(|part| !part.is_empty());
        others.fold(
            verdict,
            |line, part| if line.is_empty() { part } else { format!("{line}; {part}") },
        )
    }

    fn copies(&self) -> Vec<PlannedCopy> {
        let schedule = self.schedule;
        let nodes: Vec<_> = schedule.splits().flat_map(|split| &split.nodes).collect();
        let copy = |step: &Step| {
            let (from, to, reader) = match *step {
                Step::Copy { from, to, reader } => (Some(self.local(from).1), to, reader),
                Step::Stream { to, reader } => (None, to, Some(reader)),
                Step::Run(_) => return None,
            };
            let (local, device) = self.local(to);
            let link = || {
                from.map_or_else(|| device.calibration().upload, |from| Link::between(from, device))
            };
            Some(PlannedCopy {
                tensor: local.name.to_string(),
                from: from.map_or("host", Device::id).to_owned(),
                to: device.id().to_owned(),
                bytes: local.bytes,
                reader: reader.map(|task| nodes[task].name.clone()),
                seconds: self
                    .timed
                    .then(|| link().seconds(if local.shared.is_some() { 0 } else { local.bytes })),
                shared: local.shared.is_some(),
            })
        };
        schedule.steps.iter().filter_map(copy).collect()
    }

    /// The launches, the inputs' uploads and the outputs' downloads.
    fn overheads(&self) -> f64 {
        let schedule = self.schedule;
        let launches = schedule
            .splits()
            .map(|split| self.members[split.device].device.calibration().run_seconds);
        let inputs =
            schedule.inputs.iter().flat_map(|(_, locals)| locals).map(|&id| self.local(id));
        let uploads =
            inputs.map(|(local, device)| device.calibration().upload.seconds(local.bytes));
        let outputs =
            schedule.outputs.iter().map(|port| &port.tensor).filter(|tensor| !tensor.is_empty());
        let downloads = outputs.map(|tensor| {
            self.local(tensor.storage).1.calibration().download.seconds(tensor.bytes())
        });
        launches.chain(uploads).chain(downloads).sum()
    }

    fn memory(&self, layout: &Layout, memory: &Memory) -> Vec<MemoryUse> {
        let blank = |(member, needs): (&Member, &Needs)| MemoryUse {
            device: member.device.id().to_owned(),
            working: memory
                .arenas
                .iter()
                .filter(|region| region.slab.device == member.device)
                .map(|region| region.len)
                .sum(),
            arena: needs.arenas.get(&Usage::Work).map_or(0, |arena| arena.sizes().iter().sum()),
            peak_live: needs.peak_live,
            ..MemoryUse::default()
        };
        let mut uses: Vec<_> = self.members.iter().zip(&layout.needs).map(blank).collect();
        for local in &self.schedule.locals {
            let (Kind::Resident { resident, .. }, used) = (&local.kind, &mut uses[local.device])
            else {
                continue;
            };
            *(if resident.role() == Role::State { &mut used.state } else { &mut used.weights }) +=
                local.bytes;
            used.imported += if let Form::Imported { .. } = local.form { local.bytes } else { 0 };
        }
        uses.retain(|used| used.total() > 0);
        uses
    }
}
