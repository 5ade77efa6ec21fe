//! The flags that name a model and size its context.

use std::io::IsTerminal;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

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
    /// A LoRA adapter's folder, in peft's format
    #[arg(long, value_name = "DIR")]
    lora: Option<PathBuf>,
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
    /// The model, as the user named it.
    pub fn name(&self) -> &Path {
        &self.model
    }

    /// Opens the model, after downloading whatever the cache lacks.
    pub fn open(&self) -> Result<Model> {
        open(&self.model, self.lora.as_deref())
    }

    /// As [`Self::open`], whatever the architecture.
    pub fn open_files(&self) -> Result<Checkpoint> {
        open_files(&self.model)
    }

    /// The options for a context. Without `--context` it holds `needed` tokens, if the model was
    /// trained on that many.
    pub fn options(&self, model: &Model, needed: usize) -> ContextOptions {
        self.options_or(needed.min(model.config().trained_context))
    }

    /// The options for a context that holds `length` tokens, unless `--context` gives another.
    pub fn options_or(&self, length: usize) -> ContextOptions {
        ContextOptions::default()
            .with_length(self.context.map_or(length.max(1), NonZeroUsize::get))
            .with_kv_types(self.kv_type)
            .with_batch(self.batch.get())
    }
}

/// Opens a model, with an adapter if one is named, after downloading whatever the cache lacks.
pub fn open(name: &Path, adapter: Option<&Path>) -> Result<Model> {
    Ok(adapter.into_iter().try_fold(Model::new(open_files(name)?)?, Model::with_adapter)?)
}

fn open_files(name: &Path) -> Result<Checkpoint> {
    let mut bar = None;
    let path = Hub::from_env().resolve(name, &mut |progress| {
        let bar = bar.get_or_insert_with(output::progress_bar);
        bar.set_message(output::escaped(&format!("downloading {}", progress.file), ""));
        bar.set_length(progress.total.unwrap_or(progress.done));
        bar.set_position(progress.done);
    })?;
    if bar.is_some() && !std::io::stderr().is_terminal() {
        output::note(format_args!("downloaded {}", path.display()));
    }
    Ok(Checkpoint::open(path)?)
}

/// Refuses a context that cannot hold `tokens`, before any memory is taken for it.
pub fn holding(model: &Model, tokens: usize, options: ContextOptions) -> Result<ContextOptions> {
    options.length.map_or(Ok(()), |context| model.config().check_length(tokens, context))?;
    Ok(options)
}

/// `K,V`, or one dtype for both.
fn parse_kv_types(text: &str) -> Result<[DType; 2]> {
    let (keys, values) = text.split_once(',').unwrap_or((text, text));
    Ok([keys.trim().parse()?, values.trim().parse()?])
}
