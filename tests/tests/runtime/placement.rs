//! Where nodes go: against exhaustive search, and in the cases that users care about.

use opdock::{Attrs, DType, Graph, Policy, Precision, Value};
use serde_json::json;

use crate::support::*;

const WIDTH: usize = 64;
const OPS: [&str; 6] = ["exp", "sin", "add", "mul", "maximum", "mul_mat"];
const WEIGHT: usize = 4 * WIDTH * WIDTH;

/// A seeded problem, with a cost function that shares no code with the planner.
struct Puzzle {
    bytes: usize,
    /// The op, and the nodes that it reads; `None` is the input.
    nodes: Vec<(usize, Vec<Option<usize>>)>,
    /// By device: each op's time if it is taken; the launch; the latency and rate of copies; and
    /// how many weights fit.
    seconds: [[Option<f64>; 6]; 3],
    launch: [f64; 3],
    copy: [(f64, f64); 3],
    capacity: [usize; 3],
}

impl Puzzle {
    fn new(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let count = rng.usize(2..=12);
        let operand = |rng: &mut fastrand::Rng, node: usize| {
            node.checked_sub(1 + rng.usize(0..4) * rng.usize(0..2))
        };
        let nodes = (0..count).map(|node| {
            let op = rng.usize(0..8).min(5);
            (
                op,
                (0..if (2..5).contains(&op) { 2 } else { 1 })
                    .map(|_| operand(&mut rng, node))
                    .collect(),
            )
        });
        let nodes = nodes.collect();
        let mut around = |typical: f64| typical * 10f64.powf(2.0 * rng.f64() - 1.0);
        let mut seconds = [[None; 6]; 3];
        for (device, op) in (0..3).flat_map(|device| (0..6).map(move |op| (device, op))) {
            seconds[device][op] = Some(around(if device == 0 { 1e-4 } else { 3e-5 }))
                .filter(|_| device == 0 || around(1.0) > 0.25);
        }
        let (launch, copy) =
            ([0; 3].map(|_| around(1e-5)), [0; 3].map(|_| (around(1e-5), around(1e8))));
        let capacity = [100, rng.usize(0..4), rng.usize(0..4)]
            .map(|weights| if seed.is_multiple_of(2) { 100 } else { weights });
        Self { bytes: 4 * WIDTH, nodes, seconds, launch, copy, capacity }
    }

    fn is_output(&self, node: usize) -> bool {
        self.nodes.iter().all(|(_, inputs)| !inputs.contains(&Some(node)))
    }

    /// What the last node of `devices` adds; `None` if it cannot go there.
    fn added(&self, devices: &[usize]) -> Option<f64> {
        let (&device, earlier) = devices.split_last()?;
        let (op, inputs) = &self.nodes[earlier.len()];
        let here = || {
            (0..earlier.len()).filter(|&node| earlier[node] == device).map(|node| &self.nodes[node])
        };
        if *op == 5 && here().filter(|(op, _)| *op == 5).count() == self.capacity[device] {
            return None;
        }
        let side = |device: usize| self.copy[device].0 + self.bytes as f64 / self.copy[device].1;
        let mut total = self.seconds[device][*op]?
            + if earlier.last() == Some(&device) { 0.0 } else { self.launch[device] };
        for (position, input) in inputs.iter().enumerate() {
            if !inputs[..position].contains(input) && here().all(|(_, read)| !read.contains(input))
            {
                // Device 0 is the processor, whose side of a copy is free.
                total += match input.map(|node| earlier[node]) {
                    Some(from) if from == device => 0.0,
                    Some(from) => {
                        [from, device].into_iter().filter(|&end| end != 0).map(side).sum()
                    }
                    None => side(device),
                };
            }
        }
        Some(total + if self.is_output(earlier.len()) { side(device) } else { 0.0 })
    }

    /// Tries every placement, but for those that cost more than the best before they are complete.
    fn search(&self, devices: &mut Vec<usize>, so_far: f64, best: &mut f64) {
        if devices.len() == self.nodes.len() {
            *best = so_far;
            return;
        }
        for device in 0..3 {
            devices.push(device);
            if let Some(total) =
                self.added(devices).map(|added| so_far + added).filter(|total| total < best)
            {
                self.search(devices, total, best);
            }
            devices.pop();
        }
    }

