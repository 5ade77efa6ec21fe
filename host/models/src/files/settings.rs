//! A model's named settings: GGUF metadata or a JSON file, read through one typed interface.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use super::disk;
use super::limits::JsonLimit;
use crate::error::{Error, Result};

/// Keys and values, with the file to blame for a bad one.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) path: PathBuf,
    pub(crate) values: Map<String, Value>,
}

impl Settings {
    /// Reads a file that holds one JSON object.
    pub(crate) fn read(path: &Path) -> Result<Self> {
        Ok(Self { path: path.to_owned(), values: disk::read_json(path, JsonLimit::SETTINGS)? })
    }

    /// As [`Self::read`], but a file that is not there has no settings.
    pub(crate) fn read_if_present(path: &Path) -> Result<Self> {
        if path.exists() {
            Self::read(path)
        } else {
            Ok(Self { path: path.to_owned(), values: Map::new() })
        }
    }

    /// The value at `key`, where a `/` steps into an object. Null counts as absent.
    pub(crate) fn value(&self, key: &str) -> Option<&Value> {
        let mut steps = key.split('/');
        let first = self.values.get(steps.next()?)?;
        steps.try_fold(first, |value, step| value.get(step)).filter(|value| !value.is_null())
    }

    /// The setting `key`, if there is one.
    pub(crate) fn get<T: Setting>(&self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.value(key) else { return Ok(None) };
        let wrong = || {
            self.error(format!("{key} is {:.60}, but must be {}", value.to_string(), T::EXPECTED))
        };
        T::from_value(value).map(Some).ok_or_else(wrong)
    }

    /// The setting `key`, which must be there.
    pub(crate) fn require<T: Setting>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.error(format!("the setting {key} is missing")))
    }

    pub(crate) fn error(&self, cause: impl Display) -> Error {
        Error::file(&self.path, cause)
    }
}

/// A type that a setting can have.
pub(crate) trait Setting: Sized {
    const EXPECTED: &'static str;

    fn from_value(value: &Value) -> Option<Self>;
}

/// A count, stored as any number that is whole. The bound keeps products of two counts in range.
/// GGUF may list one for each layer, with 0 for a layer that has no such part.
impl Setting for usize {
    const EXPECTED: &'static str = "a whole number from 0 to 2147483647";

    fn from_value(value: &Value) -> Option<Self> {
        if let Value::Array(each) = value {
            let mut counts = each.iter().filter(|count| **count != 0);
            let first = counts.next()?;
            return Self::from_value(first).filter(|_| counts.all(|count| count == first));
        }
        let number = value.as_f64()?;
        (number.fract() == 0.0 && (0.0..=f64::from(i32::MAX)).contains(&number))
            .then_some(number as usize)
    }
}

impl Setting for f32 {
    const EXPECTED: &'static str = "a finite number that is not negative";

    fn from_value(value: &Value) -> Option<Self> {
        value
            .as_f64()
            .map(|number| number as f32)
            .filter(|number| number.is_finite() && *number >= 0.0)
    }
}

impl Setting for bool {
    const EXPECTED: &'static str = "true or false";

    fn from_value(value: &Value) -> Option<Self> {
        value
            .as_bool()
            .or_else(|| usize::from_value(value).filter(|&flag| flag <= 1).map(|flag| flag == 1))
    }
}

impl Setting for String {
    const EXPECTED: &'static str = "text";

    fn from_value(value: &Value) -> Option<Self> {
        value.as_str().map(str::to_owned)
    }
}

impl Setting for Vec<bool> {
    const EXPECTED: &'static str = "a list of true and false";

    fn from_value(value: &Value) -> Option<Self> {
        value.as_array()?.iter().map(bool::from_value).collect()
    }
}

/// Token ids. A negative one means none.
impl Setting for Vec<u32> {
    const EXPECTED: &'static str = "a token id or a list of them";

    fn from_value(value: &Value) -> Option<Self> {
        let ids = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let ids = ids.iter().filter(|id| id.as_f64().is_none_or(|id| id >= 0.0));
        ids.map(|id| Some(usize::from_value(id)? as u32)).collect()
    }
}

impl Setting for Vec<String> {
    const EXPECTED: &'static str = "a list of names";

    fn from_value(value: &Value) -> Option<Self> {
        value.as_array()?.iter().map(String::from_value).collect()
    }
}
