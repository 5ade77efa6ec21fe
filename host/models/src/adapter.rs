//! LoRA adapters, and their folders in peft's format.
//!
//! A folder's matrices are in the order of transformers, whatever the model's format, so one adapter
//! serves a model's safetensors and all its GGUF files.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use opdock::{Array, Constant, DType, TensorType};
use serde_json::{Value, json};

use crate::error::{Error, Result};
use crate::files::{Settings, disk, tensor_file};
use crate::model::Model;
use crate::weights::{Name, Order, PREFIXES, to_f32};

pub(crate) const CONFIG: &str = "adapter_config.json";
pub(crate) const WEIGHTS: &str = "adapter_model.safetensors";
/// What peft puts before a module's name.
const WRAPPER: &str = "base_model.model.";
/// The settings of peft that make an adapter more than a sum of low-rank products.
const VARIANTS: [&str; 5] =
    ["use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication", "target_parameters"];

/// Adds scale·up·down to a matrix `[M, K]`. Both are f32, in the order of the model's own file.
#[derive(Clone)]
pub(crate) struct LowRank {
    /// `[rank, K]`.
    pub(crate) down: Constant,
    /// `[M, rank]`.
    pub(crate) up: Constant,
    pub(crate) scale: f32,
}

/// The updates of a model's matrices. The default has none.
#[derive(Clone, Default)]
pub(crate) struct Adapter {
    pub(crate) updates: BTreeMap<Name, LowRank>,
}

impl Adapter {
    /// An adapter of every linear layer but the output and the experts' router, that changes nothing
    /// yet: as in peft, `up` is zeros, and `down` is uniform within ±1/√K.
    pub(crate) fn seeded(model: &Model, rank: usize, alpha: f32, seed: u64) -> Result<Self> {
        let ((weights, linears), mut random) = (model.survey()?, fastrand::Rng::with_seed(seed));
        let mut updates = BTreeMap::new();
        for name in linears.into_iter().filter(|x| x.layer.is_some() && x.part != "ffn_gate_inp") {
            let matrix = &weights.constants[&name];
            let (m, k) = (matrix.rows(), matrix.row_len());
            if module(model, name).is_none() {
                let cause = format!("peft has no name for {name}; train the model's safetensors");
                return Err(Error::file(model.checkpoint().path(), cause));
            }
            let draw = |_| (2.0 * random.f32() - 1.0) / (k as f32).sqrt();
            let values = [(0..rank * k).map(draw).collect(), vec![0.0; m * rank]];
            let [down, up] = reordered(model, name, values, rank, Order::to_gguf)?;
            updates.insert(name, LowRank { down, up, scale: alpha / rank as f32 });
        }
        Ok(Self { updates })
    }

    /// Reads a folder, or the one that holds the named file.
    pub(crate) fn read(path: &Path, model: &Model) -> Result<Self> {
        let folder = if path.is_file() { path.parent().unwrap_or(path) } else { path };
        let config = Settings::read(&folder.join(CONFIG))?;
        check_variant(&config)?;
        let path = folder.join(WEIGHTS);
        let mut stored = tensor_file::read(&path)?.tensors;
        let (weights, mut linears) = model.survey()?;
        linears.push(Name { layer: None, part: "output", kind: "weight" });
        let mut updates = BTreeMap::new();
        for name in linears {
            let tied = Name { part: "token_embd", ..name };
            let matrix = weights.constants.get(&name).unwrap_or_else(|| &weights.constants[&tied]);
            let Some(module) = module(model, name) else { continue };
            let Some((module, [down, up])) = take_pair(&mut stored, &module) else { continue };
            // peft saves the output's own matrix beside its update, although it was not trained.
            stored.remove(&format!("{WRAPPER}{module}.base_layer.weight"));
            let (rank, m, k) = (down.rows(), matrix.rows(), matrix.row_len());
            if rank == 0 || down.shape != [rank, k] || up.shape != [m, rank] {
                let (down, up) = (&down.shape, &up.shape);
                let cause = format!(
                    "{module} has the matrices {down:?} and {up:?}, and the model's is [{m}, {k}]; \
                     the adapter is for another model"
                );
                return Err(Error::file(&path, cause));
            }
            let [down, up] =
                reordered(model, name, [&down, &up].map(to_f32), rank, Order::to_gguf)?;
            updates.insert(name, LowRank { down, up, scale: scale(&config, &module, rank)? });
        }
        match stored.keys().min() {
            Some(name) => Err(Error::file(
                &path,
                format!("{name:.120} is no half of a pair for one of this model's linear layers"),
            )),
            None if updates.is_empty() => Err(Error::file(&path, "it holds no tensors")),
            None => Ok(Self { updates }),
        }
    }

