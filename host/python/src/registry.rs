//! Plugins, their devices and their ops.

use std::ffi::CString;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;
use std::time::Duration;

use opdock::ops::{AttrKind, AttrSchema, Schema};
use opdock::{Helper, Precision, Support};
use pyo3::exceptions::PyRuntimeWarning;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};

use crate::convert::{self, Named, Pairs, attr_object, record, tensor_type};
use crate::error::Result;
use crate::graph::Value;

/// The loaded plugins and their devices.
///
/// `plugins` are libraries or folders of them, and come first. `search` adds OPDOCK_PLUGIN_PATH and
/// the standard folders, and `built_in` the plugins inside this package. `options` are named as
/// `plugin.option`. A file that does not load gives a RuntimeWarning.
///
/// The plugins named in `isolate` run in a child process, where a crash is an exception, as is a call
/// that takes more than `deadline` seconds. With `probe`, each of the others is tried in one first.
#[pyclass(module = "opdock", frozen)]
pub(crate) struct Registry(pub opdock::Registry);

impl Registry {
    pub(crate) fn discover(py: Python) -> Result<Self> {
        Self::new(py, Vec::new(), None, None, true, true, Vec::new(), false, 120)
    }
}

#[pymethods]
impl Registry {
    #[new]
    #[pyo3(signature = (plugins=Vec::new(), *, options=None, threads=None, search=true, built_in=true,
        isolate=Vec::new(), probe=false, deadline=120))]
    #[allow(clippy::too_many_arguments)]
    fn new(
        py: Python,
        #[pyo3(from_py_with = crate::convert::list)] plugins: Vec<PathBuf>,
        options: Option<Named>,
        threads: Option<usize>,
        search: bool,
        built_in: bool,
        #[pyo3(from_py_with = crate::convert::list)] isolate: Vec<String>,
        probe: bool,
        deadline: u64,
    ) -> Result<Self> {
        let mut builder = opdock::Registry::builder().search(search).built_in(built_in);
        builder = plugins.into_iter().fold(builder, opdock::Builder::plugin);
        builder = threads.into_iter().fold(builder, opdock::Builder::threads);
        for (name, value) in Pairs::or_none(options) {
            builder = builder.option(name, value.str()?.to_str()?);
        }
        let helper = || PyResult::Ok(helper(py)?.deadline(Duration::from_secs(deadline)));
        for name in isolate {
            builder = builder.isolate(name, helper()?);
        }
        if probe {
            builder = builder.probe(helper()?);
        }
        let registry = py.detach(|| builder.build())?;
        for file in registry.broken() {
            let text = format!("skipped {}: {}", file.path.display(), file.reason);
            let text = CString::new(text.replace('\0', " ")).unwrap_or_default();
            PyErr::warn(py, &py.get_type::<PyRuntimeWarning>(), &text, 1)?;
        }
        Ok(Self(registry))
    }

    #[staticmethod]
    fn _serve(#[pyo3(from_py_with = crate::convert::list)] arguments: Vec<PathBuf>) {
        opdock::serve_if_asked(arguments);
    }

    /// The plugins that loaded, in their order of precedence.
    fn plugins<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let describe = |plugin: &opdock::Plugin| {
            let options = plugin.options().iter().map(|option| (&option.name, &option.help));
            let path = plugin.path().as_os_str();
            record(py, "Plugin", (plugin.name(), plugin.version(), path, options.into_py_dict(py)?))
        };
        self.0.plugins().iter().map(describe).collect()
    }

    /// Each file that gives no device, with the reason.
    fn skipped<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let skipped = py.detach(|| self.0.skipped()).into_iter();
        skipped.map(|file| (file.path.into_os_string(), file.reason)).into_py_dict(py)
    }

    /// Every device of every plugin. This starts their drivers.
    fn devices(&self, py: Python) -> Vec<Device> {
        py.detach(|| self.0.devices()).into_iter().map(Device).collect()
    }

    /// The device with an id such as `"vulkan:1"`. A bare plugin name is its device 0.
    fn device(&self, py: Python, id: &str) -> Result<Device> {
        Ok(Device(py.detach(|| self.0.device(id))?))
    }

    /// The standard ops, then the plugins' own.
    fn ops<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        self.0.schemas().into_iter().map(|schema| describe_op(py, schema)).collect()
    }
}

