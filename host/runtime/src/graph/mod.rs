//! The graph builder. Each node is validated as it is added, so a graph is always well formed.

mod array;
mod resident;

use std::collections::HashMap;
use std::sync::atomic::{AtomicU32, Ordering};

pub(crate) use array::check_fit;
pub use array::{Array, Data, Element};
use opdock_ops::{Attrs, Binary, DType, Dims, Op, OpError, Schema, TensorType, Unary};
use opdock_ops::{PoolMode, RopePairs, UpscaleMode};
pub use resident::{Constant, State};

use crate::error::invalid;
use crate::{Error, OwnOp, Result};

/// A tensor in one [`Graph`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value {
    graph: u32,
    index: u32,
}

impl Value {
    /// Its position in [`Graph::values`].
    pub fn index(self) -> usize {
        self.index as usize
    }
}

/// Where a value comes from.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Origin {
    /// It is given for each run.
    Input,
    /// A weight.
    Constant(Constant),
    /// State, as it is when the run starts.
    State(State),
    /// A result of the node with this index in [`Graph::nodes`].
    Node(usize),
}

/// One op in a graph.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GraphNode {
    /// The name that plans and errors use.
    pub name: String,
    /// The op's declaration.
    pub schema: &'static Schema,
    /// One for each input that the op declares.
    pub inputs: Vec<Option<Value>>,
    /// The attributes that are not at their defaults.
    pub attrs: Attrs,
    /// Its results.
    pub outputs: Vec<Value>,
    /// The device that it must run on.
    pub device: Option<String>,
}

impl GraphNode {
    /// The typed view. A plugin's own op has none.
    pub fn op(&self) -> Result<Op<Value>> {
        Ok(Op::parse(self.schema.name, self.inputs.iter().copied(), &self.attrs)?)
    }
}

#[derive(Clone, Debug)]
struct Entry {
    name: String,
    ty: TensorType,
    origin: Origin,
}

/// What to compute. It has a method for each op, which takes the op's inputs and required
/// attributes; [`op`](Self::op) and [`node`](Self::node) set the other attributes.
#[derive(Clone, Debug)]
pub struct Graph {
    id: u32,
    values: Vec<Entry>,
    nodes: Vec<GraphNode>,
    /// The value of each constant and state, by identity.
    residents: HashMap<usize, Value>,
    scope: String,
    /// The node from which those that have no name are numbered.
    numbered_from: usize,
    next_name: Option<String>,
    own_ops: Vec<OwnOp>,
}

impl Default for Graph {
    fn default() -> Self {
        Self::new()
    }
}

impl Graph {
    /// An empty graph, for standard ops. [`Registry::graph`](crate::Registry::graph) gives one that
    /// takes plugins' own ops too.
    pub fn new() -> Self {
        Self::with_own_ops(Vec::new())
    }

