//! Writes a model whose every weight was trained as a folder in Hugging Face's layout, in f32.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::io::ErrorKind;
use std::path::Path;
use std::rc::Rc;

use opdock::{Array, DType, TensorType};
use serde_json::{Map, Value, json};

use super::{OUTPUT, settings};
use crate::adapter;
use crate::error::{Error, InFile, Result};
use crate::files::folder::{CONFIG, WEIGHTS};
use crate::files::{Format, disk, tensor_file};
use crate::model::Model;
use crate::text::{Tokenizer, folder as text};
use crate::weights::{Name, Order, to_f32};

/// What a folder may hold beside its settings and its weights.
const COMPANIONS: [&str; 13] = [
    text::TOKENIZER,
    text::TOKENIZER_CONFIG,
    text::GENERATION_CONFIG,
    text::CHAT_TEMPLATE,
    text::SPECIAL_TOKENS,
    text::PROCESSOR_TEMPLATE,
    "added_tokens.json",
    "merges.txt",
    "vocab.json",
    "tokenizer.model",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
];

/// What is to be written.
struct Contents {
    config: Map<String, Value>,
    /// The shapes of the model's tensors.
    shapes: BTreeMap<Name, Vec<usize>>,
    /// The tensors of the file that hold those.
    stored: BTreeMap<String, Stored>,
}

/// A tensor of the file.
struct Stored {
    shape: Vec<usize>,
    /// The model's tensors that it holds.
    names: Vec<Name>,
    /// The expert whose share of them it holds, if not all.
    expert: Option<usize>,
}

/// Refuses a model that [`write_folder`] could not write. No weight is read.
pub(crate) fn check_writable(model: &Model) -> Result<()> {
    Contents::of(model).map(drop)
}

/// Writes the model into a folder that exists. `trained` gives a tensor's new values, as f32 in the
/// form that [`Model::weights`] gives, or `None` if they have not changed.
pub(crate) fn write_folder(
    model: &Model,
    folder: &Path,
    trained: &dyn Fn(Name) -> Result<Option<Array>>,
) -> Result<()> {
    let mut contents = Contents::of(model)?;
    contents.write_weights(model, &folder.join(WEIGHTS), trained)?;
    match &model.checkpoint().format {
        Format::Folder(base) => {
            for name in COMPANIONS.iter().filter(|name| base.join(name).is_file()) {
                let from = base.join(name);
                disk::write(&folder.join(name), std::fs::read(&from).in_file(&from)?)?;
            }
        }
        Format::Gguf(_) => {
            // A model whose tokenizer opdock cannot read was trained on ids, and gets none.
            let tokenizer = Tokenizer::load(model.checkpoint()).ok();
            let files = tokenizer.map(|x| x.into_files(&mut contents.config)).transpose();
            for (name, text) in files.in_file(model.checkpoint().path())?.into_iter().flatten() {
                disk::write(&folder.join(name), text)?;
            }
        }
    }
    disk::write(&folder.join(CONFIG), format!("{:#}\n", Value::from(contents.config)))?;
    // transformers would put an adapter that an earlier run left here over the new weights.
    for path in [adapter::CONFIG, adapter::WEIGHTS].map(|name| folder.join(name)) {
        match std::fs::remove_file(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            removed => removed.in_file(&path)?,
        }
    }
    Ok(())
}

impl Contents {
    fn of(model: &Model) -> Result<Self> {
        let (checkpoint, mut weights) = (model.checkpoint(), model.survey()?.0);
        let mut config = match checkpoint.is_gguf() {
            true => settings::translate(model, &mut weights.constants)?,
            false => checkpoint.metadata().clone(),
        };
        describe_weights(&mut config, !weights.constants.contains_key(&OUTPUT));

        let (mut shapes, mut stored) = (BTreeMap::new(), BTreeMap::new());
        for (&name, tensor) in &weights.constants {
            let whole = match checkpoint.is_gguf() {
                true => name.whole(model),
                false => weights.name_in_files(name),
            };
            let whole = whole.ok_or_else(|| {
                let cause =
                    format!("transformers has no name for {name}; train the model's safetensors");
                Error::file(checkpoint.path(), cause)
            })?;
            let mut add = |stored_name, shape, expert| {
                let shape = (model.architecture.layout.form)(name).stored_shape(shape);
                let empty = Stored { shape, names: Vec::new(), expert };
                stored.entry(stored_name).or_insert(empty).names.push(name);
            };
            if whole.contains('*') {
                for expert in 0..tensor.shape[0] {
                    add(whole.replace('*', &expert.to_string()), &tensor.shape[1..], Some(expert));
                }
            } else {
                add(whole, &tensor.shape, None);
            }
            shapes.insert(name, tensor.shape.to_vec());
        }
        Ok(Self { config, shapes, stored })
    }

