//! A placed program as steps: splits that each run on one device, and copies between them.

use std::sync::Arc;

use opdock_sdk::{Fusion, Node};

use super::program::Port;
use crate::Constant;
use crate::workspace::{Form, Home, Resident};

/// What a [`Local`] holds.
#[derive(Clone)]
pub enum Kind {
    /// Written by the host before each run.
    Input,
    /// A constant, or state at its home.
    Resident { resident: Resident, home: Option<Arc<Home>> },
    /// A constant that is brought anew for each run.
    Streamed(Constant),
    /// Written by a node or a copy during each run.
    Working,
}

/// A storage on one device. From the split pass on, a tensor's `storage` indexes these.
#[derive(Clone)]
pub struct Local {
    pub name: Arc<str>,
    /// The position in the workspace.
    pub device: usize,
    /// 0 for one that is empty or elided.
    pub bytes: usize,
    /// Bytes after it that kernels may touch.
    pub padding: usize,
    pub kind: Kind,
    pub form: Form,
    /// Set, to the same number, on the locals that are one piece of the host's memory.
    pub shared: Option<u32>,
    /// Whether the host reads it after the run.
    pub is_output: bool,
}

/// Consecutive nodes on one device.
pub struct Split {
    pub device: usize,
    pub nodes: Vec<Node>,
    /// The indices of the nodes' tasks.
    pub tasks: std::ops::Range<usize>,
    /// From the prepare pass on: the groups in running order, each with its scratch.
    pub groups: Vec<(Fusion, Option<u32>)>,
}

pub enum Step {
    /// `reader` is the index of the task that needs it, if one does.
    Copy {
        from: u32,
        to: u32,
        reader: Option<usize>,
    },
    /// Brings a constant from the host.
    Stream {
        to: u32,
        reader: usize,
    },
    Run(Split),
}

#[derive(Default)]
pub struct Schedule {
    pub locals: Vec<Local>,
    pub steps: Vec<Step>,
    /// Each input, with its local on each device that reads it.
    pub inputs: Vec<(Port, Vec<u32>)>,
    pub outputs: Vec<Port>,
    /// For each of the program's storages, the device that has it first.
    pub first_device: Vec<Option<usize>>,
}

impl Schedule {
    pub fn local(&self, id: u32) -> &Local {
        &self.locals[id as usize]
    }

    pub fn add_local(&mut self, name: Arc<str>, device: usize, bytes: usize, kind: Kind) -> u32 {
        self.locals.push(Local {
            name,
            device,
            bytes,
            padding: 0,
            kind,
            form: Form::Plain,
            shared: None,
            is_output: false,
        });
        self.locals.len() as u32 - 1
    }

    pub fn splits(&self) -> impl Iterator<Item = &Split> {
        self.steps.iter().filter_map(|step| match step {
            Step::Run(split) => Some(split),
            _ => None,
        })
    }
}

/// The splits among `steps`, to change.
pub fn splits_mut(steps: &mut [Step]) -> impl Iterator<Item = &mut Split> {
    steps.iter_mut().filter_map(|step| match step {
        Step::Run(split) => Some(split),
        _ => None,
    })
}
