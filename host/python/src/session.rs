//! Compiled plans, and the arrays that are bound to them.

use std::sync::{Arc, Mutex};

use opdock::{Bindings, BoundSession, Data, Run};
use pyo3::prelude::*;

use crate::error::{Result, invalid};
use crate::gate::{Gate, Pace, Watch};
use crate::graph::{self, Inputs, Value};
use crate::lock;
use crate::plan::Plan;
use crate::tensor::{Tensor, check_type};

/// A plan that is compiled once and run many times.
#[pyclass(module = "opdock", frozen)]
pub(crate) struct Session {
    /// It comes before `bound`, so that it goes before that memory does.
    inner: Mutex<BoundSession<'static>>,
    bound: Vec<Binding>,
    outputs: Vec<Value>,
    gate: Arc<Gate>,
    pace: Pace,
}

struct Binding {
    value: Value,
    tensor: Tensor,
    is_output: bool,
    in_place: bool,
}

impl Session {
    pub(crate) fn compile(
        py: Python,
        plan: &Plan,
        bind: Vec<(Value, Bound<PyAny>)>,
        watch: &Watch,
    ) -> Result<Self> {
        let binding = |(value, array): (Value, Bound<PyAny>)| {
            let tensor = Tensor::view(&array, None)?;
            check_type(format_args!("{:?}", value.name), &value.ty, &tensor.ty)?;
            Ok(Binding { is_output: !value.is_input(), value, tensor, in_place: false })
        };
        let mut bound = bind.into_iter().map(binding).collect::<Result<Vec<_>>>()?;
        check_apart(&bound, plan)?;
        let inner = plan.gate.watched(py, watch, |reporter| {
            let bindings = bound.iter().fold(Bindings::new(), |bindings, binding| {
                // SAFETY: the session keeps the tensors, and its outputs overlap nothing that it reads.
                // The program leaves them alone during a run, as it must for any Python array.
                unsafe { bindings.bind_raw(binding.value.id, binding.tensor.memory()) }
            });
            Ok(bindings.compile_with(&plan.inner, |progress| reporter.prepared(progress))?)
        })?;
        bound.iter_mut().for_each(|each| each.in_place = inner.is_in_place(each.value.id));
        let (outputs, gate) = (plan.outputs.clone(), plan.gate.clone());
        Ok(Self { inner: Mutex::new(inner), bound, outputs, gate, pace: Pace::default() })
    }

    fn binding(&self, value: opdock::Value) -> Option<&Binding> {
        self.bound.iter().find(|binding| binding.value.id == value)
    }

    fn result(&self, run: &mut Run, output: &Value) -> Result<Tensor> {
        match self.binding(output.id) {
            Some(binding) => Ok(binding.tensor.clone()),
            None => Tensor::filled(output.ty.clone(), |bytes| Ok(run.read(output.id, bytes)?)),
        }
    }
}

/// Kernels rely on an output sharing no memory with anything else that they touch.
fn check_apart(bound: &[Binding], plan: &Plan) -> Result<()> {
    for (index, output) in bound.iter().enumerate().filter(|(_, binding)| binding.is_output) {
        let others = bound.iter().enumerate().filter(|&(other, _)| other != index);
        let others = others.map(|(_, other)| (&other.value.name, other.tensor.as_bytes()));
        let constants = plan.constants.iter().map(|(name, constant)| (name, constant.as_bytes()));
        let mut all = others.chain(constants);
        if let Some((other, _)) = all.find(|(_, bytes)| output.tensor.overlaps(*bytes)) {
            return Err(invalid!("the arrays of {:?} and {other:?} overlap", output.value.name));
        }
    }
    Ok(())
}

#[pymethods]
impl Session {
    /// Runs once, with an array for each input that is not bound. Gives the outputs in their planned
    /// order: a bound one in its own memory, and any other in a new tensor.
    #[pyo3(signature = (inputs=None, *, cancel=None))]
    fn run(
        &self,
        py: Python,
        inputs: Option<Inputs>,
        cancel: Option<Py<PyAny>>,
    ) -> Result<Vec<Tensor>> {
        let mut inputs = graph::contents(inputs)?;
        for (value, tensor) in &mut inputs {
            if let Some(Binding { value, .. }) = self.binding(*value) {
                return Err(invalid!("{:?} is bound; change its array instead", value.name));
            }
            // The last result may be fed back, and its memory may be where this input goes.
            if self.bound.iter().any(|x| x.is_output && x.tensor.overlaps(tensor.as_bytes())) {
                *tensor = tensor.copied()?;
            }
        }
        self.gate.repeated(py, &Watch::cancel(cancel), &self.pace, || {
            lock(&self.inner).run_with(
                |run| inputs.iter().try_for_each(|(value, tensor)| run.write(*value, tensor)),
                |run| self.outputs.iter().map(|output| self.result(run, output)).collect(),
            )?
        })
    }

    /// Whether the devices use this value's bound array in place, so that runs copy none of it.
    fn in_place(&self, value: &Value) -> bool {
        self.binding(value.id).is_some_and(|binding| binding.in_place)
    }
}
