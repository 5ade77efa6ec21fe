//! Graphs and their values. Python adds a method for each op, over `node`.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::path::PathBuf;

use opdock::file::{FileInput, GraphFile, Role};
use opdock::{Array, Constant, Origin, State, TensorType};
use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::convert::{self, Named, Pairs, tensor_type};
use crate::error::{Result, in_file, invalid};
use crate::registry::Registry;
use crate::tensor::Tensor;

/// A tensor in one graph.
#[pyclass(module = "opdock", frozen, eq, hash, from_py_object)]
#[derive(Clone)]
pub(crate) struct Value {
    pub id: opdock::Value,
    pub name: String,
    pub ty: TensorType,
    origin: Origin,
}

impl PartialEq for Value {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Hash for Value {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.id.hash(hasher);
    }
}

impl Value {
    pub(crate) fn is_input(&self) -> bool {
        matches!(self.origin, Origin::Input)
    }

    pub(crate) fn state(&self) -> Result<&State> {
        match &self.origin {
            Origin::State(state) => Ok(state),
            _ => Err(invalid!("{:?} is not state", self.name)),
        }
    }

    /// An array as this value's contents.
    pub(crate) fn contents(&self, array: &Bound<PyAny>) -> Result<Tensor> {
        Tensor::read_as(array, &format!("{:?}", self.name), &self.ty)
    }
}

/// The `inputs` argument of a run.
pub(crate) type Inputs<'py> = Pairs<Value, Bound<'py, PyAny>>;

pub(crate) fn contents(inputs: Option<Inputs>) -> Result<Vec<(opdock::Value, Tensor)>> {
    let inputs = Pairs::or_none(inputs);
    inputs.iter().map(|(value, array)| Ok((value.id, value.contents(array)?))).collect()
}

pub(crate) fn ids(values: &[Value]) -> Vec<opdock::Value> {
    values.iter().map(|value| value.id).collect()
}

#[pymethods]
impl Value {
    /// The name that plans, errors and graph files use.
    #[getter]
    fn name(&self) -> &str {
        &self.name
    }

    /// Such as `"f32"` or `"q4_k"`.
    #[getter]
    fn dtype(&self) -> &'static str {
        self.ty.dtype.name()
    }

    /// The extents, in values.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        convert::shape(py, &self.ty)
    }

    fn __repr__(&self) -> String {
        format!("<opdock.Value {:?}: {}>", self.name, self.ty)
    }
}

/// A graph without the methods for the ops.
#[pyclass(module = "opdock._native", subclass)]
pub(crate) struct Graph(pub opdock::Graph);

impl Graph {
    fn value(&self, id: opdock::Value) -> Result<Value> {
        let (name, ty, origin) = (self.0.name(id)?, self.0.ty(id)?, self.0.origin(id)?);
        Ok(Value { id, name: name.to_owned(), ty: ty.clone(), origin: origin.clone() })
    }

    fn values(&self, ids: Vec<opdock::Value>) -> Result<Vec<Value>> {
        ids.into_iter().map(|id| self.value(id)).collect()
    }
}

fn borrow(array: &Bound<PyAny>) -> Result<Constant> {
    let tensor = Tensor::read(array)?;
    Ok(Constant::borrowed(tensor.ty.clone(), tensor)?)
}

#[pymethods]
impl Graph {
    #[new]
    #[pyo3(signature = (registry=None))]
    fn new(registry: Option<&Registry>) -> Self {
        Self(registry.map(|registry| registry.0.graph()).unwrap_or_default())
    }

    /// Adds a tensor that is given for each run.
    #[pyo3(signature = (name, shape, dtype="f32"))]
    fn input(
        &mut self,
        name: &str,
        #[pyo3(from_py_with = crate::convert::list)] shape: Vec<usize>,
        dtype: &str,
    ) -> Result<Value> {
        let TensorType { dtype, shape } = tensor_type(dtype, shape)?;
        let id = self.0.input(name, dtype, shape);
        self.value(id)
    }

    /// Adds a weight. It borrows the array, which must not change from now on. Given another
    /// graph's constant, it is that same weight, which a workspace loads once.
    fn constant(&mut self, name: &str, values: &Bound<PyAny>) -> Result<Value> {
        let constant = match values.cast::<Value>().map(Bound::get) {
            Ok(Value { origin: Origin::Constant(constant), .. }) => constant.clone(),
            Ok(other) => return Err(invalid!("{:?} is not a constant", other.name)),
            Err(_) => borrow(values)?,
        };
        let id = self.0.constant(name, constant);
        self.value(id)
    }

