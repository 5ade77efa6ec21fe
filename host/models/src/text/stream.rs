//! Decodes tokens as they are generated, and holds back a character until all its bytes have come.

use super::Tokenizer;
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
}

impl<'a> TextStream<'a> {
    pub(super) fn new(tokenizer: &'a Tokenizer, before: &[u32]) -> Result<Self> {
        let window = before[before.len().saturating_sub(LOOK_BACK)..].to_vec();
        Ok(Self { tokenizer, shown: window.len(), shown_text: tokenizer.decode(&window)?, window })
    }

    /// The text that `token` completes, which may be none.
    pub fn push(&mut self, token: u32) -> Result<String> {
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
