//! Fine-tunes a language model: a LoRA adapter over a float or quantised base, or every weight.
//!
//! ```no_run
//! use opdock_models::train::{Dataset, FineTune, Settings};
//! use opdock_models::{Checkpoint, Model};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let (model, settings) = (Model::new(Checkpoint::open("model.gguf")?)?, Settings::default());
//! let data = Dataset::read("chats.jsonl", &model, &settings)?;
//! let workspace = opdock::Registry::discover()?.workspace(&opdock::Policy::default())?;
//! let mut tune = FineTune::new(model, workspace, data, settings)?;
//! while !tune.is_done() {
//!     println!("{}", tune.step()?.loss);
//! }
//! tune.save("adapter")?;
//! # Ok(())
//! # }
//! ```

mod checkpoint;
mod data;
mod graph;
mod records;
mod settings;

use std::collections::BTreeMap;
use std::path::Path;

use opdock::train::Trainer;
use opdock::{DType, DeviceKind, Progress, State, Workspace};
use serde::{Deserialize, Serialize};

use self::checkpoint::Record;
pub use self::checkpoint::Saved;
pub use self::data::Dataset;
use self::graph::Inputs;
pub use self::settings::{Decay, OptimiserKind, Precision, Settings};
use crate::adapter::{self, Adapter};
use crate::error::{Error, InFile, Result};
use crate::files::folder;
use crate::model::Model;
use crate::net::{Trained, Tuning};

/// The backward pass of a delta net has nodes for each chunk of a sequence.
const LONGEST_RECURRENCE: usize = 1 << 15;

/// A step that has been taken.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Step {
    /// The mean over the step's scored tokens, before its update, in nats.
    pub loss: f32,
    /// The learning rate.
    pub rate: f32,
    /// The tokens that it fed, without padding.
    pub tokens: usize,
    /// The loss of the held-out data after it, if that was [evaluated](FineTune::evaluate).
    pub holdout: Option<f32>,
}

/// One of several processes that take each step together. Each has all the data, and computes its own
/// [`Settings::batch`] × [`Settings::accumulate`] of the step's sequences.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    /// From 0, such as an MPI rank.
    pub index: usize,
    /// The number of processes.
    pub count: usize,
}

/// A fine-tune in progress.
pub struct FineTune {
    model: Model,
    workspace: Workspace,
    trainer: Trainer,
    inputs: Inputs,
    states: BTreeMap<Trained, State>,
    data: Dataset,
    /// The held-out data.
    unseen: Dataset,
    /// The number of the current pass, and its order.
    order: Option<(usize, Vec<usize>)>,
    record: Record,
    shard: Shard,
    sums: Sums,
}

/// What the sums of the gradients hold.
#[derive(Clone, Copy, PartialEq)]
enum Sums {
    Zeros,
    /// Whatever a failure left.
    Spoilt,
    /// The next step's gradients, of so many tokens.
    Ready {
        tokens: usize,
    },
}

impl FineTune {
    /// Plans the steps. A model's own adapter is the one that is trained. Nothing is allocated yet.
    pub fn new(
        model: Model,
        workspace: Workspace,
        data: Dataset,
        settings: Settings,
    ) -> Result<Self> {
        Self::sharded(model, workspace, data, settings, Shard { index: 0, count: 1 })
    }

    /// As [`Self::new`], for one of several processes. The sums over all of them of the losses and the
    /// gradients from [`Self::backward`] are those of one process with all their sequences.
    pub fn sharded(
        mut model: Model,
        workspace: Workspace,
        mut data: Dataset,
        mut settings: Settings,
        shard: Shard,
    ) -> Result<Self> {
        settings.check()?;
        let sequences = settings.sequences_in_step(shard)?;
        let Settings { batch, seq, lora_rank, .. } = settings;
        if data.sequences.iter().any(|sequence| sequence.tokens.len() > seq) {
            return Err(Error::Invalid(format!(
                "the data has sequences of more than {seq} tokens"
            )));
        }
        if model.is_recurrent() && seq > LONGEST_RECURRENCE {
            let cause =
                format!("a delta net trains on at most {LONGEST_RECURRENCE} tokens in a sequence");
            return Err(Error::Invalid(cause));
        }
        match (lora_rank, model.adapter.updates.is_empty()) {
            (0, false) => {
                let cause = "every weight cannot be trained under an adapter; merge it with `opdock export`";
                return Err(Error::Invalid(cause.into()));
            }
            (1.., true) => {
                let alpha = settings.lora_alpha.unwrap_or(2.0 * lora_rank as f32);
                model.adapter = Adapter::seeded(&model, lora_rank, alpha, settings.seed)?.into();
            }
            (0, true) => crate::save::check_writable(&model)?,
            (1.., false) => {}
        }
        let (fingerprint, unseen) = (data.fingerprint(), data.split_off(settings.holdout)?);
        settings.steps.get_or_insert(data.len().div_ceil(sequences) as u32);
        let precision = dtype_of(settings.precision, &workspace);
        let tuning = Tuning { is_whole: lora_rank == 0, precision, states: BTreeMap::new() };
        let (objective, inputs, states) = graph::build(&model, [batch, seq], tuning)?;
        let trainer = Trainer::new(&workspace, objective, settings.optimiser())?;
        let record = Record {
            settings,
            model: checkpoint::fingerprint(&model),
            data: fingerprint,
            position: 0,
            history: Vec::new(),
        };
        let (order, sums) = (None, Sums::Zeros);
        Ok(Self {
            model,
            workspace,
            trainer,
            inputs,
            states,
            data,
            unseen,
            order,
            record,
            shard,
            sums,
        })
    }

