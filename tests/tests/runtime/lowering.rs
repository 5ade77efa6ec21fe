//! Every lowering rule, on a plugin with twelve ops, against the CPU's own kernels.

use opdock::ops::RopePairs;
use opdock::{Array, Attrs, DType, Graph, Op, Registry, Value};
use opdock_tests::{default_model, opdock, plugin_path, repository_path};
use serde_json::json;

use crate::support::*;

fn registry() -> Registry {
    builder().plugin(plugin_path("opdock-twelve")).build().unwrap()
}

/// Gives the outputs to compare.
#[track_caller]
fn agrees(what: &str, build: impl FnOnce(&mut Graph) -> opdock::Result<Vec<Value>>) {
    let (registry, mut graph) = (registry(), Graph::new());
    let outputs = build(&mut graph).unwrap();
    let [lowered, direct] = ["twelve", "cpu"].map(|device| {
        let plan = registry.workspace(&on(device)).unwrap().plan(&graph, outputs.clone()).unwrap();
        assert_eq!(
            plan.nodes().iter().any(|node| node.lowered_from.is_some()),
            device == "twelve",
            "{what}"
        );
        plan.compile().unwrap().run_all::<Array>([]).unwrap()
    });
    lowered
        .iter()
        .zip(&direct)
        .for_each(|(lowered, direct)| assert_close(lowered, direct, 2e-5, what));
}

fn random(graph: &mut Graph, shape: &[usize]) -> Value {
    let seed = graph.values().len() as u64;
    let scaled: Vec<_> = values(seed, shape.iter().product()).iter().map(|x| 4.0 * x).collect();
    graph.constant("random", Array::new(shape, &scaled).unwrap())
}

fn ints(graph: &mut Graph, shape: &[usize], values: &[i32]) -> Value {
    graph.constant("ints", Array::new(shape, values).unwrap())
}

#[test]
fn elementwise_and_row_ops() {
    let plain = "neg sqr relu abs hardsigmoid hardswish sigmoid silu gelu gelu_quick tanh cos sum_rows sum mean soft_max";
    let eps = Attrs::new().with("eps", 1e-3);
    let with_attrs = [
        ("scale", Attrs::new().with("scale", 3).with("bias", -1)),
        ("scale", Attrs::new().with("scale", 1)),
        ("clamp", Attrs::new().with("min", -1).with("max", 0.5)),
        ("leaky_relu", Attrs::new().with("slope", 1.5)),
        ("rms_norm", eps.clone()),
        ("norm", eps.clone()),
        ("l2_norm", eps.clone()),
        ("group_norm", eps.with("groups", 2)),
    ];
    for (op, attrs) in plain.split(' ').map(|op| (op, Attrs::new())).chain(with_attrs) {
        agrees(op, |graph| {
            let x = random(graph, &[2, 4, 5, 3]);
            let x = graph.permute(x, vec![0, 1, 3, 2])?;
            Ok(vec![graph.node(op, &[Some(x)], &attrs)?])
        });
    }
    for op in ["sub", "swiglu", "geglu", "reglu", "silu_back"] {
        agrees(op, |graph| {
            let inputs = [random(graph, &[3, 1, 5]), random(graph, &[4, 1])].map(Some);
            Ok(vec![graph.node(op, &inputs, &Attrs::new())?])
        });
    }
}

#[test]
fn a_row_that_is_all_masked_gives_zeros() {
    agrees("soft_max", |graph| {
        let x = random(graph, &[2, 3]);
        let mask = graph.constant("mask", Array::new([2, 1], &[0.0, f32::NEG_INFINITY])?);
        Ok(vec![graph.op(Op::SoftMax { x, mask: Some(mask), scale: 0.5 })?])
    });
}

#[test]
fn products() {
    agrees("out_prod", |graph| {
        let (a, b) = (random(graph, &[3, 4, 5]), random(graph, &[6, 4, 2]));
        Ok(vec![graph.out_prod(a, b)?])
    });
    for rows in [1, 2] {
        agrees("experts", |graph| {
            let (w, x, bias) =
                (random(graph, &[4, 5, 6]), random(graph, &[3, rows, 6]), random(graph, &[4, 5]));
            let ids = ints(graph, &[3, 2], &[3, 0, 1, 2, 2, 3]);
            let y = graph.mul_mat_id(w, x, ids)?;
            Ok(vec![graph.add_id(y, bias, ids)?])
        });
    }
}

