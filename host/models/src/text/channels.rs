//! gpt-oss's replies, which are a series of messages, each with a header that names its channel:
//!
//! ```text
//! <|start|>assistant<|channel|>analysis<|message|>…<|end|><|start|>assistant<|channel|>final<|message|>…
//! ```

use super::Tokenizer;
use crate::error::Result;

/// Where in such a reply the latest token is.
pub(super) struct Channels {
    /// The tokens that begin a header, and the one that ends it.
    openers: [u32; 2],
    closer: u32,
    header: Option<Vec<u32>>,
    pub(super) is_reasoning: bool,
}

impl Channels {
    /// `None` for a vocabulary that has no channels.
    pub(super) fn of(tokenizer: &Tokenizer) -> Option<Self> {
        let id = |token| tokenizer.added_token(token);
        let (openers, closer) = ([id("<|start|>")?, id("<|channel|>")?], id("<|message|>")?);
        Some(Self { openers, closer, header: None, is_reasoning: false })
    }

    /// Takes the token if it is part of a header, and says whether it did.
    pub(super) fn take(&mut self, token: u32, tokenizer: &Tokenizer) -> Result<bool> {
        if self.openers.contains(&token) {
            self.header = Some(Vec::new());
        } else if token == self.closer {
            let channel = tokenizer.decode(&self.header.take().unwrap_or_default())?;
            self.is_reasoning = channel.starts_with("analysis");
        } else if let Some(header) = &mut self.header {
            header.push(token);
        } else {
            return Ok(false);
        }
        Ok(true)
    }
}
