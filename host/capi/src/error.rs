//! Statuses, errors, and the guard that keeps a panic from reaching C.

use std::ffi::{CString, c_char};
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use opdock::ErrorKind;

use crate::arguments::c_string;
use crate::handle::{Const, New, handle};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(u32);

impl Status {
    pub const OK: Self = Self(0);
    pub const INVALID_ARGUMENT: Self = Self(1);
    pub const UNSUPPORTED: Self = Self(2);
    pub const OUT_OF_MEMORY: Self = Self(3);
    pub const DEVICE_LOST: Self = Self(4);
    pub const PLUGIN: Self = Self(5);
    pub const CANCELLED: Self = Self(6);
    pub const POISONED: Self = Self(7);
    pub const FILE: Self = Self(8);
    pub const DOWNLOAD: Self = Self(9);
    pub const CONTEXT_FULL: Self = Self(10);
    pub const BUSY: Self = Self(11);
    pub const INTERNAL: Self = Self(12);
}

#[derive(Debug)]
pub struct Error {
    status: Status,
    message: CString,
}

handle!(Error, "opdock_error", opdock_error_free(error));

impl Error {
    pub fn new(status: Status, message: impl Display) -> Self {
        Self { status, message: c_string(&message.to_string()) }
    }
}

macro_rules! invalid {
    ($($message:tt)*) => {
        $crate::error::Error::new($crate::error::Status::INVALID_ARGUMENT, format!($($message)*))
    };
}
pub(crate) use invalid;

impl From<opdock::Error> for Error {
    fn from(error: opdock::Error) -> Self {
        use opdock::Error::*;
        let status = match error {
            Unsupported { .. } | Plugin { kind: ErrorKind::Unsupported, .. } => Status::UNSUPPORTED,
            NoRoom(_) | Plugin { kind: ErrorKind::OutOfMemory, .. } => Status::OUT_OF_MEMORY,
            Plugin { kind: ErrorKind::DeviceLost, .. } => Status::DEVICE_LOST,
            Plugin { kind: ErrorKind::InvalidArgument, .. } => Status::INVALID_ARGUMENT,
            Plugin { .. } => Status::PLUGIN,
            Poisoned(_) => Status::POISONED,
            Cancelled => Status::CANCELLED,
            _ => Status::INVALID_ARGUMENT,
        };
        Self::new(status, error)
    }
}

impl From<opdock::ops::OpError> for Error {
    fn from(error: opdock::ops::OpError) -> Self {
        invalid!("{error}")
    }
}

impl From<opdock_models::Error> for Error {
    fn from(error: opdock_models::Error) -> Self {
        use opdock_models::Error::*;
        match error {
            Runtime(error) => error.into(),
            File { .. } => Self::new(Status::FILE, error),
            Hub { .. } => Self::new(Status::DOWNLOAD, error),
            // Its own message names a flag of the command.
            ContextFull { tokens, context, limit: None, .. } => {
                let cause = format!("{tokens} tokens do not fit in a context of {context}");
                Self::new(Status::CONTEXT_FULL, cause + "; raise the option \"context\"")
            }
            ContextFull { .. } => Self::new(Status::CONTEXT_FULL, error),
            _ => invalid!("{error}"),
        }
    }
}

/// Turns a panic into an error. What it spoils is behind a lock, which it poisons.
pub fn catch<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no reason");
        Err(Error::new(Status::INTERNAL, format_args!("opdock panicked: {text}")))
    })
}

/// The body of every export that returns a status.
pub fn guard(error: New<Error>, work: impl FnOnce() -> Result<()>) -> Status {
    let Err(failure) = catch(work) else { return Status::OK };
    let status = failure.status;
    // This fails only where the caller wants no message.
    let _ = error.make(|| Ok(failure));
    status
}

#[unsafe(no_mangle)]
extern "C" fn opdock_error_code(error: Const<Error>) -> Status {
    let otherwise = if error.is_null() { Status::OK } else { Status::INVALID_ARGUMENT };
    error.peek().map_or(otherwise, |error| error.status)
}

#[unsafe(no_mangle)]
extern "C" fn opdock_error_message(error: Const<Error>) -> *const c_char {
    let otherwise = if error.is_null() { c"" } else { c"`error` is not an opdock_error" };
    error.peek().map_or(otherwise, |error| &error.message).as_ptr()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_error_with_its_message() {
        let error = catch::<()>(|| panic!("a\0b {}", 1 + 1)).unwrap_err();
        assert_eq!(error.status, Status::INTERNAL);
        assert_eq!(&*error.message, c"opdock panicked: a\\0b 2");
    }
}
