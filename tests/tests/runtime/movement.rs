//! How data moves: imports, the application's own memory, and overlap.

use opdock::{Array, Bindings, DType, Graph};
use opdock_tests::{default_model, has_vulkan, opdock};
use serde_json::json;

use crate::support::*;

#[test]
fn a_software_vulkan_driver_uses_a_models_weights_where_they_lie() {
    let Some(model) = default_model().filter(|_| has_vulkan()) else { return };
    let registry = builder().build().unwrap();
    if registry.device("vulkan").unwrap().info().kind != opdock::DeviceKind::Software {
        return opdock_tests::skip("the Vulkan device is not a software driver");
    }
    let workspace = registry.workspace(&on("vulkan")).unwrap();
    let file = std::fs::File::open(model.join("model.safetensors")).unwrap();
    // SAFETY: nothing changes a file in the hub's cache.
    let map = std::sync::Arc::new(unsafe { memmap2::Mmap::map(&file) }.unwrap());
    let mut graph = Graph::new();
    // SAFETY: it is a shared mapping of a file.
    let w = unsafe { opdock::Constant::mapped(DType::BF16, [100, 576], map, 1_000_002) }.unwrap();
    let w = graph.constant("w", w);
    let y = graph.cast(w, DType::F32).unwrap();
    let results = [workspace.clone(), registry.workspace(&on("cpu")).unwrap()].map(|workspace| {
        workspace.plan(&graph, [y]).unwrap().compile().unwrap().run_all::<Array>([]).unwrap()
    });
    assert_eq!(results[0], results[1]);
    assert_eq!((workspace.loaded().imported, workspace.loaded().copied), (100 * 576 * 2, 0));

    // A refused import would be a warning.
    let reply = opdock("bench --device vulkan -p 0 -n 1 -r 1").flag("-m", model).succeeds();
    assert!(!reply.stderr.contains("import"), "{}", reply.stderr);
}

#[test]
fn a_refused_import_is_copied_and_said() -> opdock::Result<()> {
    let (graph, x, y) = layers(&[phantom(&[64, 64])], 1);
    let workspace =
        workspace(json!([{"kind": "integrated", "host_heap": 1 << 30, "claims_import": true}]));
    let plan = workspace.plan(&graph, [y])?;
    assert_eq!(plan.memory()[0].imported, 64 * 64 * 4);
    let lines = logs(|| {
        assert_eq!(
            plan.compile().unwrap().run_all([(x, &[1f32; 64])]).unwrap()[0]
                .to_vec::<f32>()
                .unwrap(),
            [0.0; 64]
        )
    });
    assert!(lines.iter().any(|line| line.contains("refused to import 16.0 KiB")), "{lines:?}");
    assert_eq!(workspace.loaded().copied, 64 * 64 * 4);
    Ok(())
}

#[test]
fn devices_that_import_share_a_tensor_in_place_of_copying_it() -> opdock::Result<()> {
    if !has_vulkan() {
        return Ok(());
    }
    let mut graph = Graph::new();
    let x = graph.input("x", DType::F32, [1000]);
    let y = ["cpu", "vulkan", "cpu", "vulkan"].into_iter().try_fold(x, |x, device| {
        let y = graph.scale(x, 2.0)?;
        graph.pin(y, device).map(|()| y)
    })?;
    let registry = builder().option("vulkan.validation", "on").build()?;
    let plan = registry.workspace(&on("cpu,vulkan"))?.plan(&graph, [y])?;
    let is_near = registry.device("vulkan")?.info().kind == opdock::DeviceKind::Software;
    assert!(
        plan.copies().len() == 3 && (!is_near || plan.copies().iter().all(|copy| copy.shared)),
        "{plan}"
    );
    let mut session = plan.compile()?;
    for value in [1f32, 3.0] {
        assert_eq!(
            session.run_all([(x, &[value; 1000])])?[0].to_vec::<f32>()?,
            [16.0 * value; 1000]
        );
    }
    Ok(())
}

