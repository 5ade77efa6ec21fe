//! Any graph, any pattern of support and any budget gives the CPU's result or a clear refusal.
//!
//! The mock fails a group whose tensors overlap and scribbles over its scratch, and a tensor that is
//! overwritten while it is live changes the result.

use opdock::{Array, Attrs, DType, Error, Graph, Policy, State, Value, Workspace};
use serde_json::json;

use crate::support::*;

const SIDE: usize = 8;

struct Sample {
    graph: Graph,
    input: Value,
    outputs: Vec<Value>,
    state: State,
}

/// Square values that stay near 1, so that results can be compared closely.
fn sample(rng: &mut fastrand::Rng) -> opdock::Result<Sample> {
    let (mut graph, state) = (Graph::new(), State::new(array(rng.u64(..), &[SIDE, SIDE])));
    let input = graph.input("x", DType::F32, [SIDE, SIDE]);
    let mut version = graph.state("state", &state);
    let mut known = vec![input, version];
    for _ in 0..rng.usize(1..40) {
        let mut pick = || known[known.len() - 1 - rng.usize(..known.len()) * rng.usize(..3) / 2];
        let (a, b) = (pick(), pick());
        let mut order: Vec<i32> = (0..SIDE as i32).collect();
        rng.shuffle(&mut order);
        let value = match rng.usize(..10) {
            0 => graph.constant("w", array(rng.u64(..), &[SIDE, SIDE])),
            1 => graph.permute(a, vec![1, 0])?,
            2 => {
                let column = graph.slice(b, 1, 3, 4)?;
                graph.maximum(a, column)?
            }
            3 => {
                let w = if rng.bool() {
                    graph.constant("w", array(rng.u64(..), &[SIDE, SIDE]))
                } else {
                    b
                };
                let product = graph.node(
                    ["mul_mat", "out_prod"][rng.usize(..2)],
                    &[Some(w), Some(a)],
                    &Attrs::new(),
                )?;
                graph.scale(product, 1.0 / SIDE as f32)?
            }
            4 => {
                let ids = graph.constant("ids", Array::new([SIDE], &order)?);
                graph.get_rows(a, ids)?
            }
            5 => {
                let (rows, ids) = (
                    graph.slice(a, 0, 1, 4)?,
                    graph.constant("ids", Array::new([3], &order[..3])?),
                );
                version = graph.set_rows(version, rows, ids)?;
                version
            }
            6 => {
                graph.node(["mul", "swiglu"][rng.usize(..2)], &[Some(a), Some(b)], &Attrs::new())?
            }
            7 => {
                let difference = graph.sub(a, b)?;
                graph.sin(difference)?
            }
            _ => graph.node(
                ["tanh", "soft_max", "cos", "sigmoid", "abs"][rng.usize(..5)],
                &[Some(a)],
                &Attrs::new(),
            )?,
        };
        known.push(value);
    }
    let outputs =
        (0..3).map(|_| known[rng.usize(..known.len())]).chain(known.last().copied()).collect();
    Ok(Sample { graph, input, outputs, state })
}

/// The outputs of two runs, and the state after them.
fn run(workspace: &Workspace, sample: &Sample) -> opdock::Result<Vec<Array>> {
    let mut session = workspace.plan(&sample.graph, sample.outputs.clone())?.compile()?;
    let mut results = Vec::new();
    for seed in 0..2 {
        results.extend(session.run_all([(sample.input, &values(seed, SIDE * SIDE))])?);
    }
    results.push(workspace.read_state(&sample.state).unwrap_or_else(|_| array(0, &[])));
    Ok(results)
}

#[test]
fn every_graph_gives_the_cpus_result_or_a_refusal_and_keeps_its_budgets() {
    let cpu = builder().build().unwrap();
    let (mut right, mut unsupported, mut no_room) = (0, 0, 0);
    for seed in 0..1500 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut sample = sample(&mut rng).unwrap();
        let expected = run(&cpu.workspace(&on("cpu")).unwrap(), &sample).unwrap();

        let count = rng.usize(1..=3);
        let specs = (0..count).map(|_| {
            let ops = "add mul div maximum exp sqrt sin max_rows mul_mat get_rows set_rows cast"
                .split(' ');
            json!({
                "refuses": ops.filter(|_| rng.f32() < 0.04 * count as f32).collect::<Vec<_>>(),
                "kind": (["cpu", "card", "software"][rng.usize(..3)]),
                "prepare": if rng.bool() { "fuse" } else { "" },
                "alignment": 4 << rng.usize(..6),
                "max_size": if rng.bool() { 1 << 30 } else { 1024 },
                "node": 1e-5 * (0.1 + rng.f64()), "launch": 1e-6, "copy_latency": 1e-6,
            })
        });
        let registry = mocks(specs.collect());
        let ids: Vec<_> = (0..count).map(|index| format!("mock:{index}")).collect();
        let limits: Vec<_> = ids.iter().map(|id| (id.clone(), 1 << rng.usize(10..17))).collect();
        let prefer = Some(ids[0].clone()).filter(|_| rng.f32() < 0.2);
        for value in sample.graph.values().filter(|_| rng.f32() < 0.01) {
            _ = sample.graph.pin(value, &ids[count - 1]);
        }
        let mut policy = Policy::default().with_devices(ids);
        policy.prefer = prefer;
        policy.memory_limits = limits.clone();

        let mut outcome = None;
        let lines = logs(|| outcome = Some(run(&registry.workspace(&policy).unwrap(), &sample)));
        for (device, (_, limit)) in limits.iter().enumerate() {
            assert!(peak_held(&lines, device) <= *limit, "seed {seed}");
        }
        match outcome.unwrap() {
            Ok(results) => {
                results.iter().zip(&expected).for_each(|(result, expected)| {
                    assert_close(result, expected, 1e-4, &format!("seed {seed}"))
                });
                right += 1;
            }
            Err(Error::Unsupported { refusals, .. }) if !refusals.is_empty() => unsupported += 1,
            Err(Error::NoRoom(_)) => {
                policy.memory_limits.clear();
                let unlimited = run(&registry.workspace(&policy).unwrap(), &sample);
                assert!(!matches!(unlimited, Err(Error::NoRoom(_))), "seed {seed}: {unlimited:?}");
                no_room += 1;
            }
            Err(other) => panic!("seed {seed}: {other}"),
        }
    }
    println!("{right} right, {unsupported} unsupported, {no_room} without room");
    assert!(right > 700 && unsupported > 50 && no_room > 50);
}
