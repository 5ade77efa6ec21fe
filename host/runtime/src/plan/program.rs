//! The form that the passes work on: kernels' nodes over numbered storages, with no views left.

use opdock_ops::{Attrs, TensorType};
use opdock_sdk::{Node, Role, Tensor};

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
    pub name: String,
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
    /// Whether the planner added it.
    pub inserted: bool,
}

/// A graph's node that needs no kernel: a view, or a node with empty results.
#[derive(Clone)]
pub struct Idle {
    pub source: usize,
    pub storage: u32,
}

/// An input or an output of the graph: a dense tensor.
#[derive(Clone)]
pub struct Port {
    pub value: Value,
    pub name: String,
    pub tensor: Tensor,
}

#[derive(Clone, Default)]
pub struct Program {
    pub storages: Vec<Storage>,
    /// In a valid order.
    pub tasks: Vec<Task>,
    pub idle: Vec<Idle>,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
}

impl Program {
    pub fn storage(&self, tensor: &Tensor) -> &Storage {
        &self.storages[tensor.storage as usize]
    }

    /// A dense tensor that fills a new storage.
    pub fn new_tensor(&mut self, name: &str, ty: TensorType, content: Content) -> Tensor {
        let role = match &content {
            Content::Input => Role::Input,
            Content::Resident(resident) => resident.role(),
            Content::Computed => Role::Intermediate,
        };
        let content = if ty.is_empty() { Content::Computed } else { content };
        self.storages.push(Storage { name: name.to_owned(), bytes: ty.bytes(), content });
        Tensor { role, ..Tensor::dense(ty, self.storages.len() as u32 - 1) }
    }

    /// A task, not yet in the list, that makes a dense copy of `tensor` for the node `source`.
    pub fn copy_of(&mut self, tensor: Tensor, source: usize) -> Task {
        let name = format!("{}.cont", self.storage(&tensor).name);
        let outputs = vec![self.new_tensor(&name, tensor.ty.clone(), Content::Computed)];
        let node = Node {
            op: "cont".to_owned(),
            name,
            inputs: vec![Some(tensor)],
            outputs,
            attrs: Attrs::new(),
        };
        Task { node, source, inserted: true }
    }
}
