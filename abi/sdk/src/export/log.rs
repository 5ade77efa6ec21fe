//! Forwards the plugin's `tracing` events to the host. Each library has its own global subscriber.

use std::fmt::{Debug, Write};

use opdock_abi::{Host, Level, Str};
use tracing::field::Field;
use tracing::subscriber::Interest;
use tracing::{Event, Metadata, Subscriber, span};

struct Forward {
    host: &'static Host,
    plugin: &'static str,
}

/// Installs the subscriber, and a panic hook that writes to it and not to the terminal: the host
/// gets a panic as an error.
pub(super) fn forward(host: &'static Host, plugin: &'static str) {
    if tracing::subscriber::set_global_default(Forward { host, plugin }).is_ok() {
        std::panic::set_hook(Box::new(|panic| tracing::debug!("{panic}")));
    }
}

fn level(metadata: &Metadata<'_>) -> Level {
    match *metadata.level() {
        tracing::Level::ERROR => Level::ERROR,
        tracing::Level::WARN => Level::WARN,
        tracing::Level::INFO => Level::INFO,
        tracing::Level::DEBUG => Level::DEBUG,
        _ => Level::TRACE,
    }
}

impl Subscriber for Forward {
    /// The host's filter may change, so no answer is cached.
    fn register_callsite(&self, _: &'static Metadata<'static>) -> Interest {
        Interest::sometimes()
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        // SAFETY: any thread may call the host's table at any time.
        metadata.is_event() && unsafe { (self.host.log_enabled)(level(metadata)) } != 0
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let _ = match field.name() {
                "message" => write!(line, " {value:?}"),
                name => write!(line, " {name}={value:?}"),
            };
        });
        let (plugin, line) = (Str::of(self.plugin), Str::of(line.trim_start()));
        // SAFETY: as above; both strings outlive the call.
        unsafe { (self.host.log)(level(event.metadata()), plugin, line) }
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}
