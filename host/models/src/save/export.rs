//! Writes a model as one GGUF file, with its adapter merged into its matrices.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use opdock::{DType, TensorType};
use serde_json::json;

use super::tensor::Tensor;
use super::{EMBEDDINGS, OUTPUT, settings};
use crate::error::{Error, InFile, Result};
use crate::files::gguf::{Header, part_names};
use crate::files::{Format, disk};
use crate::model::Model;
use crate::text::Tokenizer;
use crate::text::folder::TOKENIZER;
use crate::weights::Name;

/// The dtypes that can be written, each with the `general.file_type` of a file mostly in it.
const FILE_TYPES: [(DType, u32); 8] = [
    (DType::F32, 0),
    (DType::F16, 1),
    (DType::BF16, 32),
    (DType::Q8_0, 7),
    (DType::Q5_1, 9),
    (DType::Q5_0, 8),
    (DType::Q4_1, 3),
    (DType::Q4_0, 2),
];
const MOSTLY_MXFP4: u32 = 38;
/// Small matrices that llama.cpp wants in f32.
const EXACT: [&str; 3] = ["ffn_gate_inp.weight", "ssm_conv1d.weight", "position_embd.weight"];

impl Model {
    /// Writes the model as one GGUF file, whole or not at all, with its adapter merged into it.
    /// `report` is given the bytes that are written, and the file's size.
    ///
    /// A GGUF file keeps its metadata, and the tensors that the adapter leaves alone. The other
    /// matrices get `dtype`, or by default f16, or f32 where they were f32. With no adapter,
    /// `dtype` is for all the matrices.
    pub fn export(
        &self,
        path: impl AsRef<Path>,
        dtype: Option<DType>,
        mut report: impl FnMut(usize, usize),
    ) -> Result<()> {
        let path = path.as_ref();
        if let Some(dtype) = dtype.filter(|&dtype| file_type(dtype).is_none()) {
            let known = FILE_TYPES.map(|(dtype, _)| dtype.name()).join(", ");
            return Err(Error::Invalid(format!("cannot export as {dtype}; opdock writes {known}")));
        }
        check_replaceable(path, self.checkpoint().path())?;
        let (mut header, mut tensors) = match &self.checkpoint().format {
            Format::Gguf(arrays) => (Header::copied(arrays), self.gguf_tensors(dtype)?),
            Format::Folder(folder) => self.translated(folder, dtype)?,
        };
        // A model's layers are read in order.
        let layer = |name: &str| name.split('.').nth(1)?.parse::<usize>().ok();
        tensors.sort_by_key(|tensor| layer(&tensor.name));
        if !self.checkpoint().is_gguf() || !tensors.iter().all(Tensor::is_untouched) {
            describe_types(&mut header, &tensors);
        }

        let start = header.bytes(&Vec::from_iter(tensors.iter().map(|x| (&*x.name, &x.ty))));
        let padded = |len: usize| len.next_multiple_of(header.alignment);
        let total =
            padded(start.len()) + tensors.iter().map(|x| padded(x.ty.bytes())).sum::<usize>();
        let write = |draft: &Path| {
            let mut out = BufWriter::with_capacity(1 << 20, File::create(draft)?);
            out.write_all(&start)?;
            let mut done = start.len();
            for tensor in tensors.into_iter().map(Some).chain([None]) {
                io::copy(&mut io::repeat(0).take((padded(done) - done) as u64), &mut out)?;
                done = padded(done);
                let Some(tensor) = tensor else { break };
                tensor.write(self, &mut out, |len| {
                    done += len;
                    report(done, total);
                })?;
            }
            report(done, total);
            out.flush()
        };
        disk::replace(path, |draft| write(draft).in_file(path))
    }

