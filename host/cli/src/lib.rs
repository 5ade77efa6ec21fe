//! The opdock command.
