//! Embeds a dependency's dynamic library in a Rust program.
//!
//! Cargo has no stable way to depend on a `cdylib`, and `cargo install` copies only binaries. But
//! a dependency that is both a `cdylib` and an `rlib` has the two built side by side, and the
//! `rlib`'s path is on the compiler's command line.
//!
//! Its Rust items are internal to opdock, and may change in any release.

use std::env::consts::DLL_EXTENSION;
use std::path::PathBuf;

use proc_macro::TokenStream;

/// `library!(some_crate)` is the `&'static [u8]` of that dependency's dynamic library.
///
/// It is empty under `cargo check`, clippy, rustdoc and editors, which build no libraries.
#[proc_macro]
pub fn library(name: TokenStream) -> TokenStream {
    let prefix = format!("{name}=");
    let rlib = std::env::args()
        .find_map(|argument| argument.strip_prefix(&prefix).map(PathBuf::from))
        .filter(|path| path.extension().is_some_and(|extension| extension == "rlib"));
    let code = match rlib {
        Some(rlib) => format!("include_bytes!({:?})", rlib.with_extension(DLL_EXTENSION)),
        None => "&[]".to_owned(),
    };
    code.parse().expect("a path's debug form is a string literal")
}
