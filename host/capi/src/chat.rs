//! A conversation that C builds a turn at a time.

use std::sync::RwLock;

use opdock_models::Message;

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