    fn planned(&self) -> (Vec<usize>, f64) {
        let specs = (0..3).map(|device| {
            let times = || OPS.into_iter().zip(self.seconds[device]);
            json!({
                "kind": if device == 0 { "cpu" } else { "card" },
                "launch": self.launch[device], "copy_latency": self.copy[device].0, "copy_bandwidth": self.copy[device].1,
                "seconds": times().filter_map(|(op, seconds)| Some((op.to_owned(), json!(seconds?)))).collect::<serde_json::Map<_, _>>(),
                "refuses": times().filter(|(_, seconds)| seconds.is_none()).map(|(op, _)| op).collect::<Vec<_>>(),
            })
        });
        let limit = |device: usize| {
            (format!("mock:{device}"), self.capacity[device] * WEIGHT + WEIGHT * 3 / 4)
        };
        let mut policy = on("mock:0,mock:1,mock:2").with_explain(true);
        policy.memory_limits = (0..3).map(limit).collect();
        let mut graph = Graph::new();
        let (x, mut results) = (graph.input("x", DType::F32, [1, WIDTH]), Vec::<Value>::new());
        for (op, inputs) in &self.nodes {
            let weight = (*op == 5).then(|| graph.constant("w", array(0, &[WIDTH, WIDTH])));
            let operands = weight
                .into_iter()
                .chain(inputs.iter().map(|input| input.map_or(x, |node| results[node])));
            results.push(
                graph
                    .node(OPS[*op], &operands.map(Some).collect::<Vec<_>>(), &Attrs::new())
                    .unwrap(),
            );
        }
        let outputs =
            (0..results.len()).filter(|&node| self.is_output(node)).map(|node| results[node]);
        let plan =
            mocks(specs.collect()).workspace(&policy).unwrap().plan(&graph, outputs).unwrap();
        (
            plan.nodes().iter().map(|node| node.device["mock:".len()..].parse().unwrap()).collect(),
            plan.seconds().unwrap(),
        )
    }
}

#[test]
fn placement_is_near_the_best_that_exhaustive_search_finds() {
    let mut mixed = 0;
    let excesses: Vec<f64> = (0..200)
        .map(|seed| {
            let (puzzle, mut best) = (Puzzle::new(seed), f64::INFINITY);
            puzzle.search(&mut Vec::new(), 0.0, &mut best);
            let (devices, predicted) = puzzle.planned();
            let cost: f64 = (1..=devices.len())
                .map(|count| puzzle.added(&devices[..count]).expect("the plan is allowed"))
                .sum();
            // Moving independent splits together can only save launches.
            assert!(predicted <= cost * (1.0 + 1e-9) && cost >= best * (1.0 - 1e-9), "seed {seed}");
            mixed += usize::from(devices.iter().any(|&device| device != devices[0]));
            cost / best - 1.0
        })
        .collect();
    let (mean, worst) =
        (excesses.iter().sum::<f64>() / 200.0, excesses.iter().copied().fold(0.0, f64::max));
    println!(
        "{mixed} plans use several devices; over the best by {:.3}% on average, {:.3}% at worst",
        100.0 * mean,
        100.0 * worst
    );
    assert!(mixed > 100 && mean <= 0.02 && worst <= 0.10);
}

#[test]
fn a_tiny_graph_stays_off_the_card_and_a_cheap_op_stays_with_its_neighbours() -> opdock::Result<()>
{
    for (width, expected) in [(8, "mock:0"), (4096, "mock:1")] {
        let (mut graph, _, y) = layers(&[phantom(&[width, width])], 1);
        let (cheap, w) = (graph.exp(y)?, graph.constant("last", phantom(&[width, width])));
        let y = graph.mul_mat(w, cheap)?;
        let plan = workspace(json!([processor(), {}])).plan(&graph, [y])?;
        assert!(plan.nodes().iter().all(|node| node.device == expected), "{plan}");
        assert!(width == 8 || plan.nodes()[1].reason.contains("beside its neighbours"), "{plan}");
    }
    Ok(())
}

#[test]
fn weights_that_are_mostly_unread_leave_a_full_card_first() -> opdock::Result<()> {
    let mut graph = Graph::new();
    let (mut x, id) = (graph.input("x", DType::F32, [1, 4096]), graph.input("id", DType::I32, [1]));
    for layer in 0..6 {
        let (table, w) = (
            graph.constant("table", phantom(&[4096, 4096])),
            graph.constant("w", phantom(&[4096, 4096])),
        );
        let row = graph.named(format!("expert{layer}")).get_rows(table, id)?;
        let sum = graph.add(x, row)?;
        x = graph.named(format!("dense{layer}")).mul_mat(w, sum)?;
    }
    let plan = workspace(json!([processor(), {"heap": 450 << 20}])).plan(&graph, [x])?;
    for layer in 0..6 {
        assert_eq!(
            [
                device_of(&plan, &format!("dense{layer}")),
                device_of(&plan, &format!("expert{layer}"))
            ],
            ["mock:1", "mock:0"]
        );
    }
    Ok(())
}

