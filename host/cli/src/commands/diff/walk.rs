//! Runs a graph on two devices, one kernel at a time. Both get the reference's values as each
//! kernel's inputs, so an error shows where it is made, and is not handed on.

use std::collections::{BTreeMap, HashMap};
use std::fmt;

use anyhow::Result;
use opdock::{
    Array, Device, Difference, Error, ErrorKind, Graph, Origin, Plan, Policy, Registry, Value,
    Workspace,
};

use super::piece::{Piece, base_of, is_state};
use crate::output;

/// Values of the graph, and what each came to.
type Computed = Vec<(Value, Array)>;

/// One run of a graph.
pub struct Step<'a> {
    pub graph: &'a Graph,
    pub inputs: &'a [(Value, Array)],
    pub outputs: &'a [Value],
}

/// The device in doubt, and the reference.
pub struct Sides<'a> {
    registry: &'a Registry,
    /// For each side, that device alone.
    alone: [Policy; 2],
    /// Where each side runs whole steps, and keeps their state. The reference helps the first out.
    wholes: [Workspace; 2],
    tolerance: f64,
}

/// How a step went, up to its first disagreement.
#[derive(Default)]
pub struct Walked {
    /// The nodes that agree.
    pub compared: usize,
    /// Why the device in doubt did not run each of the others.
    pub refused: Vec<String>,
    /// The tensor with the largest error among them.
    pub largest: Option<(String, f64)>,
    /// The outputs' largest error when each device runs the step whole, from its own results.
    pub whole: Option<f64>,
    pub finding: Option<Finding>,
}

pub struct Finding {
    pub piece: Piece,
    pub fault: Fault,
}

pub enum Fault {
    Differs { tensor: String, difference: Difference },
    Fails(Error),
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Differs { tensor, difference } => write!(f, "gives {tensor}: {difference}"),
            Self::Fails(error) => write!(f, "fails on {error}"),
        }
    }
}

impl<'a> Sides<'a> {
    pub fn new(
        registry: &'a Registry,
        suspect: &Device,
        reference: &Device,
        wishes: Policy,
        tolerance: f64,
    ) -> Result<Self> {
        let on = |devices: &[&Device]| {
            let ids = devices.iter().map(|device| device.id());
            wishes.clone().with_devices(ids).with_preferred(devices[0].id())
        };
        let alone = [on(&[suspect]), on(&[reference])];
        let wholes =
            [registry.workspace(&on(&[suspect, reference]))?, registry.workspace(&alone[1])?];
        Ok(Self { registry, alone, wholes, tolerance })
    }

    /// The workspace in which the device in doubt runs whole steps.
    pub fn whole(&self) -> &Workspace {
        &self.wholes[0]
    }

