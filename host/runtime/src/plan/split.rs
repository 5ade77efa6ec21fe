//! Cuts the placed nodes into splits, and copies each tensor to the devices that read it.

use std::collections::HashMap;

use opdock_sdk::{Node, Role, Tensor};

use super::place::Choice;
use super::program::{Content, Program, Storage};
use super::schedule::{Kind, Schedule, Split, Step};
use crate::workspace::{Ledger, Resident};

/// Takes the program's nodes; each task keeps the rest.
pub fn split(program: &mut Program, choices: &[Choice], ledger: &Ledger) -> Schedule {
    let mut pass = Splitter {
        storages: &program.storages,
        ledger,
        schedule: Schedule::default(),
        current: vec![Vec::new(); program.storages.len()],
        state_homes: HashMap::new(),
    };
    pass.schedule.first_device = vec![None; program.storages.len()];
    let mut tasks = program.tasks.iter_mut().enumerate();
    for run in choices.chunk_by(|a, b| a.device == b.device) {
        let mut split = Split {
            device: run[0].device,
            nodes: Vec::new(),
            tasks: Vec::new(),
            groups: Vec::new(),
        };
        for (choice, (index, task)) in run.iter().zip(&mut tasks) {
            let (inputs, outputs) =
                (std::mem::take(&mut task.node.inputs), std::mem::take(&mut task.node.outputs));
            let mut node = Node { inputs, outputs, ..task.node.clone() };
            node.inputs
                .iter_mut()
                .flatten()
                .for_each(|input| input.storage = pass.read(input.storage, choice));
            node.outputs
                .iter_mut()
                .for_each(|output| output.storage = pass.write(output.storage, choice.device));
            split.nodes.push(node);
            split.tasks.push(index);
        }
        // The copies that the split needs are already in the list, before it.
        pass.schedule.steps.push(Step::Run(split));
    }
    pass.bring_state_home();

    let Splitter { mut schedule, current, .. } = pass;
    for mut port in std::mem::take(&mut program.outputs) {
        let located = current[port.tensor.storage as usize].first().copied();
        port.tensor.storage =
            located.unwrap_or_else(|| schedule.add_local(&port.name, 0, 0, Kind::Working));
        schedule.locals[port.tensor.storage as usize].is_output = true;
        schedule.outputs.push(port);
    }
    let with_locals = |port: super::program::Port| {
        let locals = current[port.tensor.storage as usize].clone();
        (port, locals)
    };
    schedule.inputs = std::mem::take(&mut program.inputs).into_iter().map(with_locals).collect();
    assign_roles(&mut schedule);
    schedule
}

struct Splitter<'a> {
    storages: &'a [Storage],
    ledger: &'a Ledger,
    schedule: Schedule,
    /// For each storage, the locals that hold its latest version.
    current: Vec<Vec<u32>>,
    state_homes: HashMap<u32, u32>,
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
        let local = self.schedule.add_local(name, device, *bytes, kind);
        self.schedule.first_device[storage as usize].get_or_insert(device);
        self.current[storage as usize].push(local);
        local
    }

    /// The local from which a node reads this storage.
    fn read(&mut self, storage: u32, choice: &Choice) -> u32 {
        let device = choice.device;
        if let Some(local) = self.on_device(storage, device) {
            return local;
        }
        let resident = |resident: &Resident, home| Kind::Resident {
            resident: resident.clone(),
            home,
            packing: None,
            spilled: choice.spilled,
        };
        let source = self.current[storage as usize].first().copied();
        let storages = self.storages;
        match (&storages[storage as usize].content, source) {
            (Content::Input, _) => self.add(storage, device, Kind::Input),
            (Content::Resident(constant @ Resident::Constant(_)), _) => {
                self.add(storage, device, resident(constant, None))
            }
            (Content::Resident(state), None) => {
                let home = self.ledger.homes(state.identity()).first().cloned();
                let home_device = home.as_ref().map_or(device, |home| home.device);
                let local = self.add(storage, home_device, resident(state, home));
                self.state_homes.insert(storage, local);
                self.read(storage, choice)
            }
            (_, Some(from)) if storages[storage as usize].bytes > 0 => {
                let home = self.state_homes.get(&storage).copied();
                let to = match home.filter(|&home| self.schedule.local(home).device == device) {
                    Some(home) => {
                        self.current[storage as usize].push(home);
                        home
                    }
                    None => self.add(storage, device, Kind::Working),
                };
                self.schedule.steps.push(Step::Copy { from, to });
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
        self.current[storage as usize].retain(|&other| other == local);
        local
    }

    /// Copies back the state that a node updated away from its home.
    fn bring_state_home(&mut self) {
        let mut homes: Vec<_> = self.state_homes.iter().collect();
        homes.sort_unstable();
        for (&storage, &home) in homes {
            let current = &self.current[storage as usize];
            if !current.contains(&home) {
                self.schedule.steps.push(Step::Copy { from: current[0], to: home });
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
            Step::Copy { from, to } => [*from, *to].into_iter().for_each(touch),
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
                Kind::Input => Role::Input,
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