    /// An empty graph that takes these ops too.
    #[doc(hidden)]
    pub fn with_own_ops(own_ops: Vec<OwnOp>) -> Self {
        static NEXT_ID: AtomicU32 = AtomicU32::new(0);
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            values: Vec::new(),
            nodes: Vec::new(),
            residents: HashMap::new(),
            scope: String::new(),
            numbered_from: 0,
            next_name: None,
            own_ops,
        }
    }

    /// The plugins' own ops that it takes.
    pub fn own_ops(&self) -> &[OwnOp] {
        &self.own_ops
    }

    /// Adds a tensor that is given for each run. Its type is checked where it is first used.
    pub fn input(&mut self, name: &str, dtype: DType, shape: impl Into<Dims>) -> Value {
        self.push(name.to_owned(), TensorType::new(dtype, shape), Origin::Input)
    }

    /// Adds a weight. Adding the same one again gives the same value.
    pub fn constant(&mut self, name: &str, constant: impl Into<Constant>) -> Value {
        let constant = constant.into();
        self.resident(name, constant.identity(), &constant, Origin::Constant(constant.clone()))
    }

    /// Adds state. An op that updates it yields its next version, and is run even if no output
    /// depends on it. Adding the same state again gives the same value, its first version.
    pub fn state(&mut self, name: &str, state: &State) -> Value {
        self.resident(name, state.identity(), state, Origin::State(state.clone()))
    }

    /// Names the next node: `graph.named("h").mul_mat(w, x)`.
    pub fn named(&mut self, name: impl Into<String>) -> &mut Self {
        self.next_name = Some(name.into());
        self
    }

    /// Puts `scope.` before the names of the nodes that follow; `""` ends that.
    pub fn set_scope(&mut self, scope: &str) {
        self.scope = if scope.is_empty() { String::new() } else { format!("{scope}.") };
        self.numbered_from = 0;
    }

    /// As [`Self::set_scope`], for a scope that is used once, and so can number its own nodes.
    pub(crate) fn start_scope(&mut self, scope: &str) {
        self.set_scope(scope);
        self.numbered_from = self.nodes.len();
    }

    /// Adds a node with all its attributes, and returns its first result.
    pub fn op(&mut self, op: Op<Value>) -> Result<Value> {
        let inputs: Vec<_> = op.inputs().into_iter().map(Option::<&Value>::copied).collect();
        self.node(op.schema().name, &inputs, &op.attrs())
    }

    /// Adds a node by its op's name, and returns its first result. An optional input that is left
    /// out is `None`, or absent at the end.
    pub fn node(&mut self, op: &str, inputs: &[Option<Value>], attrs: &Attrs) -> Result<Value> {
        let index = self.nodes.len();
        let number = index - self.numbered_from;
        let name = self.next_name.take().unwrap_or_else(|| format!("{op}_{number}"));
        let name = format!("{}{name}", self.scope);
        let (schema, attrs, types) = self
            .validate(op, inputs, attrs)
            .map_err(|cause| Error::Node { op: op.to_owned(), name: name.clone(), cause })?;
        let outputs: Vec<_> = (types.into_iter().enumerate())
            .map(|(result, ty)| self.push(result_name(&name, result), ty, Origin::Node(index)))
            .collect();
        let first = outputs[0];
        let mut inputs = inputs.to_vec();
        inputs.resize(schema.inputs.len(), None);
        self.nodes.push(GraphNode { name, schema, inputs, attrs, outputs, device: None });
        Ok(first)
    }

    /// Another result of the node that produced `value`; the first has index 0.
    pub fn result(&self, value: Value, index: usize) -> Result<Value> {
        let node = &self.nodes[self.producer(value)?];
        let result = node.outputs.get(index).copied();
        result.ok_or_else(|| invalid!("{} {:?} has no result {index}", node.schema.name, node.name))
    }

    /// Makes the node that produced `value` run on this device. A view runs nowhere, so there a pin
    /// has no effect.
    pub fn pin(&mut self, value: Value, device: &str) -> Result<()> {
        let node = self.producer(value)?;
        self.nodes[node].device = Some(device.to_owned());
        Ok(())
    }

    /// Lets every node run anywhere again.
    #[doc(hidden)]
    pub fn unpin(&mut self) {
        self.nodes.iter_mut().for_each(|node| node.device = None);
    }

    /// Every value, in the order in which they were added.
    pub fn values(&self) -> impl ExactSizeIterator<Item = Value> + use<> {
        let graph = self.id;
        (0..self.values.len() as u32).map(move |index| Value { graph, index })
    }

    /// Every node, each after those that it depends on.
    pub fn nodes(&self) -> &[GraphNode] {
        &self.nodes
    }

    /// The value's dtype and shape.
    pub fn ty(&self, value: Value) -> Result<&TensorType> {
        Ok(&self.entry(value)?.ty)
    }

    /// The value's name. A node's second result is `name.1`.
    pub fn name(&self, value: Value) -> Result<&str> {
        Ok(&self.entry(value)?.name)
    }

    /// Where the value comes from.
    pub fn origin(&self, value: Value) -> Result<&Origin> {
        Ok(&self.entry(value)?.origin)
    }

    /// Adds a node like an earlier one, over other values of the same types. Gives its results.
    pub(crate) fn repeat_node(&mut self, index: usize, inputs: Vec<Option<Value>>) -> Vec<Value> {
        let (model, origin) = (self.nodes[index].clone(), Origin::Node(self.nodes.len()));
        let name = format!("{}.again", model.name);
        let result = |(result, value): (usize, &Value)| {
            let ty = self.values[value.index()].ty.clone();
            self.push(result_name(&name, result), ty, origin.clone())
        };
        let outputs = Vec::from_iter(model.outputs.iter().enumerate().map(result));
        self.nodes.push(GraphNode { name, inputs, outputs: outputs.clone(), ..model });
        outputs
    }

    /// The second result of the `flash_attn` that produced `value`, which gains it if it has none.
    pub(crate) fn log_sum_exp(&mut self, value: Value) -> Result<Value> {
        let index = self.producer(value)?;
        let node = &self.nodes[index];
        if node.outputs.len() == 1 {
            let with_lse = node.attrs.clone().with("lse", true);
            let (_, attrs, mut types) = self.validate(node.schema.name, &node.inputs, &with_lse)?;
            let lse = self.push(result_name(&node.name, 1), types.remove(1), Origin::Node(index));
            self.nodes[index].attrs = attrs;
            self.nodes[index].outputs.push(lse);
        }
        self.result(value, 1)
    }

    fn entry(&self, value: Value) -> Result<&Entry, OpError> {
        let entry = self.values.get(value.index()).filter(|_| value.graph == self.id);
        entry.ok_or_else(|| OpError::new("a value belongs to another graph"))
    }

    fn producer(&self, value: Value) -> Result<usize> {
        match self.entry(value)? {
            Entry { origin: Origin::Node(node), .. } => Ok(*node),
            Entry { name, .. } => Err(invalid!("{name:?} is not the result of a node")),
        }
    }

    fn push(&mut self, name: String, ty: TensorType, origin: Origin) -> Value {
        self.values.push(Entry { name, ty, origin });
        Value { graph: self.id, index: self.values.len() as u32 - 1 }
    }

    fn resident(&mut self, name: &str, identity: usize, ty: &TensorType, origin: Origin) -> Value {
        if let Some(&value) = self.residents.get(&identity) {
            return value;
        }
        let value = self.push(name.to_owned(), ty.clone(), origin);
        self.residents.insert(identity, value);
        value
    }

    /// The op, its attributes in their canonical form, and its results' types.
    fn validate(
        &self,
        op: &str,
        inputs: &[Option<Value>],
        attrs: &Attrs,
    ) -> Result<(&'static Schema, Attrs, Vec<TensorType>), OpError> {
        let checked_type = |value| {
            let Entry { name, ty, .. } = self.entry(value)?;
            ty.validate().map(|()| ty).map_err(|cause| OpError::new(format!("{name:?}: {cause}")))
        };
        let types = inputs.iter().map(|input| input.map(checked_type).transpose());
        let types = types.collect::<Result<Vec<_>, _>>()?;
        if let Some(own) = OwnOp::find(&self.own_ops, op)? {
            let types = Vec::from_iter(types.into_iter().map(Option::<&TensorType>::cloned));
            let (node, results) = own.validate(&types, attrs)?;
            return Ok((own.schema(), node.attrs, results));
        }
        let op = Op::parse(op, types, attrs)?;
        Ok((op.schema(), op.attrs(), op.infer()?))
    }
}

fn result_name(node: &str, result: usize) -> String {
    if result == 0 { node.to_owned() } else { format!("{node}.{result}") }
}

impl Graph {
    opdock_ops::builder_methods!();
}
