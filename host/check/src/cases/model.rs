//! Cases with a model's own ops, shapes and dtypes, and seeded values.
//!
//! A graph is cut before each norm of the residual stream, which leaves every fusable pattern
//! whole. Like layers give like cases, and so are checked once.

use std::collections::HashMap;

use opdock::{Graph, GraphNode, Origin, Value};
use opdock_ops::{Op, TensorType};

use super::{Draft, Suite};
use crate::Case;
use crate::case::{Id, Role};
use crate::values::{Values, within};

/// Cases for each distinct part of these graphs, with and without its intermediates read back.
pub fn of_graphs(graphs: &[Graph], seed: u64) -> Vec<Case> {
    Suite::collect(seed, |suite| {
        for graph in graphs {
            let starts_part = |node: &GraphNode| {
                node.schema.name.ends_with("norm") && type_of(graph, node.outputs[0]).rank() == 2
            };
            for part in graph.nodes().chunk_by(|_, next| !starts_part(next)) {
                for share in [0.0, 1.0] {
                    suite.add("model", 1, |case| {
                        copy(case, graph, part, &mut HashMap::new());
                        case.read_intermediates(share);
                    });
                }
            }
        }
    })
}

fn type_of(graph: &Graph, value: Value) -> &TensorType {
    graph.ty(value).expect("the value is the graph's")
}

/// Adds these nodes to a case, and a leaf for each input that `ids` lacks.
pub(super) fn copy(
    case: &mut Draft,
    graph: &Graph,
    part: &[GraphNode],
    ids: &mut HashMap<Value, Id>,
) {
    for node in part {
        let op = node.op().expect("a graph's nodes are valid");
        let mut operand = |value: Value| {
            *ids.entry(value).or_insert_with(|| {
                let role = match graph.origin(value) {
                    Ok(Origin::Constant(_)) => Role::Constant,
                    Ok(Origin::State(_)) => Role::State,
                    _ => Role::Input,
                };
                let ty = type_of(graph, value);
                case.dense(role, ty.dtype, &ty.shape, values_for(graph, &op, value))
            })
        };
        let inputs: Vec<_> = node.inputs.iter().map(|input| input.map(&mut operand)).collect();
        let op =
            Op::parse(node.schema.name, inputs, &node.attrs).expect("a graph's nodes are valid");
        // A choice must be judged on the very values that the device chose among.
        if let Op::TopK { x, .. } | Op::Argsort { x, .. } | Op::Argmax { x } = op {
            case.read(x);
        }
        let first = case.op(op);
        for update in node.schema.updates {
            case.read(first + update.result);
        }
        ids.extend(node.outputs.iter().copied().zip(first..));
    }
}

/// Values that make sense for `value` as an input of `op`.
pub(super) fn values_for(graph: &Graph, op: &Op<Value>, value: Value) -> Values {
    let (ty, shape) = (type_of(graph, value), |value| &type_of(graph, value).shape);
    let last = |count: usize| Values::indices((0..ty.len()).map(|i| count - 1 - i % count));
    match *op {
        Op::GetRows { table, ids } if ids == value => last(shape(table)[shape(table).len() - 2]),
        Op::SetRows { dst: rows, ids, .. }
        | Op::MulMatId { w: rows, ids, .. }
        | Op::AddId { bias: rows, ids, .. }
            if ids == value =>
        {
            last(shape(rows)[0])
        }
        Op::FlashAttn { k, ranges, .. } if ranges == Some(value) => {
            Values::indices((0..ty.rows()).flat_map(|t| [0, shape(k)[1].saturating_sub(t)]))
        }
        Op::MulMat { w, .. } | Op::MulMatId { w, .. } | Op::GetRows { table: w, .. }
            if w == value =>
        {
            within((3.0 / ty.row_len() as f64).sqrt())
        }
        _ if ty.dtype.is_int() => Values::indices(0..ty.len()),
        // Gains and the factors of `rope`.
        _ if ty.rank() == 1 => Values::Uniform(0.5, 1.5),
        _ => within(2.0),
    }
}
