//! Plugins that lie, panic and die, and honest ones, against the runtime with no built-in plugin.
//! `.ci/sanitize` runs these tests under the address sanitizer.

mod deaths;
mod liar;
mod lies;
mod panics;
mod work;

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::path::PathBuf;

use opdock::{Builder, Helper, Registry};

use work::Work;

const HELPER: &str = env!("CARGO_BIN_EXE_opdock-test-helper");

fn plugin_path(name: &str) -> PathBuf {
    std::env::current_exe()
        .unwrap()
        .with_file_name(format!("{DLL_PREFIX}opdock_{name}{DLL_SUFFIX}"))
}

fn nothing() -> Builder {
    Registry::builder().search(false).built_in(false).cache_dir(None).self_test(false)
}

/// This library, and `mock:0`, which is sound.
fn beside_the_mock(library: impl Into<PathBuf>) -> Builder {
    nothing().plugin(plugin_path("mock")).plugin(library)
}

#[test]
fn honest_plugins_give_the_right_results_here_and_in_a_child() {
    for (library, name, op) in [("template_rust", "template", "relu"), ("twelve", "twelve", "exp")]
    {
        let builder = beside_the_mock(plugin_path(library));
        for builder in [builder.clone(), builder.isolate(name, Helper::new(HELPER))] {
            Work { device: name, op, attempts: 1 }.run(&builder.build().unwrap()).unwrap();
        }
    }
}

#[test]
fn two_plugins_may_have_one_file_name() {
    let folders = ["mock", "twelve"].map(|library| {
        let folder = tempfile::tempdir().unwrap();
        std::fs::copy(plugin_path(library), folder.path().join("backend.so")).unwrap();
        folder
    });
    let registry = nothing().plugin(folders[0].path()).plugin(folders[1].path()).build().unwrap();
    let names = Vec::from_iter(registry.plugins().iter().map(|plugin| plugin.name()));
    assert_eq!(names, ["mock", "twelve"]);
}
