//! The form that the passes work on: kernels' nodes over numbered storages, with no views left.

use std::sync::Arc;

use opdock_ops::TensorType;
use opdock_sdk::{Node, Role, Tensor};
use rustc_hash::FxHashMap;

use crate::Value;
use crate::workspace::Resident;

/// What fills a storage.
#[derive(Clone)]
pub enum Content {
    Input,
    Resident(Resident),
    Computed,
}

/// One block of memory, which tensors view. It belongs to no device yet.
#[derive(Clone)]
pub struct Storage {
    pub name: Arc<str>,
    pub bytes: usize,
    pub content: Content,
}

impl Storage {
    pub fn resident(&self) -> Option<&Resident> {
        match &self.content {
            Content::Resident(resident) => Some(resident),
            _ => None,
        }
    }

    pub fn is_state(&self) -> bool {
        matches!(self.resident(), Some(Resident::State(_)))
    }
}

/// A node, and what the planner knows of its source.
#[derive(Clone)]
pub struct Task {
    pub node: Node,
    /// The index of the graph's node that it is, or serves.
    pub source: usize,
    /// The id of the device that it must run on.
    pub pin: Option<String>,
    /// Whether the planner added it.
    pub inserted: bool,
    /// The op that it is a part of, if that was lowered.
    pub lowered_from: Option<String>,
}

/// A graph's node that needs no kernel: a view, or a node with empty results.
#[derive(Clone)]
pub struct Idle {
    pub source: usize,
    pub name: String,
    pub op: &'static str,
    pub is_view: bool,
    pub storage: u32,
}

/// An input or an output of the graph: a dense tensor.
#[derive(Clone)]
pub struct Port {
    pub value: Value,
    pub name: String,
    pub tensor: Tensor,
}

/// The storages of a program.
#[derive(Clone, Default)]
pub struct Storages {
    pub all: Vec<Storage>,
    /// The storage of each constant and state, by identity.
    residents: FxHashMap<usize, u32>,
}

impl Storages {
    pub fn of(&self, tensor: &Tensor) -> &Storage {
        &self.all[tensor.storage as usize]
    }

    /// A dense tensor that fills a new storage, or the one that this resident has already.
    pub fn new_tensor(&mut self, name: &str, ty: TensorType, content: Content) -> Tensor {
        let next = self.all.len() as u32;
        let (role, storage) = match &content {
            Content::Input => (Role::Input, next),
            Content::Resident(resident) => {
                (resident.role(), *self.residents.entry(resident.identity()).or_insert(next))
            }
            Content::Computed => (Role::Intermediate, next),
        };
        if storage == next {
            let content = if ty.is_empty() { Content::Computed } else { content };
            self.all.push(Storage { name: name.into(), bytes: ty.bytes(), content });
        }
        Tensor { role, ..Tensor::dense(ty, storage) }
    }
}

#[derive(Default)]
pub struct Program {
    pub storages: Storages,
    /// In a valid order.
    pub tasks: Vec<Task>,
    pub idle: Vec<Idle>,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    pub own_ops: Vec<crate::OwnOp>,
}
