//! Named values that configure a call, or are a node's attributes.

use std::fmt;
use std::path::PathBuf;
use std::sync::RwLock;

use opdock::{Attr, Attrs};

use crate::arguments::{Text, array, utf8};
use crate::error::{Error, Result, Status, guard, invalid};
use crate::handle::{Const, Mut, New, handle, unless_busy};
use crate::platform::path_of;

#[derive(Default)]
pub struct Options(RwLock<Vec<(String, Setting)>>);

handle!(Options, "opdock_options", opdock_options_free(options));

#[derive(Clone)]
pub enum Setting {
    /// A flag, a number or integers.
    Plain(Attr),
    /// As bytes, since a path need not be UTF-8.
    Texts(Vec<Vec<u8>>),
}

impl Setting {
    /// The setting as an attribute, which cannot be a list of texts.
    pub fn attr(&self, name: &str) -> Result<Attr> {
        match self {
            Self::Plain(attr) => Ok(attr.clone()),
            Self::Texts(texts) => match &texts[..] {
                [text] => Ok(utf8(text, name)?.into()),
                _ => Err(self.is_not(name, "one value")),
            },
        }
    }

    pub fn count(&self, name: &str) -> Result<usize> {
        match self {
            Self::Plain(Attr::Int(count @ 0..)) => Ok(*count as usize),
            _ => Err(self.is_not(name, "an integer, 0 or more")),
        }
    }

    fn is_not(&self, name: &str, expected: &str) -> Error {
        invalid!("the option {name:?} is {self}, but must be {expected}")
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain(Attr::Float(number)) => write!(f, "{number:?}"),
            Self::Plain(attr) => attr.fmt(f),
            Self::Texts(texts) => {
                let quoted = texts.iter().map(|text| format!("{:?}", path_of(text)));
                f.write_str(&Vec::from_iter(quoted).join(" and "))
            }
        }
    }
}

/// A call's options. It takes each that it knows, and `finish` refuses the rest.
pub struct Reader {
    left: Vec<(String, Setting)>,
    known: Vec<&'static str>,
}

impl Reader {
    pub fn new(options: &Const<Options>) -> Result<Self> {
        Self::of(options, "options")
    }

    fn of(options: &Const<Options>, what: &str) -> Result<Self> {
        let left = match options.optional(what)? {
            Some(options) => unless_busy(options.0.try_read(), what)?.clone(),
            None => Vec::new(),
        };
        Ok(Self { left, known: Vec::new() })
    }

    /// All those that `matches`; errors list them as `pattern`.
    pub fn matching(
        &mut self,
        pattern: &'static str,
        matches: impl Fn(&str) -> bool,
    ) -> Vec<(String, Setting)> {
        self.known.push(pattern);
        self.left.extract_if(.., |(name, _)| matches(name)).collect()
    }

    fn take(&mut self, name: &'static str) -> Option<Setting> {
        self.matching(name, |other| other == name).pop().map(|(_, setting)| setting)
    }

    fn read<T>(
        &mut self,
        name: &'static str,
        expected: &str,
        read: impl FnOnce(&Setting) -> Option<T>,
    ) -> Result<Option<T>> {
        let value = |setting| read(&setting).ok_or_else(|| setting.is_not(name, expected));
        self.take(name).map(value).transpose()
    }

    pub fn flag(&mut self, name: &'static str) -> Result<Option<bool>> {
        self.read(name, "true or false", |setting| match *setting {
            Setting::Plain(Attr::Bool(flag)) => Some(flag),
            _ => None,
        })
    }

    pub fn integer(&mut self, name: &'static str) -> Result<Option<i64>> {
        self.read(name, "an integer", |setting| match *setting {
            Setting::Plain(Attr::Int(integer)) => Some(integer),
            _ => None,
        })
    }

    /// An integer of at least `least`.
    pub fn count(&mut self, name: &'static str, least: usize) -> Result<Option<usize>> {
        self.read(name, &format!("an integer, {least} or more"), |setting| {
            setting.count(name).ok().filter(|&count| count >= least)
        })
    }

    pub fn number(&mut self, name: &'static str) -> Result<Option<f32>> {
        self.read(name, "a number", |setting| match *setting {
            Setting::Plain(Attr::Float(number)) => Some(number as f32),
            Setting::Plain(Attr::Int(integer)) => Some(integer as f32),
            _ => None,
        })
    }

