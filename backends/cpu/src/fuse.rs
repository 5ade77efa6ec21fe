//! Finds the groups of nodes that run as one product, and reads such a group back.
//!
//! ```text
//! [rms_norm → mul] ─┬→ mul_mat [→ add]            A group is up to eight products of one
//!                   ├→ mul_mat ─┬→ swiglu [→ add]  input, or of `mul_mat_id` with the same ids.
//!                   └→ mul_mat ─┘                 Only its last results are ever written.
//! ```
//!
//! What is left may join the groups of [`heads`].

mod heads;

use opdock_sdk::{Binary, DType, Fusion, Matcher, Node, Op, Refusal, Tensor};

use crate::kernels::mul_mat::{Matrix, Output, Products};
use crate::program::Program;

const MAX_PRODUCTS: usize = 8;
/// A group's results are all live at once, where apart they might have taken turns in memory. So
/// those beside the largest may be only this many times the input, or else [`SMALL_BYTES`].
const MAX_GROWTH: usize = 8;
const SMALL_BYTES: usize = 1 << 20;

/// Every node's group, in running order.
pub fn groups(nodes: &[Node]) -> Vec<Fusion> {
    let mut matcher = Matcher::new(nodes);
    for start in 0..nodes.len() {
        if matcher.is_fused(start) || product(&nodes[start]).is_none() {
            continue;
        }
        let mut siblings = matcher.siblings(start, 1);
        siblings.retain(|&other| other >= start && is_alike(&nodes[start], &nodes[other]));
        siblings.truncate(MAX_PRODUCTS);
        let (all, pair) = (&siblings[..], &siblings[..siblings.len().min(2)]);
        // The largest group that is valid, of these.
        let attempts = [(all, true), (all, false), (pair, true), (&[start][..], true)];
        for (products, with_ends) in attempts {
            let mut group = grow(&matcher, products, with_ends);
            group.sort_unstable();
            group.dedup();
            let members: Vec<_> = group.iter().map(|&node| &nodes[node]).collect();
            let Some(read) = read(&members).filter(|read| group.len() > 1 && is_modest(read))
            else {
                continue;
            };
            let written =
                |tensor: &&Tensor| read.outputs.iter().any(|output| output.out == *tensor);
            let unwritten: Vec<_> = members
                .iter()
                .map(|node| node.output())
                .filter(|tensor| !written(tensor))
                .collect();
            let elided = unwritten.iter().map(|tensor| tensor.storage).collect();
            let label = members.iter().map(|node| node.op.as_str()).collect::<Vec<_>>().join("+");
            if unwritten.iter().all(|tensor| matcher.is_internal(tensor, &group))
                && matcher.fuse(Fusion::new(group, 0).with_label(label).with_elided(elided))
            {
                break;
            }
        }
    }
    (0..nodes.len()).for_each(|start| heads::fuse(&mut matcher, start));
    matcher.finish()
}

/// Adds the steps of a group from [`groups`], or of one node.
pub fn select(group: &[&Node], program: &mut Program) -> Result<(), Refusal> {
    match group {
        [node] => crate::select::select(node, program),
        _ => match read(group) {
            Some(products) => products.select(program),
            None => heads::select(group, program),
        },
    }
}

/// The products, the norm that only they read, and perhaps the nodes that alone read them.
fn grow(matcher: &Matcher, products: &[usize], with_ends: bool) -> Vec<usize> {
    let (nodes, mut group) = (matcher.nodes(), products.to_vec());
    let free = |node: Option<usize>| node.filter(|&node| !matcher.is_fused(node));
    if let Some(mul) = free(matcher.producer(products[0], 1))
        && let Some(norm) = (0..2)
            .filter_map(|input| free(matcher.producer(mul, input)))
            .find(|&norm| gained_norm(&nodes[norm], &nodes[mul]).is_some())
        && matcher.sole_reader(norm) == Some(mul)
        && nodes[products[0]].inputs[1]
            .as_ref()
            .is_some_and(|x| has_same_rows(x, nodes[mul].output()))
        && matcher.is_internal(nodes[mul].output(), &[products, &[mul]].concat())
    {
        group.extend([norm, mul]);
    }
    for &product in products.iter().filter(|_| with_ends) {
        let has_both = |&gated: &usize| {
            (0..2).all(|input| {
                matcher.producer(gated, input).is_some_and(|node| products.contains(&node))
            })
        };
        let gated = matcher.next(product, "swiglu").filter(has_both);
        group.extend(gated.into_iter().chain(matcher.next(gated.unwrap_or(product), "add")));
    }
    group
}

