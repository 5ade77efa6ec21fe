//! Long uses of the runtime, for the test and for the example `endurance`. Each panics if it fails.

use std::path::Path;
use std::time::{Duration, Instant};

use opdock::{Array, DType, Graph, Helper, Policy, Registry, Session, Value};
use opdock_models::{Checkpoint, ContextOptions, Model};
use opdock_tests::gguf::Gguf;

use crate::footprint::Footprint;

const THREADS: usize = 8;
const WIDTH: usize = 32;

/// Where the trials run.
pub struct Bench {
    pub helper: Helper,
    /// `cpu`, and `vulkan` if there is a driver.
    pub devices: &'static [&'static str],
    /// Those of them that run a language model too. A software driver takes seconds to compile one.
    pub model_devices: &'static [&'static str],
    /// The one place for replays and cycles, such as `cpu` or `isolated-vulkan`.
    pub only: Option<String>,
}

/// y = relu(w x) + x, with seeded weights, and each op on one of two devices.
struct Layer {
    weights: Vec<f32>,
    x: Value,
    session: Session,
    random: fastrand::Rng,
}

fn values(random: &mut fastrand::Rng, len: usize) -> Vec<f32> {
    (0..len).map(|_| random.f32() - 0.5).collect()
}

fn on(devices: &[&str]) -> Policy {
    Policy::default().with_devices(devices)
}

impl Layer {
    fn new(registry: &Registry, devices: [&str; 2], seed: u64) -> opdock::Result<Self> {
        let (mut graph, mut random) = (Graph::new(), fastrand::Rng::with_seed(seed));
        let weights = values(&mut random, WIDTH * WIDTH);
        let w = graph.constant("w", Array::new([WIDTH, WIDTH], &weights)?);
        let x = graph.input("x", DType::F32, [1, WIDTH]);
        let product = graph.mul_mat(w, x)?;
        let positive = graph.relu(product)?;
        let y = graph.add(positive, x)?;
        for (value, device) in [product, positive, y].into_iter().zip(devices.iter().cycle()) {
            graph.pin(value, device)?;
        }
        let session = registry.workspace(&on(&devices))?.plan(&graph, [y])?.compile()?;
        Ok(Self { weights, x, session, random })
    }

    /// Runs on new inputs, and checks each result.
    fn replay(&mut self, times: usize) {
        for _ in 0..times {
            let x = values(&mut self.random, WIDTH);
            let [y] = self.session.run([(self.x, &x)]).unwrap();
            for (at, found) in y.to_vec::<f32>().unwrap().into_iter().enumerate() {
                let dot: f32 = self.weights[at * WIDTH..].iter().zip(&x).map(|(w, x)| w * x).sum();
                let expected = dot.max(0.0) + x[at];
                assert!((found - expected).abs() < 1e-4, "{found} is not {expected}");
            }
        }
    }
}

/// The logits after a prompt and after each of three more tokens.
fn decode(model: &Path, registry: &Registry, device: &str) -> opdock_models::Result<Vec<f32>> {
    let options = ContextOptions::default().with_length(8).with_batch(4);
    let model = Model::new(Checkpoint::open(model)?)?;
    let (mut context, mut logits) =
        (model.context(registry.workspace(&on(&[device]))?, options)?, Vec::new());
    for tokens in [&[1, 2, 3, 4][..], &[5], &[6], &[7]] {
        logits.extend(context.feed(0, tokens)?);
    }
    Ok(logits)
}

impl Bench {
    fn registry(&self, isolated: &[&str]) -> Registry {
        let builder = Registry::builder().search(false).self_test(false).threads(2);
        let builder =
            isolated.iter().fold(builder, |all, &name| all.isolate(name, self.helper.clone()));
        builder.build().unwrap()
    }

    /// Each device in this process, then in a child; or only the chosen place.
    pub fn places(&self) -> impl Iterator<Item = (String, &'static str, Option<&'static str>)> {
        let all = self.devices.iter().flat_map(|&device| {
            [
                (device.to_owned(), device, None),
                (format!("isolated-{device}"), device, Some(device)),
            ]
        });
        all.filter(|(place, ..)| self.only.as_ref().is_none_or(|only| only == place))
    }

    /// Eight threads share a registry, and another whose plugins are isolated. Each makes sessions of
    /// its own, on any device or across two, until the time is up. Every fourth is a language model's.
    pub fn share(&self, duration: Duration) {
        let folder = tempfile::tempdir().unwrap();
        let model =
            Gguf::llama(32, 2, 32).with("llama.block_count", 1u32).write(&folder, "tiny.gguf");
        let expected = decode(&model, &self.registry(&[]), "cpu").unwrap();
        // Their drivers start, and their devices are opened, by whichever threads come first.
        let (registries, start) =
            ([self.registry(&[]), self.registry(self.devices)], Instant::now());
        let work = |thread: usize| {
            let (mut random, mut sessions, mut runs) =
                (fastrand::Rng::with_seed(thread as u64), 0, 0);
            while sessions == 0 || start.elapsed() < duration {
                let registry = &registries[random.usize(..2)];
                let devices = [(); 2].map(|()| self.devices[random.usize(..self.devices.len())]);
                if (thread + sessions).is_multiple_of(4) {
                    let device = random.choice(self.model_devices).unwrap();
                    let found = decode(&model, registry, device).unwrap();
                    let is_right = found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-2);
                    assert!(is_right && found.len() == expected.len(), "{device}: {found:?}");
                    runs += 4;
                } else {
                    let times = random.usize(1..100);
                    Layer::new(registry, devices, random.u64(..)).unwrap().replay(times);
                    runs += times;
                }
                sessions += 1;
            }
            (sessions, runs)
        };
        let (sessions, runs) = std::thread::scope(|scope| {
            let threads =
                Vec::from_iter((0..THREADS).map(|thread| scope.spawn(move || work(thread))));
            let counts = threads.into_iter().map(|thread| thread.join().unwrap());
            counts.fold((0, 0), |sum, counts| (sum.0 + counts.0, sum.1 + counts.1))
        });
        let seconds = start.elapsed().as_secs();
        println!(
            "{THREADS} threads for {seconds} s: {sessions} sessions and {runs} runs, all right"
        );
    }

    /// One session is replayed, in each place.
    pub fn replay(&self, times: usize) {
        for (place, device, isolated) in self.places() {
            let mut layer =
                Layer::new(&self.registry(isolated.as_slice()), [device; 2], 1).unwrap();
            // Until a child first trims its heap, what compiling left there would hide growth.
            layer.replay(if isolated.is_some() { 5000 } else { 100 });
            let before = Footprint::now();
            layer.replay(times);
            before.assert_flat(&format!("{times} replays on {place}"), 32 << 10, 0);
        }
    }

    /// A registry is opened, and a graph planned, run and closed with it, in each place.
    pub fn cycle(&self, times: usize) {
        for (place, device, isolated) in self.places() {
            let cycle = |seed| {
                let registry = self.registry(isolated.as_slice());
                Layer::new(&registry, [device; 2], seed as u64).unwrap().replay(2);
            };
            (0..3).for_each(cycle);
            let before = Footprint::now();
            (0..times).for_each(cycle);
            let driver_starts = if place == "vulkan" { times } else { 0 };
            // The allocator and rayon keep a little of the threads that have come and gone.
            before.assert_flat(&format!("{times} cycles on {place}"), 256 << 10, driver_starts);
        }
    }
}
