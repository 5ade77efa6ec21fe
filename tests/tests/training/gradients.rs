//! Every op's gradient against central differences of the f64 oracle. The graphs are the conformance
//! kit's small ones, with their shapes, dtypes and attributes, and with tame values.

use std::collections::{BTreeMap, BTreeSet};

use opdock::ops::SCHEMAS;
use opdock::train::{Objective, Optimiser, Trainer};
use opdock::{Array, Attr, Attrs, DType, Graph, Op, State, TensorType, Value, Workspace};
use opdock_check::{Case, Node, cases, oracle};

use crate::workspace;

const STEP: f64 = 1.0 / 4096.0;
const SAMPLES: usize = 6;

/// A graph with its leaves' values. Its loss is the sum of its last results times `weights`.
struct Problem {
    label: String,
    nodes: Vec<Node>,
    leaves: BTreeMap<usize, oracle::Array>,
    weights: BTreeMap<usize, Vec<f64>>,
}

fn widened(ty: &TensorType) -> TensorType {
    TensorType::new(if ty.dtype.is_float() { DType::F32 } else { ty.dtype }, ty.shape.clone())
}

/// A `cast` to a narrow float would round the differences away.
fn widened_attrs(attrs: &Attrs) -> Attrs {
    match attrs.get("dtype") {
        Some(dtype) if [DType::F16, DType::BF16].iter().any(|&x| Attr::from(x) == *dtype) => {
            attrs.clone().with("dtype", DType::F32)
        }
        _ => attrs.clone(),
    }
}

impl Problem {
    fn of(case: &Case, is_wide: bool) -> Self {
        let mut rng = fastrand::Rng::with_seed(case.number as u64);
        let is_positive = ["log", "sqrt"].contains(&case.group);
        let mut roles = BTreeMap::new();
        for node in &case.nodes {
            let names = opdock::ops::Schema::find(node.op).unwrap().inputs.iter().map(|x| x.name);
            roles.extend(
                node.inputs.iter().zip(names).filter_map(|(id, name)| Some(((*id)?, name))),
            );
        }
        let tame = |(id, array): (usize, oracle::Array)| {
            if !array.dtype.is_float() {
                return (id, array);
            }
            let draw = |old: f64| match (roles.get(&id).copied(), 0.3 + rng.f64()) {
                (Some("mask"), _) if old == f64::NEG_INFINITY => old,
                (Some("g"), size) => -0.2 * size,
                (Some("k"), size) => (size - 0.8) * 2.0 / (array.row_len() as f64).sqrt(),
                (Some("factors" | "beta"), size) => size,
                (_, size) if is_positive => size,
                (_, size) if case.nodes.len() == 1 && roles.len() == 1 => 8.0 * (size - 0.8),
                (_, size) => size.copysign(rng.f64() - 0.5),
            };
            let values = Vec::from_iter(array.values().into_iter().map(draw));
            let ty = if is_wide { widened(&array.ty) } else { array.ty.clone() };
            (id, oracle::Array::from_values(ty, &values))
        };
        let leaves = case.data(0).into_iter().map(tame).collect();
        let mut nodes = case.nodes.clone();
        if is_wide {
            nodes.iter_mut().for_each(|node| node.attrs = widened_attrs(&node.attrs));
        }
        let last = nodes[nodes.len() - 1].results.iter().map(|&id| (id, case.types[id].clone()));
        let weights = Self::weights(last.filter(|(_, ty)| !ty.dtype.is_int()));
        Self { label: format!("{}: {case}", case.id()), nodes, leaves, weights }
    }

    fn weights(results: impl Iterator<Item = (usize, TensorType)>) -> BTreeMap<usize, Vec<f64>> {
        let mut rng = fastrand::Rng::with_seed(7);
        results
            .map(|(id, ty)| (id, (0..ty.len()).map(|_| f64::from(rng.f32() - 0.5)).collect()))
            .collect()
    }

    fn floats(&self) -> Vec<usize> {
        self.leaves.iter().filter(|(_, x)| x.dtype.is_float()).map(|(&id, _)| id).collect()
    }

