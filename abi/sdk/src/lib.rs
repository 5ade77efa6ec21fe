//! Write an opdock plugin in safe Rust.
