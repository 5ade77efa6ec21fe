//! Placement: asks the devices about each node, in order of rank, and gives it to the first that
//! takes it and has room.
//!
//! Two rules keep a model that overflows a device in one piece. A device that is at least half
//! full takes no more weights after one has not fitted. And a node with no weights, all of whose
//! inputs come from nodes that overflowed, stays with them.

use std::collections::HashMap;

use opdock_sdk::{Node, Precision};

use super::program::{Content, Program, Task};
use crate::error::invalid;
use crate::registry::full_id;
use crate::workspace::{Ledger, Member};
use crate::{Bytes, Error, Graph, Result, Support};

/// What a plan may put on a device.
#[derive(Clone, Copy)]
pub struct Room {
    /// For constants and state that have no home there yet.
    pub weights: usize,
    /// For the other tensors of any one node.
    pub working: usize,
}

/// What placement put on a device, in the terms of [`Room`].
#[derive(Clone, Copy, Default)]
pub struct Load {
    pub weights: usize,
    pub working: usize,
    full: bool,
}

/// Why a node is where it is.
#[derive(Clone, Debug, PartialEq)]
pub enum Why {
    Pinned,
    /// The weight or state of this name is there.
    Holds(String),
    /// Its inputs overflowed there, or its reader is there.
    Follows,
    Ranked,
}

/// One node's device, by position in the workspace.
#[derive(Clone)]
pub struct Choice {
    pub device: usize,
    pub why: Why,
    /// The devices that were tried first, and their reasons.
    pub refusals: Vec<(usize, String)>,
    pub precision: Precision,
    /// Whether a better device had no room.
    pub spilled: bool,
}

/// A program, with a choice for each task.
pub struct Placed {
    pub program: Program,
    pub choices: Vec<Choice>,
    pub loads: Vec<Load>,
}

/// Why placement stopped.
pub enum Stop {
    /// Some device would take the node if it had room.
    NoRoom,
    Failed(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub fn place(
    graph: &Graph,
    mut program: Program,
    members: &[Member],
    ledger: &Ledger,
    rooms: &[Room],
) -> Result<Placed, Stop> {
    let tasks = std::mem::take(&mut program.tasks);
    let mut sites = HashMap::new();
    for (storage, resident) in
        (0..).zip(&program.storages).filter_map(|(id, storage)| Some((id, storage.resident()?)))
    {
        let homes = ledger.homes(resident.identity()).iter();
        sites.insert(
            storage,
            homes.map(|home| Site { device: home.device, spilled: home.spilled }).collect(),
        );
    }
    let placed =
        Placed { program, choices: Vec::new(), loads: vec![Load::default(); members.len()] };
    let mut placer = Placer { members, rooms, placed, sites };
    for task in tasks {
        let pin = graph.nodes().get(task.source).and_then(|node| node.device.as_deref());
        let first = match pin.filter(|_| !task.inserted) {
            Some(id) => Some((placer.pinned(&task.node, id)?, Why::Pinned)),
            None => placer.attraction(&task.node),
        };
        placer.place(task, first)?;
    }
    Ok(placer.placed)
}

#[derive(Clone, Copy)]
struct Site {
    device: usize,
    spilled: bool,
}

struct Placer<'a> {
    members: &'a [Member],
    rooms: &'a [Room],
    placed: Placed,
    /// Where each storage lives or was computed.
    sites: HashMap<u32, Vec<Site>>,
}

impl Placer<'_> {
    fn pinned(&self, node: &Node, id: &str) -> Result<usize> {
        let id = full_id(id);
        self.members.iter().position(|member| member.device.id() == id).ok_or_else(|| {
            let ids: Vec<_> = self.members.iter().map(|member| member.device.id()).collect();
            invalid!(
                "{node}: it is pinned to {id:?}, but the devices in use are {}",
                ids.join(", ")
            )
        })
    }

    fn sites_of(&self, storage: u32) -> &[Site] {
        self.sites.get(&storage).map_or(&[], Vec::as_slice)
    }

    /// The device to try before the ranked ones.
    fn attraction(&self, node: &Node) -> Option<(usize, Why)> {
        let program = &self.placed.program;
        let inputs = || {
            node.inputs
                .iter()
                .flatten()
                .map(|input| (program.storage(input), self.sites_of(input.storage)))
        };
        let residents = || inputs().filter(|(storage, _)| storage.resident().is_some());
        if let Some((storage, sites)) =
            residents().max_by_key(|(storage, _)| (storage.is_state(), storage.bytes))
        {
            return sites.first().map(|site| (site.device, Why::Holds(storage.name.clone())));
        }
        let mut producers = inputs().filter_map(|(_, sites)| sites.first());
        let first = producers.next()?;
        (first.spilled && producers.all(|site| site.spilled))
            .then_some((first.device, Why::Follows))
    }