/// This interpreter again, with nothing loaded but this module's own file.
fn helper(py: Python) -> PyResult<Helper> {
    const SCRIPT: &str = "import sys, importlib.util as util
spec = util.spec_from_file_location('_native', sys.argv[1])
module = util.module_from_spec(spec)
spec.loader.exec_module(module)
module.Registry._serve(sys.argv)";

    let path = |module, name| py.import(module)?.getattr(name)?.extract::<PathBuf>();
    let interpreter = Helper::new(path("sys", "executable")?);
    Ok(interpreter.arg("-Ic").arg(SCRIPT).arg(path("opdock._native", "__file__")?))
}

fn describe_op<'py>(py: Python<'py>, op: &Schema) -> PyResult<Bound<'py, PyAny>> {
    let attr = |attr: &AttrSchema| {
        let (kind, choices) = match attr.kind {
            AttrKind::Choice(words) => ("text".to_owned(), words),
            kind => (format!("{kind:?}").to_lowercase(), &[][..]),
        };
        let default = (attr.default)().map(|default| attr_object(py, default)).transpose()?;
        record(py, "OpAttr", (attr.name, kind, attr.required, default, choices))
    };
    let inputs = op.inputs.iter().map(|input| record(py, "OpInput", (input.name, input.optional)));
    let inputs = inputs.collect::<PyResult<Vec<_>>>()?;
    let attrs = op.attrs.iter().map(attr).collect::<PyResult<Vec<_>>>()?;
    record(py, "Op", (op.name, op.meaning.trim(), inputs, attrs))
}

/// A device of some plugin.
#[pyclass(module = "opdock", frozen, eq)]
#[derive(PartialEq)]
pub(crate) struct Device(pub opdock::Device);

#[derive(FromPyObject)]
enum Operand<'py> {
    Value(Bound<'py, Value>),
    Type(String, #[pyo3(from_py_with = crate::convert::list)] Vec<usize>),
}

#[pymethods]
impl Device {
    /// `plugin:index`, such as `"cpu:0"`.
    #[getter]
    fn id(&self) -> &str {
        self.0.id()
    }

    /// What its maker calls it.
    #[getter]
    fn name(&self) -> &str {
        &self.0.info().name
    }

    /// `"cpu"`, `"discrete-gpu"`, `"integrated-gpu"`, `"accelerator"` or `"software"`.
    #[getter]
    fn kind(&self) -> String {
        self.0.info().kind.to_string()
    }

    /// The driver's name and version.
    #[getter]
    fn driver(&self) -> &str {
        &self.0.info().driver
    }

    /// Short words for what it can do and will use.
    #[getter]
    fn features(&self) -> Vec<String> {
        self.0.info().features.clone()
    }

    /// The size of its heaps, in bytes.
    #[getter]
    fn memory(&self) -> usize {
        self.0.info().heaps.iter().fold(0, |sum, heap| sum.saturating_add(heap.size))
    }

    /// Whether it takes a node. Each input is a value, a `(dtype, shape)` or None.
    #[pyo3(signature = (op, inputs, attrs=None))]
    fn supports<'py>(
        &self,
        py: Python<'py>,
        op: &str,
        #[pyo3(from_py_with = crate::convert::list)] inputs: Vec<Option<Operand>>,
        attrs: Option<Named>,
    ) -> Result<Bound<'py, PyAny>> {
        let ty = |operand| match operand {
            Operand::Value(value) => Ok(value.get().ty.clone()),
            Operand::Type(dtype, shape) => tensor_type(&dtype, shape),
        };
        let types = inputs.into_iter().map(|input| input.map(ty).transpose());
        let (types, attrs) = (types.collect::<Result<Vec<_>>>()?, convert::attrs(attrs)?);
        let fields = match py.detach(|| self.0.supports(op, &types, &attrs))? {
            Support::Yes(precision) => (None, precision == Precision::Reduced),
            Support::No(reason) => (Some(reason), false),
        };
        Ok(record(py, "Support", fields)?)
    }

    fn __hash__(&self) -> u64 {
        BuildHasherDefault::<DefaultHasher>::new().hash_one(self.id())
    }

    fn __repr__(&self) -> String {
        format!("<opdock.Device {}: {}>", self.id(), self.name())
    }
}
