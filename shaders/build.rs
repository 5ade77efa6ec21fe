//! Compiles the GLSL to SPIR-V.
fn main() {}
