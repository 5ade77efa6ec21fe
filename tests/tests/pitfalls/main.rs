//! Faults that other runtimes have had, each with its right value. docs/reliability.md lists them all,
//! with those that other tests guard against.

mod loading;
mod manual;
mod numbers;
mod placement;
mod training;

use std::sync::LazyLock;

use opdock::{Array, Graph, Policy, Registry, Session, Value};
use opdock_tests::has_vulkan;

fn backends() -> impl Iterator<Item = &'static str> {
    ["cpu", "vulkan"].into_iter().filter(|&device| device == "cpu" || has_vulkan())
}

/// With validation on, any message of Vulkan's validation layers is an error.
fn compile(device: &str, graph: &Graph, outputs: &[Value]) -> opdock::Result<Session> {
    static REGISTRY: LazyLock<Registry> = LazyLock::new(|| {
        let builder = Registry::builder().search(false).self_test(false);
        builder.option("vulkan.validation", "on").build().unwrap()
    });
    let policy = Policy::default().with_devices([device]);
    REGISTRY.workspace(&policy)?.plan(graph, outputs.iter().copied())?.compile()
}

/// A value of a graph that has no inputs.
fn evaluate(device: &str, graph: &Graph, output: Value) -> opdock::Result<Array> {
    let [result] = compile(device, graph, &[output])?.run::<[f32], 1>([])?;
    Ok(result)
}
