//! The plugins that ship inside opdock, as bytes.
