//! Tensors, nodes and subgraphs, as a plugin receives them.

use abi_stable::StableAbi;

use crate::{Buffer, Slice, Str, codes};

codes! {
    /// A GGUF type id. Codes from `0x8000_0000` up are opdock's own.
    DType {
        /// An optional input that was left out; the tensor's other fields mean nothing.
        ABSENT = 0x8000_0000,
    }
}

codes! {
    /// Who else uses a tensor's storage.
    Role {
        /// No one outside this subgraph.
        INTERMEDIATE = 0,
        /// It is written before the subgraph runs.
        INPUT = 1,
        /// It is read after the subgraph has run.
        OUTPUT = 2,
        /// It is written once, before `compile`.
        CONSTANT = 3,
        /// It keeps its values from run to run.
        STATE = 4,
    }
}

/// A strided view of some storage.
#[repr(C)]
#[derive(StableAbi)]
pub struct Tensor {
    /// How the values are stored.
    pub dtype: DType,
    /// Who else uses the storage.
    pub role: Role,
    /// Equal for the tensors of a subgraph that are views or versions of the same memory.
    pub storage: u32,
    /// 0, or the code that the plugin gave this constant in `pack_weights`.
    pub layout: u32,
    /// Extents in NumPy's order: a row is the last axis.
    pub shape: Slice<u64>,
    /// Bytes for one step along each axis. A step along the last axis is one block.
    pub strides: Slice<u64>,
    /// None outside `compile`.
    pub buffer: Buffer,
    /// Bytes into the buffer or, where there is none, into the storage.
    pub offset: u64,
}

codes! {
    /// Which field of an [`Attr`] holds its value.
    AttrKind {
        /// `integer`, as 0 or 1.
        BOOL = 0,
        /// `integer`.
        INT = 1,
        /// `real`.
        FLOAT = 2,
        /// `text`.
        TEXT = 3,
        /// `integers`.
        INTS = 4,
    }
}

/// A named, typed attribute. One at its default is not sent; a plugin refuses one that it does
/// not know.
#[repr(C)]
#[derive(StableAbi)]
pub struct Attr {
    /// Its name.
    pub name: Str,
    /// Which field holds the value.
    pub kind: AttrKind,
    /// A flag or an integer.
    pub integer: i64,
    /// A real number.
    pub real: f64,
    /// A dtype's name, or a choice.
    pub text: Str,
    /// A shape, axes or a pair.
    pub integers: Slice<i64>,
}

/// One op with its operands.
///
/// Outputs are dense, and at least one holds values. An op that updates an input has the same
/// memory for that input and its result; no other output overlaps an input.
#[repr(C)]
#[derive(StableAbi)]
pub struct Node {
    /// The op's name.
    pub op: Str,
    /// The node's name, for messages.
    pub name: Str,
    /// One for each input that the op declares.
    pub inputs: Slice<Tensor>,
    /// Its results.
    pub outputs: Slice<Tensor>,
    /// Its attributes.
    pub attrs: Slice<Attr>,
}

codes! {
    /// How exactly a device computes a node that it supports.
    Precision {
        /// As the op's definition demands.
        FULL = 0,
        /// More loosely, as hardware with only 16-bit arithmetic must.
        REDUCED = 1,
    }
}

/// Consecutive nodes that the plugin asked, in `prepare`, to run as one.
#[repr(C)]
#[derive(StableAbi)]
pub struct Group {
    /// How many nodes.
    pub nodes: u32,
    /// The plugin's own code for the group.
    pub tag: u32,
    /// Holds the scratch, with undefined contents; none where no scratch was asked for.
    pub scratch_buffer: Buffer,
    /// Where the scratch starts.
    pub scratch_offset: u64,
    /// Its size in bytes.
    pub scratch_size: u64,
}

/// Work for one device. Memory is reused along the given order, so a plugin may reorder or
/// overlap only work whose byte ranges are disjoint.
#[repr(C)]
#[derive(StableAbi)]
pub struct Subgraph {
    /// In the order in which they run.
    pub nodes: Slice<Node>,
    /// Partitions the nodes. Without `prepare`, each node is a group with tag 0.
    pub groups: Slice<Group>,
}

codes! {
    /// How a profiled run treats groups that could overlap.
    ProfileMode {
        /// Each group runs alone, so that its time is its own.
        SERIAL = 0,
        /// Groups overlap as they do in an ordinary run.
        OVERLAPPED = 1,
    }
}
