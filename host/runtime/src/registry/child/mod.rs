//! Plugins in a child process, where a crash or a hang costs the host only an error.
//!
//! The host's side is a [`Remote`], and the child's is `serve`. A socket carries one request and its
//! reply at a time. The bytes of tensors never cross it: they lie in memory that both have mapped.

mod process;
mod protocol;
mod remote;
mod serve;

use std::ffi::OsString;
use std::time::Duration;

pub(super) use remote::Remote;
pub use serve::serve_if_asked;

/// The argument that makes a program a helper.
const FLAG: &str = "--serve-opdock-plugin";

/// A program that runs a plugin on the host's behalf, for [`Builder::isolate`](super::Builder::isolate)
/// and [`Builder::probe`](super::Builder::probe).
#[derive(Clone, Debug)]
#[must_use]
pub struct Helper {
    program: OsString,
    arguments: Vec<OsString>,
    deadline: Duration,
}

impl Helper {
    /// A program that calls [`serve_if_asked`] as it starts, and has this version of opdock. That can
    /// be the application itself, as `std::env::current_exe()`, or the `opdock` command.
    pub fn new(program: impl Into<OsString>) -> Self {
        Self { program: program.into(), arguments: Vec::new(), deadline: Duration::from_secs(120) }
    }

    /// Adds an argument before opdock's own.
    pub fn arg(mut self, argument: impl Into<OsString>) -> Self {
        self.arguments.push(argument.into());
        self
    }

    /// How long any one call may take, a run included, before the plugin counts as hung. The default
    /// is two minutes.
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }
}
