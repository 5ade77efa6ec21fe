//! Lowering: rewrites a node that a device refuses into others that it may take.
//!
//! Each rule goes one step down, and the caller applies rules again to what is still refused. At the
//! bottom are twelve ops: `add mul div maximum exp sqrt sin max_rows mul_mat get_rows set_rows cast`.

mod attention;
mod elementwise;
mod products;
mod rows;
mod sketch;

use opdock_ops::{Attrs, DType, Op, TensorType};
use opdock_sdk::{Node, Tensor};
pub use sketch::Literals;
use sketch::Sketch;

use super::flatten::splice;
use super::program::{Content, Program, Storages};
use crate::{Graph, OwnOp, Result, Value};

/// One way to rewrite a node.
#[derive(Clone, Debug, PartialEq)]
pub enum Rule {
    /// Copies these inputs, which are views, first.
    Dense(Vec<usize>),
    /// Casts these inputs to f32 first, and the result back if its dtype follows theirs.
    Widen(Vec<usize>),
    /// Says the op in simpler ones.
    Decompose,
}

/// The rules that might apply, the least invasive first.
pub fn rules(node: &Node) -> Vec<Rule> {
    if node.op == "cont" || node.op == "cast" {
        return vec![Rule::Decompose];
    }
    let inputs = |wanted: fn(&Tensor) -> bool| {
        let is_updated =
            |input: &Tensor| node.outputs.iter().any(|output| output.storage == input.storage);
        let chosen = |&index: &usize| {
            node.inputs[index].as_ref().is_some_and(|input| wanted(input) && !is_updated(input))
        };
        let all: Vec<_> = (0..node.inputs.len()).filter(chosen).collect();
        let singly: Vec<_> = all.iter().map(|&input| vec![input]).collect();
        singly.into_iter().chain((all.len() > 1).then_some(all))
    };
    let dense = inputs(|input| input.offset != 0 || !input.is_contiguous()).map(Rule::Dense);
    let wide = inputs(|input| input.dtype != DType::F32 && !input.dtype.is_int()).map(Rule::Widen);
    dense.chain(wide).chain([Rule::Decompose]).collect()
}

/// The nodes that together write `node`'s outputs, with their intermediates added to `storages`;
/// `None` where the rule does not apply.
pub fn apply(
    rule: &Rule,
    node: &Node,
    storages: &mut Storages,
    literals: &mut Literals,
) -> Option<Vec<Node>> {
    match rule {
        Rule::Dense(inputs) => Some(convert_inputs(node, inputs, None, storages)),
        Rule::Widen(inputs) => widen(node, inputs, storages),
        Rule::Decompose => {
            let (mut sketch, op) = Sketch::of(node, literals).ok()?;
            let results = decompose(&mut sketch, op).ok()??;
            splice(&sketch.into_graph(), node, &results, storages).ok()
        }
    }
}

/// The standard nodes that a plugin gives for a node of its own op, if it is one.
pub fn own_op(node: &Node, program: &mut Program) -> Option<Vec<Node>> {
    let (op, mut graph) = (OwnOp::find(&program.own_ops, &node.op).ok()??, Graph::new());
    graph.set_scope(&node.name);
    let input = |x: &Option<Tensor>| x.as_ref().map(|x| graph.input("", x.dtype, x.shape.clone()));
    let inputs = Vec::from_iter(node.inputs.iter().map(input));
    let results = op.decompose(&mut graph, &inputs, &node.attrs).ok()??;
    splice(&graph, node, &results, &mut program.storages).ok()
}

/// The copies or casts of these inputs, then the node reading their results.
fn convert_inputs(
    node: &Node,
    inputs: &[usize],
    dtype: Option<DType>,
    storages: &mut Storages,
) -> Vec<Node> {
    let (mut nodes, mut node) = (Vec::new(), node.clone());
    for &index in inputs {
        let Some(input) = node.inputs[index].take() else { continue };
        let name = format!("{}.input_{index}", node.name);
        let ty = TensorType::new(dtype.unwrap_or(input.dtype), input.shape.clone());
        let converted = storages.new_tensor(&name, ty, Content::Computed);
        nodes.extend((!input.is_empty()).then(|| conversion(name, input, converted.clone())));
        node.inputs[index] = Some(converted);
    }
    nodes.push(node);
    nodes
}

fn widen(node: &Node, inputs: &[usize], storages: &mut Storages) -> Option<Vec<Node>> {
    let mut nodes = convert_inputs(node, inputs, Some(DType::F32), storages);
    let wide = nodes.last_mut()?;
    let types = wide.inputs.iter().map(|input| input.as_ref().map(|input| &input.ty));
    let ty = Op::parse(&wide.op, types, &wide.attrs).ok()?.infer().ok()?.swap_remove(0);
    if ty != node.output().ty {
        let name = format!("{}.f32", node.name);
        wide.outputs[0] = storages.new_tensor(&name, ty, Content::Computed);
        wide.name = name;
        let narrow = conversion(node.name.clone(), wide.outputs[0].clone(), node.output().clone());
        nodes.push(narrow);
    }
    Some(nodes)
}

/// A `cast`, or a `cont` where the dtypes are equal.
pub fn conversion(name: String, from: Tensor, to: Tensor) -> Node {
    let (op, attrs) = match from.dtype == to.dtype {
        true => ("cont", Attrs::new()),
        false => ("cast", Attrs::new().with("dtype", to.dtype)),
    };
    Node { op: op.to_owned(), name, inputs: vec![Some(from)], outputs: vec![to], attrs }
}

/// The op's results in simpler ops; `None` for one that has no such form. Arithmetic is rewritten
/// only in f32, so that no intermediate is rounded.
fn decompose(s: &mut Sketch, op: Op<Value>) -> Result<Option<Vec<Value>>> {
    let result = match op {
        Op::Cont { x } => {
            let dtype = s.ty(x)?.dtype;
            s.cast(x, dtype)?
        }
        Op::OutProd { a, b, precise } => products::out_prod(s, a, b, precise)?,
        Op::Conv2d { w, x, stride, padding, dilation, precise } => {
            products::conv_2d(s, w, x, [stride, padding, dilation], precise)?
        }
        Op::MulMatId { w, x, ids, precise } => products::mul_mat_id(s, w, x, ids, precise)?,
        _ if !s.is_all_f32() => return Ok(None),
        Op::AddId { x, bias, ids } => products::add_id(s, x, bias, ids)?,
        Op::Unary { f, x } => return Ok(elementwise::unary(s, f, x)?.map(|y| vec![y])),
        Op::Binary { f, a, b } => return Ok(elementwise::binary(s, f, a, b)?.map(|y| vec![y])),
        Op::SumRows { x } => rows::sum_rows(s, x)?,
        Op::Sum { x } => rows::sum(s, x)?,
        Op::Mean { x } => rows::mean(s, x)?,
        Op::RmsNorm { x, eps } => rows::rms_norm(s, x, eps)?,
        Op::Norm { x, eps } => rows::norm(s, x, eps)?,
        Op::L2Norm { x, eps } => rows::l2_norm(s, x, eps)?,
        Op::GroupNorm { x, groups, eps } => rows::group_norm(s, x, groups, eps)?,
        Op::SoftMax { x, mask, scale } => rows::soft_max(s, x, mask, scale)?,
        op @ Op::Rope { .. } => return attention::rope(s, op),
        op @ Op::FlashAttn { .. } => return attention::flash_attn(s, op),
        _ => return Ok(None),
    };
    Ok(Some(vec![result]))
}