#[test]
fn rope_in_each_form() {
    for (pairs, dims, factored) in [
        (RopePairs::Adjacent, None, false),
        (RopePairs::Halves, Some(4), true),
        (RopePairs::Adjacent, Some(6), true),
    ] {
        agrees("rope", |graph| {
            let (x, positions) = (random(graph, &[3, 2, 8]), ints(graph, &[3], &[0, 5, 19]));
            let half = dims.unwrap_or(8) / 2;
            let factors = factored.then(|| {
                graph.constant("factors", Array::new([half], &[1f32, 2., 8.][..half]).unwrap())
            });
            Ok(vec![graph.op(Op::Rope {
                x,
                positions,
                factors,
                base: 100.0,
                pairs,
                dims,
                freq_scale: 0.5,
            })?])
        });
    }
}

#[test]
fn attention_in_each_form() {
    for form in 0..16 {
        agrees(&format!("flash_attn {form}"), |graph| {
            let [q, k, v] = [[4, 3, 8], [2, 6, 8], [2, 6, 5]].map(|shape| random(graph, &shape));
            let mask = (form & 1 != 0).then(|| random(graph, &[3, 6]));
            let ranges = (form & 2 != 0).then(|| ints(graph, &[3, 2], &[0, 6, 2, 4, 3, 3]));
            let sinks = (form & 4 != 0).then(|| random(graph, &[4]));
            let softcap = if form & 8 != 0 { 2.0 } else { 0.0 };
            Ok(vec![graph.op(Op::FlashAttn {
                q,
                k,
                v,
                mask,
                ranges,
                sinks,
                scale: 0.2,
                softcap,
                lse: false,
                precise: true,
            })?])
        });
    }
}

#[test]
fn an_op_that_no_one_device_can_lower_is_spread_over_several() -> opdock::Result<()> {
    let mut graph = Graph::new();
    let x = random(&mut graph, &[3, 4]);
    let turned = graph.permute(x, vec![1, 0])?;
    let y = graph.silu(turned)?;
    let plan =
        workspace(json!([{"refuses": ["exp"]}, {"refuses": ["div", "cast"]}])).plan(&graph, [y])?;
    let [expected] =
        registry().workspace(&on("cpu"))?.plan(&graph, [y])?.compile()?.run::<Array, 1>([])?;
    assert_close(&plan.compile()?.run_all::<Array>([])?[0], &expected, 1e-6, "silu");
    assert_error(
        workspace(json!([{"refuses": ["exp"]}])).plan(&graph, [y]),
        &["silu", "mock:0: no kernel"],
    );
    Ok(())
}

#[test]
fn lowering_is_chosen_only_where_it_beats_the_trip() -> opdock::Result<()> {
    for (copy_latency, expected) in [(1e-1, "mock:0"), (1e-7, "cpu:0")] {
        let mut graph = Graph::new();
        let x = graph.input("x", DType::F32, [1, 64]);
        let before = graph.exp(x)?;
        let norm = graph.rms_norm(before, 1e-5)?;
        let after = graph.exp(norm)?;
        [before, after].into_iter().try_for_each(|value| graph.pin(value, "mock"))?;
        let registry = mocks(json!([{"node": 1e-3, "launch": 1e-7, "copy_latency": copy_latency}]));
        let plan = registry.workspace(&on("cpu,mock"))?.plan(&graph, [after])?;
        assert_eq!(plan.nodes()[1].device, expected, "{plan}");
    }
    Ok(())
}

#[test]
fn twelve_primitives_run_all_of_smollm2() {
    let Some(model) = default_model() else { return };
    let reference = std::fs::read(repository_path("tests/reference/smollm2-135m.json")).unwrap();
    let case = &serde_json::from_slice::<serde_json::Value>(&reference).unwrap()["cases"][0];
    let command = opdock("run --device twelve --kv-type f32,f32 --context 64 --temp 0 -n 3")
        .flag("--plugin", plugin_path("opdock-twelve"));
    let reply = command.flag("-m", model).arg(case["prompt"].as_str().unwrap()).json();
    assert_eq!(
        reply["generated_ids"].as_array().unwrap()[..],
        case["greedy_ids"].as_array().unwrap()[..3]
    );
}