#[test]
fn the_applications_memory_is_used_in_place_or_copied() -> opdock::Result<()> {
    let mut graph = Graph::new();
    let x = graph.input("x", DType::F32, [1024]);
    let y = graph.add(x, x)?;
    let registry = mocks(json!([{}]));
    let vulkan = registry
        .device("vulkan")
        .is_ok_and(|device| device.info().kind == opdock::DeviceKind::Software);
    let cases = [("cpu", 0, true), ("cpu", 1, false), ("mock", 0, false)]
        .into_iter()
        .chain(vulkan.then_some(("vulkan", 0, true)));
    for (device, skew, in_place) in cases {
        let mut memory = vec![0f32; 4096];
        let start = memory.as_ptr().align_offset(1024) + skew;
        let (input, output) = memory[start..start + 2048].split_at_mut(1024);
        let plan = registry.workspace(&on(device))?.plan(&graph, [y])?;
        let mut session = Bindings::new().bind(x, input).bind(y, output).compile(&plan)?;
        assert_eq!([session.is_in_place(x), session.is_in_place(y)], [in_place; 2], "{device}");
        for value in [1.0, 5.0] {
            session.get_mut::<f32>(x)?.fill(value);
            session.run()?;
            assert_eq!(session.get_mut::<f32>(y)?, [2.0 * value; 1024]);
        }
        drop(session);
        assert_eq!((memory[start + 2047], memory[start + 2048]), (10.0, 0.0));
    }
    let plan = registry.workspace(&on("cpu"))?.plan(&graph, [y])?;
    assert_error(Bindings::new().bind(x, &mut [0f32; 8]).compile(&plan), &["f32[1024]", "8 f32"]);
    Ok(())
}

/// The mock's calls in one run of nodes that are pinned to devices and add up earlier ones.
fn calls(devices: serde_json::Value, nodes: &[(usize, &[usize])]) -> Vec<String> {
    let mut graph = Graph::new();
    let mut results = vec![graph.constant("one", Array::new([1], &[1f32]).unwrap())];
    let mut sums = vec![1f32];
    for (device, inputs) in nodes {
        let (first, last) = (inputs[0], inputs[inputs.len() - 1]);
        results.push(graph.add(results[first], results[last]).unwrap());
        sums.push(sums[first] + sums[last]);
        graph.pin(results[results.len() - 1], &format!("mock:{device}")).unwrap();
    }
    let mut session =
        workspace(devices).plan(&graph, results.last().copied()).unwrap().compile().unwrap();
    let lines = logs(|| {
        assert_eq!(
            session.run_all::<Array>([]).unwrap()[0].to_vec::<f32>().unwrap(),
            [sums[nodes.len()]]
        )
    });
    lines.iter().filter_map(|line| Some(line.strip_prefix("mock: ")?.to_owned())).collect()
}

#[test]
fn a_card_is_started_before_independent_work_on_the_processor() {
    let calls = calls(json!([processor(), {}]), &[(0, &[0]), (1, &[0]), (0, &[1, 2])]);
    assert_eq!(calls[0], "1 run", "{calls:?}");
}

#[test]
fn a_read_is_queued_before_the_later_work_that_it_need_not_wait_for() {
    let calls =
        calls(json!([{}, {}, {}]), &[(0, &[0]), (1, &[0]), (0, &[1]), (2, &[1, 2]), (2, &[3, 4])]);
    let expected = ["0 run", "0 start_read", "1 run", "1 start_read", "0 run", "0 finish_read"];
    assert_eq!(calls[..6], expected, "{calls:?}");
}

#[test]
fn a_profile_times_each_group_beside_its_prediction() -> opdock::Result<()> {
    let (mut graph, x, y) = layers(&[array(1, &[64, 64]).into(), array(2, &[64, 64]).into()], 3);
    let y = graph.named("last").exp(y)?;
    graph.pin(y, "mock:1")?;
    let policy = on("mock:0,mock:1").with_profile(opdock::ProfileMode::Serial);
    let workspace = mocks(json!([{}, {"refuses": ["mul_mat"]}])).workspace(&policy)?;
    workspace.plan(&graph, [y])?.compile()?.run_all([(x, &values(3, 192))])?;
    let spans = workspace.take_profile();
    let seen: Vec<_> =
        spans.iter().map(|span| (span.groups[0].ops[0].as_str(), span.groups[0].flops)).collect();
    assert_eq!(seen, [("mul_mat", 24576.0), ("mul_mat", 24576.0), ("copy", 0.0), ("exp", 0.0)]);
    assert!(
        spans.iter().all(|span| span.groups[0].predicted_seconds > 0.0)
            && spans.is_sorted_by(|a, b| a.start <= b.start)
    );
    Ok(())
}
