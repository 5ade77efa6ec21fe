//! Compiled kernels on disk, a file for each.
//!
//! So a process reads only those that it needs, and has at once what another has just compiled.
//! Drivers trust a cache's contents, so a file starts with a hash of the rest.

use std::fs::{self, DirEntry};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// Past this, the oldest files go. They are mostly those of earlier drivers and versions.
const MOST_BYTES: u64 = 256 << 20;

fn hash_of(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// A folder of what a plugin has compiled. Any number of processes may share it.
#[doc(hidden)]
pub struct Store {
    folder: PathBuf,
}

impl Store {
    /// The store inside a plugin's cache folder.
    pub fn new(cache_folder: &Path) -> Self {
        Self { folder: cache_folder.join("kernels") }
    }

    fn path(&self, key: impl Hash) -> PathBuf {
        self.folder.join(format!("{:016x}", hash_of(key)))
    }

    /// What was saved under `key`, if it is intact.
    pub fn load(&self, key: impl Hash) -> Option<Vec<u8>> {
        let file = fs::read(self.path(key)).ok()?;
        let (sum, data) = file.split_first_chunk()?;
        (u64::from_le_bytes(*sum) == hash_of(data)).then(|| data.to_vec())
    }

    /// Replaces what is saved under `key`, whole or not at all.
    pub fn save(&self, key: impl Hash, data: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
        file.write_all(&hash_of(data).to_le_bytes())?;
        file.write_all(data)?;
        file.persist(self.path(key)).map(drop).map_err(|failure| failure.error)
    }

    /// Keeps the folder within 256 MiB.
    pub fn prune(&self) -> io::Result<()> {
        self.prune_to(MOST_BYTES)
    }

    fn prune_to(&self, most_bytes: u64) -> io::Result<()> {
        let describe = |entry: DirEntry| {
            let facts = entry.metadata().ok()?;
            Some((facts.modified().ok()?, facts.len(), entry.path()))
        };
        let mut files = Vec::from_iter(fs::read_dir(&self.folder)?.flatten().filter_map(describe));
        files.sort_unstable();
        let mut bytes = 0;
        files.iter().rev().try_for_each(|(_, len, path)| {
            bytes += len;
            if bytes > most_bytes { fs::remove_file(path) } else { Ok(()) }
        })
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use super::*;

    #[test]
    fn a_damaged_file_is_not_loaded() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::new(folder.path());
        store.save("key", b"pipeline").unwrap();
        assert_eq!((store.load("key"), store.load("other")), (Some(b"pipeline".to_vec()), None));
        let file = fs::read(store.path("key")).unwrap();
        for len in [0, 7, file.len() - 1] {
            fs::write(store.path("key"), &file[..len]).unwrap();
            assert_eq!(store.load("key"), None);
        }
    }

    #[test]
    fn pruning_keeps_the_newest() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::new(folder.path());
        for age in [2, 0, 1] {
            store.save(age, &[0; 92]).unwrap();
            let file = fs::File::options().write(true).open(store.path(age)).unwrap();
            file.set_modified(SystemTime::now() - Duration::from_secs(age)).unwrap();
        }
        store.prune_to(250).unwrap();
        assert_eq!([0u64, 1, 2].map(|age| store.load(age).is_some()), [true, true, false]);
    }
}
