//! Plans a graph, and explains the plan.

use std::collections::HashMap;
use std::sync::Arc;

use opdock::{MemoryUse, Origin, PlannedCopy, PlannedNode, Precision, State, TensorType, Value};
use serde_json::{Value as Json, json};

use crate::arguments::array;
use crate::error::{Error, Result, Status, guard, invalid};
use crate::graph::{Graph, Numbered, ValueId, check_size};
use crate::handle::{Const, New, handle};
use crate::info::NewInfo;
use crate::workspace::Workspace;

pub struct Plan {
    pub inner: opdock::Plan,
    pub workspace: Workspace,
    pub ports: Arc<Ports>,
}

handle!(Plan, "opdock_plan", opdock_plan_free(plan));

/// The values that C may name to a session, by index, so that it needs no graph.
pub struct Ports {
    serial: u32,
    inputs: HashMap<usize, Port<Value>>,
    outputs: HashMap<usize, Port<Value>>,
    state: HashMap<usize, Port<State>>,
}

pub struct Port<T> {
    pub target: T,
    name: String,
    ty: TensorType,
}

impl<T> Port<T> {
    fn of(graph: &opdock::Graph, value: Value, target: T) -> Result<(usize, Self)> {
        let (name, ty) = (graph.name(value)?.to_owned(), graph.ty(value)?.clone());
        Ok((value.index(), Self { target, name, ty }))
    }

    /// The target, if it has this size.
    pub fn sized(&self, size: usize) -> Result<&T> {
        check_size(&self.name, &self.ty, size).map(|()| &self.target)
    }
}

impl Ports {
    fn of(Numbered { graph, serial, .. }: &Numbered, outputs: &[Value]) -> Result<Self> {
        let (mut inputs, mut state) = (HashMap::new(), HashMap::new());
        for value in graph.values() {
            match graph.origin(value)? {
                Origin::Input => inputs.extend([Port::of(graph, value, value)?]),
                Origin::State(kept) => state.extend([Port::of(graph, value, kept.clone())?]),
                _ => {}
            }
        }
        let outputs = outputs.iter().map(|&value| Port::of(graph, value, value));
        Ok(Self { serial: *serial, inputs, outputs: outputs.collect::<Result<_>>()?, state })
    }

    pub fn input(&self, id: ValueId) -> Result<&Port<Value>> {
        let port = self.inputs.get(&id.index_in(self.serial)?);
        port.ok_or_else(|| invalid!("a value in `inputs` is not an input of this plan's graph"))
    }

    pub fn output(&self, id: ValueId) -> Result<&Port<Value>> {
        let port = self.outputs.get(&id.index_in(self.serial)?);
        port.ok_or_else(|| invalid!("a value in `outputs` is not an output of this plan"))
    }

    pub fn state(&self, id: ValueId) -> Result<&Port<State>> {
        let port = self.state.get(&id.index_in(self.serial)?);
        port.ok_or_else(|| invalid!("`state` is not state that was added to this plan's graph"))
    }
}

pub fn describe(plan: &opdock::Plan) -> Json {
    json!({
        "text": plan.to_string(),
        "nodes": Json::from_iter(plan.nodes().iter().map(node)),
        "copies": Json::from_iter(plan.copies().iter().map(copy)),
        "memory": Json::from_iter(plan.memory().iter().map(memory)),
        "seconds": plan.seconds(),
    })
}

fn node(node: &PlannedNode) -> Json {
    let refusals = node.refusals.iter().map(|(id, why)| json!({ "device": id, "reason": why }));
    json!({
        "name": node.name,
        "op": node.op,
        "device": node.device,
        "reason": node.reason,
        "refusals": Json::from_iter(refusals),
        "seconds": node.seconds,
        "reduced_precision": node.precision == Precision::Reduced,
        "inserted": node.inserted,
        "lowered_from": node.lowered_from,
        "group": node.group,
        "fusion": node.fusion,
    })
}

fn copy(copy: &PlannedCopy) -> Json {
    let PlannedCopy { tensor, from, to, bytes, shared, seconds, .. } = copy;
    json!({
        "tensor": tensor, "from": from, "to": to,
        "bytes": bytes, "shared": shared, "seconds": seconds,
    })
}

fn memory(used: &MemoryUse) -> Json {
    let MemoryUse { device, weights, state, working, .. } = used;
    json!({
        "device": device, "total": used.total(),
        "weights": weights, "state": state, "working": working,
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn opdock_plan_new(
    workspace: Const<Workspace>,
    graph: Const<Graph>,
    outputs: *const ValueId,
    count: usize,
    out: New<Plan>,
    error: New<Error>,
) -> Status {
    let plan = || {
        let (workspace, graph) = (workspace.get("workspace")?, graph.get("graph")?);
        let numbered = graph.read()?;
        // SAFETY: C gives `count` values.
        let outputs = match unsafe { array(outputs, count, "outputs") }? {
            [] if outputs.is_null() => numbered.outputs.clone(),
            ids => ids.iter().map(|&id| numbered.value(id)).collect::<Result<_>>()?,
        };
        let ports = Arc::new(Ports::of(&numbered, &outputs)?);
        let inner = workspace.enter(|inner| Ok(inner.plan(&numbered.graph, outputs)?))?;
        Ok(Plan { inner, workspace: Workspace::clone(&workspace), ports })
    };
    guard(error, || out.make(plan))
}

#[unsafe(no_mangle)]
extern "C" fn opdock_plan_describe(plan: Const<Plan>, out: NewInfo, error: New<Error>) -> Status {
    guard(error, || out.describe(|| Ok(describe(&plan.get("plan")?.inner))))
}
