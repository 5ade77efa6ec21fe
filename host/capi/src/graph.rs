//! Builds a graph, and names its values to C by numbers that no other graph has.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{RwLock, RwLockReadGuard};

use opdock::{Array, DType, GraphNode, Origin, Registry, State, TensorType, Value};
use serde_json::{Value as Json, json};

use crate::arguments::{Out, Text, array};
use crate::error::{Error, Result, Status, guard, invalid};
use crate::handle::{Const, Mut, New, handle, unless_busy};
use crate::info::NewInfo;
use crate::options::{self, Options};

/// A dtype's code, which may be unknown.
#[repr(transparent)]
pub struct Dtype(pub u32);

/// A value: its graph's serial number in the upper half, and its index plus one in the lower.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ValueId(u64);

impl ValueId {
    const NONE: Self = Self(0);

    /// The value's index, if it is of the graph with this serial number.
    pub fn index_in(self, serial: u32) -> Result<usize> {
        match self.0 as u32 {
            _ if self == Self::NONE => Err(invalid!("a value is OPDOCK_NONE")),
            number @ 1.. if self.0 >> 32 == u64::from(serial) => Ok(number as usize - 1),
            _ => Err(self.is_foreign()),
        }
    }

    fn is_foreign(self) -> Error {
        invalid!("the value {:#x} belongs to another graph, or to none", self.0)
    }
}

pub struct Graph(RwLock<Numbered>);

handle!(Graph, "opdock_graph", opdock_graph_free(graph));

pub struct Numbered {
    pub graph: opdock::Graph,
    pub serial: u32,
    /// Those that its file names.
    pub outputs: Vec<Value>,
    /// All of the graph's, by index.
    values: Vec<Value>,
}

impl Graph {
    pub fn new(graph: opdock::Graph, outputs: Vec<Value>) -> Self {
        static NEXT_SERIAL: AtomicU32 = AtomicU32::new(1);
        let (serial, values) =
            (NEXT_SERIAL.fetch_add(1, Ordering::Relaxed), graph.values().collect());
        Self(RwLock::new(Numbered { graph, serial, outputs, values }))
    }

    pub fn read(&self) -> Result<RwLockReadGuard<'_, Numbered>> {
        unless_busy(self.0.try_read(), "graph")
    }
}

impl Numbered {
    pub fn value(&self, id: ValueId) -> Result<Value> {
        self.values.get(id.index_in(self.serial)?).copied().ok_or_else(|| id.is_foreign())
    }

    fn id(&self, value: Value) -> ValueId {
        ValueId(u64::from(self.serial) << 32 | (value.index() as u64 + 1))
    }

    fn tensor(&self, value: Value) -> Result<Json> {
        let ty = self.graph.ty(value)?;
        let role = match self.graph.origin(value)? {
            Origin::Input => "input",
            Origin::Constant(_) => "constant",
            Origin::State(_) => "state",
            _ => "result",
        };
        Ok(json!({
            "name": self.graph.name(value)?,
            "role": role,
            "dtype": ty.dtype.name(),
            "dtype_code": ty.dtype.code(),
            "shape": ty.shape[..],
            "bytes": ty.bytes(),
        }))
    }

    fn tensors<'a>(&self, values: impl IntoIterator<Item = &'a Value>) -> Result<Json> {
        values.into_iter().map(|&value| self.tensor(value)).collect()
    }

    fn node(&self, node: &GraphNode) -> Result<Json> {
        let inputs = node.inputs.iter().map(|input| self.graph.name((*input)?).ok());
        Ok(json!({
            "name": node.name,
            "op": node.schema.name,
            "device": node.device,
            "inputs": Json::from_iter(inputs),
            "results": self.tensors(&node.outputs)?,
        }))
    }
}

/// Changes the graph, and gives C the value that `change` made.
fn add(
    graph: Mut<Graph>,
    out: Out<ValueId>,
    error: New<Error>,
    change: impl FnOnce(&mut Numbered) -> Result<Value>,
) -> Status {
    let add = || {
        let graph = graph.get("graph")?;
        let numbered = &mut *unless_busy(graph.0.try_write(), "graph")?;
        let value = change(numbered)?;
        match numbered.graph.origin(value)? {
            &Origin::Node(node) => numbered.values.extend(&numbered.graph.nodes()[node].outputs),
            // A constant or state that it had already.
            _ if value.index() < numbered.values.len() => {}
            _ => numbered.values.push(value),
        }
        Ok(numbered.id(value))
    };
    guard(error, || out.store(ValueId::NONE, add))
}

