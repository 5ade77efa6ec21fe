//! The extension that declares a plugin's own ops: `op_schema`.

use abi_stable::StableAbi;

use super::Extension;
use crate::*;

/// Declares ops that the host does not know. Its functions take no instance: they depend on their
/// arguments alone, and any thread may call them at any time.
///
/// Each is given a node with dense inputs, one for each that the op declares, and no outputs. The
/// host has checked the attributes' names and kinds.
#[repr(C)]
#[derive(StableAbi)]
#[allow(clippy::type_complexity)]
pub struct OpSchema {
    /// The ops.
    pub ops: Slice<OpInfo>,
    /// The shape rule. Sends the type of each result; or returns `INVALID_ARGUMENT`, and says what
    /// is wrong with the node.
    pub infer: Option<
        unsafe extern "C" fn(node: *const Node, out: Sink<TensorType>, call: *const Call) -> Status,
    >,
    /// Sends the same computation as steps of standard ops, against which `check` tests the op. It
    /// may be null, or return `UNSUPPORTED`.
    pub decompose: Option<
        unsafe extern "C" fn(node: *const Node, out: Sink<Step>, call: *const Call) -> Status,
    >,
}

impl Extension for OpSchema {
    const NAME: &'static str = "op_schema";
}

/// One of a plugin's own ops. It updates no input.
#[repr(C)]
#[derive(StableAbi)]
pub struct OpInfo {
    /// `vendor.name`: lower-case letters, digits, `-` and `_`, with one dot.
    pub name: Str,
    /// One line: what it computes.
    pub meaning: Str,
    /// Its inputs, in order.
    pub inputs: Slice<InputInfo>,
    /// Its attributes.
    pub attrs: Slice<AttrInfo>,
    /// Inputs and attributes for `check` and `ops` to try, each as `opdock supports` takes them,
    /// such as `f32[4,256] f32[256] --attr scale=2`. With none, they give all inputs one shape.
    pub examples: Slice<Str>,
}

/// An input of an own op.
#[repr(C)]
#[derive(StableAbi)]
pub struct InputInfo {
    /// What errors call it.
    pub name: Str,
    /// Non-zero if it may be left out.
    pub optional: u32,
}

/// An attribute of an own op.
#[repr(C)]
#[derive(StableAbi)]
pub struct AttrInfo {
    /// Its name, its kind and its default, which is never sent.
    pub value: Attr,
    /// Non-zero if it must be given, and so has no default.
    pub required: u32,
}

/// A dtype and a shape.
#[repr(C)]
#[derive(StableAbi)]
pub struct TensorType {
    /// How the values are stored.
    pub dtype: DType,
    /// Extents in NumPy's order.
    pub shape: Slice<u64>,
}

/// A standard op in a decomposition. Values are numbered from 0: the node's inputs, then each result
/// of each step. The last values are the node's results.
#[repr(C)]
#[derive(StableAbi)]
pub struct Step {
    /// The op's name.
    pub op: Str,
    /// The numbers of earlier values. `u32::MAX` leaves an optional input out.
    pub inputs: Slice<u32>,
    /// Its attributes.
    pub attrs: Slice<Attr>,
}
