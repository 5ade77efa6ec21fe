//! A conversation that C builds a turn at a time.

use std::sync::RwLock;

use opdock_models::{Message, Tokenizer};

use crate::arguments::Text;
use crate::error::{Error, Result, Status, guard};
use crate::handle::{Mut, New, handle, unless_busy};

#[derive(Default)]
pub struct Chat(RwLock<Vec<Message>>);

handle!(Chat, "opdock_chat", opdock_chat_free(chat));

impl Chat {
    pub fn messages(&self) -> Result<Vec<Message>> {
        Ok(unless_busy(self.0.try_read(), "chat")?.clone())
    }
}

/// How much of `prompt`, the tokens of `turns`, the next turn's prompt will start with. A template
/// may write a past turn otherwise than the last.
pub fn lasting(tokenizer: &Tokenizer, turns: &[Message], prompt: &[u32]) -> usize {
    let Some(asked) = turns.last() else { return 0 };
    let later = [turns, &[Message::new("assistant", "…"), asked.clone()]].concat();
    let next = tokenizer.encode_chat(&later).unwrap_or_default();
    prompt.iter().zip(next).take_while(|&(&now, next)| now == next).count()
}

#[unsafe(no_mangle)]
extern "C" fn opdock_chat_new(out: New<Chat>, error: New<Error>) -> Status {
    guard(error, || out.make(|| Ok(Chat::default())))
}

#[unsafe(no_mangle)]
extern "C" fn opdock_chat_add(
    chat: Mut<Chat>,
    role: Text,
    content: Text,
    error: New<Error>,
) -> Status {
    guard(error, || {
        let chat = chat.get("chat")?;
        let message = Message::new(role.get("role")?, content.get("content")?);
        unless_busy(chat.0.try_write(), "chat")?.push(message);
        Ok(())
    })
}
