//! Keeps what was slow to find out about a device. A missing, damaged or unwritable file only costs
//! finding it out again.

use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// One value's file.
pub struct Cached {
    path: PathBuf,
    key: String,
}

#[derive(Serialize, Deserialize)]
struct Entry<T> {
    key: String,
    value: T,
}

/// A file's first line, which opens its object with a hash of the other lines.
fn seal(rest: &str) -> String {
    let mut hasher = DefaultHasher::new();
    hasher.write(rest.as_bytes());
    format!("{{ \"sum\": \"{:016x}\",", hasher.finish())
}

impl Cached {
    /// `key` is everything that the value depends on.
    pub fn new(folder: &Path, topic: &str, key: &str) -> Self {
        let key = format!("opdock {}; {key}", env!("CARGO_PKG_VERSION"));
        let hash = std::hash::BuildHasher::hash_one(&rustc_hash::FxBuildHasher, &key);
        Self { path: folder.join(format!("{topic}-{hash:016x}.json")), key }
    }

    pub fn load<T: DeserializeOwned>(&self) -> Option<T> {
        let text = std::fs::read_to_string(&self.path).ok()?;
        let (first, rest) = text.split_once('\n')?;
        let entry: Entry<T> = serde_json::from_str(&text).ok()?;
        (first == seal(rest) && entry.key == self.key).then_some(entry.value)
    }

    pub fn store(self, value: &impl Serialize) {
        let Self { path, key } = self;
        let write = || -> io::Result<()> {
            let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
            std::fs::create_dir_all(folder)?;
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            let text = serde_json::to_string_pretty(&Entry { key, value })?;
            let rest = text.trim_start_matches("{\n");
            file.write_all(format!("{}\n{rest}", seal(rest)).as_bytes())?;
            file.persist(&path)?;
            Ok(())
        };
        if let Err(error) = write() {
            tracing::debug!("{} was not written: {error}", path.display());
        }
    }
}