    /// Adds to the held-out data.
    pub fn hold_out(&mut self, data: Dataset) {
        self.unseen.sequences.extend(data.sequences);
    }

    /// Refuses a checkpoint of another model or other data, or that took the data in another order.
    /// The rate, the number of steps and the batch may differ.
    pub fn check_resumable(&self, saved: &Saved) -> Result<()> {
        let (old, new) = (saved.settings(), &self.record.settings);
        let changes = [
            ("--seq", old.seq != new.seq),
            ("--seed", old.seed != new.seed),
            ("--no-shuffle", old.shuffle != new.shuffle),
            ("--holdout", old.holdout != new.holdout),
            ("--lora-rank", old.lora_rank != new.lora_rank),
            ("--lora-alpha", old.lora_alpha != new.lora_alpha),
            ("--optimiser", old.optimiser != new.optimiser),
            ("the model or the adapter", saved.record.model != self.record.model),
            ("the data", saved.record.data != self.record.data),
        ];
        match changes.iter().find(|(_, differs)| *differs) {
            Some((what, _)) => Err(Error::file(
                &saved.path,
                format!("{what} was not the same when it was trained"),
            )),
            None => Ok(()),
        }
    }

    /// Goes on from a checkpoint, if it [may](Self::check_resumable).
    pub fn resume(&mut self, saved: &Saved) -> Result<()> {
        self.check_resumable(saved)?;
        self.clear_sums()?;
        saved.restore(self.trainer.parameters(), &self.workspace)?;
        self.record = Record { settings: self.record.settings.clone(), ..saved.record.clone() };
        self.trainer.steps = self.history().len() as u32;
        Ok(())
    }

    /// Its settings, with the number of steps filled in.
    pub fn settings(&self) -> &Settings {
        &self.record.settings
    }

    /// The plans and the parameters.
    pub fn trainer(&self) -> &Trainer {
        &self.trainer
    }

    /// Loads the weights and compiles a step ahead of time.
    pub fn prepare(&mut self, report: impl FnMut(Progress)) -> Result<()> {
        Ok(self.trainer.prepare(report)?)
    }

    /// The steps so far, those before a checkpoint too.
    pub fn history(&self) -> &[Step] {
        &self.record.history
    }

    /// The steps that it takes in all.
    pub fn steps(&self) -> u32 {
        self.record.settings.steps.unwrap_or_default()
    }

    /// Whether it has taken them.
    pub fn is_done(&self) -> bool {
        self.trainer.steps >= self.steps()
    }

    /// Takes the next step. A loss that is not finite is an error, and moves no weight.
    pub fn step(&mut self) -> Result<Step> {
        let loss = self.backward()?;
        self.update(loss)
    }

    /// The first half of a step: computes its gradients, in place of any earlier ones, and gives its
    /// loss. The [trainer's parameters](Trainer::parameters) reach the gradients.
    pub fn backward(&mut self) -> Result<f32> {
        self.clear_sums()?;
        self.sums = Sums::Spoilt;
        let (loss, tokens) = self.next_loss(true)?;
        self.sums = Sums::Ready { tokens };
        Ok(loss)
    }

