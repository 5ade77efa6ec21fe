//! Trains any graph, and reaches the parameters and the gradients of any training.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use opdock::State;
use opdock::train::{Method, Objective, Optimiser, Parameter};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};

use crate::convert::{Named, choice};
use crate::error::{Result, invalid};
use crate::gate::{Gate, Pace, Watch};
use crate::graph::{self, Graph, Inputs, Value, ids};
use crate::lock;
use crate::tensor::Tensor;
use crate::workspace::Workspace;

/// The trained tensors of a Trainer or a FineTune. They live on the devices, so reading and writing
/// them copies.
#[pyclass(module = "opdock", frozen, subclass)]
pub(crate) struct Training {
    workspace: Workspace,
    parameters: Vec<Parameter>,
}

type Part = fn(&Parameter) -> &State;

impl Training {
    pub(crate) fn new(workspace: &Workspace, trainer: &opdock::train::Trainer) -> Self {
        Self { workspace: workspace.clone(), parameters: trainer.parameters().to_vec() }
    }

    fn read<'py>(&self, py: Python<'py>, part: Part) -> Result<Bound<'py, PyDict>> {
        let Workspace { inner, gate } = &self.workspace;
        let read = |x: &Parameter| Ok((x.name.clone(), Tensor::from(inner.read_state(part(x))?)));
        let tensors: Vec<_> = gate.whole(py, || self.parameters.iter().map(read).collect())?;
        Ok(tensors.into_py_dict(py)?)
    }

    /// Writes none unless all fit.
    fn write(&self, py: Python, arrays: Named, part: Part) -> Result<()> {
        let check = |(name, array): &(String, Bound<PyAny>)| {
            let parameter = self.parameters.iter().find(|parameter| parameter.name == *name);
            let state = part(parameter.ok_or_else(|| invalid!("no parameter is named {name:?}"))?);
            Ok((state, Tensor::read_as(array, &format!("{name:?}"), state)?))
        };
        let pairs = arrays.0.iter().map(check).collect::<Result<Vec<_>>>()?;
        let Workspace { inner, gate } = &self.workspace;
        gate.whole(py, || {
            Ok(pairs.iter().try_for_each(|(state, x)| inner.write_state(state, x))?)
        })
    }
}

#[pymethods]
impl Training {
    /// Each trained tensor, by name.
    fn read_parameters<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyDict>> {
        self.read(py, |parameter| &parameter.values)
    }

    /// Replaces the values of some or all of them.
    fn write_parameters(&self, py: Python, values: Named) -> Result<()> {
        self.write(py, values, |parameter| &parameter.values)
    }

    /// The gradients that the next update will use, before any clipping, by their parameters' names.
    fn read_gradients<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyDict>> {
        self.read(py, |parameter| &parameter.gradient)
    }

    /// Replaces some or all of those gradients.
    fn write_gradients(&self, py: Python, values: Named) -> Result<()> {
        self.write(py, values, |parameter| &parameter.gradient)
    }
}

/// Lowers a graph's `loss`, which is one float, by changing `parameters`, which are f32 state.
///
/// `optimiser` is `"adamw"` or `"sgd"`, as in PyTorch; `betas` defaults to (0.9, 0.999). `clip` is the
/// largest joint norm of an update's gradients.
#[pyclass(module = "opdock", frozen, extends = Training)]
pub(crate) struct Trainer {
    inner: Mutex<opdock::train::Trainer>,
    gate: Arc<Gate>,
    learning: Pace,
    evaluating: Pace,
}

#[pymethods]
impl Trainer {
    #[new]
    #[pyo3(signature = (
        graph, loss, parameters, *, workspace=None, optimiser="adamw", betas=None, eps=1e-8,
        weight_decay=0.0, clip=None, progress=None, cancel=None
    ))]
    #[allow(clippy::too_many_arguments)]
    fn new(
        py: Python,
        graph: &Graph,
        loss: &Value,
        #[pyo3(from_py_with = crate::convert::list)] parameters: Vec<Value>,
        workspace: Option<Workspace>,
        optimiser: &str,
        betas: Option<[f64; 2]>,
        eps: f32,
        weight_decay: f32,
        clip: Option<f32>,
        progress: Option<Py<PyAny>>,
        cancel: Option<Py<PyAny>>,
    ) -> Result<PyClassInitializer<Self>> {
        let mut names = HashSet::new();
        if let Some(twice) = parameters.iter().find(|parameter| !names.insert(&parameter.name)) {
            return Err(invalid!("two parameters are named {:?}", twice.name));
        }
        let adamw = Method::AdamW { betas: betas.unwrap_or([0.9, 0.999]), eps };
        let method = choice("optimiser", optimiser, &[("adamw", adamw), ("sgd", Method::Sgd)])?;
        let objective = Objective::new(graph.0.clone(), loss.id, ids(&parameters));
        let workspace = Workspace::or_default(py, workspace)?;
        let trainer = workspace.gate.watched(py, &Watch { progress, cancel }, |reporter| {
            let mut optimiser =
                Optimiser::default().with_method(method).with_weight_decay(weight_decay);
            optimiser.clip = clip;
            let mut trainer = opdock::train::Trainer::new(&workspace.inner, objective, optimiser)?;
            trainer.prepare(|progress| reporter.prepared(progress))?;
            Ok(trainer)
        })?;
        let base = PyClassInitializer::from(Training::new(&workspace, &trainer));
        let (inner, (learning, evaluating)) = (Mutex::new(trainer), Default::default());
        Ok(base.add_subclass(Self { inner, gate: workspace.gate, learning, evaluating }))
    }

    /// Adds this batch's gradients to their sums, and gives its loss. If it fails or is cancelled as
    /// it runs, the sums are cleared.
    #[pyo3(signature = (inputs=None, *, cancel=None))]
    fn accumulate(
        &self,
        py: Python,
        inputs: Option<Inputs>,
        cancel: Option<Py<PyAny>>,
    ) -> Result<f32> {
        let inputs = graph::contents(inputs)?;
        self.gate.repeated(py, &Watch::cancel(cancel), &self.learning, || {
            let mut trainer = lock(&self.inner);
            let loss = trainer.accumulate(inputs.iter().map(|(value, tensor)| (*value, tensor)));
            if let Err(opdock::Error::Cancelled | opdock::Error::Plugin { .. }) = loss {
                trainer.clear_gradients()?;
            }
            Ok(loss?)
        })
    }

    /// Moves the parameters by the summed gradients at this learning rate, and clears the sums.
    fn update(&self, py: Python, lr: f32) -> Result<()> {
        if !(0.0..=f32::MAX).contains(&lr) {
            return Err(invalid!("`lr` must be finite, and not negative"));
        }
        self.gate.whole(py, || Ok(lock(&self.inner).update(lr)?))
    }

    /// A batch's loss, with no gradients.
    #[pyo3(signature = (inputs=None, *, cancel=None))]
    fn evaluate(
        &self,
        py: Python,
        inputs: Option<Inputs>,
        cancel: Option<Py<PyAny>>,
    ) -> Result<f32> {
        let inputs = graph::contents(inputs)?;
        self.gate.repeated(py, &Watch::cancel(cancel), &self.evaluating, || {
            Ok(lock(&self.inner).evaluate(inputs.iter().map(|(value, tensor)| (*value, tensor)))?)
        })
    }
}