/// Gives C the value that `find` finds.
fn look_up(
    graph: Const<Graph>,
    out: Out<ValueId>,
    error: New<Error>,
    find: impl FnOnce(&Numbered) -> Result<Value>,
) -> Status {
    let look_up = || {
        let graph = graph.get("graph")?;
        let numbered = graph.read()?;
        Ok(numbered.id(find(&numbered)?))
    };
    guard(error, || out.store(ValueId::NONE, look_up))
}

/// # Safety
/// `shape` is null or has `rank` extents.
unsafe fn tensor_type(
    name: &str,
    dtype: Dtype,
    shape: *const u64,
    rank: usize,
) -> Result<TensorType> {
    const MAX_RANK: usize = opdock::ops::MAX_RANK;

    let Some(dtype) = DType::from_code(dtype.0) else {
        return Err(invalid!("{name:?}: there is no dtype with the code {}", dtype.0));
    };
    if rank > MAX_RANK {
        return Err(invalid!("{name:?} has {rank} axes; the limit is {MAX_RANK}"));
    }
    // SAFETY: the caller's promise.
    let shape = unsafe { array(shape, rank, "shape") }?.iter().map(|&extent| extent as usize);
    let ty = TensorType::new(dtype, Vec::from_iter(shape));
    ty.validate().map_err(|cause| invalid!("{name:?}: {cause}"))?;
    Ok(ty)
}

/// Refuses memory that is not exactly the size of the tensor.
pub fn check_size(name: &str, ty: &TensorType, size: usize) -> Result<()> {
    if size == ty.bytes() {
        return Ok(());
    }
    Err(invalid!("{name:?} is {ty}, which is {} bytes, but the size is {size}", ty.bytes()))
}

/// # Safety
/// `data` is null or has `size` bytes.
unsafe fn copy(name: &str, ty: TensorType, data: *const c_void, size: usize) -> Result<Array> {
    check_size(name, &ty, size)?;
    // SAFETY: the caller's promise.
    let bytes = unsafe { array(data.cast(), size, "data") }?;
    let mut copy = Array::zeros(ty)?;
    copy.as_bytes_mut().copy_from_slice(bytes);
    Ok(copy)
}

