//! Generates a reply: the sampling flags, the loop, and the lines that report on it.

use std::io::{self, Write};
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

impl ReplyArgs {
    pub fn sampling(&self) -> Sampling {
        let Self { temp, top_k, top_p, seed, .. } = *self;
        Sampling {
            temperature: temp,
            top_k,
            top_p,
            seed: seed.unwrap_or_else(|| fastrand::u64(..)),
        }
    }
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
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Stop {
    EndToken,
    #[default]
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

#[derive(Default)]
pub struct Reply {
    /// The end token included.
    pub tokens: Vec<u32>,
    pub text: String,
    /// What the model wrote on a channel for reasoning.
    pub reasoning: String,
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
    /// Whether text is written as it comes.
    streams: bool,
}

impl<'a> Generator<'a> {
    pub fn new(
        context: Context,
        tokenizer: &'a Tokenizer,
        args: &ReplyArgs,
        streams: bool,
    ) -> Self {
        let sampler = Sampler::new(args.sampling());
        Self { context, tokenizer, sampler, max_tokens: args.max_tokens, streams }
    }

    /// Replies to `prompt`, feeding only what the cache does not hold yet. The next prompt will
    /// start with the first `lasting` of its tokens.
    pub fn reply(
        &mut self,
        prompt: &[u32],
        lasting: usize,
        interrupted: &AtomicBool,
    ) -> Result<Reply> {
        let mut reply = Reply::default();
        let mut stream = self.tokenizer.stream(prompt)?;
        let mark = if self.context.is_recurrent() { lasting } else { 0 };
        let mut fed = self.context.keep_prefix(0, prompt)?;
        while reply.tokens.len() < self.max_tokens {
            if interrupted.load(Ordering::Relaxed) {
                reply.stop = Stop::Interrupted;
                break;
            }
            if fed == self.context.length() {
                reply.stop = Stop::ContextFull;
                break;
            }
            let (next, rate) = match reply.tokens.last() {
                Some(last) => (std::slice::from_ref(last), &mut reply.decode),
                None => {
                    let end = if fed < mark { mark } else { prompt.len() };
                    (&prompt[fed..end.min(fed + self.context.batch())], &mut reply.prefill)
                }
            };
            self.context.prepare(next.len(), |_| ())?;
            let start = Instant::now();
            let candidates = self.context.feed_top(0, next)?;
            fed += next.len();
            let token =
                (fed >= prompt.len()).then(|| self.sampler.choose(candidates)).transpose()?;
            *rate = Rate(rate.0 + next.len(), rate.1 + start.elapsed());
            if fed == mark {
                self.context.mark(0)?;
            }

            let Some(token) = token else { continue };
            reply.tokens.push(token);
            if self.tokenizer.is_end(token) {
                reply.stop = Stop::EndToken;
                break;
            }
            reply.add(&stream.push(token)?, stream.is_reasoning(), self.streams)?;
        }
        let is_reasoning = stream.is_reasoning();
        reply.add(&stream.finish()?, is_reasoning, self.streams)?;
        if self.streams {
            output::stream("\n")?;
        }
        Ok(reply)
    }
}

impl Reply {
    /// If it `streams`, the answer goes to standard output, and reasoning to standard error.
    fn add(&mut self, piece: &str, is_reasoning: bool, streams: bool) -> Result<()> {
        let ends_reasoning =
            self.text.is_empty() && !self.reasoning.is_empty() && !piece.is_empty();
        if streams && is_reasoning {
            io::stderr().write_all(output::escaped(piece, "\n\r\t").as_bytes())?;
        } else if streams {
            if ends_reasoning {
                output::note("");
            }
            output::stream(piece)?;
        }
        *if is_reasoning { &mut self.reasoning } else { &mut self.text } += piece;
        Ok(())
    }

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
