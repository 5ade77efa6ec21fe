//! Copies the pool's source, with its threads, clock and synchronisation taken from `model`.

use std::path::Path;
use std::{env, fs};

const POOL: &str = "../../backends/cpu/src/pool";

fn main() {
    println!("cargo::rerun-if-changed={POOL}");
    let read = |name| fs::read_to_string(Path::new(POOL).join(name)).expect("the pool's source");
    let source = read("mod.rs");
    let (pool, _) = source.split_once("#[cfg(test)]").expect("the pool's own tests come last");
    let mut pool = pool.replace("mod ahead;", &format!("mod ahead {{ {} }}", read("ahead.rs")));
    for module in ["sync", "thread", "time", "hint"] {
        pool = pool.replace(&format!("std::{module}::"), &format!("crate::model::{module}::"));
    }
    let pool = pool.replace("rayon::", "crate::model::rayon::");
    let out = Path::new(&env::var_os("OUT_DIR").expect("Cargo sets it")).join("pool.rs");
    fs::write(out, format!("mod pool {{ {pool} }}")).expect("the folder is writable");
}
