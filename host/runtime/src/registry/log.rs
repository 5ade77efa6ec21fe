//! The host's table: plugins' logs arrive here, and go to `tracing` under the target `opdock::plugin`.

use std::ffi::c_void;
use std::panic::catch_unwind;

use opdock_abi::{ABI_VERSION, Host, Level, Str};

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

extern "C" fn log_enabled(level: Level) -> u32 {
    catch_unwind(|| at_level!(level, enabled!())).unwrap_or(false).into()
}

unsafe extern "C" fn log(level: Level, plugin: Str, message: Str) {
    // SAFETY: the plugin lends both for this call.
    let (plugin, message) = unsafe { (plugin.text(), message.text()) };
    // A subscriber's panic must not unwind into the plugin.
    let _ = catch_unwind(|| at_level!(level, event!(, "{plugin}: {message}")));
}

extern "C" fn extension(_name: Str) -> *const c_void {
    std::ptr::null()
}
