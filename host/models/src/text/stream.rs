//! Decodes tokens as they are generated, and holds back a character until all its bytes have come.

use super::Tokenizer;
use super::channels::Channels;
use crate::error::Result;

/// Enough tokens to hold a whole character.
const LOOK_BACK: usize = 4;

/// An incremental decoder.
///
/// A token's text depends on what precedes it (SentencePiece drops the first space of a text), so
/// new tokens are decoded behind the last ones shown, whose text is then cut off.
pub struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    /// The last tokens shown, then those held back.
    window: Vec<u32>,
    shown: usize,
    shown_text: String,
    channels: Option<Channels>,
}

impl<'a> TextStream<'a> {
    pub(super) fn new(tokenizer: &'a Tokenizer, before: &[u32]) -> Result<Self> {
        let window = before[before.len().saturating_sub(LOOK_BACK)..].to_vec();
        let mut channels = Channels::of(tokenizer);
        if let Some(channels) = &mut channels {
            before.iter().try_for_each(|&token| channels.take(token, tokenizer).map(drop))?;
        }
        let (shown, shown_text) = (window.len(), tokenizer.decode(&window)?);
        Ok(Self { tokenizer, window, shown, shown_text, channels })
    }

    /// Whether the latest text is on a channel for reasoning, and so no part of the answer.
    pub fn is_reasoning(&self) -> bool {
        self.channels.as_ref().is_some_and(|channels| channels.is_reasoning)
    }

    /// The text that `token` completes, which may be none.
    pub fn push(&mut self, token: u32) -> Result<String> {
        if let Some(channels) = &mut self.channels
            && channels.take(token, self.tokenizer)?
        {
            return Ok(String::new());
        }
        self.window.push(token);
        let text = self.held_text()?;
        if text.is_empty() || text.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.window.drain(..self.shown);
        self.shown = self.window.len();
        self.shown_text = self.tokenizer.decode(&self.window)?;
        Ok(text)
    }

    /// Whatever is still held back, with U+FFFD for an unfinished character.
    pub fn finish(self) -> Result<String> {
        self.held_text()
    }

    fn held_text(&self) -> Result<String> {
        match self.tokenizer.decode(&self.window)?.strip_prefix(&self.shown_text) {
            Some(new) => Ok(new.to_owned()),
            // Byte fallback turns a whole run of byte tokens into U+FFFD while its end is unfinished.
            None => self.tokenizer.decode(&self.window[self.shown..]),
        }
    }
}
