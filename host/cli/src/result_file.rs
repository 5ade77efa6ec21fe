//! The files that flags name for a command's results.

use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};

/// Makes the file, or empties it. It spares weights, which the command may have mapped.
pub fn create(path: &Path) -> Result<File> {
    ensure!(!holds_weights(path), "{} holds a model's weights; name another file", path.display());
    File::create(path).with_context(|| format!("cannot write {}", path.display()))
}

/// As [`create`], with all its text.
pub fn write(path: &Path, text: &str) -> Result<()> {
    let written = create(path)?.write_all(text.as_bytes());
    written.with_context(|| format!("cannot write {}", path.display()))
}

/// GGUF starts with its name, and safetensors with the 64-bit length of a JSON object.
fn holds_weights(path: &Path) -> bool {
    let mut start = [0; 9];
    // To open a pipe for reading would wait for a writer.
    path.is_file()
        && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && (start.starts_with(b"GGUF") || start.ends_with(b"\0\0\0\0{"))
}
