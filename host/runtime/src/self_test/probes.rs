//! The kernels that a self-test compares: those that a model leans on, at sizes that reach both the
//! paths for one token and the tiled ones. Nearly all of the time goes to compiling them.

use std::ops::Range;
use std::time::{Duration, Instant};

use opdock_sdk::ErrorKind;

use crate::{Array, DType, Device, Difference, Error, Graph, Result, TensorType, Value, Workspace};

/// Far above what rounding to f16 or to 8 bits does, and far below garbage.
const TOLERANCE: f64 = 1e-3;
/// A prompt's rows: several tiles and a ragged one.
const MANY: usize = 72;
const WIDTH: usize = 512;

/// How a device did.
pub enum Outcome {
    Right {
        kernels: usize,
    },
    Wrong(String),
    /// It gave an error, and no values.
    Failed(String),
}

#[derive(Default)]
pub struct Probes {
    graph: Graph,
    inputs: Vec<(Value, Array)>,
    /// The results that both devices can compute, with what each is.
    results: Vec<(Value, String)>,
    expected: Vec<Array>,
}

impl Probes {
    pub fn new(device: &Device, referee: &Device) -> Result<Self> {
        let mut probes = Self::default();
        // The most telling first, since a deadline may cut off the rest.
        probes.product(DType::Q4_K, MANY)?;
        probes.product(DType::Q4_K, 1)?;
        probes.product(DType::F16, MANY)?;
        probes.attention(MANY)?;
        probes.attention(1)?;
        probes.norm()?;
        probes.product(DType::F16, 1)?;
        probes.product(DType::Q6_K, 1)?;
        probes.product(DType::F32, MANY)?;
        for workspace in [device, referee].map(Workspace::alone) {
            probes.results.retain(|(result, _)| workspace.plan(&probes.graph, [*result]).is_ok());
        }
        probes.expected = probes.run_on(referee, 0..probes.len())?;
        Ok(probes)
    }

    pub fn len(&self) -> usize {
        self.results.len()
    }

    /// Tries those from `first` on, as many at a time as there is time for at the slowest pace so
    /// far, so that a plugin can compile them together. It is an error if the device has no memory
    /// for the test.
    pub fn try_on(
        &self,
        device: &Device,
        first: usize,
        deadline: Option<Instant>,
    ) -> Result<Outcome> {
        let first = first.min(self.len());
        let (mut done, mut slowest) = (first, Duration::ZERO);
        loop {
            let began = Instant::now();
            let affordable = match deadline {
                None => usize::MAX,
                Some(_) if done == first => 1,
                // Half of the time is kept for the next kernels being slower.
                Some(end) => {
                    (end.saturating_duration_since(began).div_duration_f64(slowest) / 2.0) as usize
                }
            };
            let batch = done..done + affordable.min(self.len() - done);
            if batch.is_empty() {
                return Ok(Outcome::Right { kernels: done });
            }
            match self.try_some(device, batch.clone())? {
                Outcome::Right { kernels } => done += kernels,
                other => return Ok(other),
            }
            slowest = slowest.max(began.elapsed() / batch.len() as u32);
        }
    }

    fn try_some(&self, device: &Device, batch: Range<usize>) -> Result<Outcome> {
        let actual = match self.run_on(device, batch.clone()) {
            Ok(actual) => actual,
            Err(
                error @ (Error::NoRoom(_) | Error::Plugin { kind: ErrorKind::OutOfMemory, .. }),
            ) => {
                return Err(error);
            }
            Err(Error::Plugin { message, .. }) => return Ok(Outcome::Failed(message)),
            Err(error) => return Ok(Outcome::Failed(error.to_string())),
        };
        for (index, actual) in batch.zip(&actual) {
            let (difference, what) =
                (Difference::between(actual, &self.expected[index])?, &self.results[index].1);
            tracing::debug!("{device}: self-test of {what}: {difference}");
            if difference.exceeds(TOLERANCE) {
                return Ok(Outcome::Wrong(format!("{what} is wrong ({difference})")));
            }
        }
        Ok(Outcome::Right { kernels: actual.len() })
    }

    fn run_on(&self, device: &Device, batch: Range<usize>) -> Result<Vec<Array>> {
        let results = self.results[batch].iter().map(|(result, _)| *result);
        let mut session = Workspace::alone(device).plan(&self.graph, results)?.compile()?;
        session.run_all(self.inputs.iter().map(|(input, values)| (*input, values)))
    }

    fn product(&mut self, dtype: DType, rows: usize) -> Result<()> {
        let weights = self.random(dtype, [160, WIDTH])?;
        let w = self.graph.constant("w", weights);
        let x = self.input(self.random(DType::F32, [rows, WIDTH])?);
        let what = format!("the product of {dtype} weights and {}", tokens(rows));
        self.results.push((self.graph.mul_mat(w, x)?, what));
        Ok(())
    }

    /// Causal, with grouped heads, over a cache that is not full.
    fn attention(&mut self, queries: usize) -> Result<()> {
        const HEAD: usize = 64;
        const FILLED: usize = 100;

        let q = self.input(self.random(DType::F32, [4, queries, HEAD])?);
        let k = self.input(self.random(DType::F16, [2, 128, HEAD])?);
        let v = self.input(self.random(DType::F16, [2, 128, HEAD])?);
        let ranges = (FILLED - queries..FILLED).flat_map(|last| [0, last as i32 + 1]);
        let ranges = self.input(Array::new([queries, 2], &Vec::from_iter(ranges))?);
        // At this scale the scores spread enough for a wrong one to show.
        let result = self.graph.flash_attn(q, k, v, None, Some(ranges), None, 0.4)?;
        self.results.push((result, format!("attention for {}", tokens(queries))));
        Ok(())
    }

    fn norm(&mut self) -> Result<()> {
        let x = self.input(self.random(DType::F32, [3, WIDTH])?);
        let gain = self.random(DType::F32, [WIDTH])?;
        let (gain, x) = (self.graph.constant("gain", gain), self.graph.rms_norm(x, 1e-5)?);
        self.results.push((self.graph.mul(x, gain)?, "rms_norm with a gain".to_owned()));
        Ok(())
    }

    fn random<const N: usize>(&self, dtype: DType, shape: [usize; N]) -> Result<Array> {
        Array::random(TensorType::new(dtype, shape), self.graph.values().len() as u64)
    }

    fn input(&mut self, values: Array) -> Value {
        let input = self.graph.input("x", values.dtype, values.shape.clone());
        self.inputs.push((input, values));
        input
    }
}

fn tokens(count: usize) -> String {
    if count == 1 { "one token".to_owned() } else { format!("{count} tokens") }
}