#[unsafe(no_mangle)]
extern "C" fn opdock_graph_new(
    registry: Const<Registry>,
    out: New<Graph>,
    error: New<Error>,
) -> Status {
    guard(error, || out.make(|| Ok(Graph::new(registry.get("registry")?.graph(), Vec::new()))))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn opdock_graph_input(
    graph: Mut<Graph>,
    name: Text,
    dtype: Dtype,
    shape: *const u64,
    rank: usize,
    out: Out<ValueId>,
    error: New<Error>,
) -> Status {
    add(graph, out, error, |numbered| {
        let name = name.get("name")?;
        // SAFETY: C gives `rank` extents.
        let ty = unsafe { tensor_type(name, dtype, shape, rank) }?;
        Ok(numbered.graph.input(name, ty.dtype, ty.shape))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn opdock_graph_constant(
    graph: Mut<Graph>,
    name: Text,
    dtype: Dtype,
    shape: *const u64,
    rank: usize,
    data: *const c_void,
    size: usize,
    out: Out<ValueId>,
    error: New<Error>,
) -> Status {
    add(graph, out, error, |numbered| {
        let name = name.get("name")?;
        // SAFETY: C gives `rank` extents and `size` bytes.
        let values = unsafe { copy(name, tensor_type(name, dtype, shape, rank)?, data, size) }?;
        Ok(numbered.graph.constant(name, values))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn opdock_graph_state(
    graph: Mut<Graph>,
    name: Text,
    dtype: Dtype,
    shape: *const u64,
    rank: usize,
    data: *const c_void,
    size: usize,
    out: Out<ValueId>,
    error: New<Error>,
) -> Status {
    add(graph, out, error, |numbered| {
        let name = name.get("name")?;
        // SAFETY: C gives `rank` extents.
        let ty = unsafe { tensor_type(name, dtype, shape, rank) }?;
        let state = if data.is_null() && size == 0 {
            State::zeros(ty.dtype, ty.shape)?
        } else {
            // SAFETY: C gives `size` bytes.
            State::new(unsafe { copy(name, ty, data, size) }?)
        };
        Ok(numbered.graph.state(name, &state))
    })
}

#[unsafe(no_mangle)]
extern "C" fn opdock_graph_share(
    graph: Mut<Graph>,
    other: Const<Graph>,
    value: ValueId,
    out: Out<ValueId>,
    error: New<Error>,
) -> Status {
    // This comes before `graph` is locked, since the two may be one.
    let shared = crate::error::catch(|| {
        let other = other.get("other")?;
        let other = other.read()?;
        let value = other.value(value)?;
        Ok((other.graph.name(value)?.to_owned(), other.graph.origin(value)?.clone()))
    });
    add(graph, out, error, |numbered| match shared? {
        (name, Origin::Constant(constant)) => Ok(numbered.graph.constant(&name, constant)),
        (name, Origin::State(state)) => Ok(numbered.graph.state(&name, &state)),
        (name, _) => {
            Err(invalid!("{name:?} is neither a constant nor state, so it cannot be shared"))
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn opdock_graph_node(
    graph: Mut<Graph>,
    name: Text,
    op: Text,
    inputs: *const ValueId,
    count: usize,
    attrs: Const<Options>,
    out: Out<ValueId>,
    error: New<Error>,
) -> Status {
    add(graph, out, error, |numbered| {
        let (name, op, attrs) = (name.optional("name")?, op.get("op")?, options::attrs(&attrs)?);
        let input = |&id: &ValueId| (id != ValueId::NONE).then(|| numbered.value(id)).transpose();
        // SAFETY: C gives `count` values.
        let inputs = unsafe { array(inputs, count, "inputs") }?;
        let inputs = inputs.iter().map(input).collect::<Result<Vec<_>>>()?;
        if let Some(name) = name {
            numbered.graph.named(name);
        }
        Ok(numbered.graph.node(op, &inputs, &attrs)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn opdock_graph_result(
    graph: Const<Graph>,
    value: ValueId,
    index: usize,
    out: Out<ValueId>,
    error: New<Error>,
) -> Status {
    look_up(graph, out, error, |numbered| {
        Ok(numbered.graph.result(numbered.value(value)?, index)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn opdock_graph_pin(
    graph: Mut<Graph>,
    value: ValueId,
    device: Text,
    error: New<Error>,
) -> Status {
    guard(error, || {
        let graph = graph.get("graph")?;
        let mut numbered = unless_busy(graph.0.try_write(), "graph")?;
        let value = numbered.value(value)?;
        Ok(numbered.graph.pin(value, device.get("device")?)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn opdock_graph_find(
    graph: Const<Graph>,
    name: Text,
    out: Out<ValueId>,
    error: New<Error>,
) -> Status {
    look_up(graph, out, error, |Numbered { graph, .. }| {
        let name = name.get("name")?;
        let named = graph.values().filter(|&value| graph.name(value).is_ok_and(|x| x == name));
        match Vec::from_iter(named)[..] {
            [value] => Ok(value),
            [] => Err(invalid!("no tensor is named {name:?}")),
            ref several => Err(invalid!("{} tensors are named {name:?}", several.len())),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn opdock_graph_describe_value(
    graph: Const<Graph>,
    value: ValueId,
    out: NewInfo,
    error: New<Error>,
) -> Status {
    let describe = || {
        let graph = graph.get("graph")?;
        let numbered = graph.read()?;
        numbered.tensor(numbered.value(value)?)
    };
    guard(error, || out.describe(describe))
}

#[unsafe(no_mangle)]
extern "C" fn opdock_graph_describe(
    graph: Const<Graph>,
    out: NewInfo,
    error: New<Error>,
) -> Status {
    let describe = || {
        let graph = graph.get("graph")?;
        let numbered = graph.read()?;
        let is_given =
            |&&value: &&Value| !matches!(numbered.graph.origin(value), Ok(Origin::Node(_)));
        let nodes = numbered.graph.nodes().iter().map(|node| numbered.node(node));
        Ok(json!({
            "inputs": numbered.tensors(numbered.values.iter().filter(is_given))?,
            "outputs": numbered.tensors(&numbered.outputs)?,
            "nodes": nodes.collect::<Result<Json>>()?,
        }))
    };
    guard(error, || out.describe(describe))
}
