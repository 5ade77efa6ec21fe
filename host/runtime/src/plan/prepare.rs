//! Lets each device order and fuse its splits, checks its answer, and notes the memory that it
//! asked for or gave up.

use opdock_sdk::{Dataflow, Fusion, Node};

use super::schedule::{Kind, Schedule, splits_mut};
use crate::Result;
use crate::workspace::Member;

pub fn prepare(schedule: &mut Schedule, members: &[Member]) -> Result<()> {
    let mut steps = std::mem::take(&mut schedule.steps);
    for split in splits_mut(&mut steps) {
        let device = &members[split.device].device;
        let fusions = device.prepare(&split.nodes)?;
        verify(&split.nodes, &fusions, device.largest_request())
            .map_err(|fault| device.fault(format_args!("its prepare extension {fault}")))?;
        for fusion in fusions {
            for tensor in fusion.nodes.iter().flat_map(|&node| split.nodes[node].tensors()) {
                let local = &mut schedule.locals[tensor.storage as usize];
                if fusion.elided.contains(&tensor.storage) {
                    local.bytes = 0;
                } else if !matches!(local.kind, Kind::Resident { .. }) {
                    local.padding = local.padding.max(fusion.padding);
                }
            }
            let scratch = (fusion.scratch > 0).then(|| {
                let name = format!("{}.scratch", split.nodes[fusion.nodes[0]].name);
                schedule.add_local(name.into(), split.device, fusion.scratch, Kind::Working)
            });
            split.groups.push((fusion, scratch));
        }
    }
    schedule.steps = steps;
    Ok(())
}

/// Says what is wrong with a plugin's groups.
fn verify(nodes: &[Node], fusions: &[Fusion], max_size: usize) -> Result<(), String> {
    let flow = Dataflow::new(nodes);
    let mut done = vec![false; nodes.len()];
    for fusion in fusions {
        for &index in &fusion.nodes {
            let node =
                nodes.get(index).ok_or_else(|| format!("named node {index} of {}", nodes.len()))?;
            if let Some(&early) = flow.predecessors(index).iter().find(|&&other| !done[other]) {
                return Err(format!("put {node} before {}", nodes[early]));
            }
            if std::mem::replace(&mut done[index], true) {
                return Err(format!("named {node} twice"));
            }
        }
        let first =
            fusion.nodes.first().map(|&index| &nodes[index]).ok_or("sent an empty group")?;
        if !fusion.elided.is_empty() {
            let internal = flow.internal_storages(&fusion.nodes);
            if !fusion.elided.iter().all(|storage| internal.contains(storage)) {
                return Err(format!("elided a tensor that is needed outside the group of {first}"));
            }
        }
        if fusion.scratch.max(fusion.padding) > max_size {
            return Err(format!("asked for more than its largest buffer for {first}"));
        }
    }
    match done.iter().position(|done| !done) {
        Some(missing) => Err(format!("left out {}", nodes[missing])),
        None => Ok(()),
    }
}
