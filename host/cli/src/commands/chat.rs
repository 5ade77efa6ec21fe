//! `opdock chat`: a conversation, in which each turn feeds only what the cache does not hold.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, ensure};
use opdock_models::{ContextOptions, Message, Tokenizer};
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use serde_json::json;

use crate::global::Global;
use crate::model::ModelArgs;
use crate::reply::{Generator, ReplyArgs};
use crate::{output, placement};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    reply: ReplyArgs,
    /// A system message to start with
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
}

pub fn run(args: &Args, global: &Global) -> Result<()> {
    let (workspace, model) = (global.workspace()?, args.model.open()?);
    let tokenizer = Tokenizer::load(model.checkpoint())?;
    ensure!(
        tokenizer.has_chat_template(),
        "the model has no chat template; `run` continues plain text"
    );
    let mut context =
        model.context(workspace, args.model.options(&model, ContextOptions::DEFAULT_LENGTH))?;
    placement::load(&mut context, 1)?;
    let mut generator = Generator::new(context, &tokenizer, &args.reply);

    let interrupted = Arc::new(AtomicBool::new(false));
    signal_hook::flag::register(signal_hook::consts::SIGINT, Arc::clone(&interrupted))?;
    let mut editor =
        DefaultEditor::with_config(rustyline::Config::builder().auto_add_history(true).build())?;
    let mut messages: Vec<_> =
        args.system.iter().map(|text| Message::new("system", text)).collect();
    loop {
        match editor.readline(if global.json { "" } else { "> " }) {
            Ok(line) if !line.trim().is_empty() => messages.push(Message::new("user", line)),
            Ok(_) | Err(ReadlineError::Interrupted) => continue,
            Err(ReadlineError::Eof) => break,
            Err(error) => return Err(error.into()),
        }
        let prompt = tokenizer.encode_chat(&messages)?;
        interrupted.store(false, Ordering::Relaxed);
        let reply = generator.reply(&prompt, !global.json, &interrupted)?;
        reply.report();
        messages.push(Message::new("assistant", reply.text));
    }
    if global.json {
        output::json(&json!({ "messages": messages }))?;
    }
    Ok(())
}
