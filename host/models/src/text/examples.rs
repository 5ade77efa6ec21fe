//! Text to tokens for training: long texts, and conversations with their replies marked.

use std::ops::Range;

use super::{Message, Tokenizer, contained};
use crate::error::{Error, Result};

/// The tokenizer needs many times a text's size in memory, so it gets pieces of about this many bytes.
const PIECE: usize = 1 << 18;

impl Tokenizer {
    /// As [`Self::encode`], in pieces that end where a line starts with no space.
    pub(crate) fn encode_long(&self, mut text: &str) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        while !text.is_empty() {
            let starts_line = |pair: &[u8]| pair[0] == b'\n' && pair[1].is_ascii_graphic();
            let cut = text.as_bytes().windows(2).skip(PIECE).position(starts_line);
            let (piece, rest) = text.split_at(cut.map_or(text.len(), |at| PIECE + at + 1));
            tokens.extend(if tokens.is_empty() {
                self.encode(piece)
            } else {
                self.tokens(piece, false)
            }?);
            text = rest;
        }
        Ok(tokens)
    }

    /// The token that the model's settings name first as the end of a text.
    pub(crate) fn end(&self) -> Option<u32> {
        self.ends.first().copied()
    }

    /// A whole conversation's tokens, each with whether the assistant says it. The token that ends
    /// its turn is among those.
    pub(crate) fn encode_replies(&self, messages: &[Message]) -> Result<Vec<(u32, bool)>> {
        let template = self.template()?;
        let text = template.render(messages, false)?;
        let encoding = contained(|| self.inner.encode(text.as_str(), false));
        let encoding =
            encoding.map_err(|error| Error::Invalid(format!("cannot tokenize: {error}")))?;
        let (ids, offsets) = (encoding.get_ids(), encoding.get_offsets());
        let mut tokens = Vec::from_iter(ids.iter().map(|&id| (id, false)));
        let is_scored = |turn: &Message| {
            turn.role == "assistant"
                && turn.extra.get("weight").is_none_or(|x| x.as_f64() != Some(0.0))
        };
        // Templates trim and rewrite, so a reply is found as what changes when it is replaced.
        for turn in (0..messages.len()).filter(|&turn| is_scored(&messages[turn])) {
            let mut marked = messages.to_vec();
            marked[turn] = Message::new("assistant", "\u{1}");
            let Some(mut reply) = difference(&text, &template.render(&marked, false)?) else {
                continue;
            };
            // All that follows the prompt is the assistant's to say, such as the start of a thought.
            let prompt = template.render(&messages[..turn], true).ok();
            if let Some(prompt) = prompt.filter(|prompt| turn > 0 && text.starts_with(prompt)) {
                reply.start = reply.start.min(prompt.len());
            }
            let first = offsets.partition_point(|&(_, end)| end <= reply.start);
            let after = offsets.partition_point(|&(start, _)| start < reply.end).max(first);
            let closing = ids[after..].iter().take(2).position(|&id| self.is_end(id));
            tokens[first..after + closing.map_or(0, |at| at + 1)]
                .iter_mut()
                .for_each(|x| x.1 = true);
        }
        if !tokens.iter().any(|&(_, is_reply)| is_reply) {
            return Err(Error::Invalid("the assistant says nothing in this conversation".into()));
        }
        Ok(tokens)
    }
}

/// The bytes of `text` between the start and the end that it shares with `other`.
fn difference(text: &str, other: &str) -> Option<Range<usize>> {
    let start = text.bytes().zip(other.bytes()).take_while(|(a, b)| a == b).count();
    let ends = text.as_bytes()[start..].iter().rev().zip(other.as_bytes()[start..].iter().rev());
    (text != other).then(|| start..text.len() - ends.take_while(|(a, b)| a == b).count())
}
