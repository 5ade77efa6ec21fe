//! Binds each step of a plan to its memory, and has the devices compile their splits.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use opdock_sdk::{BufferId, Group, Node, Role, Scratch, Subgraph};

use super::session::{Action, Compiled, Input, Output};
use super::transfer::{Address, Transfer};
use super::{Bindings, GroupInfo};
use crate::plan::schedule::{Kind, Split, Step};
use crate::registry::Executable;
use crate::workspace::{Home, Region};
use crate::{Plan, Result};

/// Each resident local, and its home.
pub fn homes(plan: &Plan) -> impl Iterator<Item = (u32, &Arc<Home>)> {
    (0..).zip(&plan.schedule.locals).filter_map(|(id, local)| match &local.kind {
        Kind::Resident { home, .. } => Some((id, home.as_ref()?)),
        _ => None,
    })
}

pub struct Compiler<'a> {
    plan: &'a Plan,
    /// The plan's, but for the caller's memory where that is bound.
    regions: Vec<Option<Region>>,
}

impl<'a> Compiler<'a> {
    pub fn new(plan: &'a Plan, bindings: &mut Bindings) -> Result<Self> {
        let mut regions = plan.memory.regions.clone();
        bindings.import_into(plan, &mut regions)?;
        Ok(Self { plan, regions })
    }

    /// `report` hears how many steps are done.
    pub fn finish(self, mut report: impl FnMut(usize)) -> Result<Compiled> {
        let (plan, schedule) = (self.plan, &self.plan.schedule);
        // For each local, the last step so far that wrote it. For each step, the later copies whose
        // reads can start after it.
        let (mut writers, mut fetches) =
            (vec![None; schedule.locals.len()], vec![Vec::new(); schedule.steps.len()]);
        let mut last_run = None;
        for (index, step) in schedule.steps.iter().enumerate() {
            match step {
                Step::Run(split) => {
                    split
                        .nodes
                        .iter()
                        .flat_map(|node| &node.outputs)
                        .for_each(|output| writers[output.storage as usize] = Some(index));
                    last_run = Some(index);
                }
                Step::Copy { from, to, .. } => {
                    if let Some(writer) =
                        writers[*from as usize].filter(|&writer| Some(writer) < last_run)
                    {
                        fetches[writer].push(index);
                    }
                    writers[*to as usize] = Some(index);
                }
                Step::Stream { .. } => {}
            }
        }
        let (mut actions, mut groups, mut positions) = (Vec::new(), Vec::new(), Vec::new());
        for (step, fetches) in schedule.steps.iter().zip(fetches) {
            report(positions.len());
            plan.workspace.0.canceller.check()?;
            positions.push(actions.len());
            let fetches = fetches.into_iter().map(|copy| (Action::Fetch(copy), Vec::new()));
            for (action, info) in self.actions(step)?.into_iter().chain(fetches) {
                actions.push(action);
                groups.push(info);
            }
        }
        report(positions.len());
        for action in &mut actions {
            if let Action::Fetch(copy) = action {
                *copy = positions[*copy];
            }
        }

        let mut inputs = Vec::new();
        for (port, locals) in &schedule.inputs {
            let targets = locals.iter().filter_map(|&local| self.region(local)).map(Address::of);
            inputs.push(Input {
                port: port.clone(),
                targets: targets.collect::<Result<_>>()?,
                written: false,
            });
        }
        let mut outputs = Vec::new();
        for port in &schedule.outputs {
            let start = self.region(port.tensor.storage).map(Address::of).transpose()?;
            let source =
                start.map(|start| Address { offset: start.offset + port.tensor.offset, ..start });
            outputs.push(Output { port: port.clone(), source });
        }
        outputs.sort_by_key(|output| output.port.value);
        let planned = schedule.outputs.iter().map(|port| port.value).collect();
        let state = homes(plan).filter(|(_, home)| home.resident.role() == Role::State);
        let state =
            state.map(|(local, home)| (home.clone(), writers[local as usize].is_some())).collect();
        let (arenas, guards) = (plan.memory.arenas.clone(), plan.memory.guards.clone());
        Ok(Compiled { actions, groups, inputs, outputs, planned, state, arenas, guards })
    }

    fn region(&self, local: u32) -> Option<&Region> {
        self.regions[local as usize].as_ref()
    }

    /// A step's actions, each with what a profile says of it.
    fn actions(&self, step: &Step) -> Result<Vec<(Action, Vec<Arc<GroupInfo>>)>> {
        let (plan, workspace) = (self.plan, &self.plan.workspace.0);
        let profiled = workspace.policy.profile.is_some();
        let side = |local| self.region(local).expect("a tensor that moves has memory");
        let moving = |action, to| {
            Ok(vec![(action, Vec::from_iter(profiled.then(|| GroupInfo::of_copy(plan, step, to))))])
        };
        match *step {
            Step::Copy { from, to, .. } => {
                moving(Action::Copy(Transfer::new(side(from), side(to))?), to)
            }
            Step::Stream { to, .. } => {
                let local = plan.schedule.local(to);
                let Kind::Streamed(constant) = &local.kind else {
                    unreachable!("only constants are streamed")
                };
                moving(Action::Stream(constant.clone(), side(to).clone(), local.form), to)
            }
            Step::Run(ref split) => {
                // A device that cannot time its groups is given them one by one.
                let is_whole =
                    !profiled || Executable::can_profile(&workspace.members[split.device].device);
                let count = if is_whole { split.groups.len() } else { 1 };
                let piece = |first: usize| {
                    let infos = (first..first + count)
                        .filter(|_| profiled)
                        .map(|group| GroupInfo::of_group(plan, split, group));
                    Ok((
                        Action::Run(self.executable(split, first..first + count)?),
                        infos.collect(),
                    ))
                };
                (0..split.groups.len()).step_by(count).map(piece).collect()
            }
        }
    }

    fn executable(&self, split: &Split, groups: Range<usize>) -> Result<Executable> {
        let mut buffers = BTreeMap::new();
        let mut locate = |local: u32| -> Result<(BufferId, usize)> {
            let Some(region) = self.region(local) else { return Ok((BufferId::NONE, 0)) };
            let buffer = region.buffer()?;
            Ok((buffers.entry(buffer.handle()).or_insert(buffer).handle(), region.offset))
        };
        let mut subgraph = Subgraph { groups: Vec::new() };
        for (fusion, scratch) in &split.groups[groups] {
            let mut nodes: Vec<Node> =
                fusion.nodes.iter().map(|&node| split.nodes[node].clone()).collect();
            for tensor in nodes
                .iter_mut()
                .flat_map(|node| node.inputs.iter_mut().flatten().chain(&mut node.outputs))
            {
                let (buffer, start) = locate(tensor.storage)?;
                (tensor.buffer, tensor.offset) = (buffer, start + tensor.offset);
            }
            let (buffer, offset) = scratch.map(&mut locate).transpose()?.unwrap_or_default();
            subgraph.groups.push(Group {
                nodes,
                tag: fusion.tag,
                scratch: Scratch { buffer, offset, size: fusion.scratch },
            });
        }
        let workspace = &self.plan.workspace.0;
        let device = &workspace.members[split.device].device;
        Executable::new(
            device,
            &subgraph,
            buffers.into_values().collect(),
            workspace.canceller.flag(),
        )
    }
}