    /// The oracle's loss with one value moved, and that value as it was stored. Infinite results,
    /// such as the `lse` of a query that sees nothing, do not count.
    fn loss(&self, (leaf, index): (usize, usize), step: f64) -> Option<(f64, f64)> {
        let (mut tensors, mut moved, mut loss) = (BTreeMap::new(), 0.0, 0.0);
        for (&id, array) in &self.leaves {
            let mut array = array.clone();
            if array.dtype.is_float() {
                let mut values = array.values();
                if id == leaf {
                    moved = f64::from((values[index] + step) as f32);
                    values[index] = moved;
                }
                array = oracle::Array::from_values(widened(&array.ty), &values);
            }
            tensors.insert(id, array);
        }
        for node in &self.nodes {
            let node = Node { attrs: widened_attrs(&node.attrs), ..node.clone() };
            let types = node.bind(|id| &tensors[&id].ty).infer().unwrap();
            let answers = oracle::evaluate(&node.bind(|id| &tensors[&id]), &types).ok()?;
            for (&id, answer) in node.results.iter().zip(answers) {
                let values = answer.unrounded.unwrap_or_else(|| answer.stored.values());
                let terms = self.weights.get(&id).into_iter().flatten().zip(values);
                loss += terms.filter(|(_, y)| !y.is_infinite()).map(|(w, y)| w * y).sum::<f64>();
                tensors.insert(id, answer.stored);
            }
        }
        Some((loss, moved))
    }

    /// The derivative, unless there is a kink within a step.
    fn derivative(&self, at: (usize, usize)) -> Option<f64> {
        let [below, here, above] =
            [self.loss(at, -STEP)?, self.loss(at, 0.0)?, self.loss(at, STEP)?];
        let slope = |a: (f64, f64), b: (f64, f64)| (b.0 - a.0) / (b.1 - a.1);
        let (left, right, both) = (slope(below, here), slope(here, above), slope(below, above));
        ((left - right).abs() < 2e-3 * (1.0 + both.abs())).then_some(both)
    }

    /// The graph, its loss, and the value of each tensor. The float leaves are state.
    fn graph(&self) -> (Graph, Value, BTreeMap<usize, Value>) {
        let (mut graph, mut values) = (Graph::new(), BTreeMap::new());
        for (&id, array) in &self.leaves {
            let data = Array::from_bytes(array.ty.clone(), array.bytes.clone()).unwrap();
            let value = match array.dtype.is_float() {
                true => graph.state(&format!("t{id}"), &State::new(data)),
                false => graph.constant(&format!("t{id}"), data),
            };
            values.insert(id, value);
        }
        for node in &self.nodes {
            let inputs = Vec::from_iter(node.inputs.iter().map(|id| id.map(|id| values[&id])));
            let first = graph.node(node.op, &inputs, &node.attrs).unwrap();
            values.extend(
                (0..).zip(&node.results).map(|(n, &id)| (id, graph.result(first, n).unwrap())),
            );
        }
        let mut loss = graph.fill(vec![1], 0.0, DType::F32).unwrap();
        for (id, weights) in &self.weights {
            let y = graph.cast(values[id], DType::F32).unwrap();
            let weights = Vec::from_iter(weights.iter().map(|&weight| weight as f32));
            let weights = Array::new(graph.ty(y).unwrap().shape.clone(), &weights).unwrap();
            let weights = graph.constant("weights", weights);
            let term = graph.mul(weights, y).and_then(|terms| graph.sum(terms)).unwrap();
            loss = graph.add(loss, term).unwrap();
        }
        (graph, loss, values)
    }

    fn gradients(&self, workspace: &Workspace) -> opdock::Result<Vec<Array>> {
        let (mut graph, loss, values) = self.graph();
        let of = Vec::from_iter(self.floats().iter().map(|id| values[id]));
        let gradients = graph.gradients(loss, &of)?;
        let mut session = workspace.plan(&graph, gradients).unwrap().compile().unwrap();
        Ok(session.run_all::<Array>([]).unwrap_or_else(|error| panic!("{error}: {}", self.label)))
    }

