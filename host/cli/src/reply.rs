//! Generates a reply: the sampling flags, the streaming, and the lines that report on it.

use std::io;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use opdock_models::{Event, Generator, Rate, Reply, Sampling, Stop};

use crate::output::{self, Stream};

#[derive(clap::Args)]
pub struct ReplyArgs {
    /// Generate at most this many tokens
    #[arg(short = 'n', long, value_name = "N", default_value_t = 512)]
    pub max_tokens: usize,
    /// The temperature; 0 is greedy
    #[arg(long, value_name = "T", default_value_t = Sampling::default().temperature, value_parser = parse_temperature)]
    temp: f32,
    /// Draw from the K likeliest tokens; 0 is all
    #[arg(long, value_name = "K", default_value_t = Sampling::default().top_k)]
    top_k: usize,
    /// Draw from the fewest tokens whose probabilities reach P
    #[arg(long, value_name = "P", default_value_t = Sampling::default().top_p, value_parser = parse_probability)]
    top_p: f32,
    /// Makes the draws repeatable [default: random]
    #[arg(long, value_name = "S")]
    seed: Option<u64>,
}

impl ReplyArgs {
    pub fn sampling(&self) -> Sampling {
        let Self { temp, top_k, top_p, seed, .. } = *self;
        let seed = seed.unwrap_or_else(|| fastrand::u64(..));
        Sampling::default()
            .with_temperature(temp)
            .with_top_k(top_k)
            .with_top_p(top_p)
            .with_seed(seed)
    }
}

fn parse_temperature(text: &str) -> Result<f32> {
    let temperature = text.parse()?;
    Sampling::default().with_temperature(temperature).check()?;
    Ok(temperature)
}

fn parse_probability(text: &str) -> Result<f32> {
    let probability = text.parse()?;
    Sampling::default().with_top_p(probability).check()?;
    Ok(probability)
}

/// Generates a reply until it ends or is `interrupted`. If it `streams`, the answer goes to standard
/// output as it comes, and reasoning to standard error.
pub fn generate(
    generator: &mut Generator,
    prompt: &[u32],
    args: &ReplyArgs,
    streams: bool,
    interrupted: &AtomicBool,
) -> Result<Reply> {
    let (mut is_reasoning, mut has_written) = (false, false);
    let (mut answer, mut reasoning) = (Stream::new(io::stdout()), Stream::new(io::stderr()));
    let mut show = |event: Event| match event {
        Event::Reasoning(piece) if streams => {
            is_reasoning |= !piece.is_empty();
            reasoning.write(piece)
        }
        Event::Text(piece) if streams && !piece.is_empty() => {
            if std::mem::take(&mut is_reasoning) {
                output::note("");
            }
            has_written = true;
            answer.write(piece)
        }
        _ => Ok(()),
    };
    let mut shown = Ok(());
    let reply = generator.generate(prompt, args.max_tokens, |event| {
        if shown.is_ok() {
            shown = show(event);
        }
        let stops = shown.is_err() || interrupted.load(Ordering::Relaxed);
        if stops { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    shown?;
    // Also before an error, which would otherwise go on the reply's line.
    if streams && (reply.is_ok() || has_written) {
        answer.write("\n")?;
    }
    Ok(reply?)
}

/// Says how fast a reply came, and why it ended if the model did not end it.
pub fn report(reply: &Reply) {
    let speed = |rate: Rate| {
        rate.per_second().map(|speed| format!(" at {speed:.1} tokens/s")).unwrap_or_default()
    };
    let cut = match reply.stop {
        Stop::EndToken => String::new(),
        stop => format!("; stopped by the {}", stop.name()),
    };
    let (prompt, generated) = (reply.prefill.tokens, reply.tokens.len());
    let (prefill, decode) = (speed(reply.prefill), speed(reply.decode));
    output::note(format_args!(
        "prompt: {prompt} tokens{prefill}; reply: {generated} tokens{decode}{cut}"
    ));
}
