//! Language models on opdock: GGUF and safetensors files, tokenizers, a KV cache and sampling.
//!
//! ```no_run
//! use opdock_models::{Checkpoint, ContextOptions, Model, Sampler, Sampling, Tokenizer};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let model = Model::new(Checkpoint::open("model.gguf")?)?;
//! let tokenizer = Tokenizer::load(model.checkpoint())?;
//! let workspace = opdock::Registry::discover()?.workspace(&opdock::Policy::default())?;
//! let mut context = model.context(workspace, ContextOptions::default())?;
//! let logits = context.feed(0, &tokenizer.encode("The capital of France is")?)?;
//! let token = Sampler::new(Sampling::default()).sample(logits)?;
//! println!("{}", tokenizer.decode(&[token])?);
//! # Ok(())
//! # }
//! ```

mod adapter;
mod arch;
mod config;
mod context;
mod error;
mod files;
mod hub;
mod model;
mod net;
mod sample;
mod save;
mod text;
pub mod train;
mod weights;

pub use config::Config;
pub use context::{Context, ContextOptions, Entry};
pub use error::{Error, Result};
pub use files::{Checkpoint, StoredTensor};
pub use hub::{Hub, Progress};
pub use model::Model;
pub use sample::{Candidate, Sampler, Sampling};
pub use text::{Message, TextStream, Tokenizer};

/// The model that the command line uses unless it is given another.
pub const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
