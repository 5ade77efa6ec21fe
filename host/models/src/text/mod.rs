//! Text to tokens and back: a model's vocabulary, its chat template and its end tokens.

mod channels;
mod chat;
mod examples;
pub(crate) mod folder;
mod gguf;
mod pre_tokenizers;
mod stream;
mod translate;

use self::chat::ChatTemplate;
pub use self::chat::Message;
pub use self::stream::TextStream;
use crate::error::{Error, Result};
use crate::files::{Checkpoint, Format};

/// Added tokens that end a reply, whether or not the model's settings list them.
const END_TOKENS: [&str; 9] = [
    "<|im_end|>",
    "<|endoftext|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<end_of_turn>",
    "<｜end▁of▁sentence｜>",
    "<|return|>",
    "<|call|>",
];

/// A model's tokenizer.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// The token that starts plain text, where `inner` does not add it itself.
    start: Option<u32>,
    /// The tokens that the files name as the start and the end of a text.
    bos: Option<u32>,
    eos: Option<u32>,
    ends: Vec<u32>,
    template: Option<ChatTemplate>,
}

impl Tokenizer {
    /// Reads the tokenizer inside a GGUF file, or a folder's tokenizer.json.
    pub fn load(checkpoint: &Checkpoint) -> Result<Self> {
        let mut tokenizer = match &checkpoint.format {
            Format::Gguf(arrays) => gguf::load(&checkpoint.settings, arrays)?,
            Format::Folder(path) => folder::load(&checkpoint.settings, path)?,
        };
        let ends = END_TOKENS.map(|token| tokenizer.added_token(token));
        tokenizer.ends.extend(ends.into_iter().flatten());
        Ok(tokenizer)
    }

    /// The tokens of plain text, after the start token if the model expects one.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.start.into_iter().chain(self.tokens(text, true)?).collect())
    }

    /// Whether the model came with a chat template. Base models have none.
    pub fn has_chat_template(&self) -> bool {
        self.template.is_some()
    }

    /// The tokens of a conversation, up to where the assistant's next reply begins.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        self.tokens(&self.template()?.render(messages, true)?, false)
    }

    /// The text of `tokens`, without the special ones.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        contained(|| self.inner.decode(tokens, true))
            .map_err(|error| Error::Invalid(format!("cannot decode tokens: {error}")))
    }

    /// Decodes a token at a time. `before` holds the tokens whose text the stream continues.
    pub fn stream(&self, before: &[u32]) -> Result<TextStream<'_>> {
        TextStream::new(self, before)
    }

    /// Whether `token` ends a reply.
    pub fn is_end(&self, token: u32) -> bool {
        self.ends.contains(&token)
    }

    fn template(&self) -> Result<&ChatTemplate> {
        self.template
            .as_ref()
            .ok_or_else(|| Error::Invalid("the model has no chat template".into()))
    }

    fn added_token(&self, text: &str) -> Option<u32> {
        self.inner.get_added_vocabulary().get_vocab().get(text).copied()
    }

    fn tokens(&self, text: &str, add_special: bool) -> Result<Vec<u32>> {
        let encoding = contained(|| self.inner.encode_fast(text, add_special));
        Ok(encoding
            .map_err(|error| Error::Invalid(format!("cannot tokenize the text: {error}")))?
            .get_ids()
            .to_vec())
    }
}

/// The library panics on some inconsistent files: on a merge longer than any token when it reads
/// them, or on a template's unknown token when it encodes.
fn contained<T>(call: impl FnOnce() -> tokenizers::Result<T>) -> tokenizers::Result<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(call))
        .unwrap_or_else(|_| Err("the tokenizer's parts contradict each other".into()))
}