    /// Writes the adapter into a folder that exists.
    pub(crate) fn write(&self, folder: &Path, model: &Model) -> Result<()> {
        let is_gpt2 = model.architecture() == "gpt2";
        let (mut tensors, mut values, mut modules) = (Vec::new(), Vec::new(), Vec::new());
        for (&name, LowRank { down, up, scale }) in &self.updates {
            let whole = name.whole(model).expect("an adapter's layers have names");
            let module = whole.trim_end_matches(".weight").to_owned();
            let pair = [down, up].map(to_f32);
            let pair = reordered(model, name, pair, down.rows(), Order::to_transformers)?;
            for (half, matrix) in ["A", "B"].into_iter().zip(pair) {
                let ty = TensorType::new(DType::F32, matrix.shape.clone());
                tensors.push((format!("{WRAPPER}{module}.lora_{half}.weight"), ty));
                values.push(matrix);
            }
            modules.push((module, down.rows(), scale * down.rows() as f32));
        }
        let bytes = |index: usize| Ok(opdock::Data::as_bytes(&values[index]).to_vec());
        tensor_file::write(&folder.join(WEIGHTS), &tensors, HashMap::new(), bytes)?;

        let (_, rank, alpha) = modules[0];
        let unusual = || modules.iter().filter(|module| (module.1, module.2) != (rank, alpha));
        let config = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": model.checkpoint().path().to_string_lossy(),
            "r": rank,
            "lora_alpha": alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "fan_in_fan_out": is_gpt2,
            "target_modules": BTreeSet::from_iter(modules.iter().map(|module| &module.0)),
            "rank_pattern": BTreeMap::from_iter(unusual().map(|module| (&module.0, module.1))),
            "alpha_pattern": BTreeMap::from_iter(unusual().map(|module| (&module.0, module.2))),
        });
        disk::write(&folder.join(CONFIG), format!("{config:#}\n"))
    }
}

/// What transformers calls the matrix's layer, without a prefix.
fn module(model: &Model, name: Name) -> Option<String> {
    Some(name.usual(model)?.strip_suffix(".weight")?.to_owned())
}

/// Takes out a module's two matrices, and gives its whole name too.
fn take_pair(
    stored: &mut HashMap<String, Constant>,
    module: &str,
) -> Option<(String, [Constant; 2])> {
    PREFIXES.iter().find_map(|prefix| {
        let [down, up] =
            ["A", "B"].map(|half| format!("{WRAPPER}{prefix}{module}.lora_{half}.weight"));
        stored.get(&down).and(stored.get(&up))?;
        Some((format!("{prefix}{module}"), [stored.remove(&down)?, stored.remove(&up)?]))
    })
}

/// The two matrices, after `reorder` if the model is a GGUF file.
fn reordered(
    model: &Model,
    name: Name,
    [mut down, mut up]: [Vec<f32>; 2],
    rank: usize,
    reorder: fn(&Order, &[f32], usize) -> Vec<f32>,
) -> Result<[Constant; 2]> {
    let (m, k) = (up.len() / rank, down.len() / rank);
    if model.checkpoint().is_gguf() {
        down = reorder(&Order::of_columns(model, name, k), &down, 1);
        up = reorder(&Order::of_rows(model, name, m), &up, rank);
    }
    Ok([Array::new([rank, k], &down)?.into(), Array::new([m, rank], &up)?.into()])
}

fn check_variant(config: &Settings) -> Result<()> {
    let kind = config.get::<String>("peft_type")?.unwrap_or("LORA".into());
    if !kind.eq_ignore_ascii_case("LORA") {
        return Err(config.error(format!("its peft_type is {kind:.40}; opdock reads LORA")));
    }
    let is_set = |key: &&str| config.value(key).is_some_and(|x| *x != false && *x != json!([]));
    match VARIANTS.into_iter().find(is_set) {
        Some(key) => Err(config.error(format!("it sets {key}; opdock reads plain LoRA"))),
        None => Ok(()),
    }
}

/// What a module's product is multiplied by. A key of `alpha_pattern` must be the end of a name.
fn scale(config: &Settings, module: &str, rank: usize) -> Result<f32> {
    let patterns = config.value("alpha_pattern").and_then(Value::as_object).into_iter().flatten();
    let mut alpha = None;
    for (pattern, value) in patterns {
        let end = pattern.replace("\\.", ".");
        if end.contains(|character: char| !character.is_alphanumeric() && !"._".contains(character))
        {
            return Err(config.error(format!("alpha_pattern has the expression {pattern:.80}")));
        }
        alpha =
            alpha.or(value.as_f64().filter(|_| format!(".{module}").ends_with(&format!(".{end}"))));
    }
    let alpha = alpha.map_or_else(|| config.require("lora_alpha"), |alpha| Ok(alpha as f32))?;
    let is_stabilised = config.get("use_rslora")? == Some(true);
    Ok(alpha / if is_stabilised { (rank as f32).sqrt() } else { rank as f32 })
}
