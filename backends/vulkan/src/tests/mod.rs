//! The kernels whose sizes follow the device, against the least limits that Vulkan allows.

mod spirv;

use std::collections::HashSet;

use opdock_sdk::ops::{Attr, Attrs, Schema};
use opdock_sdk::{Node, Op, Tensor};

use crate::driver::adapter::Caps;
use crate::driver::commands::Uniforms;
use crate::driver::pipeline::PUSH_BYTES;
use crate::executable::launch_fields;
use crate::{fuse, pack};

/// A node over inputs of these types, which lie in the storages from 0 on.
fn node(op: &str, types: &str, attrs: &[(&str, Attr)]) -> Node {
    let types = types.split_whitespace().zip(0..);
    let inputs = types.map(|(ty, storage)| Some(Tensor::dense(ty.parse().unwrap(), storage)));
    let (mut inputs, attrs) = (Vec::from_iter(inputs), Attrs::from_iter(attrs.iter().cloned()));
    inputs.resize(Schema::find(op).unwrap().inputs.len(), None);
    let types = inputs.iter().map(|input| input.as_ref().map(|tensor| &tensor.ty));
    let results = Op::parse(op, types, &attrs).and_then(|op| op.infer()).expect(op);
    let outputs = results.into_iter().zip(20..).map(|(ty, storage)| Tensor::dense(ty, storage));
    Node { op: op.into(), name: op.into(), inputs, outputs: outputs.collect(), attrs }
}

/// Two products like `gate`, and their GLU.
fn with_glu(gate: Node) -> Vec<Node> {
    let mut up = gate.clone();
    up.inputs[0].as_mut().unwrap().storage = 10;
    up.outputs[0].storage = 21;
    let inputs = [&gate, &up].map(|node| Some(node.output().clone())).into();
    let outputs = vec![Tensor { storage: 22, ..gate.output().clone() }];
    let glu = Node { inputs, outputs, ..node("swiglu", "f32[1] f32[1]", &[]) };
    vec![gate, up, glu]
}

/// Single nodes, and products to fuse.
fn groups() -> Vec<Vec<Node>> {
    let mut nodes = vec![
        node("argsort", "f32[2,5000]", &[]),
        node("soft_max", "f32[2,100000]", &[]),
        node("cross_entropy_loss", "f32[3,100] i32[3]", &[]),
    ];
    let mut fused = Vec::new();
    for dtype in ["f32", "f16", "bf16", "q4_k", "mxfp4"] {
        for tokens in [1, 2, 4, 8, 16, 64, 1024] {
            let mut product =
                node("mul_mat", &format!("{dtype}[4096,4096] f32[{tokens},4096]"), &[]);
            nodes.push(product.clone());
            let weights = product.inputs[0].as_mut().unwrap();
            weights.layout = if weights.dtype.is_block() { pack::BANDS } else { 0 };
            nodes.push(product.clone());
            fused.extend((tokens <= 8).then(|| with_glu(product)));
            let experts = format!("{dtype}[8,512,512] f32[{tokens},1,512] i32[{tokens},2]");
            nodes.push(node("mul_mat_id", &experts, &[]));
            nodes.push(node("out_prod", &format!("{dtype}[512,512] f32[512,{tokens}]"), &[]));
        }
    }
    let scale = [("scale", Attr::Float(0.5))];
    for dtype in ["f32", "f16", "q8_0"] {
        for (len, tokens) in
            [32, 64, 96, 128, 256, 1024].into_iter().flat_map(|n| [(n, 1), (n, 512)])
        {
            let inputs = format!("f32[8,{tokens},{len}] {dtype}[2,512,{len}] {dtype}[2,512,{len}]");
            nodes.push(node("flash_attn", &inputs, &scale));
            let inputs = format!("f32[{tokens},8,{len}] {inputs} f32[{tokens},8] f32[{tokens},8]");
            nodes.extend((dtype != "q8_0").then(|| node("flash_attn_back", &inputs, &scale)));
        }
    }
    nodes.into_iter().map(|node| vec![node]).chain(fused).collect()
}

fn devices() -> Vec<Caps> {
    let mut all = Vec::new();
    for subgroup_size in [4, 8, 16, 32, 64, 128] {
        for (max_threads, kibibytes) in [(128, 16), (128, 32), (256, 16), (1024, 32), (1024, 48)] {
            all.extend([None, Some([8; 3]), Some([16; 3])].map(|coopmat| Caps {
                subgroup_size,
                max_threads,
                shared_bytes: kibibytes << 10,
                cores: 32,
                software: false,
                integer_dot: true,
                coopmat,
                coopmat2: false,
            }));
        }
    }
    all
}

#[test]
fn every_dispatch_is_within_its_devices_limits() {
    let groups = groups();
    for caps in devices() {
        let mut seen = HashSet::new();
        for group in &groups {
            // The first pattern is that of products.
            let kernel = fuse::select(&Vec::from_iter(group), (group.len() > 1).into(), &caps);
            let kernel = kernel.unwrap_or_else(|why| panic!("{}: {why} on {caps:?}", group[0]));
            for dispatch in kernel.dispatches.iter().filter(|it| seen.insert(it.program.clone())) {
                let (program, threads) = (&dispatch.program, dispatch.program.threads as usize);
                let room = match program.shader.pushed {
                    true => PUSH_BYTES - 4 * launch_fields(0, 0, 0).len(),
                    false => Uniforms::BLOCK_BYTES,
                };
                let shared_bytes = spirv::shared_bytes(program, &caps);
                assert!(
                    4 * dispatch.params.len() <= room
                        && threads <= caps.max_threads
                        && threads.is_multiple_of(caps.subgroup_size)
                        && shared_bytes <= caps.shared_bytes,
                    "{} {:?}: {threads} threads and {shared_bytes} shared bytes on {caps:?}",
                    program.shader.name,
                    program.constants
                );
            }
        }
    }
}

#[test]
fn a_prompt_gets_matrices_wherever_their_tiles_fit() {
    let product = node("mul_mat", "f16[4096,4096] f32[512,4096]", &[]);
    for caps in devices().iter().filter(|caps| caps.coopmat.is_some()) {
        let kernel = fuse::select(&[&product], 0, caps).unwrap();
        let has_matrices =
            kernel.dispatches.iter().any(|it| it.program.shader.name == "mul_mat/coopmat");
        assert!(
            has_matrices || caps.shared_bytes < 32 << 10 || caps.subgroup_size > 32,
            "{caps:?}"
        );
    }
}
