//! Writes a model out: as one GGUF file with its adapter merged, or as a folder of trained weights.

mod export;
mod folder;
mod settings;
mod tensor;

pub(crate) use self::folder::{check_writable, write_folder};
use crate::weights::Name;

const EMBEDDINGS: Name = Name { layer: None, part: "token_embd", kind: "weight" };
const OUTPUT: Name = Name { part: "output", ..EMBEDDINGS };
/// What each of rope's frequencies is divided by. Only GGUF has this as a tensor.
const ROPE_FACTORS: Name = Name { part: "rope_freqs", ..EMBEDDINGS };
