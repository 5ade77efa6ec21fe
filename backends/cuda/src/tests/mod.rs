//! What can be tested without a GPU: which kernels a graph gets, and that they compile.

mod compiling;
mod selection;

use opdock_sdk::ops::{Attr, Attrs, Schema};
use opdock_sdk::{Node, Op, Role, Tensor, TensorType};

use crate::driver::adapter::Caps;
use crate::launch::Launch;
use crate::{fuse, pack};

/// A typical card of the architecture.
fn caps(architecture: usize) -> Caps {
    match architecture {
        75 => Caps::of(75, 40, 64 << 10),
        90 => Caps::of(90, 132, 227 << 10),
        _ => Caps::of(architecture, 48, 99 << 10),
    }
}

fn attr(text: &str) -> Attr {
    let integers: Result<Vec<i64>, _> = text.split(',').map(str::parse).collect();
    match (integers, text.parse(), text.parse()) {
        (Ok(list), ..) if list.len() == 1 => Attr::Int(list[0]),
        (Ok(list), ..) => Attr::Ints(list),
        (_, Ok(float), _) => Attr::Float(float),
        (_, _, Ok(flag)) => Attr::Bool(flag),
        _ => text.into(),
    }
}

/// Reads nodes that are separated by `;`, each an op with its inputs and `name=value` attributes.
/// An input is a type, which `const:` makes a constant; or `$N`, the result of node N, which
/// `:TYPE` reshapes; or `-`, for none.
fn parse(graph: &str) -> Vec<Node> {
    let (mut nodes, mut storages) = (Vec::<Node>::new(), 0..);
    let mut fresh = |ty, role| Tensor { role, ..Tensor::dense(ty, storages.next().unwrap()) };
    for (index, line) in graph.split(';').enumerate() {
        let mut words = line.split_whitespace();
        let op = words.next().unwrap();
        let (attrs, inputs): (Vec<_>, Vec<_>) = words.partition(|word| word.contains('='));
        let attrs = attrs.iter().filter_map(|word| word.split_once('='));
        let attrs = Attrs::from_iter(attrs.map(|(name, value)| (name, attr(value))));
        let result = |number: &str| nodes[number[1..].parse::<usize>().unwrap()].output().clone();
        let mut input = |word: &str| match word.split_once(':') {
            Some(("const", ty)) => fresh(ty.parse().unwrap(), Role::Constant),
            Some((number, ty)) => {
                let ty: TensorType = ty.parse().unwrap();
                Tensor { strides: ty.dense_strides(), ty, ..result(number) }
            }
            None if word.starts_with('$') => result(word),
            None => fresh(word.parse().unwrap(), Role::Input),
        };
        let schema = Schema::find(op).unwrap();
        let mut inputs =
            Vec::from_iter(inputs.iter().map(|&word| (word != "-").then(|| input(word))));
        inputs.resize(schema.inputs.len(), None);
        let types = inputs.iter().map(|input| input.as_ref().map(|tensor| &tensor.ty));
        let results = Op::parse(op, types, &attrs).and_then(|op| op.infer()).expect(line);
        let mut outputs = Vec::from_iter(results.into_iter().map(|ty| fresh(ty, Role::Output)));
        for update in schema.updates {
            let state = inputs[update.input].as_mut().unwrap();
            state.role = Role::State;
            outputs[update.result] = state.clone();
        }
        nodes.push(Node { op: op.into(), name: index.to_string(), inputs, outputs, attrs });
    }
    let read = Vec::from_iter(nodes.iter().flat_map(|node| node.inputs.iter().flatten().cloned()));
    for node in &mut nodes {
        for tensor in node.inputs.iter_mut().flatten().chain(&mut node.outputs) {
            if tensor.role == Role::Output && read.iter().any(|it| it.storage == tensor.storage) {
                tensor.role = Role::Intermediate;
            }
        }
    }
    nodes
}

