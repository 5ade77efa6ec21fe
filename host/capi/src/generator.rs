//! Loads a model on a workspace, and streams its replies to C.

use std::ffi::c_char;
use std::hash::{BuildHasher, RandomState};
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};

use opdock_models::{ContextOptions, Event, Message, Sampling, Stop, Tokenizer};
use serde_json::{Value as Json, json};

use crate::arguments::Text;
use crate::chat::Chat;
use crate::error::{Error, Result, Status, guard, invalid};
use crate::handle::{Const, Mut, New, handle, unless_busy};
use crate::info::NewInfo;
use crate::model::Model;
use crate::monitor::{Stage, User};
use crate::options::{Options, Reader};
use crate::workspace::Workspace;

#[repr(transparent)]
struct Channel(u32);

impl Channel {
    pub const ANSWER: Self = Self(0);
    pub const REASONING: Self = Self(1);
}

type TextFn = Option<
    unsafe extern "C" fn(user: User, channel: Channel, text: *const c_char, len: usize) -> bool,
>;

/// The options of one reply.
#[derive(Clone, Copy)]
struct Wishes {
    max_tokens: usize,
    sampling: Sampling,
    /// Whether the sampling's seed was given.
    is_seeded: bool,
}

impl Wishes {
    /// These, but for what the options say. It must be their last reader.
    fn with(self, mut options: Reader) -> Result<Self> {
        let max_tokens = options.count("max_tokens", 0)?.unwrap_or(self.max_tokens);
        let mut sampling = self.sampling;
        sampling.temperature = options.number("temperature")?.unwrap_or(sampling.temperature);
        sampling.top_k = options.count("top_k", 0)?.unwrap_or(sampling.top_k);
        sampling.top_p = options.number("top_p")?.unwrap_or(sampling.top_p);
        sampling.check()?;
        let seed = options.integer("seed")?.map(|seed| seed as u64);
        let seed = seed.or(self.is_seeded.then_some(sampling.seed));
        sampling.seed = seed.unwrap_or_else(|| RandomState::new().hash_one(0));
        options.finish()?;
        Ok(Self { max_tokens, sampling, is_seeded: seed.is_some() })
    }
}

struct Prompt {
    tokens: Vec<u32>,
    /// Empty for plain text.
    turns: Vec<Message>,
}

pub struct Generator {
    inner: Mutex<opdock_models::Generator>,
    tokenizer: Arc<Tokenizer>,
    workspace: Workspace,
    defaults: Wishes,
}

handle!(Generator, "opdock_generator", opdock_generator_free(generator));

impl Generator {
    fn new(workspace: &Workspace, model: &Model, mut options: Reader) -> Result<Self> {
        let mut sizes = ContextOptions::default();
        sizes.length = options.count("context", 1)?;
        sizes.batch = options.count("batch", 1)?.unwrap_or(sizes.batch);
        for (dtype, name) in sizes.kv_types.iter_mut().zip(["key_type", "value_type"]) {
            *dtype = options.text(name)?.map_or(Ok(*dtype), |text| text.parse())?;
        }
        let defaults = Wishes { max_tokens: 512, sampling: Sampling::default(), is_seeded: false };
        let defaults = defaults.with(options)?;
        sizes.top_k = defaults.sampling.candidates();
        workspace.monitor.check()?;
        let context = workspace.enter(|inner| {
            let mut context = model.inner.context(inner.clone(), sizes)?;
            context.prepare(1, |progress| workspace.monitor.prepared(progress))?;
            Ok(context)
        })?;
        let (tokenizer, workspace) = (model.tokenizer.clone(), workspace.clone());
        let inner = opdock_models::Generator::new(context, tokenizer.clone(), defaults.sampling);
        Ok(Self { inner: Mutex::new(inner), tokenizer, workspace, defaults })
    }

