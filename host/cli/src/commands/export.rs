//! `opdock export`: writes a model as one GGUF file, with its adapter merged into it.

use std::path::PathBuf;

use anyhow::Result;
use opdock::{Bytes, DType};
use opdock_models::DEFAULT_MODEL;
use serde_json::json;

use crate::global::Global;
use crate::{model, output};

#[derive(clap::Args)]
pub struct Args {
    /// A GGUF file, a folder in Hugging Face's layout, org/name or org/name/file.gguf
    #[arg(short, long, default_value = DEFAULT_MODEL)]
    model: PathBuf,
    /// A LoRA adapter's folder, in peft's format
    #[arg(long, value_name = "DIR")]
    lora: Option<PathBuf>,
    /// The GGUF file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// The matrices' dtype: f32, f16, bf16, q8_0, q5_1, q5_0, q4_1 or q4_0. Under an adapter, a
    /// GGUF file keeps those that it leaves alone [default: f16, or f32 where they were f32]
    #[arg(long = "type", value_name = "DTYPE")]
    dtype: Option<DType>,
}

pub fn run(args: &Args, global: &Global) -> Result<()> {
    let model = model::open(&args.model, args.lora.as_deref())?;
    let (bar, mut size) = (output::progress_bar().with_message("writing"), 0);
    model.export(&args.output, args.dtype, |done, total| {
        if std::mem::replace(&mut size, total) != total {
            bar.set_length(total as u64);
        }
        bar.set_position(done as u64);
    })?;
    drop(bar);
    if global.json {
        output::json(&json!({ "output": args.output.to_string_lossy(), "bytes": size }))?;
    } else {
        output::note(format_args!("wrote {}, {}", args.output.display(), Bytes(size)));
    }
    Ok(())
}
