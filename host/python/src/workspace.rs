//! A set of devices, and the state that lives on them.

use std::sync::Arc;

use opdock::Policy;
use pyo3::prelude::*;

use crate::convert::Pairs;
use crate::error::Result;
use crate::gate::Gate;
use crate::graph::{Graph, Value, ids};
use crate::plan::Plan;
use crate::registry::{Device, Registry};
use crate::tensor::Tensor;

/// Where graphs and models are planned. Its plans share weights, state and working memory, so its
/// calls run one at a time.
///
/// `devices` are the ids of those to use, and all by default. `prefer` gets whatever it takes and has
/// room for. `memory_limits` are in bytes, by id. `explain` asks and calibrates every device, so that
/// plans show all refusals and predicted times.
#[pyclass(module = "opdock", frozen, from_py_object)]
#[derive(Clone)]
pub(crate) struct Workspace {
    pub inner: opdock::Workspace,
    pub gate: Arc<Gate>,
}

impl Workspace {
    pub(crate) fn or_default(py: Python, given: Option<Self>) -> Result<Self> {
        given.map_or_else(|| Self::new(py, None, Vec::new(), None, None, false), Ok)
    }
}

#[pymethods]
impl Workspace {
    #[new]
    #[pyo3(signature = (
        registry=None, *, devices=Vec::new(), prefer=None, memory_limits=None, explain=false
    ))]
    fn new(
        py: Python,
        registry: Option<&Registry>,
        #[pyo3(from_py_with = crate::convert::list)] devices: Vec<String>,
        prefer: Option<String>,
        memory_limits: Option<Pairs<String, usize>>,
        explain: bool,
    ) -> Result<Self> {
        let Registry(registry) = match registry {
            Some(registry) => registry,
            None => &Registry::discover(py)?,
        };
        let gate = Arc::<Gate>::default();
        let mut policy = Policy::default()
            .with_devices(devices)
            .with_explain(explain)
            .with_canceller(gate.canceller.clone());
        policy.prefer = prefer;
        policy.memory_limits = Pairs::or_none(memory_limits);
        Ok(Self { inner: py.detach(|| registry.workspace(&policy))?, gate })
    }

    /// The devices that plans may use, the best first.
    fn devices(&self) -> Vec<Device> {
        self.inner.devices().cloned().map(Device).collect()
    }

    /// Decides where each node runs and each tensor lives. It allocates nothing on any device.
    fn plan(
        &self,
        py: Python,
        graph: &Graph,
        #[pyo3(from_py_with = crate::convert::list)] outputs: Vec<Value>,
    ) -> Result<Plan> {
        let graph = &graph.0;
        let plan = self.gate.whole(py, || Ok(self.inner.plan(graph, ids(&outputs))?))?;
        Ok(Plan::new(plan, self.gate.clone(), graph, outputs))
    }

    /// A copy of the present values of state that some plan here uses.
    fn read(&self, py: Python, state: &Value) -> Result<Tensor> {
        self.gate.whole(py, || Ok(self.inner.read_state(state.state()?)?.into()))
    }

    /// Replaces the values of such state.
    fn write(&self, py: Python, state: &Value, values: &Bound<PyAny>) -> Result<()> {
        let (values, state) = (state.contents(values)?, state.state()?);
        self.gate.whole(py, || Ok(self.inner.write_state(state, &values)?))
    }

    /// Gives state its initial values again. After a run that failed or was cancelled, the state
    /// that it updates must be reset or written.
    fn reset(&self, py: Python, state: &Value) -> Result<()> {
        self.gate.whole(py, || Ok(self.inner.reset(state.state()?)?))
    }
}
