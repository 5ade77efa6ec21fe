//! Inputs and outputs in safetensors files. A block dtype is a `U8` tensor, `[…, bytes in a row]`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use opdock::{Array, DType, Data, TensorType};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

pub struct TensorFile<'a>(SafeTensors<'a>);

impl<'a> TensorFile<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        SafeTensors::deserialize(bytes)
            .map(Self)
            .map_err(|error| anyhow!("not a whole safetensors file ({error})"))
    }

    /// The tensor with this name, if there is one. It must have this type.
    pub fn get(&self, name: &str, ty: &TensorType) -> Result<Option<Array>> {
        let Ok(tensor) = self.0.tensor(name) else { return Ok(None) };
        let ((dtype, shape), found) = (stored_as(ty), (tensor.dtype(), tensor.shape()));
        ensure!(
            found == (dtype, &shape),
            "{name:?} is {}{:?}, but the graph's {ty} is stored as {dtype}{shape:?}",
            found.0,
            found.1,
        );
        Ok(Some(Array::from_bytes(ty.clone(), tensor.data().to_vec())?))
    }
}

pub fn write(path: &Path, arrays: &[(&str, Array)]) -> Result<()> {
    let mut tensors = BTreeMap::new();
    for (name, array) in arrays {
        ensure!(*name != "__metadata__", "safetensors keeps the name {name:?} for itself");
        let (dtype, shape) = stored_as(array);
        tensors.insert(name, TensorView::new(dtype, shape, array.as_bytes())?);
    }
    // The library's own writer renames a new file into place, which would replace a device or a link.
    std::fs::write(path, safetensors::serialize(tensors, None)?)
        .with_context(|| format!("cannot write {}", path.display()))
}

fn stored_as(ty: &TensorType) -> (Dtype, Vec<usize>) {
    let dtype = match ty.dtype {
        DType::F32 => Dtype::F32,
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::BF16,
        DType::I32 => Dtype::I32,
        DType::I64 => Dtype::I64,
        blocks => {
            return (Dtype::U8, [ty.outer_shape(), &[blocks.row_bytes(ty.row_len())]].concat());
        }
    };
    (dtype, ty.shape.to_vec())
}
