//! Small values on their way from Python and to it.

use opdock::{Attr, Attrs, TensorType};
use pyo3::IntoPyObjectExt;
use pyo3::call::PyCallArgs;
use pyo3::prelude::*;
use pyo3::types::{PyMapping, PyTuple};

use crate::error::{Result, invalid};

/// An instance of one of the dataclasses in `opdock._records`.
pub(crate) fn record<'py>(
    py: Python<'py>,
    class: &str,
    fields: impl PyCallArgs<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    py.import("opdock._records")?.getattr(class)?.call1(fields)
}

/// The items of any sequence. PyO3 takes memory for them all at once, and aborts where there is
/// none, but a `range` or a broadcast array can have any length.
pub(crate) fn list<'py, T: FromPyObjectOwned<'py>>(items: &Bound<'py, PyAny>) -> PyResult<Vec<T>> {
    const MAX_ITEMS: usize = 1 << 24;

    match items.len().unwrap_or(0) {
        ..=MAX_ITEMS => items.extract(),
        len => Err(invalid!("a list has {len} items, and the limit is {MAX_ITEMS}").into()),
    }
}

/// The keys and values of any mapping, in its order.
pub(crate) struct Pairs<K, V>(pub Vec<(K, V)>);

impl<K, V> Pairs<K, V> {
    pub(crate) fn or_none(given: Option<Self>) -> Vec<(K, V)> {
        given.map(|pairs| pairs.0).unwrap_or_default()
    }
}

impl<'py, K: FromPyObjectOwned<'py>, V: FromPyObjectOwned<'py>> FromPyObject<'_, 'py>
    for Pairs<K, V>
{
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let items = object.cast::<PyMapping>()?.items()?;
        items.iter().map(|item| item.extract()).collect::<PyResult<_>>().map(Self)
    }
}

/// A mapping from names to anything.
pub(crate) type Named<'py> = Pairs<String, Bound<'py, PyAny>>;

/// A node's attributes. One that is `None` is left out.
pub(crate) fn attrs(given: Option<Named>) -> Result<Attrs> {
    let attr = |(name, value): (String, Bound<PyAny>)| {
        let attr = (value.extract().map(Attr::Bool))
            .or_else(|_| value.extract().map(Attr::Text))
            .or_else(|_| value.extract().map(Attr::Int))
            .or_else(|_| list(&value).map(Attr::Ints))
            .or_else(|_| value.extract().map(Attr::Float));
        match attr {
            Ok(attr) => Ok((name, attr)),
            Err(_) => Err(invalid!(
                "the attribute `{name}` is {value:?}, not a flag, a number, text or integers"
            )),
        }
    };
    Pairs::or_none(given).into_iter().filter(|(_, value)| !value.is_none()).map(attr).collect()
}

pub(crate) fn attr_object(py: Python<'_>, attr: Attr) -> PyResult<Bound<'_, PyAny>> {
    match attr {
        Attr::Bool(flag) => flag.into_bound_py_any(py),
        Attr::Int(number) => number.into_bound_py_any(py),
        Attr::Float(number) => number.into_bound_py_any(py),
        Attr::Text(text) => text.into_bound_py_any(py),
        Attr::Ints(list) => list.into_bound_py_any(py),
        other => other.to_string().into_bound_py_any(py),
    }
}

pub(crate) fn tensor_type(dtype: &str, shape: Vec<usize>) -> Result<TensorType> {
    let ty = TensorType::new(dtype.parse()?, shape);
    ty.validate()?;
    Ok(ty)
}

pub(crate) fn shape<'py>(py: Python<'py>, ty: &TensorType) -> PyResult<Bound<'py, PyTuple>> {
    PyTuple::new(py, ty.shape.iter())
}

/// The meaning of `word`, which the argument `name` was given.
pub(crate) fn choice<T: Copy>(name: &str, word: &str, words: &[(&str, T)]) -> Result<T> {
    let found = words.iter().find(|(known, _)| *known == word);
    found.map(|&(_, meaning)| meaning).ok_or_else(|| {
        let known = Vec::from_iter(words.iter().map(|(known, _)| format!("{known:?}")));
        invalid!("`{name}` is {}, not {word:?}", known.join(" or "))
    })
}
