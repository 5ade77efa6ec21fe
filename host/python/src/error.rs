//! Turns the errors of the runtime and of the models into the package's exceptions.

use opdock::ErrorKind;
use pyo3::PyErr;

pub(crate) mod raised {
    pyo3::import_exception!(opdock._errors, Cancelled);
    pyo3::import_exception!(opdock._errors, DeviceError);
    pyo3::import_exception!(opdock._errors, Error);
    pyo3::import_exception!(opdock._errors, FileError);
    pyo3::import_exception!(opdock._errors, InvalidError);
    pyo3::import_exception!(opdock._errors, NoRoomError);
    pyo3::import_exception!(opdock._errors, UnsupportedError);
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// An exception, to which `?` converts every error that this crate meets. Making one needs no GIL.
pub(crate) struct Error(PyErr);

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        error.0
    }
}

impl From<PyErr> for Error {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<opdock::ops::OpError> for Error {
    fn from(error: opdock::ops::OpError) -> Self {
        opdock::Error::from(error).into()
    }
}

impl From<opdock::Error> for Error {
    fn from(error: opdock::Error) -> Self {
        use opdock::Error::{Cancelled, Invalid, NoRoom, Node, Plugin, Unsupported};

        let text = error.to_string();
        Self(match error {
            Invalid(_) | Node { .. } | Plugin { kind: ErrorKind::InvalidArgument, .. } => {
                raised::InvalidError::new_err(text)
            }
            Unsupported { .. } => raised::UnsupportedError::new_err(text),
            NoRoom(_) | Plugin { kind: ErrorKind::OutOfMemory, .. } => {
                raised::NoRoomError::new_err(text)
            }
            Plugin { .. } => raised::DeviceError::new_err(text),
            Cancelled => raised::Cancelled::new_err(text),
            _ => raised::Error::new_err(text),
        })
    }
}

impl From<opdock_models::Error> for Error {
    fn from(error: opdock_models::Error) -> Self {
        use opdock_models::Error::{ContextFull, File, Hub, Invalid, Runtime};

        let text = error.to_string();
        match error {
            Runtime(error) => error.into(),
            File { .. } | Hub { .. } => Self(raised::FileError::new_err(text)),
            ContextFull { tokens, context, limit: None, .. } => {
                invalid!("{tokens} tokens do not fit in a context of {context}; raise `context`")
            }
            ContextFull { .. } | Invalid(_) => invalid!("{text}"),
            _ => Self(raised::Error::new_err(text)),
        }
    }
}

/// A failure to read or write this file.
pub(crate) fn in_file(path: &std::path::Path, cause: impl std::fmt::Display) -> Error {
    Error(raised::FileError::new_err(format!("{}: {cause}", path.display())))
}

macro_rules! invalid {
    ($($message:tt)*) => {
        $crate::error::Error::from(opdock::Error::Invalid(format!($($message)*)))
    };
}
pub(crate) use invalid;
