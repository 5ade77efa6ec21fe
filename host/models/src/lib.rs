//! Language models on opdock: GGUF and safetensors files, tokenizers, a KV cache and sampling.
//!
//! ```
//! use std::ops::ControlFlow;
//!
//! use opdock_models::{Checkpoint, ContextOptions, DEFAULT_MODEL, Event, Generator, Hub, Message};
//! use opdock_models::{Model, Sampling, Tokenizer};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let is_offline = Hub::from_env().resolve(DEFAULT_MODEL, &mut |_| ()).is_err();
//! # if is_offline && std::env::var_os("CI").is_none() { return Ok(()); }
//! let path = Hub::from_env().resolve(DEFAULT_MODEL, &mut |download| eprintln!("{download:?}"))?;
//! let model = Model::new(Checkpoint::open(path)?)?;
//! let tokenizer = Tokenizer::load(model.checkpoint())?;
//! let prompt = tokenizer.encode_chat(&[Message::new("user", "What is the capital of France?")])?;
//!
//! let workspace = opdock::Registry::discover()?.workspace(&opdock::Policy::default())?;
//! let context = model.context(workspace, ContextOptions::default())?;
//! let mut generator = Generator::new(context, tokenizer.into(), Sampling::default());
//! let reply = generator.generate(&prompt, 16, |event| {
//!     if let Event::Text(piece) = event {
//!         print!("{piece}");
//!     }
//!     ControlFlow::Continue(())
//! })?;
//! assert!(reply.text.contains("Paris"));
//! # Ok(())
//! # }
//! ```

mod adapter;
mod arch;
mod config;
mod context;
mod error;
mod files;
mod generate;
mod hub;
mod model;
mod net;
mod platform;
mod sample;
mod save;
mod text;
pub mod train;
mod weights;

pub use config::Config;
pub use context::{Context, ContextOptions, Entry};
pub use error::{Error, Result};
pub use files::{Checkpoint, StoredTensor};
pub use generate::{Event, Generator, Rate, Reply, Stop};
pub use hub::{Hub, Progress};
pub use model::Model;
pub use sample::{Candidate, Sampler, Sampling};
pub use text::{Message, TextStream, Tokenizer};

/// The model that the command line uses unless it is given another.
pub const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