    /// Adds a tensor that runs update in place, in a device's memory. It borrows its initial values
    /// as a constant does. Given another graph's state, it is that same state.
    fn state(&mut self, name: &str, initial: &Bound<PyAny>) -> Result<Value> {
        let state = match initial.cast::<Value>() {
            Ok(value) => value.get().state()?.clone(),
            Err(_) => State::new(borrow(initial)?),
        };
        let id = self.0.state(name, &state);
        self.value(id)
    }

    /// Adds a node of any op, a plugin's own too, and gives its first result.
    #[pyo3(signature = (op, inputs, attrs=None, *, name=None))]
    fn node(
        &mut self,
        op: &str,
        #[pyo3(from_py_with = crate::convert::list)] inputs: Vec<Option<Value>>,
        attrs: Option<Named>,
        name: Option<String>,
    ) -> Result<Value> {
        let inputs = Vec::from_iter(inputs.into_iter().map(|input| input.map(|value| value.id)));
        let attrs = convert::attrs(attrs)?;
        if let Some(name) = name {
            self.0.named(name);
        }
        let id = self.0.node(op, &inputs, &attrs)?;
        self.value(id)
    }

    /// Another result of the node that gave `value`; the first has index 0.
    fn result(&self, value: &Value, index: usize) -> Result<Value> {
        self.value(self.0.result(value.id, index)?)
    }

    /// Makes the node that gave `value` run on the device with this id.
    fn pin(&mut self, value: &Value, device: &str) -> Result<()> {
        Ok(self.0.pin(value.id, device)?)
    }

    /// Adds the gradient of `loss`, which is one float, with respect to each value in `of`.
    fn gradients(
        &mut self,
        loss: &Value,
        #[pyo3(from_py_with = crate::convert::list)] of: Vec<Value>,
    ) -> Result<Vec<Value>> {
        let gradients = self.0.gradients(loss.id, &ids(&of))?;
        self.values(gradients)
    }

    /// Adds the contents of a graph file, and gives its outputs. `values` has an array, which is
    /// copied, for each constant by name, and for any state that does not start as zeros.
    #[pyo3(signature = (path, values=None))]
    fn load(&mut self, path: PathBuf, values: Option<Named>) -> Result<Vec<Value>> {
        let file = GraphFile::read(&path).map_err(|cause| in_file(&path, cause))?;
        let mut arrays = HashMap::new();
        for (name, array) in Pairs::or_none(values) {
            let is_it = |input: &&FileInput| input.name == name && input.role != Role::Input;
            let Some(FileInput { ty, .. }) = file.inputs().iter().find(is_it) else {
                return Err(invalid!("{} has no constant or state {name:?}", path.display()));
            };
            let tensor = Tensor::read_as(&array, &format!("{name:?}"), ty)?;
            let mut copy = Array::zeros(ty.clone())?;
            copy.as_bytes_mut().copy_from_slice(tensor.as_ref());
            arrays.insert(name, copy);
        }
        let built = file.build(self.0.clone(), |input| match arrays.remove(&input.name) {
            Some(array) => Ok(array),
            None if input.role == Role::State => Array::zeros(input.ty.clone()),
            None => {
                Err(opdock::Error::Invalid(format!("`values` lacks the constant {:?}", input.name)))
            }
        })?;
        self.0 = built.graph;
        self.values(built.outputs)
    }

    /// Writes a graph file, which holds no values.
    fn save(
        &self,
        path: PathBuf,
        #[pyo3(from_py_with = crate::convert::list)] outputs: Vec<Value>,
    ) -> Result<()> {
        let text = opdock::file::write(&self.0, &ids(&outputs))?;
        std::fs::write(&path, text).map_err(|cause| in_file(&path, cause))
    }

    /// The latest value with this name.
    fn __getitem__(&self, name: &str) -> Result<Value> {
        let named = self.0.values().filter(|&id| self.0.name(id).is_ok_and(|other| other == name));
        self.value(named.last().ok_or_else(|| PyKeyError::new_err(name.to_owned()))?)
    }
}