#[test]
fn experts_leave_a_full_card_before_dense_weights_do() -> opdock::Result<()> {
    let mut graph = Graph::new();
    let mut x = graph.input("x", DType::F32, [1, 1, 1024]);
    let ids = graph.input("ids", DType::I32, [1, 1]);
    for layer in 0..6 {
        let experts = graph.constant("experts", phantom(&[16, 1024, 1024]));
        let (up, down) = (phantom(&[8192, 1024]), phantom(&[1024, 8192]));
        let (up, down) = (graph.constant("up", up), graph.constant("down", down));
        x = graph.named(format!("experts{layer}")).mul_mat_id(experts, x, ids)?;
        x = graph.named(format!("up{layer}")).mul_mat(up, x)?;
        x = graph.named(format!("down{layer}")).mul_mat(down, x)?;
    }
    let mut machine = json!([processor(), {"heap": 450 << 20, "claims_all": true}]);
    machine[0]["claims_all"] = json!(true);
    let plan = workspace(machine).plan(&graph, [x])?;
    for node in plan.nodes() {
        assert_eq!(node.device == "mock:0", node.name.starts_with("experts"), "{plan}");
    }
    Ok(())
}

#[test]
fn a_long_prompt_streams_the_weights_that_decoding_leaves_on_the_host() -> opdock::Result<()> {
    let weights: Vec<_> = (0..12).map(|seed| array(seed, &[256, 256]).into()).collect();
    let ((decode, _, token), (prefill, x, y)) = (layers(&weights, 1), layers(&weights, 16));
    let card = json!({"heap": 2 << 20, "launch": 1e-7, "node": 1e-7, "copy_latency": 1e-7});
    let workspace = workspace(json!([processor(), card]));
    workspace.reserve(&prefill, [y])?;
    let (decode, plan) = (workspace.plan(&decode, [token])?, workspace.plan(&prefill, [y])?);
    let on_host = decode.nodes().iter().filter(|node| node.device == "mock:0").count();
    assert!((5..=7).contains(&on_host) && decode.copies().len() == 1, "{decode}");
    assert!(plan.nodes().iter().all(|node| node.device == "mock:1"), "{plan}");
    assert_eq!(plan.copies().iter().filter(|copy| copy.from == "host").count(), on_host);

    let input = values(99, 16 * 256);
    let expected =
        self::workspace(json!([{}])).plan(&prefill, [y])?.compile()?.run_all([(x, &input)])?;
    assert_eq!(plan.compile()?.run_all([(x, &input)])?, expected);
    Ok(())
}

#[test]
fn a_software_device_is_not_even_opened_unless_it_is_needed() -> opdock::Result<()> {
    let (graph, _, y) = layers(&vec![phantom(&[256, 256]); 1], 1);
    let registry = mocks(json!([processor(), {"kind": "software"}]));
    let plan = |policy: Policy| registry.workspace(&policy).unwrap().plan(&graph, [y]).unwrap();
    let lines = logs(|| assert_eq!(device_of(&plan(on("mock:0,mock:1")), "layer0"), "mock:0"));
    assert!(
        lines.contains(&"mock: 0 open".to_owned()) && !lines.contains(&"mock: 1 open".to_owned())
    );
    assert_eq!(device_of(&plan(on("mock:0,mock:1").with_preferred("mock:1")), "layer0"), "mock:1");
    assert_eq!(
        device_of(&plan(on("mock:0,mock:1").with_memory_limit("mock", 4096)), "layer0"),
        "mock:1"
    );
    Ok(())
}

#[test]
fn a_preferred_device_that_overflows_gets_one_piece() -> opdock::Result<()> {
    let mut graph = Graph::new();
    let mut x = graph.input("x", DType::F32, [1, 256]);
    for _ in 0..8 {
        let (gain, w) =
            (graph.constant("gain", phantom(&[256])), graph.constant("w", phantom(&[256, 256])));
        let scaled = graph.mul(x, gain)?;
        let product = graph.mul_mat(w, scaled)?;
        x = graph.add(x, product)?;
    }
    let policy = on("mock:0,mock:1").with_preferred("mock:1").with_memory_limit("mock:1", 1 << 20);
    let plan = mocks(json!([processor(), {"node": 1.0}])).workspace(&policy)?.plan(&graph, [x])?;
    let pieces: Vec<_> = plan
        .nodes()
        .chunk_by(|a, b| a.device == b.device)
        .map(|piece| (piece[0].device.as_str(), piece.len()))
        .collect();
    assert_eq!(pieces, [("mock:1", 10), ("mock:0", 14)], "{plan}");
    Ok(())
}

#[test]
fn a_precise_node_avoids_reduced_precision() -> opdock::Result<()> {
    for (precise, expected) in
        [(false, ("mock:1", Precision::Reduced)), (true, ("mock:0", Precision::Full))]
    {
        let mut graph = Graph::new();
        let (w, x) =
            (graph.constant("w", phantom(&[2048, 2048])), graph.input("x", DType::F32, [64, 2048]));
        let y = graph.op(opdock::Op::MulMat { w, x, precise })?;
        let plan = workspace(json!([processor(), {"is_reduced": true}])).plan(&graph, [y])?;
        assert_eq!((plan.nodes()[0].device.as_str(), plan.nodes()[0].precision), expected);
    }
    Ok(())
}
