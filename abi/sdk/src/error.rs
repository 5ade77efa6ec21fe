//! How a call fails, is refused, or is cancelled.

use std::borrow::Cow;
use std::fmt::Display;
use std::sync::atomic::{AtomicU32, Ordering};

use opdock_ops::OpError;

/// The result of a plugin's call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for code that reacts to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The plugin cannot do this.
    Unsupported,
    /// An allocation failed.
    OutOfMemory,
    /// The device no longer works.
    DeviceLost,
    /// The caller asked to stop.
    Cancelled,
    /// An option, an argument or an index was wrong.
    InvalidArgument,
    /// A fault in the plugin or its driver.
    Internal,
}

/// A failed call.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, serde::Serialize, serde::Deserialize)]
#[error("{message}")]
#[non_exhaustive]
pub struct Error {
    /// What went wrong.
    pub kind: ErrorKind,
    /// One line for the user.
    pub message: String,
}

impl Error {
    /// An error of any kind.
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    /// An [`ErrorKind::Unsupported`].
    pub fn unsupported(message: impl Display) -> Self {
        Self::new(ErrorKind::Unsupported, message)
    }

    /// An [`ErrorKind::OutOfMemory`].
    pub fn out_of_memory(message: impl Display) -> Self {
        Self::new(ErrorKind::OutOfMemory, message)
    }

    /// An [`ErrorKind::InvalidArgument`].
    pub fn invalid(message: impl Display) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    /// An [`ErrorKind::Internal`].
    pub fn internal(message: impl Display) -> Self {
        Self::new(ErrorKind::Internal, message)
    }

    /// What `wait` reports when a kernel met a bad index. `node` is the [`Node`](crate::Node), or
    /// its `to_string()` kept from `compile`.
    pub fn bad_index(node: impl Display) -> Self {
        Self::invalid(format_args!("{node}: an index is out of range"))
    }
}

/// Why a device does not take a node. Users read it in plans and in `opdock ops`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// The op is not implemented.
    #[error("no kernel for this op")]
    NoKernel,
    /// The op is, but not for this dtype.
    #[error("no kernel for {0}")]
    DType(crate::DType),
    /// An input would have to be dense. The host may then copy it.
    #[error("no kernel for these strides")]
    Strides,
    /// Anything else.
    #[error("{0}")]
    Other(Cow<'static, str>),
}

impl Refusal {
    /// A refusal in the plugin's own words.
    pub fn because(reason: impl Into<Cow<'static, str>>) -> Self {
        Self::Other(reason.into())
    }
}

impl From<OpError> for Refusal {
    fn from(error: OpError) -> Self {
        Self::because(error.to_string())
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        Self::unsupported(refusal)
    }
}

/// The caller's cancellation flag. Poll it between bounded pieces of work.
#[derive(Clone, Copy, Debug)]
pub struct Cancel<'a>(pub &'a AtomicU32);

impl Cancel<'_> {
    /// A flag that is never set.
    pub fn never() -> Cancel<'static> {
        static NEVER: AtomicU32 = AtomicU32::new(0);
        Cancel(&NEVER)
    }

    /// Whether the caller has asked to stop.
    pub fn is_set(self) -> bool {
        self.0.load(Ordering::Relaxed) != 0
    }

    /// Fails once the caller has asked to stop.
    pub fn check(self) -> Result<()> {
        if self.is_set() { Err(Error::new(ErrorKind::Cancelled, "cancelled")) } else { Ok(()) }
    }
}
