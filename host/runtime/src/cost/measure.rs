//! Times small graphs on one device. The probes go in order of importance, each sized by a smaller
//! one before it. The deadline cuts off only those that can be estimated from the rest, so that a
//! compiler which is slow to start does not make its device look slow.

use std::cell::Cell;
use std::time::{Duration, Instant};

use opdock_sdk::{ErrorKind, Usage};

use super::{Calibration, CalibrationSource, Link, ProductRate};
use crate::registry::Buffer;
use crate::{Array, Constant, DType, Device, Error, Graph, Result, TensorType, Value, Workspace};

/// No optional probe starts that would end after this if it were as slow as the slowest so far. Most
/// of a slow one's time goes to compiling its shaders.
const DEADLINE: Duration = Duration::from_millis(1700);
/// A probe is sized to take about this long, and is repeated for about twice that.
const PROBE_SECONDS: f64 = 0.008;
/// The nodes in a probe of throughput. Each has weights of its own.
const LINKS: usize = 4;
/// Weights of this size together outgrow a device's caches, as a model's do.
const UNCACHED_BYTES: f64 = (128 << 20) as f64;
/// The nodes in the probe of overhead.
const TINY_NODES: usize = 64;
/// The rows that stand for a long prompt.
const MANY_ROWS: usize = 256;
/// Stands in for a time that is lost in the noise.
const SHORTEST: f64 = 1e-8;

/// The figures, and whether a failure that may pass spoiled them.
pub fn measure(device: &Device) -> (Calibration, bool) {
    // What a device keeps that runs none of the probes: it is used only where it must be.
    let slow = Link { latency_seconds: 1e-4, bytes_per_second: 1e9 };
    let figures = Calibration {
        source: CalibrationSource::Measured,
        run_seconds: 1e-4,
        node_seconds: 1e-5,
        bytes_per_second: 1e9,
        products: Vec::new(),
        upload: slow,
        download: slow,
    };
    let mut meter = Meter {
        device,
        started: Instant::now(),
        slowest: Cell::default(),
        figures,
        met_a_fault: false,
    };
    meter.attempt("overheads", Meter::overheads);
    meter.attempt("copies", Meter::copies);
    meter.attempt("bandwidth", Meter::bandwidth);
    let mut width = None;
    for dtype in [DType::Q4_K, DType::F16, DType::Q8_0, DType::F32] {
        meter.attempt(dtype.name(), |meter| meter.products(dtype, &mut width));
    }
    let mut figures = meter.figures;
    if figures.products.is_empty() {
        let bytes_per_second = figures.bytes_per_second;
        figures.products.push(ProductRate {
            dtype: DType::F32.to_string(),
            flops: bytes_per_second,
            bytes_per_second,
        });
    }
    (figures, meter.met_a_fault)
}

struct Meter<'a> {
    device: &'a Device,
    started: Instant,
    /// The longest that one graph took to compile and time.
    slowest: Cell<Duration>,
    figures: Calibration,
    met_a_fault: bool,
}

