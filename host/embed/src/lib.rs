//! Embeds a dependency's dynamic library in a Rust program.
