//! Cuts the placed nodes into splits, and copies each tensor to the devices that read it.

use std::collections::BTreeMap;

use opdock_sdk::{Node, Role, Tensor};
use smallvec::SmallVec;

use super::place::{Choice, Placed};
use super::program::{Content, Port, Program, Storage};
use super::schedule::{Kind, Schedule, Split, Step};
use crate::workspace::{Ledger, Resident};

/// `nodes` are those of the placed tasks.
pub fn split(program: &Program, placed: &Placed, nodes: Vec<Node>, ledger: &Ledger) -> Schedule {
    let storages = &placed.storages.all;
    let mut pass = Splitter {
        storages,
        ledger,
        schedule: Schedule {
            locals: Vec::with_capacity(storages.len()),
            first_device: vec![None; storages.len()],
            ..Schedule::default()
        },
        current: vec![SmallVec::new(); storages.len()],
        state_homes: BTreeMap::new(),
    };
    // A streamed weight starts a split, so that it takes memory only while it is needed.
    let runs = placed.choices.chunk_by(|a, b| a.device == b.device && b.streamed.is_empty());
    let (mut nodes, mut next) = (nodes.into_iter(), 0);
    for run in runs {
        let tasks = next..next + run.len();
        let mut split = Split {
            device: run[0].device,
            nodes: Vec::with_capacity(run.len()),
            tasks: tasks.clone(),
            groups: Vec::new(),
        };
        for ((choice, task), mut node) in run.iter().zip(tasks).zip(&mut nodes) {
            node.inputs
                .iter_mut()
                .flatten()
                .for_each(|input| input.storage = pass.read(input.storage, choice, task));
            node.outputs
                .iter_mut()
                .for_each(|output| output.storage = pass.write(output.storage, choice.device));
            split.nodes.push(node);
        }
        next += run.len();
        // The copies that the split needs are already in the list, before it.
        pass.schedule.steps.push(Step::Run(split));
    }
    pass.bring_state_home();

    let Splitter { mut schedule, current, .. } = pass;
    for mut port in program.outputs.iter().cloned() {
        let located = current[port.tensor.storage as usize].first().copied();
        port.tensor.storage = located
            .unwrap_or_else(|| schedule.add_local(port.name.as_str().into(), 0, 0, Kind::Working));
        schedule.locals[port.tensor.storage as usize].is_output = true;
        schedule.outputs.push(port);
    }
    let with_locals = |port: &Port| (port.clone(), current[port.tensor.storage as usize].to_vec());
    schedule.inputs = program.inputs.iter().map(with_locals).collect();
    assign_roles(&mut schedule);
    schedule
}

struct Splitter<'a> {
    storages: &'a [Storage],
    ledger: &'a Ledger,
    schedule: Schedule,
    /// For each storage, the locals that hold its latest version.
    current: Vec<SmallVec<[u32; 4]>>,
    state_homes: BTreeMap<u32, u32>,
}

impl Splitter<'_> {
    fn on_device(&self, storage: u32, device: usize) -> Option<u32> {
        self.current[storage as usize]
            .iter()
            .copied()
            .find(|&id| self.schedule.local(id).device == device)
    }

    fn add(&mut self, storage: u32, device: usize, kind: Kind) -> u32 {
        let Storage { name, bytes, .. } = &self.storages[storage as usize];
        let local = self.schedule.add_local(name.clone(), device, *bytes, kind);
        self.schedule.first_device[storage as usize].get_or_insert(device);
        self.current[storage as usize].push(local);
        local
    }

    /// The local from which a task reads this storage.
    fn read(&mut self, storage: u32, choice: &Choice, reader: usize) -> u32 {
        let device = choice.device;
        if let Some(local) = self.on_device(storage, device) {
            return local;
        }
        let Storage { content, bytes, .. } = &self.storages[storage as usize];
        match (content, self.current[storage as usize].first().copied()) {
            (Content::Input, _) => self.add(storage, device, Kind::Input),
            (Content::Resident(Resident::Constant(constant)), _)
                if choice.streamed.contains(&storage) =>
            {
                let to = self.add(storage, device, Kind::Streamed(constant.clone()));
                self.schedule.steps.push(Step::Stream { to, reader });
                to
            }
            (Content::Resident(constant @ Resident::Constant(_)), _) => {
                self.add(storage, device, Kind::Resident { resident: constant.clone(), home: None })
            }
            (Content::Resident(state), None) => {
                let home = self.ledger.homes(state.identity()).first().cloned();
                let home_device = home.as_ref().map_or(device, |home| home.device);
                let local = self.add(
                    storage,
                    home_device,
                    Kind::Resident { resident: state.clone(), home },
                );
                self.state_homes.insert(storage, local);
                self.read(storage, choice, reader)
            }
            (_, Some(from)) if *bytes > 0 => {
                let home = self.state_homes.get(&storage).copied();
                let to = match home.filter(|&home| self.schedule.local(home).device == device) {
                    Some(home) => {
                        self.current[storage as usize].push(home);
                        home
                    }
                    None => self.add(storage, device, Kind::Working),
                };
                self.schedule.steps.push(Step::Copy { from, to, reader: Some(reader) });
                to
            }
            _ => self.add(storage, device, Kind::Working),
        }
    }

    /// The local to which a node writes this storage. Every other copy is then stale.
    fn write(&mut self, storage: u32, device: usize) -> u32 {
        let local = self
            .on_device(storage, device)
            .unwrap_or_else(|| self.add(storage, device, Kind::Working));
        self.current[storage as usize].retain(|other| *other == local);
        local
    }

    /// Copies back the state that a node updated away from its home.
    fn bring_state_home(&mut self) {
        for (&storage, &home) in &self.state_homes {
            let current = &self.current[storage as usize];
            if !current.contains(&home) {
                self.schedule.steps.push(Step::Copy { from: current[0], to: home, reader: None });
            }
        }
    }
}

/// Tells each split who else uses its tensors.
fn assign_roles(schedule: &mut Schedule) {
    // The first and last step that touches each local.
    let mut spans = vec![(usize::MAX, 0); schedule.locals.len()];
    for (index, step) in schedule.steps.iter().enumerate() {
        let mut touch =
            |local: u32| spans[local as usize] = (spans[local as usize].0.min(index), index);
        match step {
            Step::Copy { from, to, .. } => [*from, *to].into_iter().for_each(touch),
            Step::Stream { to, .. } => touch(*to),
            Step::Run(split) => {
                split.nodes.iter().flat_map(Node::tensors).for_each(|tensor| touch(tensor.storage))
            }
        }
    }
    let mut written_in = vec![usize::MAX; schedule.locals.len()];
    for (index, step) in schedule.steps.iter_mut().enumerate() {
        let Step::Run(split) = step else { continue };
        let outputs = split.nodes.iter().flat_map(|node| &node.outputs);
        outputs.for_each(|output| written_in[output.storage as usize] = index);
        let assign = |tensor: &mut Tensor| {
            let id = tensor.storage as usize;
            let (local, (first, last)) = (&schedule.locals[id], spans[id]);
            tensor.role = match &local.kind {
                Kind::Resident { resident, .. } => resident.role(),
                Kind::Input | Kind::Streamed(_) => Role::Input,
                Kind::Working if written_in[id] == index && (last > index || local.is_output) => {
                    Role::Output
                }
                Kind::Working if first < index => Role::Input,
                Kind::Working => Role::Intermediate,
            };
        };
        let tensors = split
            .nodes
            .iter_mut()
            .flat_map(|node| node.inputs.iter_mut().flatten().chain(&mut node.outputs));
        tensors.for_each(assign);
    }
}
