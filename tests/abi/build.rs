//! Under a sanitizer, the plugins find its runtime in the program that loads them.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var_os("CARGO_CFG_SANITIZE").is_some() {
        println!("cargo::rustc-link-arg=-rdynamic");
    }
}
