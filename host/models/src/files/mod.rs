//! A model as it lies on disk: its settings and its memory-mapped tensors, in either format.

pub(crate) mod disk;
pub(crate) mod folder;
pub(crate) mod gguf;
pub(crate) mod limits;
pub(crate) mod mxfp4;
mod settings;
pub(crate) mod tensor_file;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::Mmap;
use opdock::{Constant, DType};
use serde_json::{Map, Value};

use self::gguf::Gguf;
pub(crate) use self::settings::{Setting, Settings};
use crate::error::{Error, Result};

type Tensors = BTreeMap<String, StoredTensor>;
type Foreign = BTreeMap<String, String>;

/// A tensor in a mapped file, whose bytes are known to lie inside it.
#[derive(Clone, Debug)]
pub struct StoredTensor {
    /// The type of its elements.
    pub dtype: DType,
    /// Its extents, in NumPy's order.
    pub shape: Vec<usize>,
    pub(crate) file: Arc<Mmap>,
    pub(crate) offset: usize,
    len: usize,
    /// The exponents of an MXFP4 tensor in safetensors, whose own bytes are only the codes.
    pub(crate) scales: Option<Box<Self>>,
}

impl StoredTensor {
    /// The stored bytes.
    pub fn bytes(&self) -> &[u8] {
        &self.file[self.offset..][..self.len]
    }

    /// The bytes that it takes in the files, with its scales where those are kept apart.
    pub fn size(&self) -> usize {
        self.len + self.scales.as_ref().map_or(0, |scales| scales.len)
    }

    /// The tensor where it lies.
    pub(crate) fn constant(&self) -> opdock::Result<Constant> {
        disk::constant(self.dtype, &self.shape, &self.file, self.offset)
    }
}

/// Where the two formats keep what is neither a setting nor a tensor.
pub(crate) enum Format {
    Gguf(gguf::Arrays),
    Folder(PathBuf),
}

/// The opened files of a model, of whatever architecture.
pub struct Checkpoint {
    pub(crate) format: Format,
    pub(crate) settings: Settings,
    tensors: Tensors,
    foreign: Foreign,
}

impl Checkpoint {
    /// Opens a GGUF file (any part of a split one), or a folder in Hugging Face's layout (or its
    /// config.json, its index, or one of its safetensors files). Only headers are read.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let names_folder = path.ends_with(folder::CONFIG)
            || path.ends_with(folder::INDEX)
            || path.extension().is_some_and(|end| end == "safetensors");
        match path.parent() {
            _ if path.is_dir() => Self::open_folder(path),
            Some(parent) if names_folder && path.is_file() => {
                Self::open_folder(&Path::new(".").join(parent))
            }
            _ => {
                let Gguf { settings, arrays, tensors, foreign } = Gguf::open(path)?;
                Ok(Self { format: Format::Gguf(arrays), settings, tensors, foreign })
            }
        }
    }

    fn open_folder(path: &Path) -> Result<Self> {
        let config = path.join(folder::CONFIG);
        if !config.exists() {
            return Err(Error::file(
                path,
                "no config.json here; name a model's folder, or a GGUF file itself",
            ));
        }
        let settings = Settings::read(&config)?;
        let method = settings.get::<String>("quantization_config/quant_method")?;
        if let Some(method) = method.filter(|method| method != "mxfp4") {
            return Err(settings.error(format!(
                "its weights are quantised by {method:?}; use a GGUF file of the model"
            )));
        }
        Ok(Self {
            format: Format::Folder(path.to_owned()),
            settings,
            tensors: folder::read_tensors(path)?,
            foreign: Foreign::new(),
        })
    }

    /// The folder, or the GGUF file (its first part, if it is split).
    pub fn path(&self) -> &Path {
        match &self.format {
            Format::Gguf(_) => &self.settings.path,
            Format::Folder(path) => path,
        }
    }

    /// The GGUF metadata, where a long array, or one of text, stands as its length, or the contents of config.json.
    pub fn metadata(&self) -> &Map<String, Value> {
        &self.settings.values
    }

    /// The tensors, by the names that they have in the files.
    pub fn tensors(&self) -> &BTreeMap<String, StoredTensor> {
        &self.tensors
    }

    /// The other tensors, each with its type, which opdock does not read. A model needs there to be none.
    pub fn foreign_tensors(&self) -> &BTreeMap<String, String> {
        &self.foreign
    }

    pub(crate) fn is_gguf(&self) -> bool {
        matches!(self.format, Format::Gguf(_))
    }
}

/// The size of a dense tensor, unless it overflows or its rows are not whole blocks.
fn byte_len(dtype: DType, shape: &[usize]) -> Option<usize> {
    let (&row, outer) = shape.split_last().unwrap_or((&1, &[]));
    let blocks = row.is_multiple_of(dtype.block_len()).then(|| row / dtype.block_len())?;
    outer
        .iter()
        .try_fold(blocks.checked_mul(dtype.block_bytes())?, |len, &extent| len.checked_mul(extent))
}
