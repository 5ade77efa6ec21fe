//! Sizes, as people read and write them.

use std::fmt;
use std::str::FromStr;

use crate::Error;

/// A size that displays as `1.5 GiB`, and parses from `64MiB`, `1.5 GB`, `8g` or `4096`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[doc(hidden)]
pub struct Bytes(pub usize);

const PREFIXES: [&str; 4] = ["K", "M", "G", "T"];

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.max(1).ilog(1024) as usize).min(PREFIXES.len());
        let scaled = self.0 as f64 / 1024f64.powi(power as i32);
        f.pad(&match power {
            0 => format!("{} B", self.0),
            _ => format!("{scaled:.1} {}iB", PREFIXES[power - 1]),
        })
    }
}

impl FromStr for Bytes {
    type Err = Error;

    /// `MB` is decimal; `MiB` and a bare `M` are binary.
    fn from_str(text: &str) -> Result<Self, Error> {
        let malformed = || Error::Invalid(format!("{text:?} is not a size such as 64MiB or 1.5GB"));
        let upper = text.trim().to_ascii_uppercase();
        let digits = upper.trim_end_matches(char::is_alphabetic);
        let unit = &upper[digits.len()..];
        let prefixed = PREFIXES.iter().zip(1..).find_map(|(prefix, power)| {
            match unit.strip_prefix(prefix)? {
                "" | "I" | "IB" => Some(1024f64.powi(power)),
                "B" => Some(1000f64.powi(power)),
                _ => None,
            }
        });
        let scale = prefixed.or(matches!(unit, "" | "B").then_some(1.0)).ok_or_else(malformed)?;
        let number = digits.trim().parse::<f64>().ok().filter(|number| *number >= 0.0);
        Ok(Self((number.ok_or_else(malformed)? * scale) as usize))
    }
}
