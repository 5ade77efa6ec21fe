//! Turns a plan into a session: allocates, loads the weights, and binds each split to its memory.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use opdock_sdk::{BufferId, Group, Node, Role, Scratch, Subgraph};

use super::session::{Action, Input, Output, Session};
use super::transfer::{Address, Transfer};
use crate::plan::schedule::{Kind, Split, Step};
use crate::registry::Executable;
use crate::workspace::{Home, Region};
use crate::{Plan, Result};

/// How much of a plan's weights has been loaded, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// So far.
    pub done: usize,
    /// In all.
    pub total: usize,
}

pub fn compile(plan: &Plan, report: &mut dyn FnMut(Progress)) -> Result<Session> {
    let canceller = &plan.workspace.0.canceller;
    let mut progress =
        Progress { done: 0, total: homes(plan).map(|(_, home)| home.unloaded_bytes()).sum() };
    let mut advance = |bytes| {
        progress.done += bytes;
        report(progress);
        canceller.check()
    };
    homes(plan).try_for_each(|(_, home)| home.load(&mut advance))?;

    let (mut actions, mut written) = (Vec::new(), HashSet::new());
    for step in &plan.schedule.steps {
        canceller.check()?;
        actions.push(match step {
            Step::Run(split) => {
                written.extend(
                    split.nodes.iter().flat_map(|node| &node.outputs).map(|output| output.storage),
                );
                Action::Run(compile_split(plan, split)?)
            }
            Step::Copy { from, to } => {
                written.insert(*to);
                let side = |local| region(plan, local).expect("a copied tensor has memory");
                Action::Copy(Transfer::new(side(*from), side(*to))?)
            }
        });
    }

    let mut inputs = Vec::new();
    for (port, locals) in &plan.schedule.inputs {
        let targets = locals.iter().filter_map(|&local| region(plan, local)).map(Address::of);
        inputs.push(Input {
            port: port.clone(),
            targets: targets.collect::<Result<_>>()?,
            written: false,
        });
    }
    let mut outputs = Vec::new();
    for port in &plan.schedule.outputs {
        let start = region(plan, port.tensor.storage).map(Address::of).transpose()?;
        let source =
            start.map(|start| Address { offset: start.offset + port.tensor.offset, ..start });
        outputs.push(Output { port: port.clone(), source });
    }
    let state = homes(plan).filter(|(_, home)| home.resident.role() == Role::State);
    Ok(Session {
        workspace: plan.workspace.clone(),
        program: super::session::Compiled {
            actions,
            inputs,
            outputs,
            state: state.map(|(local, home)| (home.clone(), written.contains(&local))).collect(),
            arenas: plan.memory.arenas.clone(),
            guards: plan.memory.guards.clone(),
        },
    })
}

fn homes(plan: &Plan) -> impl Iterator<Item = (u32, &Arc<Home>)> {
    (0..).zip(&plan.schedule.locals).filter_map(|(id, local)| match &local.kind {
        Kind::Resident { home, .. } => Some((id, home.as_ref()?)),
        _ => None,
    })
}

fn region(plan: &Plan, local: u32) -> Option<&Region> {
    plan.memory.regions[local as usize].as_ref()
}

fn compile_split(plan: &Plan, split: &Split) -> Result<Executable> {
    let mut buffers = BTreeMap::new();
    let mut locate = |local: u32| -> Result<(BufferId, usize)> {
        let Some(region) = region(plan, local) else { return Ok((BufferId::NONE, 0)) };
        let buffer = region.buffer()?;
        Ok((buffers.entry(buffer.handle()).or_insert(buffer).handle(), region.offset))
    };
    let mut groups = Vec::new();
    for (fusion, scratch) in &split.groups {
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
        groups.push(Group {
            nodes,
            tag: fusion.tag,
            scratch: Scratch { buffer, offset, size: fusion.scratch },
        });
    }
    let workspace = &plan.workspace.0;
    let device = &workspace.members[split.device].device;
    Executable::new(
        device,
        &Subgraph { groups },
        buffers.into_values().collect(),
        workspace.canceller.flag(),
    )
}
