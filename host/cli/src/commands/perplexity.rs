//! `opdock perplexity`: how surprised a model is by a text, measured as llama.cpp measures it.
//!
//! The text is cut into windows of one context. Each starts from an empty cache, and only its second
//! half is scored, so that every scored token has at least half a context behind it.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use opdock_models::{Entry, Tokenizer};
use serde_json::json;

use crate::global::Global;
use crate::model::ModelArgs;
use crate::{output, placement};

/// The window, unless `--context` gives another.
const WINDOW: usize = 512;
/// The fewest tokens of which the second half has one to score.
const SHORTEST: usize = 3;

#[derive(clap::Args)]
pub struct Args {
    /// A UTF-8 text file
    text: PathBuf,
    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(args: &Args, global: &Global) -> Result<()> {
    let workspace = global.workspace()?;
    let unreadable = || format!("cannot read {} as UTF-8 text", args.text.display());
    let text = std::fs::read_to_string(&args.text).with_context(unreadable)?;
    if text.contains('\r') {
        output::note(
            "note: the text has carriage returns, which are scored like any other character",
        );
    }
    let model = args.model.open()?;
    let tokenizer = Tokenizer::load(model.checkpoint())?;
    let (start, tokens) =
        (tokenizer.encode("")?, tokenizer.encode(text.trim_start_matches('\u{feff}'))?);
    ensure!(
        tokens.len() >= SHORTEST,
        "{} has {} tokens, too few to score",
        args.text.display(),
        tokens.len()
    );
    let mut context =
        model.context(workspace, args.model.options(&model, WINDOW).with_all_logits(true))?;
    let window = context.length().min(tokens.len());
    ensure!(window >= SHORTEST, "a context of {window} tokens is too short to score");
    context.check_tokens(&tokens)?;
    placement::load(&mut context, window / 2)?;

    let (mut surprise, mut scored) = (0.0, 0);
    let bar = output::counting_bar(tokens.len() / window, "scoring");
    for tokens in bar.wrap_iter(tokens.chunks_exact(window)) {
        // Where the model expects a start token, it takes the place of the window's first.
        let tokens = [&start, &tokens[start.len().min(window)..]].concat();
        let (unscored, rest) = tokens.split_at(window / 2);
        context.truncate(0, 0)?;
        context.feed(0, unscored)?;
        let entries: Vec<_> =
            rest[..rest.len() - 1].iter().map(|&token| Entry::new(0, token)).collect();
        let (batch, vocabulary) = (context.batch(), context.vocabulary());
        for (entries, following) in entries.chunks(batch).zip(rest[1..].chunks(batch)) {
            let rows = context.feed_batch(entries)?.chunks(vocabulary);
            surprise += rows.zip(following).map(|(logits, &next)| nats(logits, next)).sum::<f64>();
            scored += entries.len();
        }
    }
    let perplexity = (surprise / scored as f64).exp();
    ensure!(!perplexity.is_nan(), "the model's logits are not finite; its weights may be damaged");
    if global.json {
        Ok(output::json(&json!({ "perplexity": perplexity, "tokens": scored }))?)
    } else {
        Ok(output::line(format_args!(
            "perplexity {perplexity:.4} over {scored} tokens, in windows of {window}"
        ))?)
    }
}

/// The negative logarithm of the token's probability.
fn nats(logits: &[f32], token: u32) -> f64 {
    let best = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let total: f64 = logits.iter().map(|logit| f64::from((logit - best).exp())).sum();
    total.ln() + f64::from(best - logits[token as usize])
}