    fn reply(&self, prompt: Prompt, wishes: Wishes, stream: TextFn, user: User) -> Result<Json> {
        let Prompt { tokens: prompt, turns } = &prompt;
        if prompt.is_empty() {
            return Err(invalid!("the prompt is empty"));
        }
        let mut inner = unless_busy(self.inner.try_lock(), "generator")?;
        let (monitor, max_tokens) = (&self.workspace.monitor, wishes.max_tokens);
        let (mut tokens, mut goes_on) = (0, true);
        let mut send = |channel, text: &str| {
            // The last piece may be what the decoder held back, and no new token.
            tokens = max_tokens.min(tokens + 1);
            if let Some(stream) = stream.filter(|_| goes_on && !text.is_empty()) {
                let ended = format!("{text}\0");
                // SAFETY: C gave the callback for this call, and the text outlives it.
                goes_on = unsafe { stream(user, channel, ended.as_ptr().cast(), text.len()) };
            }
            monitor.count(Stage::REPLY, tokens, max_tokens);
            if goes_on { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        let report = |event: Event| {
            match event {
                Event::Text(text) => return send(Channel::ANSWER, text),
                Event::Reasoning(text) => return send(Channel::REASONING, text),
                Event::Preparing(progress) => monitor.prepared(progress),
                Event::Prompt { done, total } => monitor.count(Stage::PROMPT, done, total),
                _ => {}
            }
            ControlFlow::Continue(())
        };
        inner.set_sampling(wishes.sampling);
        inner.expect_another_turn(turns);
        let reply = self.workspace.enter(|_| Ok(inner.generate(prompt, max_tokens, report)?))?;
        if reply.stop == Stop::Interrupted && goes_on {
            return Err(opdock::Error::Cancelled.into());
        }
        Ok(json!({
            "text": reply.text,
            "reasoning": reply.reasoning,
            "stop": reply.stop.name(),
            "prompt_ids": prompt,
            "generated_ids": reply.tokens,
            "prefill_tps": reply.prefill.per_second(),
            "decode_tps": reply.decode.per_second(),
        }))
    }
}

/// Replies to the prompt that `encode` gives.
fn generate(
    generator: Mut<Generator>,
    options: Const<Options>,
    (stream, user): (TextFn, User),
    reply: NewInfo,
    encode: impl FnOnce(&Tokenizer) -> Result<Prompt>,
) -> Result<()> {
    let generate = || {
        let generator = generator.get("generator")?;
        let wishes = generator.defaults.with(Reader::new(&options)?)?;
        generator.reply(encode(&generator.tokenizer)?, wishes, stream, user)
    };
    if reply.is_null() { generate().map(drop) } else { reply.describe(generate) }
}

#[unsafe(no_mangle)]
extern "C" fn opdock_generator_new(
    workspace: Const<Workspace>,
    model: Const<Model>,
    options: Const<Options>,
    out: New<Generator>,
    error: New<Error>,
) -> Status {
    let new = || {
        let (workspace, model) = (workspace.get("workspace")?, model.get("model")?);
        Generator::new(&workspace, &model, Reader::new(&options)?)
    };
    guard(error, || out.make(new))
}

#[unsafe(no_mangle)]
extern "C" fn opdock_generator_describe(
    generator: Mut<Generator>,
    out: NewInfo,
    error: New<Error>,
) -> Status {
    let describe = || {
        let generator = generator.get("generator")?;
        let mut inner = unless_busy(generator.inner.try_lock(), "generator")?;
        let context = inner.context();
        Ok(json!({
            "context": context.length(),
            "batch": context.batch(),
            "vocabulary": context.vocabulary(),
            "cached_tokens": context.tokens(0).len(),
            "plan": crate::plan::describe(context.decoding()),
        }))
    };
    guard(error, || out.describe(describe))
}

#[unsafe(no_mangle)]
extern "C" fn opdock_generator_complete(
    generator: Mut<Generator>,
    prompt: Text,
    options: Const<Options>,
    stream: TextFn,
    user: User,
    reply: NewInfo,
    error: New<Error>,
) -> Status {
    let encode = |tokenizer: &Tokenizer| {
        Ok(Prompt { tokens: tokenizer.encode(prompt.get("prompt")?)?, turns: Vec::new() })
    };
    guard(error, || generate(generator, options, (stream, user), reply, encode))
}

#[unsafe(no_mangle)]
extern "C" fn opdock_generator_chat(
    generator: Mut<Generator>,
    chat: Const<Chat>,
    options: Const<Options>,
    stream: TextFn,
    user: User,
    reply: NewInfo,
    error: New<Error>,
) -> Status {
    let encode = |tokenizer: &Tokenizer| match chat.get("chat")?.messages()? {
        turns if turns.is_empty() => Err(invalid!("the chat has no turns")),
        turns => Ok(Prompt { tokens: tokenizer.encode_chat(&turns)?, turns }),
    };
    guard(error, || generate(generator, options, (stream, user), reply, encode))
}
