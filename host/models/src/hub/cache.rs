//! One repository in Hugging Face's cache, laid out as its own clients do.
//!
//! ```text
//! models--org--name/refs/main                the commit
//!                   blobs/ETAG               contents; ETAG.incomplete until they are whole
//!                   snapshots/COMMIT/FILE    a link to the blob, made last
//!                   .no_exist/COMMIT/FILE    the hub has no such file
//! .locks/models--org--name/ETAG.lock         held during a download
//! ```

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

pub(super) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
    commit: Option<String>,
}

/// A blob that no other process is writing.
pub(super) struct Blob {
    etag: String,
    partial: Option<File>,
    _lock: File,
}

impl Blob {
    /// The file to append to, unless the blob is already whole.
    pub(super) fn partial(&mut self) -> Option<&mut File> {
        self.partial.as_mut()
    }
}

/// Whether a commit or an etag can safely be a file's name.
pub(super) fn is_plain_name(name: &str) -> bool {
    !name.is_empty()
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

impl Cache {
    pub(super) fn open(root: &Path, repository: &str) -> Self {
        let name = format!("models--{}", repository.replace('/', "--"));
        let folder = root.join(&name);
        let commit = fs::read_to_string(folder.join("refs/main")).ok();
        let commit =
            commit.map(|commit| commit.trim().to_owned()).filter(|commit| is_plain_name(commit));
        Self { folder, locks: root.join(".locks").join(name), commit }
    }

    pub(super) fn commit(&self) -> Option<&str> {
        self.commit.as_deref()
    }

    pub(super) fn find(&self, file: &str) -> Option<PathBuf> {
        self.entry("snapshots", file).filter(|path| path.exists())
    }

    pub(super) fn is_known_absent(&self, file: &str) -> bool {
        self.entry(".no_exist", file).is_some_and(|path| path.exists())
    }

    pub(super) fn mark_absent(&self, file: &str) -> io::Result<()> {
        self.entry(".no_exist", file).map_or(Ok(()), |path| fs::write(with_parents(path)?, ""))
    }

    /// Waits for any other process that is downloading this blob.
    pub(super) fn lock_blob(&self, etag: &str) -> io::Result<Blob> {
        let lock = File::create(with_parents(self.locks.join(format!("{etag}.lock")))?)?;
        lock.lock()?;
        let whole = self.blob_path(etag);
        let partial = if whole.exists() {
            None
        } else {
            Some(
                File::options()
                    .create(true)
                    .append(true)
                    .open(with_parents(whole.with_extension("incomplete"))?)?,
            )
        };
        Ok(Blob { etag: etag.to_owned(), partial, _lock: lock })
    }

    /// Gives a whole blob its name. Until here, nothing of it can be taken for a model.
    pub(super) fn publish(&mut self, blob: Blob, commit: &str, file: &str) -> io::Result<()> {
        if let Some(partial) = &blob.partial {
            partial.sync_all()?;
            let whole = self.blob_path(&blob.etag);
            fs::rename(whole.with_extension("incomplete"), whole)?;
        }
        if self.commit.is_none() {
            let draft = with_parents(self.folder.join(format!("refs/main.{}", blob.etag)))?;
            fs::write(&draft, commit)?;
            fs::rename(draft, self.folder.join("refs/main"))?;
        }
        let commit = self.commit.get_or_insert_with(|| commit.to_owned());
        let link = with_parents(self.folder.join("snapshots").join(commit).join(file))?;
        let target = format!("{}blobs/{}", "../".repeat(2 + file.matches('/').count()), blob.etag);
        match crate::platform::link_file(target.as_ref(), &link) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            linked => linked,
        }
    }

    fn entry(&self, kind: &str, file: &str) -> Option<PathBuf> {
        Some(self.folder.join(kind).join(self.commit()?).join(file))
    }

    fn blob_path(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }
}

fn with_parents(path: PathBuf) -> io::Result<PathBuf> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    Ok(path)
}
