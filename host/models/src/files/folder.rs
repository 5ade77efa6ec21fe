//! The weights of a folder in Hugging Face's layout: one safetensors file, or shards and an index.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use opdock::DType;
use safetensors::Dtype;

use super::limits::{JsonLimit, MAX_PARTS, MAX_TENSORS, check_count};
use super::{StoredTensor, Tensors, disk, mxfp4, tensor_file};
use crate::error::{Error, InFile, Result};

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const WEIGHTS: &str = "model.safetensors";
pub(crate) const INDEX: &str = "model.safetensors.index.json";

/// Maps every tensor of the model in `folder`.
pub(super) fn read_tensors(folder: &Path) -> Result<Tensors> {
    let files = if folder.join(WEIGHTS).exists() {
        BTreeSet::from([WEIGHTS.to_owned()])
    } else if folder.join(INDEX).exists() {
        shard_names(&folder.join(INDEX))?
    } else {
        return Err(Error::file(
            folder,
            format!("no weights here: there is neither {WEIGHTS} nor {INDEX}"),
        ));
    };
    let mut tensors = Tensors::new();
    for name in files {
        read_file(&folder.join(name), &mut tensors)?;
        check_count(tensors.len(), MAX_TENSORS, "tensors").in_file(folder)?;
    }
    let halves = tensors.extract_if(.., |_, tensor| tensor.dtype == DType::MXFP4).collect();
    tensors.extend(mxfp4::pair_up(halves).in_file(folder)?);
    Ok(tensors)
}

/// The files that an index names.
pub(crate) fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    let Index { weight_map } = disk::read_json(index, JsonLimit::INDEX)?;
    let names = BTreeSet::from_iter(weight_map.into_values());
    check_count(names.len(), MAX_PARTS, "shards").in_file(index)?;
    match names.iter().find(|name| !disk::stays_inside(name)) {
        Some(name) => {
            Err(Error::file(index, format!("the shard {name:?} lies outside the model's folder")))
        }
        None => Ok(names),
    }
}

fn read_file(path: &Path, tensors: &mut Tensors) -> Result<()> {
    let file = disk::map(path)?;
    let (data, header) = tensor_file::read_table(&file).in_file(path)?;
    for (name, info) in header.tensors() {
        let dtype = match info.dtype {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            Dtype::U8 if name.ends_with("_blocks") || name.ends_with("_scales") => DType::MXFP4,
            // Masks and counters, which some checkpoints carry and no architecture reads.
            _ if !name.ends_with(".weight") => continue,
            other => {
                let cause = format!(
                    "tensor {name:.80} is {other}; opdock reads safetensors in F32, F16, BF16 and MXFP4"
                );
                return Err(Error::file(path, cause));
            }
        };
        let (start, end) = info.data_offsets;
        let (shape, file) = (info.shape.clone(), Arc::clone(&file));
        tensors.insert(
            name,
            StoredTensor {
                dtype,
                shape,
                file,
                offset: data + start,
                len: end - start,
                scales: None,
            },
        );
    }
    Ok(())
}
