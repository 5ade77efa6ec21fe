//! Measures what the runtime itself costs: planning large graphs, and replaying tiny nodes.
//!
//!     cargo run --release --example overheads [-- PLUGIN...]

use std::time::Instant;

use opdock::{Array, Attrs, DType, Graph, Policy, Registry, Result, Value};

const WIDTH: usize = 16;

/// Residual layers of five nodes, each with two weights of its own.
fn layers(nodes: usize) -> Result<(Graph, Value)> {
    let mut graph = Graph::new();
    let mut x = graph.input("x", DType::F32, [1, WIDTH]);
    for _ in 0..nodes / 5 {
        let gain = graph.constant("gain", Array::new([WIDTH], &[1f32; WIDTH])?);
        let w = graph.constant("w", Array::new([WIDTH, WIDTH], &[0.01f32; WIDTH * WIDTH])?);
        let normed = graph.rms_norm(x, 1e-5)?;
        let scaled = graph.mul(normed, gain)?;
        let product = graph.mul_mat(w, scaled)?;
        let activated = graph.silu(product)?;
        x = graph.add(x, activated)?;
    }
    Ok((graph, x))
}

/// Tiny elementwise nodes, each reading the one before.
fn chain(nodes: usize) -> Result<(Graph, Value)> {
    let mut graph = Graph::new();
    let x = graph.input("x", DType::F32, [1, WIDTH]);
    let y = (0..nodes)
        .try_fold(x, |y, node| if node % 2 == 0 { graph.add(y, x) } else { graph.neg(y) })?;
    Ok((graph, y))
}

/// Products and rotations that all read the input, and a chain that sums them.
fn fan(nodes: usize) -> Result<(Graph, Value)> {
    let mut graph = Graph::new();
    let x = graph.input("x", DType::F32, [1, 1, WIDTH]);
    let positions = graph.input("positions", DType::I32, [1]);
    let base = Attrs::new().with("base", 1e4);
    let mut parts = Vec::new();
    for _ in 0..nodes / 4 {
        let w = graph.constant("w", Array::new([WIDTH, WIDTH], &[0.01f32; WIDTH * WIDTH])?);
        parts.push(graph.mul_mat(w, x)?);
        parts.push(graph.node("rope", &[Some(x), Some(positions)], &base)?);
    }
    let y = parts.into_iter().try_fold(x, |sum, part| graph.add(sum, part))?;
    Ok((graph, y))
}

/// The median of five, in seconds. What `work` returns is dropped outside the timing.
fn median<T>(mut work: impl FnMut() -> Result<T>) -> Result<f64> {
    let time = |_| {
        let start = Instant::now();
        work().map(|_result| start.elapsed().as_secs_f64())
    };
    let mut times = (0..5).map(time).collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    Ok(times[2])
}

fn main() -> Result<()> {
    let registry = std::env::args_os()
        .skip(1)
        .fold(Registry::builder(), |builder, path| builder.plugin(path))
        .build()?;
    println!("devices: {:?}", registry.devices());
    for (name, build) in [("chain", chain as fn(_) -> _), ("layers", layers), ("fan", fan)] {
        for nodes in [10_000, 100_000] {
            let (graph, y) = build(nodes)?;
            let seconds = median(|| registry.plan(&graph, [y]))?;
            println!("planning {nodes:>7} nodes ({name}): {:.1} ms", seconds * 1e3);
        }
    }
    let (graph, y) = chain(10_000)?;
    let cpu = registry.workspace(&Policy::default().with_devices(["cpu"]))?;
    let mut session = cpu.plan(&graph, [y])?.compile()?;
    let mut run = session.start();
    run.write(graph.values().next().expect("the input comes first"), &[1f32; WIDTH])?;
    let seconds = median(|| (0..20).try_for_each(|_| run.execute().and_then(|()| run.finish())))?;
    println!("replaying on the CPU: {:.3} µs a node", seconds / 20.0 / 10_000.0 * 1e6);
    Ok(())
}
