//! Builds `liar.c` once, and makes a copy of it for each lie.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use opdock::{Builder, Registry};
use tempfile::TempDir;

use crate::{Work, beside_the_mock};

static LIBRARY: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let (folder, here) = (tempfile::tempdir().unwrap(), Path::new(env!("CARGO_MANIFEST_DIR")));
    let library = folder.path().join("liar.so");
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "-I../../abi/ffi/include", "-I../../backends/template-c"]);
    let built = cc.args(["tests/abi/liar.c", "-o"]).arg(&library).current_dir(here).status();
    assert!(built.unwrap().success());
    std::fs::read(library).unwrap()
});

/// The plugin `liar`, with some lies.
pub struct Liar {
    _folder: TempDir,
    library: PathBuf,
}

impl Liar {
    pub fn new(lies: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let library = folder.path().join(format!("{lies}.so"));
        std::fs::write(&library, &*LIBRARY).unwrap();
        Self { _folder: folder, library }
    }

    pub fn builder(&self) -> Builder {
        beside_the_mock(&self.library)
    }

    pub fn has_lied(&self) -> bool {
        self.library.with_extension("so.told").exists()
    }
}

/// Why the liar is skipped, or why its work fails. Either way, the registry must stay usable.
pub fn outcome(builder: Builder) -> Result<(), String> {
    let registry = builder.build().map_err(|error| error.to_string())?;
    let outcome = work(&registry);
    Work::run_on_the_mock(&registry);
    outcome
}

pub fn work(registry: &Registry) -> Result<(), String> {
    match registry.broken() {
        [] => Work { device: "liar", op: "relu", attempts: 1 }
            .run(registry)
            .map_err(|error| error.to_string()),
        [skipped, ..] => Err(skipped.reason.clone()),
    }
}
