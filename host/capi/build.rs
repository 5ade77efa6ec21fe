//! Names the library for the loader, since the file that Cargo writes is named after the package.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        // Plugins are never unloaded and keep a pointer to the host's table, so `dlclose` must
        // leave this library in place too.
        println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libopdock.so.1,-z,nodelete");
    }
}
