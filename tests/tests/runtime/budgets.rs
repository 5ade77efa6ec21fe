//! Heaps, limits, and devices that give less than they promise.

use opdock::{Constant, DType, Graph, Plan, Policy};
use serde_json::json;

use crate::support::*;

const GIB: usize = 1 << 30;

/// Plans a model of this many GiB, which is never loaded.
fn plan_gibibytes(size: usize, devices: serde_json::Value) -> opdock::Result<Plan> {
    let weights: Vec<Constant> = (0..size).map(|_| phantom(&[16384, 16384])).collect();
    let (graph, _, y) = layers(&weights, 1);
    workspace(devices).plan(&graph, [y])
}

fn processor_with(ram: usize) -> serde_json::Value {
    let mut spec = processor();
    spec["host_heap"] = json!(ram);
    spec
}

#[test]
fn a_unified_gpu_with_96_gib_carved_out_shares_only_the_rest() {
    let machine = json!([processor_with(30 * GIB), {"kind": "integrated", "heap": 96 * GIB, "host_heap": 16 * GIB}]);
    let plan = plan_gibibytes(120, machine.clone()).unwrap();
    assert!(held(&plan, "mock:1") > 105 * GIB && held(&plan, "mock:1") <= 112 * GIB, "{plan}");
    assert_error(
        plan_gibibytes(130, machine),
        &["needs 130.0 GiB", "5.0 GiB is missing", "--context"],
    );
}

#[test]
fn a_unified_gpu_with_almost_nothing_carved_out_shares_the_hosts_ram() {
    let machine = json!([processor_with(124 * GIB), {"kind": "integrated", "heap": GIB / 2, "host_heap": 100 * GIB}]);
    let plan = plan_gibibytes(110, machine.clone()).unwrap();
    assert_eq!(held(&plan, "mock:1") / GIB, 99, "{plan}");
    assert_error(plan_gibibytes(130, machine), &["GiB is missing"]);
}

#[test]
fn two_plugins_on_one_card_share_its_memory() {
    let card = |uuid: u8| json!({"uuid": uuid, "heap": 10 * GIB});
    assert!(plan_gibibytes(12, json!([card(1), card(2)])).is_ok());
    assert_error(plan_gibibytes(12, json!([card(1), card(1)])), &["2.5 GiB is missing"]);
    let by_default = mocks(json!([card(1), card(1)])).workspace(&Policy::default()).unwrap();
    assert_eq!(by_default.devices().filter(|device| device.plugin() == "mock").count(), 1);
}

#[test]
fn a_limit_on_a_card_holds_whichever_plugin_reaches_it() {
    let (graph, _, y) = layers(&[phantom(&[1024, 1024])], 1);
    let card = json!({"uuid": 1});
    let registry = mocks(json!([card, card]));
    let place = |policy: Policy| {
        let plan = registry.workspace(&policy.with_preferred("mock:0")).unwrap().plan(&graph, [y]);
        device_of(&plan.unwrap(), "layer0").to_owned()
    };
    assert_eq!(place(Policy::default()), "mock:0");
    assert_ne!(place(Policy::default().with_memory_limit("mock:1", 1 << 20)), "mock:0");
}

#[test]
fn a_driver_that_caps_a_buffer_at_2_gib_gets_no_larger_tensor() -> opdock::Result<()> {
    let (mut graph, _, y) =
        layers(&[phantom(&[16384, 16384]), phantom(&[16384, 16384]), phantom(&[16384, 16384])], 1);
    let w = graph.constant("vocabulary", phantom(&[40000, 16384]));
    let logits = graph.named("logits").mul_mat(w, y)?;
    let plan = workspace(
        json!([processor(), {"kind": "integrated", "heap": 96 * GIB, "max_size": 2 * GIB}]),
    )
    .plan(&graph, [logits])?;
    assert_eq!((held(&plan, "mock:1") / GIB, device_of(&plan, "logits")), (3, "mock:0"));
    assert!(plan.nodes()[3].reason.contains("largest buffer is 2.0 GiB"), "{plan}");
    Ok(())
}

