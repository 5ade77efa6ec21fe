//! A checkpoint whose architecture is known.

use std::sync::Arc;

use opdock::Workspace;

use crate::arch::Architecture;
use crate::config::Config;
use crate::context::{Context, ContextOptions};
use crate::error::Result;
use crate::files::Checkpoint;

/// A language model. Its weights stay on disk until a [`Context`] first runs it.
#[derive(Clone)]
pub struct Model {
    pub(crate) checkpoint: Arc<Checkpoint>,
    pub(crate) architecture: &'static Architecture,
    config: Config,
}

impl Model {
    /// Recognises the checkpoint's architecture, and reads its settings.
    pub fn new(checkpoint: Checkpoint) -> Result<Self> {
        let architecture = Architecture::of(&checkpoint)?;
        let config = Config::read(&checkpoint, architecture)?;
        Ok(Self { checkpoint: Arc::new(checkpoint), architecture, config })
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

    /// Places the model and a cache on the workspace's devices. Nothing is allocated yet.
    pub fn context(&self, workspace: Workspace, options: ContextOptions) -> Result<Context> {
        Context::new(self, workspace, options)
    }
}
