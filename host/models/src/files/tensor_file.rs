//! Writes a safetensors file one tensor at a time, and reads back files of floats.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::path::Path;

use opdock::ops::MAX_RANK;
use opdock::{Constant, DType, TensorType};
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use super::disk;
use super::limits::{JsonLimit, check_count};
use crate::error::{Error, InFile, Result};

const FLOATS: [(DType, Dtype); 3] =
    [(DType::F32, Dtype::F32), (DType::F16, Dtype::F16), (DType::BF16, Dtype::BF16)];

/// The floats of a mapped file, and its notes.
pub(crate) struct TensorFile {
    pub(crate) tensors: HashMap<String, Constant>,
    pub(crate) notes: HashMap<String, String>,
}

/// Where a safetensors file's data starts, and its table.
pub(super) fn read_table(file: &[u8]) -> Result<(usize, Metadata), String> {
    let json = file
        .split_first_chunk()
        .and_then(|(&len, rest)| rest.get(..usize::try_from(u64::from_le_bytes(len)).ok()?));
    json.map_or(Ok(()), |json| JsonLimit::TENSOR_TABLE.check(json))?;
    let (len, table) = SafeTensors::read_metadata(file).map_err(|error| match error {
        SafeTensorError::MetadataIncompleteBuffer | SafeTensorError::InvalidHeaderLength => {
            "cut short or damaged: its size is not what its header announces; download it again"
                .into()
        }
        _ => format!("not a safetensors file ({error})"),
    })?;
    let rank = table.tensors().values().map(|info| info.shape.len()).max();
    check_count(rank.unwrap_or(0), MAX_RANK, "axes in a tensor")?;
    Ok((size_of::<u64>() + len, table))
}

pub(crate) fn read(path: &Path) -> Result<TensorFile> {
    let file = disk::map(path)?;
    let (data, header) = read_table(&file).in_file(path)?;
    let mut tensors = HashMap::new();
    for (name, info) in header.tensors() {
        let Some(&(dtype, _)) = FLOATS.iter().find(|(_, stored)| *stored == info.dtype) else {
            return Err(Error::file(path, format!("tensor {name:.80} is {}", info.dtype)));
        };
        let tensor = disk::constant(dtype, &info.shape, &file, data + info.data_offsets.0);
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
    let mut end = 0;
    let describe = |(name, ty): &(String, TensorType)| {
        let &(_, dtype) = FLOATS.iter().find(|(own, _)| *own == ty.dtype).expect("it is a float");
        end += ty.bytes();
        let data_offsets = (end - ty.bytes(), end);
        (name.clone(), TensorInfo { dtype, shape: ty.shape.to_vec(), data_offsets })
    };
    let table = Metadata::new(Some(notes), tensors.iter().map(describe).collect()).in_file(path)?;
    let mut header = serde_json::to_vec(&table).in_file(path)?;
    header.resize(header.len().next_multiple_of(size_of::<u64>()), b' ');
    disk::replace(path, |draft| {
        let mut file = File::create(draft).in_file(path)?;
        file.write_all(&[&(header.len() as u64).to_le_bytes()[..], &header].concat())
            .in_file(path)?;
        (0..tensors.len()).try_for_each(|index| file.write_all(&bytes(index)?).in_file(path))
    })
}
