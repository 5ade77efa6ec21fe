//! The input chooses ops, their inputs' types and their attributes, for `Graph::node`.

use opdock::ops::{AttrKind, SCHEMAS};
use opdock::{Attr, Attrs, DType, Graph, Registry, State, TensorType, Value};

use super::Depth;
use super::choices::Choices;
use super::exercise::exercise;

const MAX_NODES: usize = 8;
/// How often an op is tried with other inputs before the next is chosen.
const ATTEMPTS: usize = 24;

/// Seeded noise that starts with each op in turn.
pub fn seeds() -> Vec<Vec<u8>> {
    let noise = |op: usize| {
        let mut bytes = vec![0; 1024];
        fastrand::Rng::with_seed(op as u64).fill(&mut bytes);
        bytes[1] = op as u8;
        bytes
    };
    (0..SCHEMAS.len()).map(noise).collect()
}

/// Builds the graph, perhaps with gradients, plans it and, if it is small, runs it.
pub fn check(registry: &Registry, bytes: &[u8]) -> Depth {
    let choices = &mut Choices(bytes);
    let (mut graph, mut outputs) = graph(choices);
    let Some(&last) = outputs.last() else { return Depth::Refused };
    // The building may have spent every byte, so these choices read the input from its end.
    let reversed = Vec::from_iter(bytes.iter().rev().copied());
    let choices = &mut Choices(&reversed);
    if choices.once_in(4) {
        let of = Vec::from_iter(graph.nodes()[0].inputs.iter().flatten().copied().take(2));
        let loss = graph.named("loss").sum(last);
        outputs.extend(loss.and_then(|loss| graph.gradients(loss, &of)).unwrap_or_default());
    }
    exercise(registry, &graph, &outputs, choices)
}

/// The nodes that were accepted, and each one's results.
pub(super) fn graph(choices: &mut Choices) -> (Graph, Vec<Value>) {
    let (mut graph, mut results) = (Graph::new(), Vec::new());
    let nodes = 1 + choices.below(MAX_NODES);
    while graph.nodes().len() < nodes && !choices.are_spent() {
        let schema = match choices.below(SCHEMAS.len() + 24) {
            index if index < SCHEMAS.len() => &SCHEMAS[index],
            _ => choices.pick(&Vec::from_iter(SCHEMAS.iter().filter(|schema| schema.is_view()))),
        };
        for _ in 0..ATTEMPTS {
            // A refused node's inputs stay out of the graph, or few graphs would be small.
            let mut draft = Draft::new(graph.clone(), choices);
            let count = schema.inputs.len() + usize::from(draft.choices.once_in(128));
            let is_optional = |index: usize| schema.inputs.get(index).is_some_and(|x| x.optional);
            let inputs = Vec::from_iter((0..count).map(|index| draft.input(is_optional(index))));
            let attrs = schema.attrs.iter().filter_map(|attr| {
                let is_left_out = draft.choices.once_in(if attr.required { 128 } else { 2 });
                (!is_left_out).then(|| (attr.name, draft.attr(attr.kind)))
            });
            let attrs = Attrs::from_iter(attrs);
            if draft.graph.node(schema.name, &inputs, &attrs).is_ok() {
                graph = draft.graph;
                for &result in &graph.nodes().last().expect("it was added").outputs {
                    graph.ty(result).expect("it has one").validate().expect("results are valid");
                    results.push(result);
                }
                break;
            }
            if choices.are_spent() {
                break;
            }
        }
    }
    (graph, results)
}

/// One node's operands. They draw on a few extents, so that they often agree.
struct Draft<'a, 'b> {
    graph: Graph,
    choices: &'a mut Choices<'b>,
    extents: Vec<i64>,
    rank: usize,
}

impl<'a, 'b> Draft<'a, 'b> {
    fn new(graph: Graph, choices: &'a mut Choices<'b>) -> Self {
        let extents = (0..choices.pick(&[1, 1, 2, 3]))
            .map(|_| choices.integer(&[2, 1, 2, 3, 4, 0, 7, 32, 256]))
            .collect();
        let rank = choices.pick(&[2, 1, 3, 4, 2, 3, 4, 0, 5, 8, 9]);
        Self { graph, choices, extents, rank }
    }

    fn input(&mut self, is_optional: bool) -> Option<Value> {
        if self.choices.once_in(if is_optional { 2 } else { 128 }) {
            return None;
        }
        let mut earlier = Vec::from_iter(self.graph.values());
        earlier.reverse();
        if !earlier.is_empty() && self.choices.once_in(2) {
            let reach = self.choices.pick(&[1, 2, 256]).min(earlier.len());
            return Some(self.choices.pick(&earlier[..reach]));
        }
        let TensorType { dtype, shape } = self.ty();
        let name = format!("x{}", earlier.len());
        Some(match State::zeros(dtype, shape.clone()) {
            Ok(state) if self.choices.once_in(8) => self.graph.state(&name, &state),
            _ => self.graph.input(&name, dtype, shape),
        })
    }

    fn ty(&mut self) -> TensorType {
        let rank = if self.choices.once_in(2) { 1 + self.choices.below(4) } else { self.rank };
        let shape = Vec::from_iter((0..rank).map(|_| self.choices.pick(&self.extents) as usize));
        TensorType::new(self.dtype(), shape)
    }

    fn dtype(&mut self) -> DType {
        match self.choices.below(8) {
            0..5 => DType::F32,
            5 => DType::I32,
            _ => self.choices.pick(DType::ALL),
        }
    }

    fn integer(&mut self) -> i64 {
        let extent = self.choices.pick(&self.extents);
        self.choices.integer(&[1, 1, 0, 2, -1, extent, extent, extent.wrapping_mul(2)])
    }

    fn attr(&mut self, kind: AttrKind) -> Attr {
        let other =
            [AttrKind::Bool, AttrKind::Int, AttrKind::Float, AttrKind::Ints, AttrKind::Text];
        match if self.choices.once_in(128) { self.choices.pick(&other) } else { kind } {
            AttrKind::Bool => self.choices.once_in(2).into(),
            AttrKind::Int => self.integer().into(),
            AttrKind::Float => self.choices.float().into(),
            AttrKind::Pair => vec![self.integer(), self.integer()].into(),
            AttrKind::Ints if self.choices.once_in(3) => {
                let mut axes = Vec::from_iter(0..self.rank as i64);
                (1..self.rank).for_each(|axis| axes.swap(axis, self.choices.below(axis + 1)));
                axes.into()
            }
            AttrKind::Ints => {
                let len = if self.choices.once_in(2) { self.choices.below(4) } else { self.rank };
                Vec::from_iter((0..len).map(|_| self.integer())).into()
            }
            AttrKind::DType => self.dtype().into(),
            AttrKind::Choice(words) => self.choices.pick(words).into(),
            _ => self.choices.pick(&["", "f32", "max", "\u{1b}[2J"]).into(),
        }
    }
}