    /// The second half: moves the weights by the gradients, and enters the step in the history with
    /// this loss. One that is not finite is an error, and moves no weight.
    pub fn update(&mut self, loss: f32) -> Result<Step> {
        let Sums::Ready { tokens } = self.sums else {
            return Err(Error::Invalid("there are no gradients; call `backward` first".into()));
        };
        if !loss.is_finite() {
            return Err(match self.trainer.steps {
                0 => Error::file(
                    self.model.checkpoint().path(),
                    "its first loss is not finite; its weights may be damaged, or too large for --precision",
                ),
                done => Error::NotFinite(format!("the loss of step {}", done + 1)),
            });
        }
        let rate = self.record.settings.rate(self.trainer.steps, self.steps());
        self.trainer.update(rate)?;
        self.sums = Sums::Zeros;
        let step = Step { loss, rate, tokens, holdout: None };
        self.record.position += self.record.settings.sequences_in_step(self.shard)?;
        self.record.history.push(step);
        Ok(step)
    }

    /// The loss of the held-out data, if there is any. The history keeps it.
    pub fn evaluate(&mut self) -> Result<Option<f32>> {
        if self.unseen.is_empty() {
            return Ok(None);
        }
        let all = Vec::from_iter(&self.unseen.sequences);
        let loss = self.inputs.loss(&mut self.trainer, &all, &all, false)?;
        if !loss.is_finite() {
            return Err(Error::NotFinite("the held-out loss".into()));
        }
        if let Some(last) = self.record.history.last_mut() {
            last.holdout = Some(loss);
        }
        Ok(Some(loss))
    }

    /// Whether [`Self::save`] could replace a checkpoint, an adapter or a model in this folder.
    #[doc(hidden)]
    pub fn would_replace(folder: impl AsRef<Path>) -> bool {
        let files = [checkpoint::FILE, adapter::WEIGHTS, folder::WEIGHTS, folder::INDEX];
        files.iter().any(|file| folder.as_ref().join(file).exists())
    }

    /// Writes a checkpoint into the folder, and then the adapter or the whole model. Each file is
    /// replaced whole or not at all, and none is if a trained value or the next loss is not finite.
    pub fn save(&mut self, folder: impl AsRef<Path>) -> Result<()> {
        if !self.history().is_empty() && !self.next_loss(false)?.0.is_finite() {
            return Err(Error::NotFinite(format!("the loss after step {}", self.trainer.steps)));
        }
        let folder = folder.as_ref();
        std::fs::create_dir_all(folder).in_file(folder)?;
        checkpoint::write(folder, &self.record, self.trainer.parameters(), &self.workspace)?;
        let read = |which: Trained| which.tensor(self.workspace.read_state(&self.states[&which])?);
        let mut adapter = Adapter::clone(&self.model.adapter);
        if adapter.updates.is_empty() {
            return crate::save::write_folder(&self.model, folder, &|name| {
                let which = Trained::Weight(name);
                self.states.contains_key(&which).then(|| read(which)).transpose()
            });
        }
        for (&name, update) in &mut adapter.updates {
            update.down = read(Trained::Down(name))?.into();
            update.up = read(Trained::Up(name))?.into();
        }
        adapter.write(folder, &self.model)
    }

    fn clear_sums(&mut self) -> Result<()> {
        if self.sums != Sums::Zeros {
            self.trainer.clear_gradients()?;
            self.sums = Sums::Zeros;
        }
        Ok(())
    }

    /// This shard's part of the next step's loss, and the whole step's tokens. If it `learns`, it
    /// sums the gradients.
    fn next_loss(&mut self, learns: bool) -> Result<(f32, usize)> {
        let all = self.record.settings.sequences_in_step(self.shard)?;
        let positions = (self.record.position..).take(all);
        let indices = Vec::from_iter(positions.map(|position| self.index_at(position)));
        let sequences = Vec::from_iter(indices.iter().map(|&index| &self.data.sequences[index]));
        let each = all / self.shard.count;
        let own = &sequences[self.shard.index * each..][..each];
        let loss = self.inputs.loss(&mut self.trainer, own, &sequences, learns)?;
        Ok((loss, sequences.iter().map(|sequence| sequence.tokens.len()).sum()))
    }

    /// The sequence that is taken after so many others.
    fn index_at(&mut self, position: usize) -> usize {
        let (pass, place) = (position / self.data.len(), position % self.data.len());
        let Settings { shuffle, seed, .. } = self.record.settings;
        if !shuffle {
            return place;
        }
        self.order.take_if(|(old, _)| *old != pass);
        self.order.get_or_insert_with(|| (pass, self.data.order(seed, pass))).1[place]
    }
}

fn dtype_of(precision: Precision, workspace: &Workspace) -> DType {
    let kind = workspace.devices().next().map(|best| best.info().kind);
    match precision {
        Precision::Auto if matches!(kind, Some(DeviceKind::Cpu | DeviceKind::Software)) => {
            DType::F32
        }
        Precision::Auto | Precision::Bf16 => DType::BF16,
        Precision::F16 => DType::F16,
        Precision::F32 => DType::F32,
    }
}
