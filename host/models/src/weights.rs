//! Finds a checkpoint's tensors by their GGUF names, in either format, and makes them constants.
//!
//! Matrices stay in the mapped file. Gains and biases become f32, which every plugin fuses.

use std::collections::HashMap;
use std::sync::Arc;

use half::{bf16, f16};
use opdock::{Array, Constant, DType, TensorType};

use crate::error::{Error, Result};
use crate::files::{Checkpoint, StoredTensor};

/// How an architecture's safetensors differ from its GGUF tensors.
pub(crate) struct Layout {
    /// What stands for `blk`.
    pub(crate) layers: &'static str,
    /// GGUF names with their names in transformers, where those are not [`USUAL_NAMES`].
    pub(crate) renames: &'static [(&'static str, &'static str)],
    /// The layers' matrices are `[inputs, outputs]`.
    pub(crate) transposed: bool,
    /// What is added to a norm's stored gain.
    pub(crate) gain_offset: f32,
}

impl Layout {
    pub(crate) const LLAMA: Self =
        Self { layers: "layers", renames: &[], transposed: false, gain_offset: 0.0 };
}

/// A `*` stands for an expert's number.
const USUAL_NAMES: [(&str, &str); 18] = [
    ("token_embd", "embed_tokens"),
    ("output_norm", "norm"),
    ("output", "lm_head"),
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("attn_output", "self_attn.o_proj"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
    ("ffn_gate_inp", "mlp.gate"),
    ("ffn_gate_exps", "mlp.experts.*.gate_proj"),
    ("ffn_up_exps", "mlp.experts.*.up_proj"),
    ("ffn_down_exps", "mlp.experts.*.down_proj"),
];

/// What may stand before a name, depending on the class that saved the model.
const PREFIXES: [&str; 6] = [
    "model.",
    "",
    "transformer.",
    "language_model.model.",
    "language_model.",
    "model.language_model.",
];

/// A tensor's name in GGUF's terms: `blk.{layer}.{part}.{kind}`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Name {
    pub(crate) layer: Option<usize>,
    pub(crate) part: &'static str,
    /// `weight` or `bias`.
    pub(crate) kind: &'static str,
}

impl std::fmt::Display for Name {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if let Some(layer) = self.layer {
            write!(f, "blk.{layer}.")?;
        }
        write!(f, "{}.{}", self.part, self.kind)
    }
}

/// One constant for each tensor, so that all of a model's plans share one copy of it.
pub(crate) struct Weights {
    checkpoint: Arc<Checkpoint>,
    layout: &'static Layout,
    constants: HashMap<Name, Constant>,
}

impl Weights {
    pub(crate) fn new(checkpoint: Arc<Checkpoint>, layout: &'static Layout) -> Self {
        Self { checkpoint, layout, constants: HashMap::new() }
    }

    pub(crate) fn has(&self, name: Name) -> bool {
        self.constants.contains_key(&name)
            || self.find(&self.stored_name(name).replace('*', "0")).is_ok()
    }

    /// The tensor, which must have these extents where they are given.
    pub(crate) fn get(&mut self, name: Name, shape: &[Option<usize>]) -> Result<Constant> {
        if let Some(constant) = self.constants.get(&name) {
            return Ok(constant.clone());
        }
        let stored_name = self.stored_name(name);
        let constant = match shape {
            [Some(experts), ..] if stored_name.contains('*') => {
                self.stack(&stored_name, *experts)?
            }
            _ => self.convert(name, self.find(&stored_name)?)?,
        };
        let found = &constant.shape;
        let fits = |(found, wanted): (&usize, &Option<usize>)| {
            *found > 0 && wanted.is_none_or(|wanted| wanted == *found)
        };
        if found.len() != shape.len() || !found.iter().zip(shape).all(fits) {
            let wanted: Vec<_> =
                shape.iter().map(|extent| extent.map_or("any".into(), |n| n.to_string())).collect();
            let wanted = wanted.join(", ");
            return Err(self.error(format!(
                "tensor {stored_name} is {found:?}, but the model's settings need [{wanted}]"
            )));
        }
        self.constants.insert(name, constant.clone());
        Ok(constant)
    }

