//! Generates text: feeds a prompt, then draws and decodes a token at a time.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use opdock::Progress;

use crate::error::{Error, Result};
use crate::{Context, Message, Sampler, Sampling, Tokenizer};

/// What a [`Generator`] has just done.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// It is loading weights or compiling a step.
    Preparing(Progress),
    /// It holds `done` of the prompt's `total` tokens.
    #[allow(missing_docs)]
    Prompt { done: usize, total: usize },
    /// It drew a token that completes this much of the answer, which may be nothing.
    Text(&'a str),
    /// The same, on a channel for reasoning.
    Reasoning(&'a str),
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stop {
    /// The model ended it.
    EndToken,
    /// It has as many tokens as were asked for.
    #[default]
    Length,
    /// The cache holds no more.
    ContextFull,
    /// The caller, or a [`Canceller`](opdock::Canceller), stopped it.
    Interrupted,
}

impl Stop {
    /// What it is called in messages and in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::EndToken => "end token",
            Self::Length => "length limit",
            Self::ContextFull => "full context",
            Self::Interrupted => "interrupt",
        }
    }
}

/// What a model wrote.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Reply {
    /// The end token included.
    pub tokens: Vec<u32>,
    /// The answer.
    pub text: String,
    /// What the model wrote on a channel for reasoning.
    pub reasoning: String,
    /// Why it ended.
    pub stop: Stop,
    /// Feeding what the cache lacked of the prompt.
    pub prefill: Rate,
    /// Feeding the reply.
    pub decode: Rate,
}

/// Tokens fed, and the time that they took.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
#[non_exhaustive]
pub struct Rate {
    pub tokens: usize,
    pub time: Duration,
}

impl Rate {
    /// Tokens a second, if there were any.
    pub fn per_second(self) -> Option<f64> {
        (self.tokens > 0).then(|| self.tokens as f64 / self.time.as_secs_f64())
    }
}

/// Replies to one prompt after another, in sequence 0 of a context. Each feeds only what the cache
/// does not hold yet, so a conversation is given whole at every turn.
pub struct Generator {
    context: Context,
    tokenizer: Arc<Tokenizer>,
    sampler: Sampler,
    /// Whether the tokens that the device chooses are all that the sampler needs.
    takes_top: bool,
    /// What the prompt after the next is expected to be.
    following: Vec<u32>,
}

impl Generator {
    /// It is fastest where the context's [`top_k`](crate::ContextOptions::top_k) is the sampling's
    /// [candidates](Sampling::candidates).
    pub fn new(context: Context, tokenizer: Arc<Tokenizer>, sampling: Sampling) -> Self {
        let takes_top = context.serves(&sampling);
        Self {
            context,
            tokenizer,
            sampler: Sampler::new(sampling),
            takes_top,
            following: Vec::new(),
        }
    }

    /// Draws in another way, from the start of that seed's sequence.
    pub fn set_sampling(&mut self, sampling: Sampling) {
        (self.takes_top, self.sampler) = (self.context.serves(&sampling), Sampler::new(sampling));
    }

    /// The model and its cache.
    pub fn context(&mut self) -> &mut Context {
        &mut self.context
    }

    /// Says that the next prompt is this conversation, which will go on. A
    /// [recurrent](Context::is_recurrent) model then keeps its place where the following turn's prompt
    /// will part from it: a template may write a past turn otherwise than the last, as Qwen's do.
    pub fn expect_another_turn(&mut self, messages: &[Message]) {
        if let Some(asked) = messages.last().filter(|_| self.context.is_recurrent()) {
            let later = [messages, &[Message::new("assistant", "…"), asked.clone()]].concat();
            self.following = self.tokenizer.encode_chat(&later).unwrap_or_default();
        }
    }