    pub fn paths(&mut self, name: &'static str) -> Result<Vec<PathBuf>> {
        Ok(self.read(name, "text", paths)?.unwrap_or_default())
    }

    pub fn path(&mut self, name: &'static str) -> Result<Option<PathBuf>> {
        self.read(name, "one text", |setting| only(paths(setting)?))
    }

    pub fn texts(&mut self, name: &'static str) -> Result<Vec<String>> {
        Ok(self.read(name, "UTF-8 text", texts)?.unwrap_or_default())
    }

    pub fn text(&mut self, name: &'static str) -> Result<Option<String>> {
        self.read(name, "one UTF-8 text", |setting| only(texts(setting)?))
    }

    pub fn finish(self) -> Result<()> {
        self.left.first().map_or(Ok(()), |(name, _)| {
            Err(invalid!("unknown option {name:?}; this call takes {}", self.known.join(", ")))
        })
    }
}

fn paths(setting: &Setting) -> Option<Vec<PathBuf>> {
    let Setting::Texts(texts) = setting else { return None };
    Some(texts.iter().map(|text| path_of(text).to_owned()).collect())
}

fn texts(setting: &Setting) -> Option<Vec<String>> {
    paths(setting)?.into_iter().map(|path| path.into_os_string().into_string().ok()).collect()
}

fn only<T>(mut list: Vec<T>) -> Option<T> {
    list.pop().filter(|_| list.is_empty())
}

/// The options as a node's attributes, which its op checks.
pub fn attrs(options: &Const<Options>) -> Result<Attrs> {
    let settings = Reader::of(options, "attrs")?.left;
    settings.iter().map(|(name, setting)| Ok((name, setting.attr(name)?))).collect()
}

/// Gives `name` the setting that `change` makes of its present one.
fn set(
    options: Mut<Options>,
    name: Text,
    error: New<Error>,
    change: impl FnOnce(&str, Option<&Setting>) -> Result<Setting>,
) -> Status {
    guard(error, || {
        let (options, name) = (options.get("options")?, name.get("name")?);
        let mut settings = unless_busy(options.0.try_write(), "options")?;
        match settings.iter_mut().find(|(other, _)| other == name) {
            Some((_, setting)) => *setting = change(name, Some(setting))?,
            None => settings.push((name.to_owned(), change(name, None)?)),
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn opdock_options_new(out: New<Options>, error: New<Error>) -> Status {
    guard(error, || out.make(|| Ok(Options::default())))
}

#[unsafe(no_mangle)]
extern "C" fn opdock_options_set_bool(
    options: Mut<Options>,
    name: Text,
    value: bool,
    error: New<Error>,
) -> Status {
    set(options, name, error, |_, _| Ok(Setting::Plain(value.into())))
}

#[unsafe(no_mangle)]
extern "C" fn opdock_options_set_int(
    options: Mut<Options>,
    name: Text,
    value: i64,
    error: New<Error>,
) -> Status {
    set(options, name, error, |_, _| Ok(Setting::Plain(value.into())))
}

#[unsafe(no_mangle)]
extern "C" fn opdock_options_set_float(
    options: Mut<Options>,
    name: Text,
    value: f64,
    error: New<Error>,
) -> Status {
    set(options, name, error, |_, _| Ok(Setting::Plain(value.into())))
}

#[unsafe(no_mangle)]
extern "C" fn opdock_options_set_text(
    options: Mut<Options>,
    name: Text,
    value: Text,
    error: New<Error>,
) -> Status {
    set(options, name, error, |_, _| Ok(Setting::Texts(vec![value.bytes("value")?.to_vec()])))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn opdock_options_set_ints(
    options: Mut<Options>,
    name: Text,
    values: *const i64,
    count: usize,
    error: New<Error>,
) -> Status {
    set(options, name, error, |_, _| {
        // SAFETY: C gives `count` values.
        Ok(Setting::Plain(unsafe { array(values, count, "values") }?.to_vec().into()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn opdock_options_add_text(
    options: Mut<Options>,
    name: Text,
    value: Text,
    error: New<Error>,
) -> Status {
    set(options, name, error, |name, present| {
        let mut texts = match present {
            None => Vec::new(),
            Some(Setting::Texts(texts)) => texts.clone(),
            Some(other) => return Err(other.is_not(name, "text to be added to")),
        };
        texts.push(value.bytes("value")?.to_vec());
        Ok(Setting::Texts(texts))
    })
}
