//! Plugins as strangers write them: the header, the templates, and ops of their own.

mod compatibility;
mod frozen;
mod header;
mod own_ops;
mod templates;

use std::path::PathBuf;
use std::process::Command;

use opdock_tests::opdock;
use tempfile::TempDir;

/// The C template as `new-plugin` writes it, built with make.
struct CPlugin {
    _parent: TempDir,
    folder: PathBuf,
    library: PathBuf,
}

impl CPlugin {
    /// Each of `edits` replaces some text of plugin.c.
    fn new(name: &str, edits: &[(&str, &str)]) -> Self {
        let parent = tempfile::tempdir().unwrap();
        let folder = parent.path().join(name);
        let written = opdock("new-plugin --c").arg(&folder).json();
        let mut source = std::fs::read_to_string(folder.join("plugin.c")).unwrap();
        for (old, new) in edits {
            assert!(source.contains(old), "the template has no {old:?}");
            source = source.replace(old, new);
        }
        std::fs::write(folder.join("plugin.c"), source).unwrap();
        let made = Command::new("make").current_dir(&folder).output().unwrap();
        assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
        Self { library: folder.join(written["library"].as_str().unwrap()), folder, _parent: parent }
    }
}