/// What the plugin would run for the graph, with its weights packed and its nodes fused.
fn launches(graph: &str, caps: &Caps) -> Vec<Launch> {
    let mut nodes = parse(graph);
    for node in &mut nodes {
        let consumers = [node.clone()];
        if let Some(Some(weights @ Tensor { role: Role::Constant, .. })) = node.inputs.first_mut()
            && let Some(packing) = pack::choose(weights, &consumers, caps)
        {
            weights.layout = packing.layout;
        }
    }
    let groups = fuse::prepare(&nodes, caps, true).expect(graph);
    let kernels = groups.iter().map(|group| {
        let members = Vec::from_iter(group.nodes.iter().map(|&node| &nodes[node]));
        fuse::select(&members, group.tag, caps).unwrap()
    });
    kernels.flat_map(|kernel| kernel.launches).collect()
}

/// Queries, keys and values, with the last two stored.
fn heads(tokens: usize) -> String {
    format!(
        "rms_norm f32[{tokens},4096] eps=1e-5; mul $0 const:f32[4096];
         mul_mat const:q4_k[4096,4096] $1; mul_mat const:q4_k[1024,4096] $1;
         mul_mat const:q6_k[1024,4096] $1;
         rope $2:f32[{tokens},32,128] i32[{tokens}] base=1e4;
         rope $3:f32[{tokens},8,128] i32[{tokens}] base=1e4;
         set_rows f16[512,1024] $6:f32[{tokens},1024] i32[{tokens}];
         set_rows f16[512,1024] $4 i32[{tokens}]"
    )
}

fn feed_forward(tokens: usize) -> String {
    format!(
        "rms_norm f32[{tokens},4096] eps=1e-5; mul $0 const:f32[4096];
         mul_mat const:q4_k[14336,4096] $1; mul_mat const:q4_k[14336,4096] $1; swiglu $2 $3;
         mul_mat const:q6_k[4096,14336] $4; add $5 f32[{tokens},4096]"
    )
}

fn experts(tokens: usize) -> String {
    format!(
        "rms_norm f32[{tokens},2048] eps=1e-5; mul $0 const:f32[2048];
         mul_mat const:f32[128,2048] $1; soft_max $2; top_k $3 k=8;
         get_rows $3:f32[{tokens},128,1] $4;
         mul_mat_id const:q4_k[128,768,2048] $1:f32[{tokens},1,2048] $4;
         mul_mat_id const:q4_k[128,768,2048] $1:f32[{tokens},1,2048] $4; swiglu $6 $7;
         mul_mat_id const:q6_k[128,2048,768] $8 $4; out_prod $9 $5;
         add $10:f32[{tokens},2048] f32[{tokens},2048]"
    )
}

/// Chains of a training step that are one launch each.
const FORMULAS: &[&str] = &[
    "neg f32[64,1536]; silu $0; mul $0 f32[64,1536]; mul $1 $2; silu_back $2 $0",
    "mul f32[512,576] f32[576]; mul $0 f32[512,576]; repeat_back $1 shape=1,576",
    "mul f32[512,9,64] f32[512,9,64]; sum_rows $0",
    "sqr f32[576,576]; sum $0",
    "rms_norm_back f32[64,576] f32[64,576] eps=1e-5; add f32[64,576] $0",
    "rms_norm_back f32[64,575] f32[64,575] eps=1e-5; add f32[64,575] $0",
    "rope f32[512,9,64] i32[512] base=1e4; rope f32[512,3,64] i32[512] base=1e4",
];

/// A weight's gradient, which is added to those of earlier batches.
const ACCUMULATION: &str =
    "out_prod bf16[4096,576] f32[4096,192]; opt_step_sgd f32[192,576] $0 f32[1]";

fn attention(tokens: usize, [k, v]: [&str; 2], len: usize) -> String {
    format!(
        "flash_attn f32[32,{tokens},{len}] {k}[8,4096,{len}] {v}[8,4096,{len}] - i32[{tokens},2] scale=0.1"
    )
}
