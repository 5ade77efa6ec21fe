//! The opdock command.
fn main() {}