/// Twelve weights of 16 KiB; the log of planning and running them; and the session.
fn run_small(devices: serde_json::Value) -> opdock::Result<(Vec<String>, opdock::Session)> {
    let weights: Vec<_> = (0..12).map(|seed| array(seed, &[64, 64]).into()).collect();
    let ((graph, x, y), input) = (layers(&weights, 32), values(99, 32 * 64));
    let expected = workspace(json!([{}])).plan(&graph, [y])?.compile()?.run_all([(x, &input)])?;
    let mut compiled = None;
    let lines = logs(|| {
        compiled = Some(workspace(devices).plan(&graph, [y]).and_then(|plan| plan.compile()))
    });
    let mut session = compiled.unwrap()?;
    assert_eq!(session.run_all([(x, &input)])?, expected);
    Ok((lines, session))
}

#[test]
fn weights_and_arenas_are_cut_into_buffers_that_the_driver_takes() {
    let (lines, _) = run_small(json!([{"max_size": 16 << 10}])).unwrap();
    assert!(lines.iter().filter(|line| *line == "mock: 0 allocate").count() >= 12);
}

#[test]
fn a_failed_allocation_leads_to_a_plan_with_less() {
    let card = json!({"really_has": 120 << 10, "launch": 1e-7, "node": 1e-7, "copy_latency": 1e-7});
    let (_, session) = run_small(json!([processor(), card])).unwrap();
    let plan = session.replanned().unwrap();
    assert!(
        (60 << 10..=120 << 10).contains(&held(plan, "mock:1")) && held(plan, "mock:0") > 0,
        "{plan}"
    );
    assert_error(run_small(json!([card])), &["mock:0", "cannot allocate", "bytes are free"]);
}

#[test]
fn a_limit_that_is_too_low_is_named() {
    let (graph, _, y) = layers(&[phantom(&[1024, 1024])], 1);
    let policy = on("mock").with_memory_limit("mock", 1 << 20);
    assert_error(
        mocks(json!([{}])).workspace(&policy).unwrap().plan(&graph, [y]),
        &["3.0 MiB is missing", "--memory-limit"],
    );
}

#[test]
fn plans_share_one_copy_of_each_weight_and_one_arena() {
    let weights: Vec<_> = (0..4).map(|seed| array(seed, &[64, 64]).into()).collect();
    let (workspace, mut largest) = (workspace(json!([{}])), 0);
    let lines = logs(|| {
        let plans = [32, 8, 1]
            .map(|rows| layers(&weights, rows))
            .map(|(graph, _, y)| workspace.plan(&graph, [y]).unwrap());
        largest = held(&plans[0], "mock:0");
        let _sessions: Vec<_> = plans.iter().rev().map(|plan| plan.compile().unwrap()).collect();
    });
    assert_eq!(peak_held(&lines, 0), largest);
    assert_eq!(workspace.loaded().copied, 4 * 64 * 64 * 4);
}

/// The CPU's plan for so many products of one input, each reduced at once.
fn plan_products(count: usize, rows: usize, tokens: usize) -> opdock::Result<Plan> {
    let mut graph = Graph::new();
    let x = graph.input("x", DType::F32, [tokens, 32]);
    let w = graph.constant("w", phantom(&[rows, 32]));
    let mut best = Vec::new();
    for _ in 0..count {
        let scores = graph.mul_mat(w, x)?;
        best.push(graph.max_rows(scores)?);
    }
    builder().build()?.workspace(&on("cpu"))?.plan(&graph, best)
}

#[test]
fn fusion_does_not_make_large_results_live_together() -> opdock::Result<()> {
    // Each result is 8 MiB.
    let plan = plan_products(32, 4096, 512)?;
    assert!(held(&plan, "cpu:0") < 10 << 20, "{plan}");
    Ok(())
}

#[test]
fn ten_thousand_products_of_one_input_are_fused_eight_at_a_time() -> opdock::Result<()> {
    let plan = plan_products(10_000, 16, 1)?;
    let mut products = plan.nodes().iter().filter(|node| node.op == "mul_mat");
    assert!(products.all(|node| node.fusion.split('+').count() == 8));
    Ok(())
}
