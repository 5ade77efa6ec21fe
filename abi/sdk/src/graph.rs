//! Tensors, nodes and subgraphs: owned forms of the ABI's descriptors.

use std::fmt;
use std::ops::{Deref, Range};

use opdock_ops::{Attrs, Dims, Op, TensorType};

use crate::{BufferId, Refusal};

/// Who else uses a tensor's storage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum Role {
    /// No one outside this subgraph.
    Intermediate,
    /// It is written before the subgraph runs.
    Input,
    /// It is read after the subgraph has run.
    Output,
    /// It is written once, before `compile`.
    Constant,
    /// It keeps its values from run to run.
    State,
}

/// A strided view of some storage. It derefs to its dtype and shape.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Tensor {
    /// The dtype and the shape.
    pub ty: TensorType,
    /// Bytes for one step along each axis. A step along the last axis is one block.
    pub strides: Dims,
    /// Who else uses the storage.
    pub role: Role,
    /// Equal for the tensors of a subgraph that are views or versions of the same memory.
    pub storage: u32,
    /// 0, or the code from [`PackWeights::choose`](crate::PackWeights::choose).
    pub layout: u32,
    /// [`BufferId::NONE`] outside `compile`, and for an empty or elided tensor.
    pub buffer: BufferId,
    /// Bytes into the buffer or, where there is none, into the storage. A storage starts at the
    /// device's alignment; a view may start at any value or block.
    pub offset: usize,
}

impl Deref for Tensor {
    type Target = TensorType;

    fn deref(&self) -> &TensorType {
        &self.ty
    }
}

impl Tensor {
    /// A dense intermediate that fills `storage`, with no memory yet.
    pub fn dense(ty: TensorType, storage: u32) -> Self {
        let strides = ty.dense_strides();
        let (role, buffer) = (Role::Intermediate, BufferId::NONE);
        Self { ty, strides, role, storage, layout: 0, buffer, offset: 0 }
    }

    /// Whether the values lie in row-major order with no gaps.
    pub fn is_contiguous(&self) -> bool {
        self.is_dense(&self.strides)
    }

    /// Whether the values of each row lie next to each other.
    pub fn has_contiguous_rows(&self) -> bool {
        self.row_len() <= self.dtype.block_len()
            || self.strides.last() == Some(&self.dtype.block_bytes())
    }

    /// The bytes that a plain tensor spans, from its buffer's start.
    pub fn byte_range(&self) -> Range<usize> {
        self.offset..self.offset + self.span(&self.strides)
    }

    /// Whether this is `other` itself or a reshape of it: the same values in the same order.
    pub fn is_reshape_of(&self, other: &Tensor) -> bool {
        self == other
            || (self.storage, self.offset, self.len()) == (other.storage, other.offset, other.len())
                && self.is_contiguous()
                && other.is_contiguous()
    }

    /// The strides that read this tensor as one of `shape`, to which it broadcasts as in NumPy.
    pub fn broadcast_strides(&self, shape: &[usize]) -> Dims {
        let own = self.shape.iter().zip(&self.strides);
        let own = own.map(|(&extent, &stride)| if extent == 1 { 0 } else { stride });
        std::iter::repeat_n(0, shape.len() - self.rank()).chain(own).collect()
    }
}

/// One op with its operands. It displays as `mul_mat "name"`.
///
/// Outputs are dense, and at least one holds values. An op that updates an input, such as
/// `set_rows`, has the same memory for that input and its result; no other output overlaps an
/// input.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Node {
    /// The op's name.
    pub op: String,
    /// The node's name.
    pub name: String,
    /// One for each input that the op declares; `None` where an optional one is left out.
    pub inputs: Vec<Option<Tensor>>,
    /// Its results.
    pub outputs: Vec<Tensor>,
    /// The attributes that are not at their defaults.
    pub attrs: Attrs,
}

impl Node {
    /// The typed view. It refuses a plugin's own op, and an op or an attribute that this SDK does
    /// not know.
    pub fn op(&self) -> Result<Op<&Tensor>, Refusal> {
        if self.op.contains('.') {
            return Err(Refusal::NoKernel);
        }
        Ok(Op::parse(&self.op, self.inputs.iter().map(Option::as_ref), &self.attrs)?)
    }

    /// The first result.
    pub fn output(&self) -> &Tensor {
        &self.outputs[0]
    }

    /// Every input that is present, then every output.
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.inputs.iter().flatten().chain(&self.outputs)
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.op, self.name)
    }
}

/// Memory that a group may use as it likes while it runs. It starts at the device's alignment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Scratch {
    /// [`BufferId::NONE`] where no scratch was asked for.
    pub buffer: BufferId,
    /// Bytes into the buffer.
    pub offset: usize,
    /// Its size in bytes.
    pub size: usize,
}

/// Nodes that run as one step. Without [`Prepare`](crate::Prepare), each is one node with tag 0.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Group {
    /// The nodes of the [`Fusion`](crate::Fusion), in its order.
    pub nodes: Vec<Node>,
    /// Its tag.
    pub tag: u32,
    /// The scratch that it asked for.
    pub scratch: Scratch,
}

/// Work for one device. Memory is reused along the given order, so a plugin may reorder or
/// overlap only work whose byte ranges are disjoint.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Subgraph {
    /// In the order in which they run.
    pub groups: Vec<Group>,
}

impl Subgraph {
    /// Every node, in order.
    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.groups.iter().flat_map(|group| &group.nodes)
    }
}
