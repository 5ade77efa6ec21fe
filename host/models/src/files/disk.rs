//! Opens and replaces files, and recognises what people end up with in place of a model.

use std::fs::File;
use std::io::ErrorKind;
use std::path::{Component, Path};
use std::sync::Arc;

use memmap2::Mmap;
use opdock::{Constant, DType};
use serde::de::DeserializeOwned;

use super::limits::{JsonLimit, check_size};
use crate::error::{Error, InFile, Result};

/// Maps a regular file, unless its first bytes show that it is no part of a model.
pub(crate) fn map(path: &Path) -> Result<Arc<Mmap>> {
    match path.metadata() {
        Ok(about) if about.is_file() => {}
        Ok(_) => return Err(Error::file(path, "not a regular file")),
        Err(error) if error.kind() == ErrorKind::NotFound => {
            return Err(Error::file(path, "no such file"));
        }
        Err(error) => return Err(Error::file(path, error)),
    }
    let file = File::open(path).in_file(path)?;
    // SAFETY: the mapping is only read. As for any mapped file, the user must not change it while
    // it is open; docs/models.md says so.
    let bytes = unsafe { Mmap::map(&file) }.in_file(path)?;
    match impostor(&bytes) {
        Some(cause) => Err(Error::file(path, cause)),
        None => Ok(Arc::new(bytes)),
    }
}

/// A tensor in a file that [`map`] gave.
pub(super) fn constant(
    dtype: DType,
    shape: &[usize],
    file: &Arc<Mmap>,
    offset: usize,
) -> opdock::Result<Constant> {
    // SAFETY: this crate's only mappings are those of `map`, which are shared ones of files.
    unsafe { Constant::mapped(dtype, shape, Arc::clone(file), offset) }
}

/// Reads a UTF-8 file of at most `limit` bytes, without its byte-order mark.
pub(crate) fn read_text(path: &Path, limit: usize) -> Result<String> {
    let bytes = map(path)?;
    check_size(bytes.len(), limit, "text")
        .and_then(|()| text(&bytes))
        .map(str::to_owned)
        .in_file(path)
}

/// Gives `parse` the text of a JSON file that keeps the limit.
pub(crate) fn parse_json<T>(
    path: &Path,
    limit: JsonLimit,
    parse: impl FnOnce(&str) -> Result<T, String>,
) -> Result<T> {
    let bytes = map(path)?;
    limit.check(&bytes).and_then(|()| text(&bytes)).and_then(parse).in_file(path)
}

/// Reads a JSON file.
pub(crate) fn read_json<T: DeserializeOwned>(path: &Path, limit: JsonLimit) -> Result<T> {
    parse_json(path, limit, |json| {
        serde_json::from_str(json).map_err(|error| format!("bad JSON: {error}"))
    })
}

fn text(bytes: &[u8]) -> Result<&str, String> {
    let text = str::from_utf8(bytes).map_err(|_| "not UTF-8 text; save it as UTF-8")?;
    Ok(text.trim_start_matches('\u{feff}'))
}

/// Has `write` make a file, which then takes the place of `path`: whole, or not at all.
pub(crate) fn replace(path: &Path, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let draft = path.with_added_extension("part");
    let commit = || {
        File::open(&draft)?.sync_all()?;
        std::fs::rename(&draft, path)
    };
    write(&draft).and_then(|()| commit().in_file(path)).inspect_err(|_| {
        // The error to report is the first.
        let _ = std::fs::remove_file(&draft);
    })
}

/// [`replace`], with these bytes.
pub(crate) fn write(path: &Path, bytes: impl AsRef<[u8]>) -> Result<()> {
    replace(path, |draft| std::fs::write(draft, bytes).in_file(path))
}

/// Whether `name`, joined to a folder, stays inside it.
pub(crate) fn stays_inside(name: &str) -> bool {
    !name.is_empty()
        && Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}

fn impostor(bytes: &[u8]) -> Option<&'static str> {
    const SIGNATURES: [(&[u8], &str); 7] = [
        (b"version https://git-lfs", "a Git LFS pointer, not the file itself; run `git lfs pull`"),
        (b"<!doctype html", "an HTML page, not a model; download the raw file"),
        (b"<html", "an HTML page, not a model; download the raw file"),
        (b"pk\x03\x04", "a zip archive or a PyTorch checkpoint; opdock reads GGUF and safetensors"),
        (b"lmgg", "the old GGML format; convert it to GGUF"),
        (b"fmgg", "the old GGML format; convert it to GGUF"),
        (b"tjgg", "the old GGML format; convert it to GGUF"),
    ];
    if bytes.is_empty() {
        return Some("the file is empty");
    }
    let start = bytes[..bytes.len().min(256)].trim_ascii_start().to_ascii_lowercase();
    SIGNATURES.iter().find(|(signature, _)| start.starts_with(signature)).map(|&(_, cause)| cause)
}
