//! Generates a reply: the sampling flags, the loop, and the lines that report on it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use opdock_models::{Context, Sampler, Sampling, Tokenizer};

use crate::output;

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

fn parse_temperature(text: &str) -> Result<f32> {
    let temperature: f32 = text.parse()?;
    ensure!(temperature.is_finite() && temperature >= 0.0, "it must be 0 or more");
    Ok(temperature)
}

fn parse_probability(text: &str) -> Result<f32> {
    let probability = text.parse()?;
    ensure!((0.0..=1.0).contains(&probability), "it must be from 0 to 1");
    Ok(probability)
}

/// Why a reply ended.
#[derive(Clone, Copy, PartialEq)]
pub enum Stop {
    EndToken,
    Length,
    ContextFull,
    Interrupted,
}

impl Stop {
    pub fn name(self) -> &'static str {
        match self {
            Self::EndToken => "end token",
            Self::Length => "length limit",
            Self::ContextFull => "full context",
            Self::Interrupted => "interrupt",
        }
    }
}

pub struct Reply {
    /// The end token included.
    pub tokens: Vec<u32>,
    pub text: String,
    pub stop: Stop,
    /// Tokens fed and the time that they took.
    pub prefill: Rate,
    pub decode: Rate,
}

#[derive(Clone, Copy, Default)]
pub struct Rate(usize, Duration);

impl Rate {
    /// Tokens a second, if there were any.
    pub fn per_second(self) -> Option<f64> {
        (self.0 > 0).then(|| self.0 as f64 / self.1.as_secs_f64())
    }
}

/// What generates replies, for one prompt or a conversation.
pub struct Generator<'a> {
    context: Context,
    tokenizer: &'a Tokenizer,
    sampler: Sampler,
    max_tokens: usize,
}

impl<'a> Generator<'a> {
    pub fn new(context: Context, tokenizer: &'a Tokenizer, args: &ReplyArgs) -> Self {
        let ReplyArgs { max_tokens, temp, top_k, top_p, seed } = *args;
        let seed = seed.unwrap_or_else(|| fastrand::u64(..));
        let sampler = Sampler::new(Sampling { temperature: temp, top_k, top_p, seed });
        Self { context, tokenizer, sampler, max_tokens }
    }

    /// Replies to `prompt`, feeding only what the cache does not hold yet. If it `streams`, the text
    /// goes to standard output as it comes.
    pub fn reply(
        &mut self,
        prompt: &[u32],
        streams: bool,
        interrupted: &AtomicBool,
    ) -> Result<Reply> {
        let show = |piece: &str| if streams { output::stream(piece) } else { Ok(()) };
        let (prefill, decode) = Default::default();
        let mut reply =
            Reply { tokens: Vec::new(), text: String::new(), stop: Stop::Length, prefill, decode };
        let mut stream = self.tokenizer.stream(prompt)?;
        let fresh = &prompt[self.context.keep_prefix(0, prompt)?..];
        while reply.tokens.len() < self.max_tokens {
            let next = reply.tokens.last().map_or(fresh, std::slice::from_ref);
            self.context.prepare(next.len(), |_| ())?;
            let start = Instant::now();
            let token = self.sampler.sample(self.context.feed(0, next)?)?;
            let rate = if reply.tokens.is_empty() { &mut reply.prefill } else { &mut reply.decode };
            *rate = Rate(rate.0 + next.len(), rate.1 + start.elapsed());

            reply.tokens.push(token);
            if self.tokenizer.is_end(token) {
                reply.stop = Stop::EndToken;
                break;
            }
            let piece = stream.push(token)?;
            reply.text += &piece;
            show(&piece)?;
            if interrupted.load(Ordering::Relaxed) {
                reply.stop = Stop::Interrupted;
                break;
            }
            if reply.tokens.len() < self.max_tokens
                && self.context.tokens(0).len() == self.context.length()
            {
                reply.stop = Stop::ContextFull;
                break;
            }
        }
        let rest = stream.finish()?;
        show(&format!("{rest}\n"))?;
        reply.text += &rest;
        Ok(reply)
    }
}

impl Reply {
    /// Says how fast it came, and why it ended if the model did not end it.
    pub fn report(&self) {
        let speed = |rate: Rate| {
            rate.per_second().map(|speed| format!(" at {speed:.1} tokens/s")).unwrap_or_default()
        };
        let cut = if self.stop == Stop::EndToken {
            String::new()
        } else {
            format!("; stopped by the {}", self.stop.name())
        };
        let (prompt, generated) = (self.prefill.0, self.tokens.len());
        let (prefill, decode) = (speed(self.prefill), speed(self.decode));
        output::note(format_args!(
            "prompt: {prompt} tokens{prefill}; reply: {generated} tokens{decode}{cut}"
        ));
    }
}
