//! The first pass: drops dead nodes, turns views into strides, and puts updates in place.

use opdock_ops::TensorType;
use opdock_sdk::{Node, Tensor};

use super::lower::conversion;
use super::program::{Content, Idle, Port, Program, Storages, Task};
use super::{empty, views};
use crate::error::invalid;
use crate::workspace::Resident;
use crate::{Graph, GraphNode, Origin, Result, Value};

pub fn flatten(graph: &Graph, outputs: &[Value]) -> Result<Program> {
    let mut pass = Flatten::new(graph, outputs)?;
    for value in graph.values() {
        if matches!(graph.origin(value)?, Origin::Input) && graph.ty(value)?.validate().is_ok() {
            let tensor = pass.define(value, Content::Input)?;
            pass.program.inputs.push(Port { value, name: graph.name(value)?.to_owned(), tensor });
        }
    }
    pass.program.own_ops = graph.own_ops().to_vec();
    pass.program.tasks.reserve(graph.nodes().len());
    pass.nodes()?;
    outputs.iter().try_for_each(|&value| pass.output(value))?;
    Ok(pass.program)
}

/// Flattens a graph that stands for `node`: its inputs are the node's, and its `results` end up in
/// the node's outputs.
pub fn splice(
    graph: &Graph,
    node: &Node,
    results: &[Value],
    storages: &mut Storages,
) -> Result<Vec<Node>> {
    let first_new = storages.all.len() as u32;
    let mut pass = Flatten::new(graph, results)?;
    std::mem::swap(storages, &mut pass.program.storages);
    for (slot, input) in pass.tensors.iter_mut().zip(node.inputs.iter().flatten()) {
        *slot = Some(input.clone());
    }
    let flattened = pass.nodes();
    std::mem::swap(storages, &mut pass.program.storages);
    flattened?;
    let mut nodes: Vec<_> = pass.program.tasks.into_iter().map(|task| task.node).collect();
    for (result, output) in
        results.iter().zip(&node.outputs).filter(|(_, output)| !output.is_empty())
    {
        let tensor = pass.tensors[result.index()].clone().expect("results are live");
        let storage = storages.of(&tensor);
        let is_own = tensor.storage >= first_new && storage.resident().is_none();
        if is_own && tensor.is_contiguous() && storage.bytes == output.bytes() {
            let tensors = nodes
                .iter_mut()
                .flat_map(|node| node.inputs.iter_mut().flatten().chain(&mut node.outputs));
            tensors
                .filter(|other| other.storage == tensor.storage)
                .for_each(|other| other.storage = output.storage);
        } else {
            nodes.push(conversion(node.name.clone(), tensor, output.clone()));
        }
    }
    Ok(nodes)
}

/// For each value that is state or a view of it, the value that began that version of the state.
fn state_versions(graph: &Graph) -> Result<Vec<Option<Value>>> {
    let is_state = |value| Ok(matches!(graph.origin(value)?, Origin::State(_)).then_some(value));
    let mut versions = graph.values().map(is_state).collect::<Result<Vec<_>>>()?;
    for node in graph.nodes() {
        if node.schema.is_view() {
            versions[node.outputs[0].index()] = version_of(&versions, node, 0);
        }
        for update in node.schema.updates {
            let result = node.outputs[update.result];
            versions[result.index()] = version_of(&versions, node, update.input).map(|_| result);
        }
    }
    Ok(versions)
}

fn version_of(versions: &[Option<Value>], node: &GraphNode, input: usize) -> Option<Value> {
    versions[node.inputs[input]?.index()]
}