    /// A GGUF file's tensors, those that opdock does not read too.
    fn gguf_tensors(&self, dtype: Option<DType>) -> Result<Vec<Tensor<'_>>> {
        self.survey()?;
        let updates = self.adapter.updates.iter().map(|(name, update)| (name.to_string(), update));
        let updates = BTreeMap::from_iter(updates);
        let mut stored = self.checkpoint().tensors().clone();
        if updates.contains_key(&OUTPUT.to_string()) {
            let embeddings = stored[&EMBEDDINGS.to_string()].clone();
            stored.entry(OUTPUT.to_string()).or_insert(embeddings);
        }
        let mut tensors = Vec::new();
        for (name, stored) in stored {
            let source = stored.constant()?;
            let (mut ty, update) = (TensorType::clone(&source), updates.get(&name).copied());
            if update.is_some() || (updates.is_empty() && dtype.is_some() && !ty.dtype.is_int()) {
                ty.dtype = dtype_for(&name, &ty, dtype);
            }
            tensors.push(Tensor { name, ty, source, update, unordered: None, half: None });
        }
        Ok(tensors)
    }

    /// A folder's settings, tokenizer and tensors, as GGUF has them.
    fn translated(&self, folder: &Path, dtype: Option<DType>) -> Result<(Header, Vec<Tensor<'_>>)> {
        let mut sources = self.survey()?.0.constants;
        let mut keys = settings::translate(self, &mut sources)?;
        let (embeddings, tokenizer) = (sources[&EMBEDDINGS].clone(), folder.join(TOKENIZER));
        if tokenizer.exists() {
            let own = Tokenizer::load(self.checkpoint())?.to_gguf(embeddings.rows());
            let own = own.map_err(|cause| format!("a GGUF file cannot hold it: {cause}"));
            keys.extend(own.in_file(&tokenizer)?);
        }
        let mut header = Header::new();
        header.set("general.architecture", &json!(self.architecture()));
        header.set("tokenizer.ggml.model", &json!("none"));
        keys.iter().for_each(|(key, value)| header.set(key, value));

        // llama.cpp never ties gpt-oss's output.
        if self.adapter.updates.contains_key(&OUTPUT) || self.architecture() == "gpt-oss" {
            sources.entry(OUTPUT).or_insert(embeddings);
        }
        let mut tensors = Vec::new();
        for (name, source) in sources {
            let parts: &[_] = match name.part {
                "ffn_gate_up_exps" => &[("ffn_gate_exps", Some(0)), ("ffn_up_exps", Some(1))],
                part => &[(part, None)],
            };
            for &(part, half) in parts {
                let (update, unordered) = (self.adapter.updates.get(&name), Some(name));
                let (name, mut ty) =
                    (Name { part, ..name }.to_string(), TensorType::clone(&source));
                if half.is_some() {
                    ty.shape[1] /= 2;
                }
                if update.is_some() || dtype.is_some() || ty.dtype.is_float() {
                    ty.dtype = dtype_for(&name, &ty, dtype);
                }
                tensors.push(Tensor { name, ty, source: source.clone(), update, unordered, half });
            }
        }
        Ok((header, tensors))
    }
}

/// The dtype of a tensor that is encoded anew.
fn dtype_for(name: &str, old: &TensorType, wanted: Option<DType>) -> DType {
    let is_matrix = old.rank() > 1 && name.ends_with(".weight");
    match wanted {
        _ if !is_matrix || EXACT.iter().any(|end| name.ends_with(end)) => DType::F32,
        None if old.dtype == DType::F32 => DType::F32,
        Some(dtype) if old.row_len().is_multiple_of(dtype.block_len()) => dtype,
        _ => DType::F16,
    }
}

fn file_type(dtype: DType) -> Option<u32> {
    FILE_TYPES.iter().find(|(known, _)| *known == dtype).map(|&(_, code)| code)
}

/// Names the dtype that holds the most values. A file that is still mostly a mix such as q4_k_m
/// keeps that name.
fn describe_types(header: &mut Header, tensors: &[Tensor]) {
    let mut counts = BTreeMap::<DType, usize>::new();
    tensors.iter().for_each(|x| *counts.entry(x.ty.dtype).or_default() += x.ty.len());
    if counts.keys().any(|dtype| dtype.is_block()) {
        header.set("general.quantization_version", &json!(2));
    }
    let most = counts.into_iter().max_by_key(|&(_, count)| count).map(|(dtype, _)| dtype);
    if let Some(code) =
        most.and_then(file_type).or((most == Some(DType::MXFP4)).then_some(MOSTLY_MXFP4))
    {
        header.set("general.file_type", &json!(code));
    }
}

/// Refuses to replace any part of the base, or what is not a GGUF file.
fn check_replaceable(path: &Path, base: &Path) -> Result<()> {
    let parts = base.file_name().and_then(|name| part_names(name.to_str()?)).unwrap_or_default();
    let parts = parts.iter().map(|name| base.with_file_name(name)).chain([base.to_owned()]);
    let parts = Vec::from_iter(parts.filter_map(|part| part.canonicalize().ok()));
    let is_base = |path: &Path| path.canonicalize().is_ok_and(|path| parts.contains(&path));
    if is_base(path) || is_base(&path.with_added_extension("part")) {
        return Err(Error::file(path, "the model itself is read from there; name another file"));
    }
    let Ok(about) = path.metadata() else { return Ok(()) };
    let is_gguf = || disk::map(path).is_ok_and(|bytes| bytes.starts_with(b"GGUF"));
    if about.is_file() && (about.len() == 0 || is_gguf()) {
        return Ok(());
    }
    Err(Error::file(path, "it exists and is not a GGUF file; name another"))
}