    /// The name in the files, without a prefix.
    fn stored_name(&self, name: Name) -> String {
        let renamed =
            self.layout.renames.iter().chain(&USUAL_NAMES).find(|(part, _)| *part == name.part);
        match (renamed, name.layer) {
            (Some((_, part)), Some(layer)) if !self.checkpoint.is_gguf() => {
                format!("{}.{layer}.{part}.{}", self.layout.layers, name.kind)
            }
            (Some((_, part)), None) if !self.checkpoint.is_gguf() => {
                format!("{part}.{}", name.kind)
            }
            _ => name.to_string(),
        }
    }

    fn find(&self, stored_name: &str) -> Result<&StoredTensor> {
        let found = PREFIXES
            .iter()
            .find_map(|prefix| self.checkpoint.tensors().get(&format!("{prefix}{stored_name}")));
        found.ok_or_else(|| self.error(format!("tensor {stored_name} is missing")))
    }

    fn convert(&self, name: Name, tensor: &StoredTensor) -> Result<Constant> {
        let layout = if self.checkpoint.is_gguf() { &Layout::LLAMA } else { self.layout };
        let StoredTensor { dtype, ref shape, ref file, offset, .. } = *tensor;
        Ok(match shape[..] {
            [len] if dtype.is_float() => {
                let added = if name.part.ends_with("norm") { layout.gain_offset } else { 0.0 };
                let values = tensor
                    .bytes()
                    .chunks_exact(dtype.block_bytes())
                    .map(|bytes| widen(dtype, bytes) + added);
                Array::new([len], &values.collect::<Vec<_>>())?.into()
            }
            [rows, columns] if layout.transposed && name.layer.is_some() => {
                let bytes = transpose(tensor.bytes(), rows, columns, dtype.block_bytes());
                Array::from_bytes(TensorType::new(dtype, [columns, rows]), bytes)?.into()
            }
            _ => Constant::mapped(dtype, shape.clone(), Arc::clone(file), offset)?,
        })
    }

    /// Copies the experts' matrices, which safetensors keep apart, into one tensor.
    fn stack(&self, pattern: &str, experts: usize) -> Result<Constant> {
        let expert = |index: usize| self.find(&pattern.replace('*', &index.to_string()));
        let parts = (0..experts).map(expert).collect::<Result<Vec<_>>>()?;
        let first = expert(0)?;
        if parts.iter().any(|part| (part.dtype, &part.shape) != (first.dtype, &first.shape)) {
            return Err(self.error(format!("the tensors {pattern} differ in type or shape")));
        }
        let bytes = parts.iter().map(|part| part.bytes()).collect::<Vec<_>>().concat();
        Ok(Array::from_bytes(
            TensorType::new(first.dtype, [&[experts], &first.shape[..]].concat()),
            bytes,
        )?
        .into())
    }

    fn error(&self, cause: String) -> Error {
        Error::file(self.checkpoint.path(), cause)
    }
}

fn widen(dtype: DType, bytes: &[u8]) -> f32 {
    match dtype {
        DType::F16 => bytemuck::pod_read_unaligned::<f16>(bytes).to_f32(),
        DType::BF16 => bytemuck::pod_read_unaligned::<bf16>(bytes).to_f32(),
        _ => bytemuck::pod_read_unaligned(bytes),
    }
}

/// Transposes a matrix whose elements have `size` bytes.
fn transpose(bytes: &[u8], rows: usize, columns: usize, size: usize) -> Vec<u8> {
    let mut transposed = vec![0; bytes.len()];
    for (index, element) in bytes.chunks_exact(size).enumerate() {
        transposed[(index % columns * rows + index / columns) * size..][..size]
            .copy_from_slice(element);
    }
    transposed
}
