//! Compiles a plan into a session, and replays it.

mod allocate;
mod bound;
mod compile;
mod profile;
mod replay;
mod session;
mod transfer;

pub use allocate::Progress;
pub(crate) use allocate::compile;
pub use bound::{Bindings, BoundSession, RawMemory};
pub(crate) use profile::Recorder;
pub use profile::{GroupInfo, Span};
pub use replay::Run;
pub use session::Session;