    /// The same, by a trainer that keeps nothing of the forward pass.
    fn recomputed_gradients(&self, workspace: &Workspace) -> opdock::Result<Vec<Array>> {
        let (graph, loss, values) = self.graph();
        let trained = self.floats().iter().map(|id| values[id]).collect();
        let mut objective = Objective::new(graph, loss, trained);
        objective.recomputed = objective.graph.values().collect();
        let mut trainer = Trainer::new(workspace, objective, Optimiser::default())?;
        trainer.accumulate::<Array>([]).unwrap();
        trainer.parameters().iter().map(|x| workspace.read_state(&x.gradient)).collect()
    }

    /// Compares some values of each gradient. Gives the leaves for which one of those was not zero.
    fn compare(&self, gradients: &[Array], tolerance: f64) -> Vec<usize> {
        let (mut rng, mut shown) = (fastrand::Rng::with_seed(1), Vec::new());
        for (leaf, gradient) in self.floats().into_iter().zip(gradients) {
            assert_eq!(gradient.shape, self.leaves[&leaf].shape, "{}", self.label);
            let found = gradient.to_vec::<f32>().unwrap();
            assert!(found.iter().all(|x| x.is_finite()), "t{leaf} of {}", self.label);
            let scale = found.iter().fold(0.05, |most, x| x.abs().max(most));
            for index in rng.choose_multiple(0..found.len(), SAMPLES) {
                let Some(wanted) = self.derivative((leaf, index)) else { continue };
                let error = (f64::from(found[index]) - wanted).abs() / f64::from(scale);
                let (found, label) = (found[index], &self.label);
                assert!(error < tolerance, "t{leaf}[{index}] is {found}, not {wanted}, in {label}");
                shown.extend((wanted.abs() > 1e-3).then_some(leaf));
            }
        }
        shown
    }
}

/// Up to `count` small cases of each op, that have a float leaf and fail on no index.
fn small_cases(count: usize) -> Vec<Case> {
    let mut counts = BTreeMap::<_, usize>::new();
    let is_usable = |case: &Case| {
        let is_small = case.types.iter().all(|ty| ty.len() <= 1500 && ty.rank() <= 6);
        is_small
            && !case.group.starts_with("fused")
            && counts.get(case.group).is_none_or(|&n| n < count)
            && {
                let problem = Problem::of(case, true);
                let is_sound = problem.loss((usize::MAX, 0), 0.0).is_some_and(|x| x.0.abs() < 1e4);
                let is_usable =
                    is_sound && !problem.floats().is_empty() && !problem.weights.is_empty();
                *counts.entry(case.group).or_default() += usize::from(is_usable);
                is_usable
            }
    };
    let mut all = cases::all(0, false);
    fastrand::Rng::with_seed(0).shuffle(&mut all);
    all.into_iter().filter(is_usable).collect()
}

#[test]
fn every_gradient_agrees_with_the_oracle_or_is_refused_by_name() {
    let (mut shown, mut refused) = (BTreeSet::new(), BTreeSet::new());
    for case in small_cases(60) {
        let (problem, node) = (Problem::of(&case, true), &case.nodes[case.nodes.len() - 1]);
        let has_blocks = case.types.iter().any(|ty| ty.dtype.is_block());
        match problem.gradients(&workspace("cpu")) {
            Ok(gradients) => {
                let leaves = problem.compare(&gradients, if has_blocks { 2e-2 } else { 2e-4 });
                let inputs = node.inputs.iter().enumerate();
                let inputs = inputs.filter(|(_, id)| id.is_some_and(|id| leaves.contains(&id)));
                shown.extend(inputs.map(|(input, _)| (node.op, input)));
            }
            Err(error) => {
                assert!(error.to_string().starts_with(node.op), "{error}");
                assert!(error.to_string().contains("has no gradient"), "{error}");
                refused.insert(node.op);
            }
        }
    }
    let flat = ["sgn", "step", "floor", "ceil", "round", "trunc"];
    let indices = ["ids", "positions", "ranges", "slots", "lengths", "labels"];
    let ranks = ["argmax", "argsort", "top_k"];
    for schema in SCHEMAS.iter().filter(|op| !op.is_view() && !ranks.contains(&op.name)) {
        let is_backward = schema.family == "training" && schema.name != "cross_entropy_loss";
        if is_backward || schema.name == "silu_back" || flat.contains(&schema.name) {
            assert!(refused.contains(schema.name), "{} was not refused", schema.name);
            continue;
        }
        for (index, input) in schema.inputs.iter().enumerate() {
            let is_shown = indices.contains(&input.name) || shown.contains(&(schema.name, index));
            assert!(is_shown, "no case shows {}'s gradient of {}", schema.name, input.name);
        }
    }
}

