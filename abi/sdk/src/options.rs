//! The key-value options that loading a plugin and opening a device take.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::str::FromStr;

use crate::{Error, Result};

/// An option that a plugin takes.
///
/// The host sets two by itself where they are listed: `threads`, and `cache_dir`, a folder for
/// this plugin alone, which may not exist yet.
#[derive(Clone, Copy, Debug)]
pub struct OptionInfo {
    /// Without the plugin's name, such as `threads`.
    pub name: &'static str,
    /// One line: the values, the default and the effect.
    pub help: &'static str,
}

/// Option values by name. Only those that the plugin lists arrive.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Options(pub BTreeMap<String, String>);

impl Options {
    /// The value as the user wrote it.
    pub fn text(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// The parsed value; an error names the option.
    pub fn parse<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Option<T>> {
        let parse = |text: &str| text.parse().map_err(|cause| bad_value(name, text, cause));
        self.text(name).map(parse).transpose()
    }

    /// The value of a switch: `on` or `off`, `true` or `false`, `1` or `0`.
    pub fn switch(&self, name: &str, default: bool) -> Result<bool> {
        match self.text(name).map(str::to_ascii_lowercase).as_deref() {
            None => Ok(default),
            Some("on" | "true" | "1") => Ok(true),
            Some("off" | "false" | "0") => Ok(false),
            Some(text) => Err(bad_value(name, text, "expected on or off")),
        }
    }
}

fn bad_value(name: &str, text: &str, cause: impl Display) -> Error {
    Error::invalid(format_args!("the option {name} is {text:?}: {cause}"))
}
