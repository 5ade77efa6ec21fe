//! The file from which a fine-tune goes on. It is a safetensors file of each trained tensor and its
//! moments, with a [`Record`] among its notes.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use opdock::train::Parameter;
use opdock::{Array, Data, State, TensorType, Workspace};
use serde::{Deserialize, Serialize};

use super::{Settings, Step};
use crate::error::{Error, InFile, Result};
use crate::files::limits::check_count;
use crate::files::tensor_file::{self, TensorFile};
use crate::model::Model;

pub(super) const FILE: &str = "checkpoint.safetensors";
/// Far beyond any run, and far enough below the largest number to count on from.
const MAX_POSITION: usize = 1 << 48;
const VERSION: &str = "1";
const VERSION_NOTE: &str = "opdock.version";
const RECORD_NOTE: &str = "opdock.training";

/// What a fine-tune has done.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) settings: Settings,
    /// The fingerprints of the model and of the data.
    pub(super) model: u64,
    pub(super) data: u64,
    /// The sequences taken so far, over all passes.
    pub(super) position: usize,
    pub(super) history: Vec<Step>,
}

/// A checkpoint that has been opened.
pub struct Saved {
    pub(super) path: PathBuf,
    pub(super) record: Record,
    file: TensorFile,
}

impl Saved {
    /// The checkpoint in a fine-tune's folder, if it has one.
    pub fn find(folder: impl AsRef<Path>) -> Result<Option<Self>> {
        let path = folder.as_ref().join(FILE);
        if !path.exists() {
            return Ok(None);
        }
        let file = tensor_file::read(&path)?;
        let record = match (file.notes.get(VERSION_NOTE), file.notes.get(RECORD_NOTE)) {
            (Some(version), Some(record)) if version == VERSION => {
                serde_json::from_str(record).map_err(|error| format!("damaged: {error}"))
            }
            (Some(version), _) => {
                Err(format!("its version is {version:.20}, and this opdock reads {VERSION}"))
            }
            _ => Err("it is no checkpoint of opdock's".to_owned()),
        };
        let record: Record = record.in_file(&path)?;
        check_count(record.position, MAX_POSITION, "sequences behind it").in_file(&path)?;
        Ok(Some(Self { record, path, file }))
    }

    /// The settings with which it was trained.
    pub fn settings(&self) -> &Settings {
        &self.record.settings
    }

    /// The steps that it has taken.
    pub fn steps(&self) -> usize {
        self.record.history.len()
    }

    /// Puts its tensors on the devices, if it has exactly those of `parameters`.
    pub(super) fn restore(&self, parameters: &[Parameter], workspace: &Workspace) -> Result<()> {
        let (states, stored) = (states(parameters), &self.file.tensors);
        let fits =
            |(name, state): &&(String, &State)| stored.get(name).is_some_and(|x| **x == ***state);
        let odd = states.iter().find(|state| !fits(state)).map(|(name, _)| name.as_str());
        if let Some(name) =
            odd.or((stored.len() != states.len()).then_some("the number of tensors"))
        {
            let cause = format!("it is of another model, adapter or optimiser: {name} differs");
            return Err(Error::file(&self.path, cause));
        }
        Ok(states
            .iter()
            .try_for_each(|(name, state)| workspace.write_state(state, &stored[name]))?)
    }
}

/// Of how each of the model's tensors begins, and of its adapter's scales.
pub(super) fn fingerprint(model: &Model) -> u64 {
    let starts = model.checkpoint().tensors().values().flat_map(|x| x.bytes().iter().take(64));
    let scales = model.adapter.updates.values().map(|update| update.scale.to_bits());
    super::data::hash(starts.map(|&byte| byte.into()).chain(scales))
}

/// Replaces the folder's checkpoint, unless a value is not finite.
pub(super) fn write(
    folder: &Path,
    record: &Record,
    parameters: &[Parameter],
    workspace: &Workspace,
) -> Result<()> {
    let (states, path) = (states(parameters), folder.join(FILE));
    let types = states.iter().map(|(name, state)| (name.clone(), TensorType::clone(state)));
    let record = serde_json::to_string(record).in_file(&path)?;
    let notes =
        HashMap::from([(VERSION_NOTE.into(), VERSION.into()), (RECORD_NOTE.into(), record)]);
    tensor_file::write(&path, &Vec::from_iter(types), notes, |index| {
        let (name, state) = &states[index];
        let values = workspace.read_state(state)?;
        if is_finite(&values) {
            Ok(values.into_bytes())
        } else {
            Err(Error::NotFinite(name.clone()))
        }
    })
}

fn is_finite(array: &Array) -> bool {
    array
        .as_bytes()
        .as_chunks()
        .0
        .iter()
        .fold(true, |all, &x| all & f32::from_ne_bytes(x).is_finite())
}

fn states(parameters: &[Parameter]) -> Vec<(String, &State)> {
    let of = |parameter| {
        let Parameter { name, values, moments, .. }: &Parameter = parameter;
        let names = ["", ".mean", ".variance"].map(|end| format!("{name}{end}"));
        names.into_iter().zip([values].into_iter().chain(moments))
    };
    parameters.iter().flat_map(of).collect()
}
