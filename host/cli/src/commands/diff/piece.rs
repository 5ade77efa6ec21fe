//! A few nodes of a graph as a graph of their own. The views that lead to them come along, so that
//! they read the same strides.

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use opdock::{Array, Data, Graph, GraphNode, Origin, State, TensorType, Value, Workspace};

use crate::graph_file::tensor_file;
use crate::result_file;

#[derive(Default)]
pub struct Piece {
    graph: Graph,
    inputs: Vec<(Value, Array)>,
    /// Each as the whole graph has it, and as this one has.
    outputs: Vec<(Value, Value)>,
    /// This graph's value for each of the whole graph's.
    values: HashMap<Value, Value>,
}

impl Piece {
    /// The `nodes` of `whole`, which read their inputs from `known`. Its outputs are those of their
    /// results that are `wanted`.
    pub fn cut(
        whole: &Graph,
        nodes: &[usize],
        known: &HashMap<Value, Array>,
        wanted: impl Fn(Value) -> bool,
    ) -> Result<Self> {
        let graph = Graph::with_own_ops(whole.own_ops().to_vec());
        let mut piece = Self { graph, ..Self::default() };
        for node in nodes.iter().map(|&index| &whole.nodes()[index]) {
            piece.add(whole, node, known)?;
            let results = node.outputs.iter().filter(|&&result| wanted(result));
            piece.outputs.extend(results.map(|result| (*result, piece.values[result])));
        }
        Ok(piece)
    }

    fn add(
        &mut self,
        whole: &Graph,
        node: &GraphNode,
        known: &HashMap<Value, Array>,
    ) -> Result<()> {
        let inputs = node
            .inputs
            .iter()
            .map(|input| input.map(|value| self.bring(whole, value, known)).transpose());
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let first = self.graph.named(&node.name).node(node.schema.name, &inputs, &node.attrs)?;
        for (index, &result) in node.outputs.iter().enumerate() {
            self.values.insert(result, self.graph.result(first, index)?);
        }
        Ok(())
    }

    fn bring(
        &mut self,
        whole: &Graph,
        value: Value,
        known: &HashMap<Value, Array>,
    ) -> Result<Value> {
        let views = Vec::from_iter(views_to(whole, value));
        let base = base_of(whole, value);
        if !self.values.contains_key(&base) {
            let name = whole.name(base)?;
            let array =
                || known.get(&base).cloned().with_context(|| format!("{name:?} has no values yet"));
            let ours = match whole.origin(base)? {
                Origin::Constant(constant) => self.graph.constant(name, constant),
                _ if is_state(whole, base) => self.graph.state(name, &State::new(array()?)),
                _ => {
                    let array = array()?;
                    let input = self.graph.input(name, array.dtype, array.shape.clone());
                    self.inputs.push((input, array));
                    input
                }
            };
            self.values.insert(base, ours);
        }
        for view in views.into_iter().rev() {
            if !self.values.contains_key(&view.outputs[0]) {
                self.add(whole, view, known)?;
            }
        }
        Ok(self.values[&value])
    }

    /// Each output, as the whole graph has it, with its values.
    pub fn run(&self, workspace: &Workspace) -> opdock::Result<Vec<(Value, Array)>> {
        let plan = workspace.plan(&self.graph, self.outputs.iter().map(|(_, ours)| *ours))?;
        let arrays =
            plan.compile()?.run_all(self.inputs.iter().map(|(input, array)| (*input, array)))?;
        Ok(self.outputs.iter().map(|(theirs, _)| *theirs).zip(arrays).collect())
    }

    /// Its nodes, without the views.
    pub fn kernels(&self) -> impl Iterator<Item = &GraphNode> {
        self.graph.nodes().iter().filter(|node| !node.schema.is_view())
    }

    /// The names and types of what its kernels read from outside, as they see it.
    pub fn operands(&self) -> impl Iterator<Item = (&str, &TensorType)> {
        self.kernels().flat_map(|node| node.inputs.iter().flatten()).filter_map(|&input| {
            let base = base_of(&self.graph, input);
            let is_own = matches!(self.graph.origin(base), Ok(Origin::Node(_)));
            self.graph.name(base).ok().zip(self.graph.ty(input).ok()).filter(|_| !is_own)
        })
    }

    /// Writes the graph file, and gives the path of the file of inputs that it wrote beside it.
    pub fn save(&self, path: &Path) -> Result<PathBuf> {
        let inputs_path = path.with_extension("safetensors");
        ensure!(inputs_path != path, "--save names the graph file, such as node.json");
        // Only an earlier save is replaced: `model.json` must not cost the user `model.safetensors`.
        ensure!(
            path.exists() || !inputs_path.exists(),
            "the node's inputs would replace {}; give --save another name",
            inputs_path.display()
        );
        let mut arrays = Vec::new();
        for value in self.graph.values() {
            let bytes = match self.graph.origin(value)? {
                Origin::Constant(constant) => Some(constant.as_bytes()),
                Origin::State(state) => state.initial().map(Data::as_bytes),
                _ => self
                    .inputs
                    .iter()
                    .find(|(input, _)| *input == value)
                    .map(|(_, array)| array.as_bytes()),
            };
            if let Some(bytes) = bytes {
                arrays.push((
                    self.graph.name(value)?,
                    Array::from_bytes(self.graph.ty(value)?.clone(), bytes.to_vec())?,
                ));
            }
        }
        let outputs = Vec::from_iter(self.outputs.iter().map(|(_, ours)| *ours));
        result_file::write(path, &opdock::file::write(&self.graph, &outputs)?)?;
        tensor_file::write(&inputs_path, &arrays)?;
        Ok(inputs_path)
    }
}

impl fmt::Display for Piece {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nodes = Vec::from_iter(
            self.kernels().map(|node| format!("{} {:?}", node.schema.name, node.name)),
        );
        match &nodes[..] {
            [node] => f.write_str(node),
            _ => write!(f, "{}, when fused", nodes.join(" + ")),
        }
    }
}

fn producer(graph: &Graph, value: Value) -> Option<&GraphNode> {
    let Ok(Origin::Node(node)) = graph.origin(value) else { return None };
    Some(&graph.nodes()[*node])
}

/// The views that lead to a value, the last first.
fn views_to(graph: &Graph, value: Value) -> impl Iterator<Item = &GraphNode> {
    let view = |value| producer(graph, value).filter(|node| node.schema.is_view());
    std::iter::successors(view(value), move |node| view(node.inputs[0]?))
}

/// What a value is a view of; or the value itself.
pub fn base_of(graph: &Graph, value: Value) -> Value {
    views_to(graph, value).last().and_then(|view| view.inputs[0]).unwrap_or(value)
}

/// Whether a value is some version of a state, or a view of one.
pub fn is_state(graph: &Graph, value: Value) -> bool {
    let earlier = |&value: &Value| {
        let node = producer(graph, value)?;
        let update = node.schema.updates.iter().find(|update| node.outputs[update.result] == value);
        node.inputs[if node.schema.is_view() { 0 } else { update?.input }]
    };
    let first = std::iter::successors(Some(value), earlier).last().unwrap_or(value);
    matches!(graph.origin(first), Ok(Origin::State(_)))
}
