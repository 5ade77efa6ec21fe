//! The flags that name a model and size its context.

use std::io::IsTerminal;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Result;
use opdock::DType;
use opdock_models::{Checkpoint, ContextOptions, DEFAULT_MODEL, Hub, Model};

use crate::output;

#[derive(clap::Args)]
#[group(id = "model_flags")]
pub struct ModelArgs {
    /// A GGUF file, a folder in Hugging Face's layout, org/name or org/name/file.gguf
    #[arg(short, long, default_value = DEFAULT_MODEL)]
    model: PathBuf,
    /// The most tokens in the cache [default: what the command needs]
    #[arg(long, value_name = "N")]
    context: Option<NonZeroUsize>,
    /// The dtypes of the cached keys and values
    #[arg(long, value_name = "K,V", default_value = "f16,f16", value_parser = parse_kv_types)]
    kv_type: [DType; 2],
    /// Feed at most this many tokens in one step
    #[arg(long, value_name = "N", default_value = "512")]
    batch: NonZeroUsize,
}

impl ModelArgs {
    /// Opens the model, after downloading whatever the cache lacks.
    pub fn open(&self) -> Result<Model> {
        Ok(Model::new(self.open_files()?)?)
    }

    /// As [`Self::open`], whatever the architecture.
    pub fn open_files(&self) -> Result<Checkpoint> {
        let mut bar = None;
        let path = Hub::from_env().resolve(&self.model, &mut |progress| {
            let bar = bar.get_or_insert_with(output::progress_bar);
            bar.set_message(format!("downloading {}", progress.file));
            bar.set_length(progress.total.unwrap_or(progress.done));
            bar.set_position(progress.done);
        })?;
        if bar.is_some() && !std::io::stderr().is_terminal() {
            output::note(format_args!("downloaded {}", path.display()));
        }
        Ok(Checkpoint::open(path)?)
    }

    /// The options for a context. Without `--context` it holds `needed` tokens, if the model was
    /// trained on that many.
    pub fn options(&self, model: &Model, needed: usize) -> ContextOptions {
        let length =
            self.context.map_or(needed.clamp(1, model.config().trained_context), NonZeroUsize::get);
        ContextOptions {
            length: Some(length),
            kv_types: self.kv_type,
            batch: self.batch.get(),
            ..Default::default()
        }
    }

    /// As [`Self::options`], but refuses a context that cannot hold `least` tokens.
    pub fn options_for(
        &self,
        model: &Model,
        least: usize,
        needed: usize,
    ) -> Result<ContextOptions> {
        let options = self.options(model, needed);
        match options.length {
            Some(context) if least > context => {
                Err(opdock_models::Error::ContextFull { tokens: least, context }.into())
            }
            _ => Ok(options),
        }
    }
}

/// `K,V`, or one dtype for both.
fn parse_kv_types(text: &str) -> Result<[DType; 2]> {
    let (keys, values) = text.split_once(',').unwrap_or((text, text));
    Ok([keys.trim().parse()?, values.trim().parse()?])
}
