//! The host's table: plugins' logs arrive here, and go to `tracing` under the target `opdock::plugin`.

use std::ffi::c_void;
use std::panic::catch_unwind;
use std::sync::{Mutex, OnceLock};

use opdock_abi::{ABI_VERSION, Host, Level, Str};
use serde::{Deserialize, Serialize};

use super::plausible::copy_text;
use crate::lock;

pub static HOST: Host = Host { abi_version: ABI_VERSION, log_enabled, log, extension };

/// `tracing` needs each level as a constant.
macro_rules! at_level {
    ($level:expr, $macro:ident!($($rest:tt)*)) => {
        match $level {
            Level::ERROR => tracing::$macro!(target: "opdock::plugin", tracing::Level::ERROR $($rest)*),
            Level::WARN => tracing::$macro!(target: "opdock::plugin", tracing::Level::WARN $($rest)*),
            Level::INFO => tracing::$macro!(target: "opdock::plugin", tracing::Level::INFO $($rest)*),
            Level::DEBUG => tracing::$macro!(target: "opdock::plugin", tracing::Level::DEBUG $($rest)*),
            _ => tracing::$macro!(target: "opdock::plugin", tracing::Level::TRACE $($rest)*),
        }
    };
}

/// A line of a plugin's log.
#[derive(Serialize, Deserialize)]
pub struct Message {
    level: u32,
    text: String,
}

impl Message {
    pub fn emit(self) {
        at_level!(Level(self.level), event!(, "{}", self.text));
    }
}

/// A helper process drops the messages of one call past this many.
const MAX_HELD: usize = 1 << 12;

/// In a helper process: the most detailed level that its parent keeps, and what it has yet to be told.
static HELD: OnceLock<(u32, Mutex<Vec<Message>>)> = OnceLock::new();

/// From now on, keeps the messages up to this level for [`take_held`].
pub fn hold(level: u32) {
    HELD.get_or_init(|| (level, Mutex::default()));
}

pub fn take_held() -> Vec<Message> {
    HELD.get().map(|(_, held)| std::mem::take(&mut *lock(held))).unwrap_or_default()
}

/// The most detailed level that is kept, or 0.
pub fn most_detailed() -> u32 {
    (Level::ERROR.0..=Level::TRACE.0).rfind(|&level| log_enabled(Level(level)) != 0).unwrap_or(0)
}

extern "C" fn log_enabled(level: Level) -> u32 {
    match HELD.get() {
        Some(&(most, _)) => (level.0 <= most).into(),
        None => catch_unwind(|| at_level!(level, enabled!())).unwrap_or(false).into(),
    }
}

unsafe extern "C" fn log(Level(level): Level, plugin: Str, message: Str) {
    // SAFETY: the plugin lends both for this call.
    let text = unsafe { format!("{}: {}", copy_text(plugin), copy_text(message)) };
    let message = Message { level, text };
    match HELD.get() {
        Some((most, held)) => {
            let mut held = lock(held);
            if level <= *most && held.len() < MAX_HELD {
                held.push(message);
            }
        }
        // A subscriber's panic must not unwind into the plugin.
        None => drop(catch_unwind(|| message.emit())),
    }
}

extern "C" fn extension(_name: Str) -> *const c_void {
    std::ptr::null()
}
