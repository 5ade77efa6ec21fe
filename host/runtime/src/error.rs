//! Everything that can go wrong, each as one line that says what, where, and what to do.

use opdock_ops::OpError;
use opdock_sdk::ErrorKind;

/// The result of a call into the runtime.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure in the runtime or in a plugin.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A name, an option or some data was wrong.
    #[error("{0}")]
    Invalid(String),
    /// A node does not fit its op's declaration.
    #[error("{op} {name:?}: {cause}")]
    #[non_exhaustive]
    Node {
        /// The op.
        op: String,
        /// The node's name.
        name: String,
        /// What is wrong with it.
        cause: OpError,
    },
    /// No device takes a node.
    #[error("{op} {name:?}: no device takes it ({})", list(refusals))]
    #[non_exhaustive]
    Unsupported {
        /// The op.
        op: String,
        /// The node's name.
        name: String,
        /// Each device's id, and its reason.
        refusals: Vec<(String, String)>,
    },
    /// The graph does not fit the devices' memory.
    #[error("{0}")]
    NoRoom(String),
    /// A call into a plugin failed.
    #[error("{source_name}: {message}")]
    #[non_exhaustive]
    Plugin {
        /// The device's id, or the plugin's name.
        source_name: String,
        /// What went wrong.
        kind: ErrorKind,
        /// The plugin's explanation.
        message: String,
    },
    /// A failed run left this state half written.
    #[error("the state {0:?} was being written by a run that failed; reset it first")]
    Poisoned(String),
    /// A [`Canceller`](crate::Canceller) stopped the work.
    #[error("cancelled")]
    Cancelled,
}

impl Error {
    pub(crate) fn from_plugin(source_name: &str, error: opdock_sdk::Error) -> Self {
        let opdock_sdk::Error { kind, message, .. } = error;
        match kind {
            ErrorKind::Cancelled => Self::Cancelled,
            _ => Self::Plugin { source_name: source_name.to_owned(), kind, message },
        }
    }
}

impl From<OpError> for Error {
    fn from(error: OpError) -> Self {
        Self::Invalid(error.to_string())
    }
}

pub(crate) fn list(refusals: &[(String, String)]) -> String {
    let lines: Vec<_> = refusals.iter().map(|(device, why)| format!("{device}: {why}")).collect();
    lines.join("; ")
}

macro_rules! invalid {
    ($($message:tt)*) => { $crate::Error::Invalid(format!($($message)*)) };
}
pub(crate) use invalid;