    fn write_weights(
        &self,
        model: &Model,
        path: &Path,
        trained: &dyn Fn(Name) -> Result<Option<Array>>,
    ) -> Result<()> {
        // A folder keeps the tensors that opdock does not read, such as a vision model's.
        let base = model.checkpoint();
        let unread = base.tensors().iter().filter(|(name, tensor)| {
            !base.is_gguf() && tensor.dtype.is_float() && !self.stored.contains_key(*name)
        });
        let unread = unread.map(|(name, x)| (name.clone(), TensorType::new(x.dtype, &x.shape[..])));
        let own = self
            .stored
            .iter()
            .map(|(name, x)| (name.clone(), TensorType::new(DType::F32, &x.shape[..])));
        let types = Vec::from_iter(own.chain(unread));

        // The file takes a layer's experts one by one, so their tensors are kept meanwhile.
        let experts = RefCell::new(BTreeMap::<Name, Rc<Vec<f32>>>::new());
        tensor_file::write(path, &types, HashMap::new(), |index| {
            let (stored_name, ty) = &types[index];
            let Some(Stored { names, expert, .. }) = self.stored.get(stored_name) else {
                return Ok(base.tensors()[stored_name].bytes().to_vec());
            };
            let (mut floats, mut experts) = (vec![0.0; ty.len()], experts.borrow_mut());
            for &name in names {
                let (form, shape) = ((model.architecture.layout.form)(name), &self.shapes[&name]);
                let Some(expert) = expert else {
                    form.write(&values(model, name, shape, trained)?, shape, &mut floats);
                    continue;
                };
                experts.retain(|other, _| other.layer == name.layer);
                let all = match experts.get(&name) {
                    Some(all) => Rc::clone(all),
                    None => values(model, name, shape, trained)?.into(),
                };
                form.write(&all[expert * ty.len()..][..ty.len()], &shape[1..], &mut floats);
                experts.insert(name, all);
            }
            Ok(bytemuck::cast_slice(&floats).to_vec())
        })
    }
}

/// A tensor's values, in the order of transformers.
fn values(
    model: &Model,
    name: Name,
    shape: &[usize],
    trained: &dyn Fn(Name) -> Result<Option<Array>>,
) -> Result<Vec<f32>> {
    let mut values = match trained(name)? {
        Some(array) => array.to_vec()?,
        None => {
            to_f32(&model.weights().get(name, &Vec::from_iter(shape.iter().copied().map(Some)))?)
        }
    };
    if model.checkpoint().is_gguf() {
        let rows = (Order::of_rows(model, name, shape[0]), values.len() / shape[0]);
        let columns = (Order::of_columns(model, name, shape[shape.len() - 1]), 1);
        for (order, step) in [rows, columns].iter().filter(|(order, _)| !order.is_same()) {
            values = order.to_transformers(&values, *step);
        }
    }
    Ok(values)
}

/// Makes the settings say that the weights are f32, and whether the output is the embeddings.
fn describe_weights(config: &mut Map<String, Value>, is_tied: bool) {
    config.shift_remove("quantization_config");
    config.insert("tie_word_embeddings".into(), is_tied.into());
    // transformers reads the first name from version 4.56, and the second before that.
    for key in ["dtype", "torch_dtype"] {
        config.insert(key.into(), json!("float32"));
    }
    if let Some(Value::Object(text)) = config.get_mut("text_config") {
        describe_weights(text, is_tied);
    }
}
