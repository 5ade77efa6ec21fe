//! Writes the logs of the runtime and its plugins to standard error, a line for each.

use std::fmt;

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

/// Shows warnings and errors, and one more level for each `-v`.
pub fn start(verbose: u8) {
    let level = [Level::WARN, Level::INFO, Level::DEBUG]
        .get(usize::from(verbose))
        .copied()
        .unwrap_or(Level::TRACE);
    let logger = tracing_subscriber::fmt().with_max_level(level).with_writer(std::io::stderr);
    logger.log_internal_errors(false).event_format(Plain).init();
}

/// `warning: message`, like the command's own lines.
struct Plain;

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static>
    FormatEvent<S, N> for Plain
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        match *event.metadata().level() {
            Level::WARN => line.write_str("warning: ")?,
            level => write!(line, "{}: ", level.as_str().to_lowercase())?,
        }
        let mut message = String::new();
        context.format_fields(Writer::new(&mut message), event)?;
        writeln!(line, "{}", crate::output::escaped(&message, ""))
    }
}
