//! Plans that are large in what other schedulers count with fixed arrays.

use opdock::{DType, Graph, Policy, Registry, Result};
use opdock_tests::plugin_path;

#[test]
fn forty_devices_take_turns_on_a_thousand_inputs() -> Result<()> {
    const DEVICES: usize = 40;
    const INPUTS: usize = 1000;

    let builder = Registry::builder().search(false).built_in(false).cache_dir(None);
    let devices = format!("[{}]", ["{}"; DEVICES].join(","));
    let registry =
        builder.plugin(plugin_path("opdock-mock")).option("mock.devices", devices).build()?;
    let mut graph = Graph::new();
    let inputs =
        Vec::from_iter((0..INPUTS).map(|n| graph.input(&format!("x{n}"), DType::F32, [1])));
    // Half of the inputs are read by one split, and each of the rest by its own.
    let sum = (1..INPUTS).try_fold(inputs[0], |sum, n| {
        let sum = graph.add(sum, inputs[n])?;
        let device = if n < INPUTS / 2 { 0 } else { n % DEVICES };
        graph.pin(sum, &format!("mock:{device}")).map(|()| sum)
    })?;
    let plan = registry.workspace(&Policy::default())?.plan(&graph, [sum])?;
    assert_eq!(plan.copies().len(), INPUTS / 2);
    let values = Vec::from_iter((0..INPUTS).map(|n| [n as f32]));
    let [sum] = plan.compile()?.run(inputs.into_iter().zip(&values))?;
    assert_eq!(sum.to_vec::<f32>()?, [499_500.0]);
    Ok(())
}

#[test]
fn a_fallback_shows_with_its_reason_and_its_cost() -> Result<()> {
    let builder =
        Registry::builder().search(false).built_in(false).cache_dir(None).self_test(false);
    let devices = r#"[{"claims_all": true, "refuses": ["top_k"]}, {"claims_all": true}]"#;
    let registry =
        builder.plugin(plugin_path("opdock-mock")).option("mock.devices", devices).build()?;
    let mut graph = Graph::new();
    let x = graph.input("x", DType::F32, [1, 1000]);
    let scores = graph.exp(x)?;
    let best = graph.top_k(scores, 4)?;
    let policy = Policy::default().with_preferred("mock:0").with_explain(true);
    let plan = registry.workspace(&policy)?.plan(&graph, [best])?;
    let node = plan.nodes().iter().find(|node| node.op == "top_k").unwrap();
    assert_eq!(node.device, "mock:1");
    assert_eq!(node.refusals, [("mock:0".to_owned(), "asked to refuse".to_owned())]);
    assert!(node.seconds > Some(0.0) && plan.copies()[0].seconds > Some(0.0), "{plan}");
    assert!(plan.to_string().contains("asked to refuse"), "{plan}");
    Ok(())
}
