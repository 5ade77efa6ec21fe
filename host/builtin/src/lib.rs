//! The plugins that ship inside opdock, as bytes.
//!
//! None of their code is linked in: the runtime opens them with `dlopen`, like anyone's.
//!
//! Its Rust items are internal to opdock, and may change in any release.
#![forbid(unsafe_code)]

/// Each plugin's name and shared library.
pub static PLUGINS: &[(&str, &[u8])] = &[
    ("cpu", opdock_embed::library!(opdock_cpu)),
    #[cfg(feature = "cuda")]
    ("cuda", opdock_embed::library!(opdock_cuda)),
    ("vulkan", opdock_embed::library!(opdock_vulkan)),
    ("ggml", opdock_embed::library!(opdock_ggml)),
];
