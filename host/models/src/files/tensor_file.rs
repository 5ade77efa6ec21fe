//! Writes a safetensors file one tensor at a time, and reads back files of floats.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::HashMap;
use std::path::Path;

use opdock::{Constant, DType, TensorType};
use safetensors::{Dtype, SafeTensors, View};

use super::disk;
use crate::error::{Error, InFile, Result};

const FLOATS: [(DType, Dtype); 3] =
    [(DType::F32, Dtype::F32), (DType::F16, Dtype::F16), (DType::BF16, Dtype::BF16)];

/// The floats of a mapped file, and its notes.
pub(crate) struct TensorFile {
    pub(crate) tensors: HashMap<String, Constant>,
    pub(crate) notes: HashMap<String, String>,
}

pub(crate) fn read(path: &Path) -> Result<TensorFile> {
    let file = disk::map(path)?;
    let (header_len, header) = SafeTensors::read_metadata(&file).map_err(|error| {
        Error::file(path, format!("cut short, or no safetensors file ({error})"))
    })?;
    let mut tensors = HashMap::new();
    for (name, info) in header.tensors() {
        let Some(&(dtype, _)) = FLOATS.iter().find(|(_, stored)| *stored == info.dtype) else {
            return Err(Error::file(path, format!("tensor {name:.80} is {}", info.dtype)));
        };
        let offset = size_of::<u64>() + header_len + info.data_offsets.0;
        let tensor = Constant::mapped(dtype, info.shape.clone(), file.clone(), offset);
        tensors.insert(name, tensor.in_file(path)?);
    }
    Ok(TensorFile { tensors, notes: header.metadata().clone().unwrap_or_default() })
}

/// Replaces the file with float tensors. `bytes` gives those of the tensor at an index, when its
/// turn comes.
pub(crate) fn write(
    path: &Path,
    tensors: &[(String, TensorType)],
    mut notes: HashMap<String, String>,
    bytes: impl Fn(usize) -> Result<Vec<u8>>,
) -> Result<()> {
    // Without this, transformers refuses the file.
    notes.insert("format".into(), "pt".into());
    disk::replace(path, |draft| {
        // The library cannot be told of a failure, so the first waits here.
        let failure = RefCell::new(None);
        let fetch = |index| match failure.borrow_mut() {
            failed if failed.is_some() => Vec::new(),
            mut failed => bytes(index).map_err(|error| *failed = Some(error)).unwrap_or_default(),
        };
        let late = |(index, (name, ty)): (_, &'_ (String, TensorType))| {
            (name.clone(), Late { ty: ty.clone(), index, fetch: &fetch })
        };
        let written = safetensors::serialize_to_file(
            tensors.iter().enumerate().map(late),
            Some(notes),
            draft,
        );
        failure.take().map_or(written.in_file(path), Err)
    })
}

struct Late<'a> {
    ty: TensorType,
    index: usize,
    fetch: &'a dyn Fn(usize) -> Vec<u8>,
}

impl View for Late<'_> {
    fn dtype(&self) -> Dtype {
        FLOATS.iter().find(|(dtype, _)| *dtype == self.ty.dtype).expect("it is a float").1
    }

    fn shape(&self) -> &[usize] {
        &self.ty.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        (self.fetch)(self.index).into()
    }

    fn data_len(&self) -> usize {
        self.ty.bytes()
    }
}
