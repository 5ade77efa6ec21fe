//! `opdock run`: streams a model's reply to one prompt.

use std::io::{self, IsTerminal};
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result, ensure};
use opdock_models::{Generator, Message, Tokenizer};
use serde_json::json;

use crate::global::Global;
use crate::model::{ModelArgs, holding};
use crate::placement;
use crate::profile::ProfileArgs;
use crate::reply::{self, ReplyArgs};

#[derive(clap::Args)]
pub struct Args {
    /// What to say [default: standard input]
    prompt: Option<String>,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    reply: ReplyArgs,
    /// Continue the prompt as plain text, without the chat template
    #[arg(long)]
    raw: bool,
    /// A system message to put before the prompt
    #[arg(long, value_name = "TEXT", conflicts_with = "raw")]
    system: Option<String>,
    #[command(flatten)]
    profile: ProfileArgs,
}

pub fn run(args: &Args, global: &Global) -> Result<()> {
    let mut profiler = args.profile.start(global)?;
    let text = args.prompt.clone().map_or_else(piped_prompt, Ok)?;
    let model = args.model.open()?;
    let tokenizer = Tokenizer::load(model.checkpoint())?;
    let prompt = if args.raw || (!tokenizer.has_chat_template() && args.system.is_none()) {
        tokenizer.encode(&text)?
    } else {
        let system = args.system.iter().map(|text| Message::new("system", text));
        tokenizer.encode_chat(&system.chain([Message::new("user", text)]).collect::<Vec<_>>())?
    };
    ensure!(!prompt.is_empty(), "the prompt is empty");

    let max_tokens = args.reply.max_tokens;
    let options = args.model.options(&model, prompt.len().saturating_add(max_tokens));
    let mut options = holding(&model, prompt.len(), options).context("the prompt is too long")?;
    options.batch = options.batch.min(prompt.len());
    options.top_k = args.reply.sampling().candidates();
    let mut context = model.context(profiler.workspace.clone(), options)?;
    placement::load(&mut context, prompt.len())?;

    let mut generator = Generator::new(context, tokenizer.into(), args.reply.sampling());
    let never = AtomicBool::new(false);
    let reply = reply::generate(&mut generator, &prompt, &args.reply, !global.json, &never)?;
    profiler.keep_first(prompt.len().div_ceil(options.batch), "prefill");
    profiler.keep("decode");
    profiler.finish(global.json.then(|| {
        json!({
            "prompt_ids": prompt,
            "generated_ids": reply.tokens,
            "text": reply.text,
            "reasoning": reply.reasoning,
            "stop": reply.stop.name(),
            "prefill_tps": reply.prefill.per_second(),
            "decode_tps": reply.decode.per_second(),
        })
    }))?;
    reply::report(&reply);
    Ok(())
}

fn piped_prompt() -> Result<String> {
    ensure!(!io::stdin().is_terminal(), "give a prompt, as an argument or through a pipe");
    let text = io::read_to_string(io::stdin())
        .context("cannot read the prompt, as UTF-8 text, from standard input")?;
    // As a shell's $(…) does, so that `echo` adds nothing to the prompt.
    let text = text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
    ensure!(!text.is_empty(), "give a prompt, as an argument or through a pipe");
    Ok(text.to_owned())
}
