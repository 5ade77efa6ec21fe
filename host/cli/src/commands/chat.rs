//! `opdock chat`: a conversation, in which each turn feeds only what the cache does not hold.

use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use opdock_models::{ContextOptions, Generator, Message, Tokenizer};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, DefaultEditor};
use serde_json::json;

use crate::global::Global;
use crate::model::{ModelArgs, holding};
use crate::reply::{self, ReplyArgs};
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
    let tokenizer = Arc::new(Tokenizer::load(model.checkpoint())?);
    ensure!(
        tokenizer.has_chat_template(),
        "the model has no chat template; `run` continues plain text"
    );
    let top_k = args.reply.sampling().candidates();
    let options = args.model.options(&model, ContextOptions::DEFAULT_LENGTH).with_top_k(top_k);
    let mut context = model.context(workspace, options)?;
    placement::load(&mut context, 1)?;
    // Old turns make way for a reply of this length.
    let room = context.length() - args.reply.max_tokens.min(context.length() / 4);
    let mut generator = Generator::new(context, Arc::clone(&tokenizer), args.reply.sampling());

    let interrupted = Arc::new(AtomicBool::new(false));
    signal_hook::flag::register(signal_hook::consts::SIGINT, Arc::clone(&interrupted))?;
    // What is typed shows on the terminal, even where the replies go to a file.
    let behavior = if io::stdin().is_terminal() { Behavior::PreferTerm } else { Behavior::Stdio };
    let config = rustyline::Config::builder().auto_add_history(true).behavior(behavior);
    let mut editor = DefaultEditor::with_config(config.build())?;
    let system = args.system.iter().map(|text| Message::new("system", text));
    let mut conversation = Conversation {
        tokenizer: &tokenizer,
        system: system.collect(),
        turns: Vec::new(),
        forgotten: 0,
    };
    loop {
        let line = match editor.readline(if global.json { "" } else { "> " }) {
            Ok(line) if !line.trim().is_empty() => line,
            Ok(_) | Err(ReadlineError::Interrupted) => continue,
            Err(ReadlineError::Eof) => break,
            Err(error) => return Err(error.into()),
        };
        let asked = Message::new("user", line.trim_start_matches('\u{feff}'));
        let (forgotten, prompt) = conversation.prompt(&asked, room)?;
        match holding(&model, prompt.len(), options).context("the message is too long") {
            Err(error) if io::stdin().is_terminal() => {
                output::note(format_args!("error: {error:#}"));
                continue;
            }
            fits => fits?,
        };
        if std::mem::replace(&mut conversation.forgotten, forgotten) < forgotten {
            output::note("note: the context is full, so the oldest turns are forgotten");
        }
        interrupted.store(false, Ordering::Relaxed);
        generator
            .expect_another_turn(&conversation.messages(forgotten, std::slice::from_ref(&asked)));
        let reply =
            reply::generate(&mut generator, &prompt, &args.reply, !global.json, &interrupted)?;
        reply::report(&reply);
        if !reply.tokens.is_empty() {
            conversation.turns.push([asked, Message::new("assistant", reply.text)]);
        }
    }
    if global.json {
        output::json(&json!({ "messages": conversation.messages(0, &[]) }))?;
    }
    Ok(())
}

struct Conversation<'a> {
    tokenizer: &'a Tokenizer,
    system: Vec<Message>,
    /// Each message with its reply.
    turns: Vec<[Message; 2]>,
    /// How many of the first turns the model no longer sees.
    forgotten: usize,
}

impl Conversation<'_> {
    fn messages(&self, first_turn: usize, then: &[Message]) -> Vec<Message> {
        [&self.system, self.turns[first_turn..].as_flattened(), then].concat()
    }

    /// The turns to forget, and the prompt for the reply to `asked`. One that is longer than `room`
    /// is cut to half of that, since forgetting anything means feeding all the rest again.
    fn prompt(&self, asked: &Message, room: usize) -> Result<(usize, Vec<u32>)> {
        let (mut first, mut limit) = (self.forgotten, room);
        loop {
            let messages = self.messages(first, std::slice::from_ref(asked));
            let prompt = self.tokenizer.encode_chat(&messages)?;
            if prompt.len() <= limit || first == self.turns.len() {
                return Ok((first, prompt));
            }
            (first, limit) = (first + 1, room / 2);
        }
    }
}