/// Which nodes run; and for each version of state, the last of them that reads it.
fn liveness(
    graph: &Graph,
    outputs: &[Value],
    versions: &[Option<Value>],
) -> (Vec<bool>, Vec<usize>) {
    let mut needed = vec![false; versions.len()];
    let mut last_read = vec![0; versions.len()];
    let mut need = |needed: &mut [bool], value: Value, reader: usize| {
        needed[value.index()] = true;
        if let Some(version) = versions[value.index()] {
            last_read[version.index()] = last_read[version.index()].max(reader);
        }
    };
    outputs.iter().for_each(|&output| need(&mut needed, output, usize::MAX));
    let mut live = vec![false; graph.nodes().len()];
    for (index, node) in graph.nodes().iter().enumerate().rev() {
        live[index] = node.outputs.iter().any(|output| needed[output.index()])
            || node
                .schema
                .updates
                .iter()
                .any(|update| version_of(versions, node, update.input).is_some());
        if live[index] {
            node.inputs.iter().flatten().for_each(|&input| need(&mut needed, input, index));
        }
    }
    (live, last_read)
}

struct Flatten<'a> {
    graph: &'a Graph,
    program: Program,
    tensors: Vec<Option<Tensor>>,
    versions: Vec<Option<Value>>,
    live: Vec<bool>,
    last_read: Vec<usize>,
    /// For each version of state that has been updated, the storage that still holds it: a
    /// snapshot if anything reads it later.
    superseded: Vec<Option<Tensor>>,
}

impl<'a> Flatten<'a> {
    fn new(graph: &'a Graph, outputs: &[Value]) -> Result<Self> {
        outputs
            .iter()
            .try_for_each(|&output| Ok::<_, crate::Error>(graph.ty(output)?.validate()?))?;
        let versions = state_versions(graph)?;
        let (live, last_read) = liveness(graph, outputs, &versions);
        let (tensors, superseded) = (vec![None; versions.len()], vec![None; versions.len()]);
        Ok(Self {
            graph,
            program: Program::default(),
            tensors,
            versions,
            live,
            last_read,
            superseded,
        })
    }

    /// Everything but the inputs and the outputs.
    fn nodes(&mut self) -> Result<()> {
        let graph = self.graph;
        for value in graph.values() {
            let resident = match graph.origin(value)? {
                Origin::Constant(constant) => Resident::Constant(constant.clone()),
                Origin::State(state) => Resident::State(state.clone()),
                _ => continue,
            };
            self.define(value, Content::Resident(resident))?;
        }
        for (index, node) in graph.nodes().iter().enumerate() {
            match (self.live[index], node.schema.is_view()) {
                (true, true) => self.view(index, node)?,
                (true, false) => self.kernel(index, node)?,
                (false, _) => {}
            }
        }
        Ok(())
    }

    fn skip(&mut self, source: usize, node: &GraphNode, storage: u32) {
        let (name, op, is_view) = (node.name.clone(), node.schema.name, node.schema.is_view());
        self.program.idle.push(Idle { source, name, op, is_view, storage });
    }

    fn define(&mut self, value: Value, content: Content) -> Result<Tensor> {
        let tensor = self.program.storages.new_tensor(
            self.graph.name(value)?,
            self.graph.ty(value)?.clone(),
            content,
        );
        Ok(self.tensors[value.index()].insert(tensor).clone())
    }

    fn tensor(&self, value: Value) -> Tensor {
        let tensor = self.tensors[value.index()].clone().expect("values come before their readers");
        let kept = self.versions[value.index()]
            .and_then(|version| self.superseded[version.index()].as_ref());
        match kept {
            Some(kept) if self.program.storages.of(&tensor).is_state() => {
                Tensor { storage: kept.storage, role: kept.role, ..tensor }
            }
            _ => tensor,
        }
    }

    fn copy(&mut self, tensor: Tensor, source: usize) -> Tensor {
        let name = format!("{}.cont", self.program.storages.of(&tensor).name);
        let copy = self.program.storages.new_tensor(&name, tensor.ty.clone(), Content::Computed);
        let node = conversion(name, tensor, copy.clone());
        self.program.tasks.push(Task {
            node,
            source,
            pin: None,
            inserted: true,
            lowered_from: None,
        });
        copy
    }