fn is_modest(products: &Products) -> bool {
    let sizes = products.outputs.iter().map(|output| output.out.bytes());
    let beside_largest = sizes.clone().sum::<usize>() - sizes.max().unwrap_or(0);
    beside_largest <= SMALL_BYTES.max(MAX_GROWTH * size_of::<f32>() * products.x.len())
}

/// The weights, input and ids of a product.
fn product(node: &Node) -> Option<(Matrix<'_>, &Tensor, Option<&Tensor>)> {
    match node.op().ok()? {
        Op::MulMat { w, x, precise } => Some((Matrix { w, precise }, x, None)),
        Op::MulMatId { w, x, ids, precise } => Some((Matrix { w, precise }, x, Some(ids))),
        _ => None,
    }
}

/// Whether two products of one input route their rows in the same way.
fn is_alike(a: &Node, b: &Node) -> bool {
    let routing =
        |node| product(node).map(|(Matrix { w, .. }, x, ids)| (&w.shape[..w.rank() - 2], x, ids));
    routing(a) == routing(b)
}

fn has_same_rows(a: &Tensor, b: &Tensor) -> bool {
    a.is_reshape_of(b) && a.row_len() == b.row_len()
}

/// The input, `eps` and gain, if `mul` multiplies the f32 result of `norm` by one row.
fn gained_norm<'a>(norm: &'a Node, mul: &'a Node) -> Option<(&'a Tensor, f32, &'a Tensor)> {
    let (Op::RmsNorm { x, eps }, Op::Binary { f: Binary::Mul, a, b }) =
        (norm.op().ok()?, mul.op().ok()?)
    else {
        return None;
    };
    let gain = [(a, b), (b, a)].into_iter().find(|(normed, _)| *normed == norm.output())?.1;
    let is_row =
        gain.rows() == 1 && gain.row_len() == x.row_len() && gain.storage != norm.output().storage;
    (is_row && x.dtype == DType::F32 && mul.output().dtype == DType::F32).then_some((x, eps, gain))
}

/// The products that a group of nodes amounts to, if it has the pattern.
fn read<'a>(group: &[&'a Node]) -> Option<Products<'a>> {
    let (norm, rest) = match group {
        [norm, mul, rest @ ..] if norm.op == "rms_norm" => (Some(gained_norm(norm, mul)?), rest),
        _ => (None, group),
    };
    let (_, x, ids) = product(rest.first()?)?;
    let is_outside =
        |tensor: &Tensor| group.iter().all(|node| node.output().storage != tensor.storage);
    let mut outputs: Vec<Output> = Vec::new();
    for node in rest {
        let out = node.output();
        if let Some((matrix, ..)) = product(node) {
            is_outside(matrix.w).then_some(())?;
            outputs.push(Output { matrix, gate: None, addend: None, out });
            continue;
        }
        // Takes the result that `input` is, while nothing has been added to it.
        let mut take = |input: &Tensor| {
            let is_it =
                |output: &Output| has_same_rows(input, output.out) && output.addend.is_none();
            Some(outputs.remove(outputs.iter().position(is_it)?))
        };
        let merged = match node.op().ok()? {
            Op::Binary { f: Binary::Swiglu, a, b } => {
                let (gate, up) = (take(a)?, take(b)?);
                (gate.gate.is_none() && up.gate.is_none() && a.shape == b.shape).then_some(())?;
                Output { gate: Some(gate.matrix), ..up }
            }
            Op::Binary { f: Binary::Add, a, b } => {
                let (own, addend) = if is_outside(b) { (a, b) } else { (b, a) };
                let is_dense = addend.dtype == DType::F32
                    && addend.is_contiguous()
                    && addend.row_len() == out.row_len();
                let fits = out.len() == own.len()
                    && out.row_len() == own.row_len()
                    && [1, out.rows()].contains(&addend.rows());
                (is_outside(addend) && is_dense && fits).then_some(())?;
                Output { addend: Some(addend), ..take(own)? }
            }
            _ => return None,
        };
        outputs.push(Output { out, ..merged });
    }
    let source = norm.map_or(x, |(source, ..)| source);
    Some(Products {
        x: source,
        norm: norm.map(|(_, eps, gain)| (eps, gain)),
        ids,
        shape: &rest[0].output().shape,
        outputs,
    })
}
