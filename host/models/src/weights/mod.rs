//! Finds a checkpoint's tensors by their GGUF names, in either format, and makes them constants.
//!
//! Tensors stay in the mapped file where they can. Biases and other vectors that are no gains
//! become f32, as the plugins' fusions want them.

mod convert;
mod form;
mod names;
mod order;

use std::collections::BTreeMap;
use std::convert::identity;
use std::sync::Arc;

use opdock::{Constant, DType};

use self::convert::Converted;
pub(crate) use self::convert::{decode, to_f32};
pub(crate) use self::form::Form;
pub(crate) use self::names::{Name, PREFIXES};
pub(crate) use self::order::Order;
use crate::error::{Error, Result};
use crate::files::{Checkpoint, StoredTensor};

/// How an architecture's safetensors differ from its GGUF tensors.
pub(crate) struct Layout {
    /// What stands for `blk`.
    pub(crate) layers: &'static str,
    /// GGUF names with their names in transformers, where those are not the usual ones. An entry is
    /// for a part, whatever its kind, or for a whole `part.kind`.
    pub(crate) renames: &'static [(&'static str, &'static str)],
    /// How they hold a tensor.
    pub(crate) form: fn(Name) -> Form,
}

impl Layout {
    pub(crate) const LLAMA: Self = Self { layers: "layers", renames: &[], form: |_| Form::Same };
}

/// One constant for each tensor, so that all of a model's plans share one copy of it.
pub(crate) struct Weights {
    checkpoint: Arc<Checkpoint>,
    /// `None` for a GGUF file.
    layout: Option<&'static Layout>,
    /// Those that have been asked for.
    pub(crate) constants: BTreeMap<Name, Constant>,
}

impl Weights {
    pub(crate) fn new(checkpoint: Arc<Checkpoint>, layout: &'static Layout) -> Self {
        let layout = (!checkpoint.is_gguf()).then_some(layout);
        Self { checkpoint, layout, constants: BTreeMap::new() }
    }

    pub(crate) fn has(&self, name: Name) -> bool {
        self.is_stored(&self.stored_name(name))
    }

    /// The tensor, which must have these extents where they are given.
    pub(crate) fn get(&mut self, name: Name, shape: &[Option<usize>]) -> Result<Constant> {
        if let Some(constant) = self.constants.get(&name) {
            return Ok(constant.clone());
        }
        let stored_name = self.stored_name(name);
        let loaded = match shape {
            [Some(experts), ..] if stored_name.contains('*') => {
                // Safetensors keep each expert's matrix apart.
                let expert = |index: usize| {
                    self.require(&stored_name.replace('*', &index.to_string())).cloned()
                };
                let parts = (0..*experts).map(expert).collect::<Result<_>>()?;
                Converted::stacked(parts).and_then(Converted::into_constant)
            }
            _ => self.load(name, self.require(&stored_name)?),
        };
        let constant =
            loaded.map_err(|cause| self.error(&stored_name, format!("cannot be used: {cause}")))?;
        let found = &constant.shape;
        let fits = |(found, wanted): (&usize, &Option<usize>)| {
            *found > 0 && wanted.is_none_or(|wanted| wanted == *found)
        };
        if found.len() != shape.len() || !found.iter().zip(shape).all(fits) {
            let wanted: Vec<_> =
                shape.iter().map(|extent| extent.map_or("any".into(), |n| n.to_string())).collect();
            let wanted = wanted.join(", ");
            return Err(self.error(
                &stored_name,
                format!("is {found:?}, but the model's settings need [{wanted}]"),
            ));
        }
        self.constants.insert(name, constant.clone());
        Ok(constant)
    }

    /// The tensor's whole name in the files, where a `*` stands for an expert's number.
    pub(crate) fn name_in_files(&self, name: Name) -> Option<String> {
        let stored_name = self.stored_name(name);
        let mut wholes = PREFIXES.iter().map(|prefix| format!("{prefix}{stored_name}"));
        wholes.find(|whole| self.checkpoint.tensors().contains_key(&whole.replace('*', "0")))
    }

    /// The name that the files use, or else the usual one.
    fn stored_name(&self, name: Name) -> String {
        let names = self.layout.map(|layout| name.in_transformers(layout)).unwrap_or_default();
        let found = names.iter().find(|name| self.is_stored(name)).or(names.first());
        found.cloned().unwrap_or_else(|| name.to_string())
    }

    fn is_stored(&self, stored_name: &str) -> bool {
        self.find(&stored_name.replace('*', "0")).is_some()
    }

    fn find(&self, stored_name: &str) -> Option<&StoredTensor> {
        names::PREFIXES
            .iter()
            .find_map(|prefix| self.checkpoint.tensors().get(&format!("{prefix}{stored_name}")))
    }

    fn require(&self, stored_name: &str) -> Result<&StoredTensor> {
        self.find(stored_name).ok_or_else(|| self.error(stored_name, "is missing".into()))
    }

    fn load(&self, name: Name, tensor: &StoredTensor) -> Result<Constant> {
        let StoredTensor { dtype, ref shape, .. } = *tensor;
        let is_vector = shape.len() == 1 || name.kind == "bias";
        let is_gain = name.part.ends_with("norm") && name.kind == "weight" && dtype.is_float();
        match self.layout.and_then(|layout| (layout.form)(name).read(tensor)) {
            Some(converted) => converted?.into_constant(),
            None if is_vector && !is_gain && dtype != DType::F32 => {
                Converted::floats(tensor, identity)?.into_constant()
            }
            None => match Converted::mxfp4_rows(tensor, 0, 1) {
                Some(blocks) => blocks.into_constant(),
                None => Ok(tensor.constant()?),
            },
        }
    }

    fn error(&self, stored_name: &str, fault: String) -> Error {
        Error::file(self.checkpoint.path(), format!("tensor {stored_name} {fault}"))
    }
}
