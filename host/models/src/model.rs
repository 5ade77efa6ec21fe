//! A checkpoint whose architecture is known.

use std::path::Path;
use std::sync::Arc;

use opdock::{DType, Workspace};

use crate::adapter::Adapter;
use crate::arch::Architecture;
use crate::config::Config;
use crate::context::{Context, ContextOptions};
use crate::error::{Error, Result};
use crate::files::Checkpoint;
use crate::net::{Bucket, Cache, Net};
use crate::weights::{Name, Weights};

/// A language model. Its weights stay on disk until a [`Context`] first runs it.
#[derive(Clone)]
pub struct Model {
    pub(crate) checkpoint: Arc<Checkpoint>,
    pub(crate) architecture: &'static Architecture,
    pub(crate) adapter: Arc<Adapter>,
    config: Config,
}

impl Model {
    /// Recognises the checkpoint's architecture, and reads its settings.
    pub fn new(checkpoint: Checkpoint) -> Result<Self> {
        if let Some((name, kind)) = checkpoint.foreign_tensors().first_key_value() {
            let cause = format!(
                "tensor {name:.80} has the {kind}, which opdock does not support; use a file such as q4_k_m or q8_0"
            );
            return Err(Error::file(checkpoint.path(), cause));
        }
        let architecture = Architecture::of(&checkpoint)?;
        let config = Config::read(&checkpoint, architecture)?;
        Ok(Self { checkpoint: Arc::new(checkpoint), architecture, adapter: Arc::default(), config })
    }

    /// The model with the LoRA adapter that a folder holds in peft's format, in place of any other.
    pub fn with_adapter(self, folder: impl AsRef<Path>) -> Result<Self> {
        Ok(Self { adapter: Adapter::read(folder.as_ref(), &self)?.into(), ..self })
    }

    /// The model's files.
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    /// The architecture's name in GGUF, such as `llama`.
    pub fn architecture(&self) -> &'static str {
        self.architecture.name
    }

    /// The model's sizes.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Whether some layers fold the past into one state, and keep no row for each token.
    pub(crate) fn is_recurrent(&self) -> bool {
        self.config.delta_net.is_some()
    }

    pub(crate) fn weights(&self) -> Weights {
        Weights::new(Arc::clone(&self.checkpoint), &self.architecture.layout)
    }

    /// Every tensor that the model reads, checked against its settings, and the names of its linear
    /// layers' matrices. No value is read.
    pub(crate) fn survey(&self) -> Result<(Weights, Vec<Name>)> {
        let mut weights = self.weights();
        let mut cache = Cache { length: 1, sequences: 1, dtypes: [DType::F32; 2], layers: vec![] };
        let mut net = Net::new(self, &mut weights, &mut cache, Bucket::of(1));
        (self.architecture.build)(&mut net).and_then(|x| net.logits(x))?;
        let linears = net.linears;
        Ok((weights, linears))
    }

    /// Places the model and a cache on the workspace's devices. Nothing is allocated yet.
    pub fn context(&self, workspace: Workspace, options: ContextOptions) -> Result<Context> {
        Context::new(self, workspace, options)
    }
}
