//! `opdock logits`: writes the logits after each of some tokens, as a NumPy file.

use std::io::{Seek, SeekFrom, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use opdock_models::Entry;
use serde_json::json;

use crate::global::Global;
use crate::model::{ModelArgs, holding};
use crate::{output, placement, result_file};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// The token ids; if it is repeated, sequences that are fed together
    #[arg(long, value_name = "1,2,3", value_parser = parse_tokens, required = true)]
    tokens: Vec<Box<[u32]>>,
    /// The .npy file to write: f32 [tokens, vocabulary], one sequence after another
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

pub fn run(args: &Args, global: &Global) -> Result<()> {
    let workspace = global.workspace()?;
    let model = args.model.open()?;
    let lengths = args.tokens.iter().map(|tokens| tokens.len());
    let (count, longest) = (lengths.clone().sum(), lengths.max().unwrap_or_default());
    let options = holding(&model, longest, args.model.options(&model, longest))?;
    let (sequences, batch) = (args.tokens.len(), options.batch.min(count));
    let options = options.with_all_logits(true).with_sequences(sequences).with_batch(batch);
    let mut context = model.context(workspace, options)?;
    context.check_tokens(&args.tokens.concat())?;

    let shape @ [_, vocabulary] = [count, context.vocabulary()];
    let unwritable = || format!("cannot write {}", args.output.display());
    let mut file = result_file::create(&args.output)?;
    let header = npy_header(shape);
    file.write_all(&header).with_context(unwritable)?;
    placement::load(&mut context, 0)?;
    let (rows, entries) = in_turns(&args.tokens);
    let mut next_row = 0;
    for (rows, entries) in rows.chunks(batch).zip(entries.chunks(batch)) {
        for (&row, logits) in rows.iter().zip(context.feed_batch(entries)?.chunks(vocabulary)) {
            // One sequence needs no seeking, and so may go to a pipe.
            if std::mem::replace(&mut next_row, row + 1) != row {
                let offset = header.len() + row * size_of_val(logits);
                file.seek(SeekFrom::Start(offset as u64)).with_context(unwritable)?;
            }
            file.write_all(bytemuck::cast_slice(logits)).with_context(unwritable)?;
        }
    }
    if global.json {
        output::json(&json!({ "output": args.output.to_string_lossy(), "shape": shape }))?;
    }
    Ok(())
}

/// Every sequence's first token, then every second one, and so on, with their rows in the file.
fn in_turns(sequences: &[Box<[u32]>]) -> (Vec<usize>, Vec<Entry>) {
    let entries = sequences.iter().enumerate().flat_map(|(sequence, tokens)| {
        tokens.iter().map(move |&token| Entry::new(sequence, token)).enumerate()
    });
    let mut entries: Vec<_> = entries.enumerate().collect();
    entries.sort_by_key(|&(_, (position, _))| position);
    entries.into_iter().map(|(row, (_, entry))| (row, entry)).unzip()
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