    fn view(&mut self, index: usize, node: &GraphNode) -> Result<()> {
        let (op, result) = (node.op()?, node.outputs[0]);
        let ty = self.graph.ty(result)?;
        let view = if ty.is_empty() {
            self.define(result, Content::Computed)?
        } else {
            let x = self.tensor(node.inputs[0].expect("a view has an input"));
            match views::apply(&op, &x, ty)? {
                Some(view) => view,
                None => Tensor::dense(ty.clone(), self.copy(x, index).storage),
            }
        };
        self.skip(index, node, view.storage);
        self.tensors[result.index()] = Some(view);
        Ok(())
    }

    fn kernel(&mut self, index: usize, node: &GraphNode) -> Result<()> {
        let mut targets = Vec::new();
        for update in node.schema.updates {
            targets.push((update, self.update_target(index, node, update.input)?));
        }
        let mut inputs: Vec<_> =
            node.inputs.iter().map(|input| input.map(|value| self.tensor(value))).collect();
        for (update, target) in targets {
            inputs[update.input] = Some(target.clone());
            self.tensors[node.outputs[update.result].index()] = Some(target);
        }
        let mut outputs = Vec::with_capacity(node.outputs.len());
        for &result in &node.outputs {
            let updated = self.tensors[result.index()].clone();
            outputs.push(updated.map_or_else(|| self.define(result, Content::Computed), Ok)?);
        }
        if outputs.iter().all(|output| output.is_empty()) {
            self.skip(index, node, outputs[0].storage);
        } else {
            let (op, name, attrs) =
                (node.schema.name.to_owned(), node.name.clone(), node.attrs.clone());
            let (pin, mut node) = (node.device.clone(), Node { op, name, inputs, outputs, attrs });
            empty::bound(&mut node)?;
            self.program.tasks.push(Task {
                node,
                source: index,
                pin,
                inserted: false,
                lowered_from: None,
            });
        }
        Ok(())
    }

    /// The memory that an op updates: the state itself, or a copy of anything else.
    fn update_target(&mut self, index: usize, node: &GraphNode, input: usize) -> Result<Tensor> {
        let value = node.inputs[input].expect("an updated input is required");
        let target = self.tensor(value);
        if target.is_empty() {
            return Ok(target);
        }
        let Some(version) = self.versions[value.index()] else {
            return Ok(self.copy(target, index));
        };
        let refuse = |why: &str| {
            let state = self.graph.name(version)?;
            Err(invalid!(
                "{} {:?}: it updates the state {state:?}, {why}",
                node.schema.name,
                node.name
            ))
        };
        if self.superseded[version.index()].is_some() {
            return refuse("which another node has updated; use that node's result");
        }
        if !(self.program.storages.of(&target).is_state() && target.is_contiguous()) {
            return refuse("through a view that is not dense");
        }
        let reads = (0..node.inputs.len())
            .filter(|&input| version_of(&self.versions, node, input) == Some(version));
        let kept = if self.last_read[version.index()] > index || reads.count() > 1 {
            let values = self.program.storages.of(&target).bytes / target.dtype.block_bytes()
                * target.dtype.block_len();
            let whole = Tensor::dense(TensorType::new(target.dtype, [values]), target.storage);
            self.copy(Tensor { role: target.role, ..whole }, index)
        } else {
            target.clone()
        };
        self.superseded[version.index()] = Some(kept);
        Ok(target)
    }

    /// An output is dense, and in memory that a node has written.
    fn output(&mut self, value: Value) -> Result<()> {
        let mut tensor = self.tensor(value);
        let written = match self.program.storages.of(&tensor).content {
            Content::Computed => true,
            _ => self.versions[value.index()]
                .is_some_and(|version| matches!(self.graph.origin(version), Ok(Origin::Node(_)))),
        };
        if !(written && tensor.is_contiguous()) {
            tensor = self.copy(tensor, self.graph.nodes().len());
        }
        self.program.outputs.push(Port { value, name: self.graph.name(value)?.to_owned(), tensor });
        Ok(())
    }
}
