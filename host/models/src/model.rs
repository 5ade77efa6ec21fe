//! A checkpoint whose architecture is known, and the graphs of its steps.

use std::sync::Arc;

use opdock::{Graph, Value, Workspace};

use crate::arch::Architecture;
use crate::config::Config;
use crate::context::{Context, ContextOptions};
use crate::error::Result;
use crate::files::Checkpoint;
use crate::net::{Bucket, Cache, Input, Net};
use crate::weights::Weights;

/// A language model. Its weights stay on disk until a [`Context`] first runs it.
#[derive(Clone)]
pub struct Model {
    checkpoint: Arc<Checkpoint>,
    architecture: &'static Architecture,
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

/// The graph of one step.
pub(crate) struct StepGraph {
    pub(crate) graph: Graph,
    pub(crate) inputs: Vec<(Input, Value)>,
    pub(crate) logits: Value,
}

/// Builds steps of any size over one set of weights and one cache.
pub(crate) struct StepBuilder {
    pub(crate) model: Model,
    weights: Weights,
    pub(crate) cache: Cache,
}

impl StepBuilder {
    pub(crate) fn new(model: &Model, cache: Cache) -> Self {
        let weights = Weights::new(Arc::clone(&model.checkpoint), &model.architecture.layout);
        Self { model: model.clone(), weights, cache }
    }

    pub(crate) fn build(&mut self, bucket: Bucket) -> Result<StepGraph> {
        let mut net = Net::new(&self.model.config, &mut self.weights, &mut self.cache, bucket);
        let logits = (self.model.architecture.build)(&mut net)?;
        Ok(StepGraph { graph: net.graph, inputs: net.inputs, logits })
    }
}