impl Meter<'_> {
    fn attempt(&mut self, name: &str, probe: impl FnOnce(&mut Self) -> Result<()>) {
        // The first product comes after the other probes, and stands in for the later ones.
        let is_optional = !self.figures.products.is_empty();
        let outcome =
            if is_optional { self.check_deadline() } else { Ok(()) }.and_then(|()| probe(self));
        self.met_a_fault |= match outcome {
            Ok(()) | Err(Error::Unsupported { .. }) => false,
            Err(Error::Plugin { kind: ErrorKind::Internal | ErrorKind::DeviceLost, .. }) => true,
            // Another program may be holding the device's memory.
            Err(_) => !is_optional,
        };
        tracing::debug!(
            "{}: calibrating {name}: {outcome:?} at {:?}",
            self.device,
            self.started.elapsed()
        );
    }

    fn check_deadline(&self) -> Result<()> {
        let end = self.started.elapsed() + self.slowest.get();
        if end < DEADLINE { Ok(()) } else { Err(Error::Cancelled) }
    }

    fn overheads(&mut self) -> Result<()> {
        let workspace = Workspace::alone(self.device);
        let (x, factor) = (zeros(DType::F32, [64])?, zeros(DType::F32, [64])?);
        let time =
            |nodes| self.time_chain(&workspace, &x, &vec![factor.clone(); nodes], Graph::mul);
        let (one, many) = (time(0)?, time(TINY_NODES)?);
        self.figures.node_seconds = ((many - one) / TINY_NODES as f64).max(SHORTEST);
        self.figures.run_seconds = (one - self.figures.node_seconds).max(one / 2.0).max(SHORTEST);
        Ok(())
    }

    fn copies(&mut self) -> Result<()> {
        let size = self.device.info().buffers.max_size.min(16 << 20);
        let (buffer, mut bytes) = (Buffer::new(self.device, size, Usage::Work)?, vec![1; size]);
        let read_one = || buffer.read(0, &mut [0]);
        let latency = fastest(read_one)?;
        // A write may return early; the read after it does not.
        let write = |len| fastest(|| buffer.write(0, &bytes[..len]).and_then(|()| read_one()));
        let link = |smallest: f64, largest: f64| Link {
            latency_seconds: smallest.max(SHORTEST),
            bytes_per_second: size as f64 / (largest - smallest).max(SHORTEST),
        };
        self.figures.upload = link(write(1)? - latency, write(size)? - latency);
        self.figures.download = link(latency, fastest(|| buffer.read(0, &mut bytes))?);
        Ok(())
    }

    fn bandwidth(&mut self) -> Result<()> {
        let rate = |values: usize| {
            let x = zeros(DType::F32, [values])?;
            let factors =
                (0..LINKS).map(|_| zeros(DType::F32, [values])).collect::<Result<Vec<_>>>()?;
            let seconds =
                self.time_chain(&Workspace::alone(self.device), &x, &factors, Graph::mul)?;
            Ok::<_, Error>(3.0 * x.bytes() as f64 / self.per_link(seconds))
        };
        let values = rate(1 << 16)? * PROBE_SECONDS / (12 * LINKS) as f64;
        self.figures.bytes_per_second =
            rate((values as usize).next_power_of_two().clamp(1 << 16, 1 << 22))?;
        Ok(())
    }

    /// Square weights, whose `width` the first dtype settles for the rest.
    fn products(&mut self, dtype: DType, width: &mut Option<usize>) -> Result<()> {
        let seconds = |workspace: &Workspace, weights: &[Constant], rows: usize| {
            let x = zeros(DType::F32, [rows, weights[0].row_len()])?;
            let seconds =
                self.time_chain(workspace, &x, weights, |graph, x, w| graph.mul_mat(w, x))?;
            Ok::<_, Error>(self.per_link(seconds))
        };
        let weights =
            |width| (0..LINKS).map(|_| zeros(dtype, [width, width])).collect::<Result<Vec<_>>>();
        let width = match *width {
            Some(width) => width,
            None => {
                let small = seconds(&Workspace::alone(self.device), &weights(256)?, MANY_ROWS)?;
                let scale = (2.0 * PROBE_SECONDS / (LINKS as f64 * small)).sqrt();
                // A small product leaves a large GPU idle, so there it says nothing of a large one.
                let is_idle = small < 10.0 * self.figures.node_seconds;
                *width.insert(if is_idle { 4096 } else { 256 * (scale as usize).clamp(1, 16) })
            }
        };
        let (workspace, small) = (Workspace::alone(self.device), weights(width)?);
        let flops =
            2.0 * (MANY_ROWS * width * width) as f64 / seconds(&workspace, &small, MANY_ROWS)?;
        let one_row = |workspace: &Workspace, weights: &[Constant]| {
            self.check_deadline()?;
            Ok::<_, Error>(weights[0].bytes() as f64 / seconds(workspace, weights, 1)?)
        };
        let cached = one_row(&workspace, &small).unwrap_or(self.figures.bytes_per_second);
        drop(workspace);
        let bytes = UNCACHED_BYTES.min(cached * PROBE_SECONDS) / LINKS as f64;
        let wider = ((bytes / small[0].bytes() as f64).sqrt() * width as f64) as usize / 256 * 256;
        let bytes_per_second = if wider > width {
            one_row(&Workspace::alone(self.device), &weights(wider)?).unwrap_or(cached)
        } else {
            cached
        };
        self.figures.products.push(ProductRate {
            dtype: dtype.to_string(),
            flops,
            bytes_per_second,
        });
        Ok(())
    }

    /// What one link of a chain took beyond the overheads; at least a quarter of its whole time.
    fn per_link(&self, seconds: f64) -> f64 {
        let overhead = self.figures.run_seconds + (LINKS + 1) as f64 * self.figures.node_seconds;
        (seconds - overhead).max(seconds / 4.0) / LINKS as f64
    }

    /// Applies `link` with each operand in turn. A tiny last node keeps the large results out of
    /// the memory that the host reads.
    fn time_chain(
        &self,
        workspace: &Workspace,
        start: &Constant,
        operands: &[Constant],
        link: fn(&mut Graph, Value, Value) -> Result<Value>,
    ) -> Result<f64> {
        let (mut graph, began) = (Graph::new(), Instant::now());
        let mut x = graph.constant("x", start);
        for operand in operands {
            let operand = graph.constant("operand", operand);
            x = link(&mut graph, x, operand)?;
        }
        let flat = graph.reshape(x, vec![-1])?;
        let corner = graph.slice(flat, 0, 0, 64)?;
        let output = graph.mul(corner, corner)?;
        let mut session = workspace.plan(&graph, [output])?.compile()?;
        let mut run = session.start();
        let seconds = fastest(|| run.execute().and_then(|()| run.finish()));
        self.slowest.set(self.slowest.get().max(began.elapsed()));
        seconds
    }
}

/// Untouched pages, which cost the host no memory. They are not mapped, so no device imports them:
/// it would read the system's one page of zeros, from its nearest cache.
fn zeros<const N: usize>(dtype: DType, shape: [usize; N]) -> Result<Constant> {
    Ok(Array::zeros(TensorType::new(dtype, shape))?.into())
}

/// The least time of several calls, after one that warms up.
fn fastest(mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    work()?;
    let (began, mut least) = (Instant::now(), f64::MAX);
    for _ in 0..50 {
        let start = Instant::now();
        work()?;
        least = least.min(start.elapsed().as_secs_f64());
        if began.elapsed().as_secs_f64() > 2.0 * PROBE_SECONDS {
            break;
        }
    }
    Ok(least)
}