    fn place(&mut self, mut task: Task, first: Option<(usize, Why)>) -> Result<(), Stop> {
        let pinned = matches!(first, Some((_, Why::Pinned)));
        let tried = first.as_ref().map(|(device, _)| *device);
        let ranked = (0..self.members.len()).filter(|&device| !pinned && Some(device) != tried);
        let (mut refusals, mut crowded) = (Vec::new(), false);
        for (device, why) in first.into_iter().chain(ranked.map(|device| (device, Why::Ranked))) {
            let (precision, dense_inputs) = match self.ask(device, &task.node) {
                Ok(answer) => answer,
                Err(reason) => {
                    refusals.push((device, reason));
                    continue;
                }
            };
            if let Err(reason) = self.take_room(device, &task.node) {
                refusals.push((device, reason));
                crowded = true;
                continue;
            }
            for input in dense_inputs {
                let view = task.node.inputs[input].take().expect("only present inputs are copied");
                let copy = self.placed.program.copy_of(view, task.source);
                task.node.inputs[input] = Some(copy.node.output().clone());
                self.place(copy, Some((device, Why::Follows)))?;
            }
            let followed =
                task.node.inputs.iter().flatten().flat_map(|input| self.sites_of(input.storage));
            let spilled = crowded
                || (why != Why::Ranked
                    && followed.into_iter().any(|site| site.device == device && site.spilled));
            self.settle(task, Choice { device, why, refusals, precision, spilled });
            return Ok(());
        }
        if crowded {
            return Err(Stop::NoRoom);
        }
        let refusals = refusals
            .into_iter()
            .map(|(device, why)| (self.members[device].device.id().to_owned(), why));
        Err(Error::Unsupported {
            op: task.node.op,
            name: task.node.name,
            refusals: refusals.collect(),
        }
        .into())
    }

    /// How exactly the device takes the node, and which inputs must first be made dense.
    fn ask(&self, device: usize, node: &Node) -> Result<(Precision, Vec<usize>), String> {
        let device = &self.members[device].device;
        let max_size = device.info().buffers.max_size;
        let storages = node.tensors().map(|tensor| self.placed.program.storage(tensor));
        if let Some(storage) = storages.into_iter().find(|storage| storage.bytes > max_size) {
            let (size, limit) = (Bytes(storage.bytes), Bytes(max_size));
            return Err(format!("{:?} is {size}, and its largest buffer is {limit}", storage.name));
        }
        let ask = |node: &Node| match device.ask(node) {
            Support::Yes(Precision::Reduced) if node.attrs.get("precise").is_some() => {
                Err("it has only reduced precision for this precise node".to_owned())
            }
            Support::Yes(precision) => Ok(precision),
            Support::No(reason) => Err(reason),
        };
        let reason = match ask(node) {
            Ok(precision) => return Ok((precision, Vec::new())),
            Err(reason) => reason,
        };
        let is_view = |&input: &usize| {
            node.inputs[input].as_ref().is_some_and(|tensor| {
                let updated = node.outputs.iter().any(|output| output.storage == tensor.storage);
                !updated && (tensor.offset != 0 || !tensor.is_contiguous())
            })
        };
        let views: Vec<_> =
            (0..node.inputs.len()).filter(|_| node.op != "cont").filter(is_view).collect();
        let singly = views.iter().map(|&input| vec![input]);
        let attempts = singly.chain((views.len() > 1).then(|| views.clone()));
        let accepted = attempts.into_iter().find_map(|inputs| {
            let mut dense = node.clone();
            for &input in &inputs {
                let view = dense.inputs[input].take()?;
                dense.inputs[input] = Some(opdock_sdk::Tensor::dense(view.ty, view.storage));
            }
            Some((ask(&dense).ok()?, inputs))
        });
        accepted.ok_or(reason)
    }

    /// Counts the node against the device's room, if it fits.
    fn take_room(&mut self, device: usize, node: &Node) -> Result<(), String> {
        let mut storages: Vec<_> = node.tensors().map(|tensor| tensor.storage).collect();
        storages.sort_unstable();
        storages.dedup();
        let (mut weights, mut working) = (0, 0);
        for id in storages {
            let (storage, sites) = (&self.placed.program.storages[id as usize], self.sites_of(id));
            match storage.content {
                Content::Resident(_) if sites.iter().any(|site| site.device == device) => {}
                // State has one home; elsewhere it is a working copy.
                Content::Resident(_) if sites.is_empty() || !storage.is_state() => {
                    weights += storage.bytes
                }
                _ => working += storage.bytes,
            }
        }
        let (room, load) = (self.rooms[device], &mut self.placed.loads[device]);
        if weights > 0 && (load.full || load.weights + weights > room.weights) {
            let is_last = device + 1 == self.members.len();
            load.full |= !is_last && load.weights > room.weights / 2;
            return Err(format!("no room for {} more of weights and state", Bytes(weights)));
        }
        if working > room.working {
            return Err(format!("no room for its {} of working memory", Bytes(working)));
        }
        load.weights += weights;
        load.working = load.working.max(working);
        Ok(())
    }

    fn settle(&mut self, task: Task, choice: Choice) {
        let site = Site { device: choice.device, spilled: choice.spilled };
        let program = &mut self.placed.program;
        let residents = task
            .node
            .inputs
            .iter()
            .flatten()
            .filter(|input| program.storage(input).resident().is_some());
        for tensor in residents.chain(&task.node.outputs) {
            let sites = self.sites.entry(tensor.storage).or_default();
            let known = sites.iter().any(|known| known.device == site.device);
            if sites.is_empty() || !(known || program.storage(tensor).is_state()) {
                sites.push(site);
            }
        }
        program.tasks.push(task);
        self.placed.choices.push(choice);
    }
}
