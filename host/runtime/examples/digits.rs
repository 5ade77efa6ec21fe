//! Trains a small convolutional network with f16 kernels to read handwritten digits.
//!
//! ```text
//! cargo run --release -p opdock --example digits -- digits.csv [DEVICE]
//! ```
//!
//! A line of the file is an image's 8 × 8 values from 0 to 16, and then its digit. That is the form
//! of "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak, UCI Machine Learning
//! Repository, CC BY 4.0), which scikit-learn also ships. Every fifth image is held out, and the
//! exit status is 1 unless 95% of those are read right.

use opdock::ops::PoolMode;
use opdock::train::{Objective, Optimiser, Trainer};
use opdock::{Array, DType, Graph, Policy, Registry, State, Value};

const BATCH: usize = 32;
const PASSES: usize = 12;
const RATE: f32 = 5e-3;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

struct Digit {
    pixels: Vec<f32>,
    label: i32,
}

fn read(path: &str) -> Result<Vec<Digit>> {
    let parse = |(number, line): (usize, &str)| {
        let values: Option<Vec<u8>> = line.split(',').map(|x| x.trim().parse().ok()).collect();
        match values.as_deref() {
            Some([pixels @ .., label @ 0..10]) if pixels.len() == 64 => {
                let pixels = pixels.iter().map(|&ink| f32::from(ink) / 16.0).collect();
                Ok(Digit { pixels, label: (*label).into() })
            }
            _ => Err(format!("{path}: line {number} is not 64 values and a digit").into()),
        }
    };
    let text = std::fs::read_to_string(path).map_err(|error| format!("{path}: {error}"))?;
    (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()).map(parse).collect()
}

/// The weights, each uniform within ±√(6 / its inputs), and the biases of the two convolutions.
fn parameters() -> Result<Vec<State>> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut weight = |shape: &[usize]| {
        let inputs: usize = shape[1..].iter().product();
        let draw = |_| (2.0 * random.f32() - 1.0) * (6.0 / inputs as f32).sqrt();
        Array::new(shape, &Vec::from_iter((0..shape[0] * inputs).map(draw))).map(State::new)
    };
    let bias = |channels| State::zeros(DType::F32, [channels, 1, 1]);
    Ok(vec![
        weight(&[16, 1, 3, 3])?,
        bias(16)?,
        weight(&[32, 16, 3, 3])?,
        bias(32)?,
        weight(&[10, 128])?,
    ])
}

/// The graph for so many images, its input, its parameters and its logits.
fn network(parameters: &[State], count: usize) -> Result<(Graph, Value, Vec<Value>, Value)> {
    let mut graph = Graph::new();
    let images = graph.input("images", DType::F32, [count, 1, 8, 8]);
    let add = |(index, state)| graph.state(&format!("parameter{index}"), state);
    let (parameters, mut x) = (Vec::from_iter(parameters.iter().enumerate().map(add)), images);
    for &[kernels, bias] in parameters.as_chunks().0 {
        let kernels = graph.cast(kernels, DType::F16)?;
        x = graph.conv_2d(kernels, x, [1, 1], [1, 1], [1, 1])?;
        x = graph.add(x, bias).and_then(|x| graph.relu(x))?;
        x = graph.pool_2d(x, PoolMode::Max, [2, 2], [2, 2], [0, 0])?;
    }
    let features = graph.reshape(x, vec![count as i64, -1])?;
    let logits = graph.mul_mat(parameters[4], features)?;
    Ok((graph, images, parameters, logits))
}

fn pixels(digits: &[&Digit]) -> opdock::Result<Array> {
    let values = Vec::from_iter(digits.iter().flat_map(|digit| &digit.pixels).copied());
    Array::new([digits.len(), 1, 8, 8], &values)
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let digits = read(&arguments.next().ok_or("usage: digits FILE.csv [DEVICE]")?)?;
    let unseen = Vec::from_iter(digits.iter().step_by(5));
    let mut seen = Vec::from_iter(digits.chunks(5).flat_map(|five| &five[1..]));
    let policy = Policy::default().with_devices(arguments);
    let (workspace, parameters) = (Registry::discover()?.workspace(&policy)?, parameters()?);

    let (mut graph, images, trained, logits) = network(&parameters, BATCH)?;
    let labels = graph.input("labels", DType::I32, [BATCH]);
    let loss = graph.cross_entropy_loss(logits, labels)?;
    let objective = Objective::new(graph, loss, trained);
    let mut trainer = Trainer::new(&workspace, objective, Optimiser::default())?;
    for pass in 0..PASSES {
        fastrand::Rng::with_seed(pass as u64).shuffle(&mut seen);
        let mut total = 0.0;
        for batch in seen.chunks_exact(BATCH) {
            let answers = Array::new([BATCH], &Vec::from_iter(batch.iter().map(|x| x.label)))?;
            total += trainer.accumulate([(images, &pixels(batch)?), (labels, &answers)])?;
            trainer.update(RATE * (1.0 - pass as f32 / PASSES as f32))?;
        }
        println!("pass {}: loss {:.4}", pass + 1, total / (seen.len() / BATCH) as f32);
    }

    // Another graph in the same workspace reads the same state.
    let (mut graph, images, _, logits) = network(&parameters, unseen.len())?;
    let guesses = graph.argmax(logits)?;
    let [guesses] =
        workspace.plan(&graph, [guesses])?.compile()?.run([(images, &pixels(&unseen)?)])?;
    let right = guesses
        .to_vec::<i32>()?
        .iter()
        .zip(&unseen)
        .filter(|(x, digit)| **x == digit.label)
        .count();
    let percent = 100.0 * right as f32 / unseen.len() as f32;
    println!("{right} of {} held-out images are read right: {percent:.1}%", unseen.len());
    if percent >= 95.0 { Ok(()) } else { Err("that is under 95%".into()) }
}
