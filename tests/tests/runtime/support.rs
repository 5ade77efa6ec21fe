//! Registries over described devices, seeded data, and the log of the mock's calls.

use std::sync::{Arc, Mutex};

use opdock::{Array, Builder, Constant, DType, Graph, Plan, Policy, Registry, Value, Workspace};
use opdock_tests::plugin_path;

/// The built-in plugins alone, with nothing from this machine's folders or caches. The self-test is
/// off, since its calls would be in the mock's log.
pub fn builder() -> Builder {
    Registry::builder().search(false).cache_dir(None).threads(2).self_test(false)
}

/// The built-in plugins, and `mock:0`, `mock:1`, … as described.
pub fn mocks(devices: serde_json::Value) -> Registry {
    builder()
        .plugin(plugin_path("opdock-mock"))
        .option("mock.devices", devices.to_string())
        .build()
        .unwrap()
}

pub fn on(devices: &str) -> Policy {
    Policy::default().with_devices(devices.split(','))
}

/// A workspace on the described devices alone.
pub fn workspace(devices: serde_json::Value) -> Workspace {
    let ids: Vec<_> =
        (0..devices.as_array().unwrap().len()).map(|index| format!("mock:{index}")).collect();
    mocks(devices).workspace(&on(&ids.join(","))).unwrap()
}

/// A processor: slow at products, and free to launch.
pub fn processor() -> serde_json::Value {
    serde_json::json!({"kind": "cpu", "heap": 0, "host_heap": 1u64 << 40, "launch": 1e-7, "node": 1e-7,
        "bandwidth": 5e10, "flops": 1e11, "copy_latency": 1e-8, "copy_bandwidth": 5e10})
}

pub fn values(seed: u64, len: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| rng.f32() * 2.0 - 1.0).collect()
}

pub fn array(seed: u64, shape: &[usize]) -> Array {
    Array::new(shape, &values(seed, shape.iter().product())).unwrap()
}

/// A weight of zeros that takes no memory until it is loaded.
pub fn phantom(shape: &[usize]) -> Constant {
    let bytes = 4 * shape.iter().product::<usize>();
    let file = tempfile::tempfile().unwrap();
    file.set_len(bytes as u64).unwrap();
    // SAFETY: the file has no name, so nothing else can change it.
    let map = unsafe { memmap2::Mmap::map(&file) }.unwrap();
    // SAFETY: it is a shared mapping of a file.
    unsafe { Constant::mapped(DType::F32, shape, Arc::new(map), 0) }.unwrap()
}

/// An input of `rows` rows through each square weight in turn. The nodes are `layer0`, `layer1`, ….
pub fn layers(weights: &[Constant], rows: usize) -> (Graph, Value, Value) {
    let mut graph = Graph::new();
    let x = graph.input("x", DType::F32, [rows, weights[0].row_len()]);
    let y = weights.iter().enumerate().fold(x, |x, (index, weight)| {
        let w = graph.constant(&format!("w{index}"), weight);
        graph.named(format!("layer{index}")).mul_mat(w, x).unwrap()
    });
    (graph, x, y)
}

pub fn device_of<'a>(plan: &'a Plan, node: &str) -> &'a str {
    &plan.nodes().iter().find(|planned| planned.name == node).unwrap().device
}

pub fn held(plan: &Plan, device: &str) -> usize {
    plan.memory().iter().filter(|used| used.device == device).map(|used| used.total()).sum()
}

#[track_caller]
pub fn assert_close(actual: &Array, expected: &Array, tolerance: f32, what: &str) {
    assert_eq!(actual.ty(), expected.ty(), "{what}");
    let pairs = actual.to_vec::<f32>().unwrap().into_iter().zip(expected.to_vec::<f32>().unwrap());
    for (index, (actual, expected)) in pairs.enumerate() {
        let close =
            actual == expected || (actual - expected).abs() <= tolerance * expected.abs().max(1.0);
        assert!(close, "{what}: value {index} is {actual}, not {expected}");
    }
}

#[track_caller]
pub fn assert_error<T>(result: opdock::Result<T>, words: &[&str]) {
    let message = result.err().expect("it should fail").to_string();
    assert!(words.iter().all(|word| message.contains(word)), "expected {words:?} in: {message}");
}

/// What plugins and the runtime log on this thread while `work` runs, a line each.
pub fn logs(work: impl FnOnce()) -> Vec<String> {
    thread_local!(static LINES: Mutex<Option<Vec<String>>> = const { Mutex::new(None) });
    struct Writer;
    impl std::io::Write for Writer {
        fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
            LINES.with(|lines| {
                lines
                    .lock()
                    .unwrap()
                    .iter_mut()
                    .for_each(|lines| lines.push(String::from_utf8_lossy(line).trim().to_owned()))
            });
            Ok(line.len())
        }
        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    let is_listening = |_: &tracing::Metadata| LINES.with(|lines| lines.lock().unwrap().is_some());
    use tracing_subscriber::prelude::*;
    let layer = tracing_subscriber::fmt::layer()
        .without_time()
        .with_level(false)
        .with_target(false)
        .with_writer(|| Writer);
    let filter =
        tracing_subscriber::filter::dynamic_filter_fn(move |metadata, _| is_listening(metadata));
    static INSTALL: std::sync::Once = std::sync::Once::new();
    INSTALL.call_once(|| {
        tracing::subscriber::set_global_default(
            tracing_subscriber::registry().with(layer.with_filter(filter)),
        )
        .unwrap()
    });
    LINES.with(|lines| *lines.lock().unwrap() = Some(Vec::new()));
    work();
    LINES.with(|lines| lines.lock().unwrap().take().unwrap())
}

/// The most that a mock device held, by its log.
pub fn peak_held(lines: &[String], device: usize) -> usize {
    let prefix = format!("mock: {device} holds ");
    lines.iter().filter_map(|line| line.strip_prefix(&prefix)?.parse().ok()).max().unwrap_or(0)
}
