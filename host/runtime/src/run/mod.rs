//! Compiles a plan into a session, and replays it.

mod compile;
mod replay;
mod session;
mod transfer;

pub use compile::Progress;
pub(crate) use compile::compile;
pub use replay::Run;
pub use session::Session;