    /// Replies to `prompt` with at most `max_tokens`, and reports each step.
    ///
    /// If `report` breaks, or the workspace is [cancelled](opdock::Canceller), it gives the reply so
    /// far, as [`Stop::Interrupted`]. The generator stays usable.
    pub fn generate(
        &mut self,
        prompt: &[u32],
        max_tokens: usize,
        mut report: impl FnMut(Event) -> ControlFlow<()>,
    ) -> Result<Reply> {
        self.context.check_length(prompt.len())?;
        self.context.check_prompt(prompt)?;
        let (mut reply, tokenizer) = (Reply::default(), Arc::clone(&self.tokenizer));
        let mut stream = tokenizer.stream(prompt)?;
        let following = std::mem::take(&mut self.following);
        let mark = prompt.iter().zip(following).take_while(|&(&now, next)| now == next).count();
        self.context.keep_prefix(0, prompt)?;
        reply.stop = loop {
            if reply.tokens.len() >= max_tokens {
                break Stop::Length;
            }
            if self.context.tokens(0).len() == self.context.length() {
                break Stop::ContextFull;
            }
            let flow = match self.step(prompt, mark, &mut reply, &mut report) {
                Err(Error::Runtime(opdock::Error::Cancelled)) => break Stop::Interrupted,
                Err(error) => return Err(error),
                Ok(None) => ControlFlow::Continue(()),
                Ok(Some(token)) if tokenizer.is_end(token) => break Stop::EndToken,
                Ok(Some(token)) => report(reply.add(&stream.push(token)?, stream.is_reasoning())),
            };
            if flow.is_break() {
                break Stop::Interrupted;
            }
        };
        let (is_reasoning, rest) = (stream.is_reasoning(), stream.finish()?);
        if !rest.is_empty() {
            let _ = report(reply.add(&rest, is_reasoning));
        }
        Ok(reply)
    }

    /// Feeds the next part of the prompt, or the last token drawn. Once the prompt is all in, it
    /// draws a token.
    fn step(
        &mut self,
        prompt: &[u32],
        mark: usize,
        reply: &mut Reply,
        report: &mut impl FnMut(Event) -> ControlFlow<()>,
    ) -> Result<Option<u32>> {
        let fed = self.context.tokens(0).len();
        let (next, rate) = match reply.tokens.last() {
            Some(last) => (std::slice::from_ref(last), &mut reply.decode),
            None => {
                let end = if fed < mark { mark } else { prompt.len() };
                (&prompt[fed..end.min(fed + self.context.batch())], &mut reply.prefill)
            }
        };
        let mut stopped = false;
        self.context.prepare_as(next.len(), self.takes_top, |progress| {
            stopped |= report(Event::Preparing(progress)).is_break();
        })?;
        if fed < prompt.len() {
            stopped |= report(Event::Prompt { done: fed, total: prompt.len() }).is_break();
        }
        if stopped {
            return Err(opdock::Error::Cancelled.into());
        }

        let (start, fed) = (Instant::now(), fed + next.len());
        let draws = fed >= prompt.len();
        let token = if self.takes_top {
            let candidates = self.context.feed_top(0, next)?;
            draws.then(|| self.sampler.choose(candidates))
        } else {
            let logits = self.context.feed(0, next)?;
            draws.then(|| self.sampler.sample(logits))
        };
        *rate = Rate { tokens: rate.tokens + next.len(), time: rate.time + start.elapsed() };
        if fed == mark {
            self.context.mark(0)?;
        }
        if fed == prompt.len() && report(Event::Prompt { done: fed, total: fed }).is_break() {
            return Err(opdock::Error::Cancelled.into());
        }
        let token = token.transpose()?;
        reply.tokens.extend(token);
        Ok(token)
    }
}

impl Reply {
    fn add<'a>(&mut self, piece: &'a str, is_reasoning: bool) -> Event<'a> {
        *if is_reasoning { &mut self.reasoning } else { &mut self.text } += piece;
        if is_reasoning { Event::Reasoning(piece) } else { Event::Text(piece) }
    }
}