#[test]
fn narrow_floats_give_nearly_the_same_gradients() {
    for case in small_cases(12) {
        let problem = Problem::of(&case, false);
        if let Ok(gradients) = problem.gradients(&workspace("cpu")) {
            problem.compare(&gradients, 0.1);
        }
    }
}

#[test]
fn recomputing_changes_no_gradient() {
    for case in small_cases(8) {
        let problem = Problem::of(&case, true);
        if let Ok(kept) = problem.gradients(&workspace("cpu")) {
            let values =
                |all: Vec<Array>| Vec::from_iter(all.iter().map(|x| x.to_vec::<f32>().unwrap()));
            let again = problem.recomputed_gradients(&workspace("cpu")).unwrap();
            assert_eq!(values(kept), values(again), "{}", problem.label);
        }
    }
}

#[test]
fn vulkan_alone_runs_every_rule() {
    if !opdock_tests::has_vulkan() {
        return;
    }
    for case in small_cases(1) {
        let problem = Problem::of(&case, true);
        if let Ok(gradients) = problem.gradients(&workspace("vulkan")) {
            problem.compare(&gradients, 2e-2);
        }
    }
}

/// Checks the gradient of each input of one op. They have these shapes and ranges of values.
fn check_op(op: Op<usize>, inputs: &[(&[usize], f64, f64)]) {
    let mut rng = fastrand::Rng::with_seed(3);
    let leaf = |&(shape, low, high): &(&[usize], f64, f64)| {
        let ty = TensorType::new(DType::F32, shape);
        let values = Vec::from_iter((0..ty.len()).map(|_| low + (high - low) * rng.f64()));
        oracle::Array::from_values(ty, &values)
    };
    let leaves: BTreeMap<_, _> = (0..).zip(inputs.iter().map(leaf)).collect();
    let ids = op.inputs().into_iter().map(Option::<&usize>::copied).collect();
    let mut node = Node { op: op.schema().name, inputs: ids, attrs: op.attrs(), results: vec![] };
    let types = node.bind(|id| &leaves[&id].ty).infer().unwrap();
    node.results.extend((inputs.len()..).take(types.len()));
    let weights = Problem::weights((inputs.len()..).zip(types));
    let problem = Problem { label: format!("{op:?}"), nodes: vec![node], leaves, weights };
    let shown = problem.compare(&problem.gradients(&workspace("cpu")).unwrap(), 2e-4);
    assert_eq!(BTreeSet::from_iter(shown).len(), inputs.len(), "{op:?}");
}

#[test]
fn views_put_gradients_back_in_their_places() {
    for op in [
        Op::Reshape { x: 0, shape: vec![-1, 3] },
        Op::Permute { x: 0, axes: vec![1, -1, 0] },
        Op::Slice { x: 0, axis: -1, start: 1, stop: -1 },
        Op::Slice { x: 0, axis: 1, start: -2, stop: 99 },
    ] {
        check_op(op, &[(&[2, 3, 6], -1.0, 1.0)]);
    }
}

#[test]
fn a_delta_net_carries_gradients_across_chunks() {
    let (slots, lengths) = (None, None);
    check_op(
        Op::GatedDeltaNet { q: 0, k: 1, v: 2, g: 3, beta: 4, state: 5, slots, lengths },
        &[
            (&[150, 2, 4], -1.0, 1.0),
            (&[150, 2, 4], -0.6, 0.6),
            (&[150, 2, 3], -1.0, 1.0),
            (&[150, 2], -0.02, 0.0),
            (&[150, 2], 0.0, 0.3),
            (&[2, 4, 3], -1.0, 1.0),
        ],
    );
}
