//! Fine-tunes a language model.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use opdock_models::train::{
    self, Dataset, Decay, OptimiserKind, Precision, Saved, Settings, Shard,
};
use pyo3::prelude::*;

use crate::convert::{choice, record};
use crate::error::{Result, in_file};
use crate::gate::{Gate, Watch};
use crate::trainer::Training;
use crate::workspace::Workspace;
use crate::{lock, model};

const DECAYS: [(&str, Decay); 3] =
    [("cosine", Decay::Cosine), ("linear", Decay::Linear), ("none", Decay::None)];
const OPTIMISERS: [(&str, OptimiserKind); 2] =
    [("adamw", OptimiserKind::AdamW), ("sgd", OptimiserKind::Sgd)];
const PRECISIONS: [(&str, Precision); 4] = [
    ("auto", Precision::Auto),
    ("f32", Precision::F32),
    ("bf16", Precision::Bf16),
    ("f16", Precision::F16),
];

/// Trains a LoRA adapter, or with `lora_rank=0` every weight, on a file of text or JSON records.
///
/// The settings are the flags of `opdock train`. `shard=(index, count)` makes this one of `count`
/// processes that each compute `batch` × `accumulate` of every step's sequences: the sums of their
/// losses and of their gradients are then those of one process with all the sequences.
#[pyclass(module = "opdock", frozen, extends = Training)]
pub(crate) struct FineTune {
    inner: Mutex<train::FineTune>,
    gate: Arc<Gate>,
    /// The updates that it takes in all.
    #[pyo3(get)]
    steps: u32,
}

fn describe(py: Python<'_>, step: train::Step) -> PyResult<Bound<'_, PyAny>> {
    record(py, "Step", (step.loss, step.rate, step.tokens, step.holdout))
}

#[pymethods]
impl FineTune {
    #[new]
    #[pyo3(signature = (
        model, data, *, workspace=None, lora=None, steps=None, batch=2, seq=256, accumulate=1, lr=None,
        warmup=None, decay="cosine", optimiser="adamw", weight_decay=0.0, clip=1.0, lora_rank=8,
        lora_alpha=None, seed=0, shuffle=true, holdout=0.0, holdout_data=None, precision="auto",
        shard=None, progress=None, cancel=None
    ))]
    #[allow(clippy::too_many_arguments)]
    fn new(
        py: Python,
        model: PathBuf,
        data: PathBuf,
        workspace: Option<Workspace>,
        lora: Option<PathBuf>,
        steps: Option<u32>,
        batch: usize,
        seq: usize,
        accumulate: usize,
        lr: Option<f32>,
        warmup: Option<u32>,
        decay: &str,
        optimiser: &str,
        weight_decay: f32,
        clip: f32,
        lora_rank: usize,
        lora_alpha: Option<f32>,
        seed: u64,
        shuffle: bool,
        holdout: f32,
        holdout_data: Option<PathBuf>,
        precision: &str,
        shard: Option<(usize, usize)>,
        progress: Option<Py<PyAny>>,
        cancel: Option<Py<PyAny>>,
    ) -> Result<PyClassInitializer<Self>> {
        let mut s = Settings::default();
        (s.steps, s.batch, s.seq, s.accumulate) = (steps, batch, seq, accumulate);
        (s.lr, s.warmup, s.weight_decay, s.clip) = (lr, warmup, weight_decay, clip);
        (s.lora_rank, s.lora_alpha) = (lora_rank, lora_alpha);
        (s.seed, s.shuffle, s.holdout) = (seed, shuffle, holdout);
        s.decay = choice("decay", decay, &DECAYS)?;
        s.optimiser = choice("optimiser", optimiser, &OPTIMISERS)?;
        s.precision = choice("precision", precision, &PRECISIONS)?;
        let (settings, (index, count)) = (s, shard.unwrap_or((0, 1)));

        let workspace = Workspace::or_default(py, workspace)?;
        let tune = workspace.gate.watched(py, &Watch { progress, cancel }, |reporter| {
            let model = model::open(&model, lora.as_deref(), &workspace.gate, reporter)?;
            let read = |path| Dataset::read(path, &model, &settings);
            let (data, unseen) = (read(data)?, holdout_data.map(read).transpose()?);
            let (devices, shard) = (workspace.inner.clone(), Shard { index, count });
            let mut tune = train::FineTune::sharded(model, devices, data, settings, shard)?;
            tune.hold_out(unseen.unwrap_or_default());
            tune.prepare(|progress| reporter.prepared(progress))?;
            Ok(tune)
        })?;
        let base = PyClassInitializer::from(Training::new(&workspace, tune.trainer()));
        let steps = tune.steps();
        Ok(base.add_subclass(Self { inner: Mutex::new(tune), gate: workspace.gate, steps }))
    }

    /// The steps so far, those before a checkpoint too.
    #[getter]
    fn history<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let history = self.gate.whole(py, || Ok(lock(&self.inner).history().to_vec()))?;
        history.into_iter().map(|step| describe(py, step)).collect()
    }

    /// Whether it has taken all its steps.
    #[getter]
    fn done(&self, py: Python) -> Result<bool> {
        self.gate.whole(py, || Ok(lock(&self.inner).is_done()))
    }

    /// Computes the next step's gradients, in place of any earlier ones, and gives its loss.
    #[pyo3(signature = (*, cancel=None))]
    fn backward(&self, py: Python, cancel: Option<Py<PyAny>>) -> Result<f32> {
        self.gate.watched(py, &Watch::cancel(cancel), |_| Ok(lock(&self.inner).backward()?))
    }

    /// Moves the weights by the gradients, and enters the step in the history with this loss. A loss
    /// that is not finite is an error, and moves no weight.
    fn update<'py>(&self, py: Python<'py>, loss: f32) -> Result<Bound<'py, PyAny>> {
        let step = self.gate.whole(py, || Ok(lock(&self.inner).update(loss)?))?;
        Ok(describe(py, step)?)
    }

    /// The loss of the held-out data, if there is any. The last step in the history keeps it.
    #[pyo3(signature = (*, cancel=None))]
    fn evaluate(&self, py: Python, cancel: Option<Py<PyAny>>) -> Result<Option<f32>> {
        self.gate.watched(py, &Watch::cancel(cancel), |_| Ok(lock(&self.inner).evaluate()?))
    }

    /// Writes the adapter in peft's format, or the whole model, and a checkpoint. It replaces those
    /// that the folder holds.
    fn save(&self, py: Python, folder: PathBuf) -> Result<()> {
        self.gate.whole(py, || Ok(lock(&self.inner).save(folder)?))
    }

    /// Goes on from the checkpoint in a folder, which is of the same model and data.
    fn resume(&self, py: Python, folder: PathBuf) -> Result<()> {
        self.gate.whole(py, || {
            let saved = Saved::find(&folder)?;
            let saved = saved.ok_or_else(|| in_file(&folder, "it holds no checkpoint"))?;
            Ok(lock(&self.inner).resume(&saved)?)
        })
    }
}
