//! Writing to the terminal. Names come from files and plugins, so control characters are escaped,
//! and a closed pipe is an error where `println!` would panic.

use std::fmt::Display;
use std::io::{self, Write};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Writes a line of results.
pub fn line(text: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "{}", escaped(&text.to_string(), "").trim_end())
}

/// For a command whose status or files matter, and which goes on when no one reads its output.
pub fn even_unread(written: io::Result<()>) -> io::Result<()> {
    match written {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        other => other,
    }
}

/// Writes text as it comes, keeping its line breaks and tabs.
pub struct Stream<W> {
    out: W,
    /// A carriage return is a line break only before a line feed. Alone, it would overwrite the line.
    holds_return: bool,
}

impl<W: Write> Stream<W> {
    pub fn new(out: W) -> Self {
        Self { out, holds_return: false }
    }

    pub fn write(&mut self, piece: &str) -> io::Result<()> {
        let text = format!("{}{piece}", if self.holds_return { "\r" } else { "" });
        self.holds_return = text.ends_with('\r');
        let lines = text.strip_suffix('\r').unwrap_or(&text).split("\r\n");
        let lines = Vec::from_iter(lines.map(|line| escaped(line, "\n\t")));
        self.out.write_all(lines.join("\r\n").as_bytes())?;
        self.out.flush()
    }
}

/// Writes the one JSON value of a command's results.
pub fn json(value: &serde_json::Value) -> io::Result<()> {
    // JSON escapes only the control characters below a space. The others can be only in its strings.
    let mut safe = String::new();
    for character in value.to_string().chars() {
        if steers_terminal(character) {
            safe += &format!("\\u{:04x}", u32::from(character));
        } else {
            safe.push(character);
        }
    }
    writeln!(io::stdout(), "{safe}")
}

/// Writes rows of results in aligned columns.
pub fn table<const N: usize>(rows: &[[String; N]]) -> io::Result<()> {
    const WIDEST: usize = 60;

    let width = |column: usize| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(WIDEST)
    };
    let widths: [usize; N] = std::array::from_fn(width);
    let pad = |(cell, width): (&String, usize)| format!("{cell:width$}  ");
    rows.iter().try_for_each(|row| line(row.iter().zip(widths).map(pad).collect::<String>()))
}

/// Writes a line that is no result.
pub fn note(text: impl Display) {
    // There is nowhere left to report that standard error is closed.
    let _ = writeln!(io::stderr(), "{}", escaped(&text.to_string(), ""));
}

/// A bar that counts bytes. It shows only on a terminal, and goes when it is dropped.
pub fn progress_bar() -> ProgressBar {
    let style =
        ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}");
    ProgressBar::no_length()
        .with_style(style.expect("the template is valid"))
        .with_finish(ProgressFinish::AndClear)
}

/// A bar that counts up to `len`, and is otherwise like [`progress_bar`].
pub fn counting_bar(len: usize, message: &'static str) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len}");
    let bar = progress_bar().with_style(style.expect("the template is valid"));
    bar.set_length(len as u64);
    bar.with_message(message)
}

/// A control character, or one that reorders the text after it.
fn steers_terminal(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// The text, with its control characters spelt out, but for those that are `kept`.
pub fn escaped(text: &str, kept: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        if steers_terminal(character) && !kept.contains(character) {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    safe
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_keeps_a_carriage_return_only_before_a_line_feed() {
        let mut stream = Stream::new(Vec::new());
        for piece in ["a\r\nb\r", "", "\nc\rd\r", "\r", "\te"] {
            stream.write(piece).unwrap();
        }
        assert_eq!(stream.out, b"a\r\nb\r\nc\\rd\\r\\r\te");
    }
}
