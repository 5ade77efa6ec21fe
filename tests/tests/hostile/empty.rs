//! Empty tensors whose other axes are vast. A kernel that walked those would never end.

use std::collections::BTreeSet;

use opdock::{Array, DType, Graph, Policy, Registry, TensorType, Value};
use opdock_check::{Case, cases};
use opdock_tests::has_vulkan;

use crate::assert_refused;

const VAST: usize = 1 << 36;

fn registry() -> Registry {
    Registry::builder().search(false).self_test(false).build().unwrap()
}

fn evaluate(registry: &Registry, device: &str, graph: &Graph, y: Value) -> opdock::Result<Array> {
    let workspace = registry.workspace(&Policy::default().with_devices([device]))?;
    let [result] = workspace.plan(graph, [y])?.compile()?.run::<[f32], 1>([])?;
    Ok(result)
}

fn zeros(graph: &mut Graph, dtype: DType, shape: &[usize]) -> Value {
    graph.constant("x", Array::zeros(TensorType::new(dtype, shape.to_vec())).unwrap())
}

#[test]
fn a_sum_of_nothing_is_zero_whatever_its_other_axes() {
    let registry = registry();
    for device in ["cpu", "vulkan"].into_iter().filter(|&device| device == "cpu" || has_vulkan()) {
        let mut graph = Graph::new();
        let labels = zeros(&mut graph, DType::I32, &[0]);
        let logits = zeros(&mut graph, DType::F32, &[0, VAST]);
        let mut sums = vec![(graph.cross_entropy_loss(logits, labels).unwrap(), 1)];
        for shape in [[1, VAST, 0], [0, VAST, 32], [VAST, 0, 64], [0, 2, VAST]] {
            let x = zeros(&mut graph, DType::F32, &shape);
            sums.push((graph.sum(x).unwrap(), 1));
            sums.push((graph.repeat_back(x, vec![2, 32]).unwrap(), 64));
        }
        for (y, len) in sums {
            let found = evaluate(&registry, device, &graph, y).unwrap().to_vec::<f32>().unwrap();
            assert_eq!(found, vec![0.0; len], "{device}: {}", graph.name(y).unwrap());
        }
    }
}

/// The case's first node, with every extent `a` made 0 and every `b` vast, if that is valid, small, and
/// not all empty.
fn hollowed(case: &Case, [a, b]: [usize; 2]) -> Option<(Graph, Value)> {
    let (node, mut graph) = (&case.nodes[0], Graph::new());
    let change = |&extent: &usize| {
        if extent == a {
            0
        } else if extent == b {
            VAST
        } else {
            extent
        }
    };
    let mut input =
        |ty: &TensorType| graph.input("x", ty.dtype, Vec::from_iter(ty.shape.iter().map(change)));
    let inputs = Vec::from_iter(node.inputs.iter().map(|id| id.map(|id| input(&case.types[id]))));
    graph.node(node.op, &inputs, &node.attrs).ok()?;
    let len = |value| graph.ty(value).unwrap().len();
    let y = graph.nodes()[0].outputs.iter().copied().find(|&result| len(result) > 0)?;
    let is_small = graph.values().all(|value| len(value) < VAST);
    is_small.then_some((graph, y))
}

#[test]
fn no_op_hands_a_plugin_a_vast_empty_input() {
    let workspace = registry().workspace(&Policy::default().with_devices(["cpu"])).unwrap();
    let (mut planned, mut refused) = (BTreeSet::new(), BTreeSet::new());
    for case in cases::all(0, false).iter().filter(|case| case.nodes.len() == 1) {
        let node = &case.nodes[0];
        let shapes = node.inputs.iter().flatten().map(|&id| case.types[id].shape.to_vec());
        let extents = BTreeSet::from_iter(shapes.flatten());
        let pairs = extents.iter().flat_map(|&a| extents.iter().map(move |&b| [a, b]));
        for (graph, y) in pairs.filter(|[a, b]| a != b).filter_map(|pair| hollowed(case, pair)) {
            let outcome = workspace.plan(&graph, [y]);
            if outcome.is_ok() {
                planned.insert(node.op);
            } else {
                assert_refused(outcome, "the other axes of its empty input");
                refused.insert(node.op);
            }
        }
    }
    assert_eq!(Vec::from_iter(planned), ["cross_entropy_loss", "repeat_back", "sum"]);
    for op in ["flash_attn_back", "gated_delta_net", "mul_mat_id"] {
        assert!(refused.contains(op), "{refused:?}");
    }
}
