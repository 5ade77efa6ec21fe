//! `opdock logits`: writes the logits after each of some tokens, as a NumPy file.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use opdock_models::{ContextOptions, Entry};
use serde_json::json;

use crate::global::Global;
use crate::model::{ModelArgs, holding};
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// The token ids
    #[arg(long, value_name = "1,2,3", value_parser = parse_tokens)]
    tokens: Box<[u32]>,
    /// The .npy file to write: f32 [tokens, vocabulary]
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

pub fn run(args: &Args, global: &Global) -> Result<()> {
    let workspace = global.workspace()?;
    let (model, count) = (args.model.open()?, args.tokens.len());
    let options = holding(count, args.model.options(&model, count))?;
    let options = ContextOptions { all_logits: true, batch: options.batch.min(count), ..options };
    let mut context = model.context(workspace, options)?;
    context.check_tokens(&args.tokens)?;

    let shape = [count, context.vocabulary()];
    let unwritable = || format!("cannot write {}", args.output.display());
    let mut file = File::create(&args.output).with_context(unwritable)?;
    file.write_all(&npy_header(shape)).with_context(unwritable)?;
    let entries: Vec<_> = args.tokens.iter().map(|&token| Entry { sequence: 0, token }).collect();
    for batch in entries.chunks(context.batch()) {
        file.write_all(bytemuck::cast_slice(context.feed_batch(batch)?))
            .with_context(unwritable)?;
    }
    if global.json {
        output::json(&json!({ "output": args.output.to_string_lossy(), "shape": shape }))?;
    }
    Ok(())
}

/// Ids between commas or spaces, so that a list pasted from Python or JSON works too.
fn parse_tokens(text: &str) -> Result<Box<[u32]>> {
    let words =
        text.split(|character: char| character.is_whitespace() || "[,]".contains(character));
    let id = |word: &str| word.parse().with_context(|| format!("{word:?} is no token id"));
    let tokens: Box<[u32]> =
        words.filter(|word| !word.is_empty()).map(id).collect::<Result<_>>()?;
    ensure!(!tokens.is_empty(), "there must be at least one token");
    Ok(tokens)
}

/// The magic, the version, a length, and a Python dict padded so that the data starts at byte 128.
fn npy_header([rows, columns]: [usize; 2]) -> Vec<u8> {
    const DICT_LEN: u16 = 118;

    let dict = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({rows}, {columns})}}");
    let dict = format!("{dict:0$}\n", usize::from(DICT_LEN) - 1);
    [b"\x93NUMPY\x01\0", &DICT_LEN.to_le_bytes()[..], dict.as_bytes()].concat()
}
