//! Compiles a plan into a session, and replays it.

mod allocate;
mod bound;
mod compile;
mod profile;
mod progress;
mod replay;
mod session;
mod transfer;

pub(crate) use allocate::compile;
pub use bound::{Bindings, BoundSession, RawMemory};
pub(crate) use profile::Recorder;
pub use profile::{GroupInfo, Span};
pub use progress::{Progress, Stage};
pub use replay::Run;
pub use session::Session;
