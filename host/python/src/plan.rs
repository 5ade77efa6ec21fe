//! Plans, and their explanation.

use std::sync::Arc;

use opdock::{Constant, MemoryUse, Origin, PlannedCopy, PlannedNode};
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

use crate::convert::{Pairs, record};
use crate::error::Result;
use crate::gate::{Gate, Watch};
use crate::graph::{Inputs, Value};
use crate::session::Session;

/// Where each node of a graph runs and each tensor lives. It prints as a table.
#[pyclass(module = "opdock", frozen)]
pub(crate) struct Plan {
    pub inner: opdock::Plan,
    pub gate: Arc<Gate>,
    pub outputs: Vec<Value>,
    /// The graph's constants and initial values, by name, whose memory no output may be bound to.
    pub constants: Vec<(String, Constant)>,
}

impl Plan {
    pub(crate) fn new(
        inner: opdock::Plan,
        gate: Arc<Gate>,
        graph: &opdock::Graph,
        outputs: Vec<Value>,
    ) -> Self {
        let constant = |value| {
            let constant = match graph.origin(value).ok()? {
                Origin::Constant(constant) => constant,
                Origin::State(state) => state.initial()?,
                _ => return None,
            };
            Some((graph.name(value).ok()?.to_owned(), constant.clone()))
        };
        Self { inner, gate, outputs, constants: graph.values().filter_map(constant).collect() }
    }
}

#[pymethods]
impl Plan {
    /// Each node that the outputs and the state need, with its device and the reason for that.
    #[getter]
    fn nodes<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let describe = |node: &PlannedNode| {
            let PlannedNode { name, op, device, reason, refusals, seconds, fusion, .. } = node;
            let refusals = refusals.iter().cloned().into_py_dict(py)?;
            record(py, "PlannedNode", (name, op, device, reason, refusals, seconds, fusion))
        };
        self.inner.nodes().iter().map(describe).collect()
    }

    /// The copies between devices, in running order.
    #[getter]
    fn copies<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let describe = |PlannedCopy { tensor, from, to, bytes, shared, .. }: &PlannedCopy| {
            record(py, "PlannedCopy", (tensor, from, to, bytes, shared))
        };
        self.inner.copies().iter().map(describe).collect()
    }

    /// The memory on each device that has any.
    #[getter]
    fn memory<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let describe = |MemoryUse { device, weights, imported, state, working, .. }: &MemoryUse| {
            record(py, "MemoryUse", (device, weights, imported, state, working))
        };
        self.inner.memory().iter().map(describe).collect()
    }

    /// The predicted time of a run, if the devices were calibrated.
    #[getter]
    fn seconds(&self) -> Option<f64> {
        self.inner.seconds()
    }

    /// Allocates the memory, loads the weights and compiles. `bind` gives inputs and outputs their
    /// own C-contiguous arrays for good, which devices then use in place where they can.
    #[pyo3(signature = (bind=None, *, progress=None, cancel=None))]
    fn compile(
        &self,
        py: Python,
        bind: Option<Inputs>,
        progress: Option<Py<PyAny>>,
        cancel: Option<Py<PyAny>>,
    ) -> Result<Session> {
        Session::compile(py, self, Pairs::or_none(bind), &Watch { progress, cancel })
    }

    fn __str__(&self) -> String {
        self.inner.to_string()
    }
}
