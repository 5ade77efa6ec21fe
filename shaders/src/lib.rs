//! The GPU kernels of opdock: the GLSL under `vulkan/`, compiled to SPIR-V by the build.
//!
//! `vulkan/include/common.glsl` gives the calling convention that they share.
//!
//! Its Rust items are internal to opdock, and may change in any release.

#![forbid(unsafe_code)]

/// A compiled compute shader.
pub struct Shader {
    /// The path of its source under `vulkan/`, less the extension.
    pub name: &'static str,
    /// Whether its parameters are push constants, and not a uniform block.
    pub pushed: bool,
    /// Its SPIR-V, as little-endian words.
    pub spirv: &'static [u8],
}

include!(concat!(env!("OUT_DIR"), "/vulkan.rs"));