    pub fn walk(&self, step: &Step) -> Result<Walked> {
        let Step { graph, inputs, outputs } = *step;
        let mut unpinned = graph.clone();
        unpinned.unpin();
        let plan = |side: usize| self.wholes[side].plan(&unpinned, outputs.iter().copied());
        let plans = [plan(0)?, plan(1)?];
        let kernels = kernels(graph, &plans[0]);
        // The last kernel that reads each value; outputs and state are read after all of them.
        let mut last_read = HashMap::new();
        for (index, nodes) in kernels.iter().enumerate() {
            let read = nodes.iter().flat_map(|&node| graph.nodes()[node].inputs.iter().flatten());
            last_read.extend(read.map(|&input| (base_of(graph, input), index)));
        }
        let lasting =
            outputs.iter().copied().chain(graph.values().filter(|&value| is_state(graph, value)));
        last_read.extend(lasting.map(|value| (base_of(graph, value), usize::MAX)));

        let mut known: HashMap<_, _> = inputs.iter().cloned().collect();
        for value in graph.values() {
            let array = match graph.origin(value)? {
                // State that no node reads has no place, and needs no values.
                Origin::State(state) => self.wholes[1].read_state(state).ok(),
                _ if graph.ty(value)?.is_empty() => Some(Array::zeros(graph.ty(value)?.clone())?),
                _ => None,
            };
            known.extend(array.map(|array| (value, array)));
        }

        let (mut walked, bar) =
            (Walked::default(), output::counting_bar(kernels.len(), "comparing"));
        for (index, nodes) in bar.wrap_iter(kernels.iter().enumerate()) {
            let is_read_later =
                |value: &Value| last_read.get(value).is_some_and(|&last| last > index);
            let piece = Piece::cut(graph, nodes, &known, |value| is_read_later(&value))?;
            let (expected, fault) = self.compare(graph, &piece, &mut walked)?;
            if let Some(fault) = fault {
                let culprit =
                    if nodes.len() > 1 { self.culprit(graph, nodes, known)? } else { None };
                return Ok(Walked {
                    finding: culprit.or(Some(Finding { piece, fault })),
                    ..walked
                });
            }
            known.extend(expected);
            known.retain(|value, _| is_read_later(value));
        }

        let run = |plan: &Plan| {
            plan.compile()?.run_all(inputs.iter().map(|(input, array)| (*input, array)))
        };
        for (actual, expected) in run(&plans[0])?.iter().zip(&run(&plans[1])?) {
            let error = Difference::between(actual, expected)?.error;
            walked.whole = Some(error.max(walked.whole.unwrap_or(0.0)));
        }
        Ok(walked)
    }

    /// The first of a fused group's nodes that disagrees by itself, if any does.
    fn culprit(
        &self,
        graph: &Graph,
        nodes: &[usize],
        mut known: HashMap<Value, Array>,
    ) -> Result<Option<Finding>> {
        for &node in nodes {
            let piece = Piece::cut(graph, &[node], &known, |_| true)?;
            match self.compare(graph, &piece, &mut Walked::default())? {
                (_, Some(fault)) => return Ok(Some(Finding { piece, fault })),
                (expected, None) => known.extend(expected),
            }
        }
        Ok(None)
    }

    /// The reference's results, and what is wrong with the other's.
    fn compare(
        &self,
        graph: &Graph,
        piece: &Piece,
        walked: &mut Walked,
    ) -> Result<(Computed, Option<Fault>)> {
        // A workspace for each piece, so that its weights are let go again.
        let run = |side: usize| piece.run(&self.registry.workspace(&self.alone[side])?);
        let expected = run(1)?;
        let actual = match run(0) {
            Ok(actual) => actual,
            Err(
                error @ (Error::Unsupported { .. }
                | Error::NoRoom(_)
                | Error::Plugin { kind: ErrorKind::OutOfMemory, .. }),
            ) => {
                walked.refused.extend(piece.kernels().map(|_| error.to_string()));
                return Ok((expected, None));
            }
            Err(error) => return Ok((expected, Some(Fault::Fails(error)))),
        };
        for ((value, actual), (_, wanted)) in actual.iter().zip(&expected) {
            let (tensor, difference) =
                (graph.name(*value)?.to_owned(), Difference::between(actual, wanted)?);
            if difference.exceeds(self.tolerance) {
                return Ok((expected, Some(Fault::Differs { tensor, difference })));
            }
            if difference.error > walked.largest.as_ref().map_or(0.0, |(_, error)| *error) {
                walked.largest = Some((tensor, difference.error));
            }
        }
        walked.compared += piece.kernels().count();
        Ok((expected, None))
    }
}

/// The graph's nodes that do work, in the plan's running order, with those that it fuses together.
fn kernels(graph: &Graph, plan: &Plan) -> Vec<Vec<usize>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for parts in plan.nodes().chunk_by(|a, b| a.source == b.source) {
        let is_kernel =
            graph.nodes().get(parts[0].source).is_some_and(|node| !node.schema.is_view());
        if let Some(group) = parts.iter().filter_map(|part| part.group).max().filter(|_| is_kernel)
        {
            groups.entry(group).or_default().push(parts[0].source);
        }
    }
    groups.into_values().collect()
}
