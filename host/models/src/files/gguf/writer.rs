//! Encodes the header of a GGUF file, in version 3.

use opdock::TensorType;
use serde_json::Value;

use super::reader::{ARRAY, STRING};
use super::{Arrays, DEFAULT_ALIGNMENT};

const U32: u32 = 4;
const I32: u32 = 5;
const F32: u32 = 6;
const BOOL: u32 = 7;

/// The metadata of a file that is to be written.
pub(crate) struct Header {
    /// Each key, with its value's type and bytes.
    entries: Vec<(String, Vec<u8>)>,
    /// The header and each tensor are padded to a multiple of this.
    pub(crate) alignment: usize,
}

impl Header {
    pub(crate) fn new() -> Self {
        Self { entries: Vec::new(), alignment: DEFAULT_ALIGNMENT }
    }

    /// An opened file's metadata, byte for byte, but for what says that it is split.
    pub(crate) fn copied(from: &Arrays) -> Self {
        let kept = from.entries.iter().filter(|(key, _)| !key.starts_with("split."));
        let entries = kept.map(|(key, bytes)| (key.clone(), from.file[bytes.clone()].to_vec()));
        Self { entries: entries.collect(), alignment: from.alignment }
    }

    /// Adds or replaces a key. Numbers get the types that llama.cpp expects: f32, u32 for a whole
    /// number, and i32 for those in a list.
    pub(crate) fn set(&mut self, key: &str, value: &Value) {
        let mut bytes = kind(value, U32).to_le_bytes().to_vec();
        put(&mut bytes, value);
        match self.entries.iter_mut().find(|(other, _)| other == key) {
            Some(entry) => entry.1 = bytes,
            None => self.entries.push((key.to_owned(), bytes)),
        }
    }

    /// All that comes before the padding and the data of these tensors.
    pub(crate) fn bytes(&self, tensors: &[(&str, &TensorType)]) -> Vec<u8> {
        let mut bytes = b"GGUF\x03\0\0\0".to_vec();
        put_size(&mut bytes, tensors.len());
        put_size(&mut bytes, self.entries.len());
        for (key, value) in &self.entries {
            put_text(&mut bytes, key);
            bytes.extend(value);
        }
        let mut offset = 0;
        for (name, ty) in tensors {
            put_text(&mut bytes, name);
            bytes.extend((ty.rank() as u32).to_le_bytes());
            ty.shape.iter().rev().for_each(|&extent| put_size(&mut bytes, extent));
            bytes.extend(ty.dtype.code().to_le_bytes());
            put_size(&mut bytes, offset);
            offset += ty.bytes().next_multiple_of(self.alignment);
        }
        bytes
    }
}

fn kind(value: &Value, whole: u32) -> u32 {
    match value {
        Value::Bool(_) => BOOL,
        Value::String(_) => STRING,
        Value::Array(_) => ARRAY,
        _ if value.is_f64() => F32,
        _ => whole,
    }
}

fn put(bytes: &mut Vec<u8>, value: &Value) {
    let number = value.as_f64().unwrap_or_default();
    match value {
        Value::Bool(flag) => bytes.push((*flag).into()),
        Value::String(text) => put_text(bytes, text),
        Value::Array(values) => {
            bytes.extend(values.first().map_or(I32, |first| kind(first, I32)).to_le_bytes());
            put_size(bytes, values.len());
            values.iter().for_each(|value| put(bytes, value));
        }
        _ if value.is_f64() => bytes.extend((number as f32).to_le_bytes()),
        _ => bytes.extend((number as u32).to_le_bytes()),
    }
}

fn put_size(bytes: &mut Vec<u8>, size: usize) {
    bytes.extend((size as u64).to_le_bytes());
}

fn put_text(bytes: &mut Vec<u8>, text: &str) {
    put_size(bytes, text.len());
    bytes.extend(text.as_bytes());
}
