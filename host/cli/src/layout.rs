//! Fits tables of figures and long lines to a terminal.

use std::io;

use crate::output;

/// The columns that text should stay within.
pub const WIDTH: usize = 100;

/// A line for each row. The first `words` columns are aligned to the left, and the rest, which are
/// figures, to the right. A very long cell pushes only its own row out.
pub fn columns<'a>(rows: impl Iterator<Item = &'a [String]> + Clone, words: usize) -> Vec<String> {
    const WIDEST: usize = 40;

    let mut widths = Vec::new();
    for row in rows.clone() {
        widths.resize(widths.len().max(row.len()), 0);
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = cell.chars().count().min(WIDEST).max(*width);
        }
    }
    let pad = |(column, cell): (usize, &String)| match widths[column] {
        width if column < words => format!("{cell:width$}"),
        width => format!("{cell:>width$}"),
    };
    rows.map(|row| Vec::from_iter(row.iter().enumerate().map(pad)).join("  ")).collect()
}

/// Writes [`columns`].
pub fn table(rows: &[impl AsRef<[String]>], words: usize) -> io::Result<()> {
    columns(rows.iter().map(AsRef::as_ref), words).iter().try_for_each(output::line)
}

/// Writes text that breaks between words. Lines after the first are indented a little more.
pub fn paragraph(text: &str, indent: usize) -> io::Result<()> {
    let mut line = " ".repeat(indent);
    for word in text.split(' ') {
        if line.chars().count() + word.chars().count() > WIDTH && !line.trim().is_empty() {
            output::line(std::mem::replace(&mut line, " ".repeat(indent + 2)))?;
        }
        line.extend([word, " "]);
    }
    output::line(line)
}

/// The text, with `…` for its end if it has more than `width` characters.
pub fn shortened(text: &str, width: usize) -> String {
    if text.chars().count() <= width {
        text.to_owned()
    } else {
        format!("{text:.0$}…", width - 1)
    }
}
