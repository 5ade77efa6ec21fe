//! An op's signature as data, for the code that meets ops by name.

use crate::error::{OpError, ensure, suggestion};
use crate::{Attr, AttrKind, Attrs, SCHEMAS};

/// The declaration of an op.
#[derive(Debug)]
#[non_exhaustive]
pub struct Schema {
    /// The name under which it crosses the ABI.
    pub name: &'static str,
    /// Its section of the manual.
    pub family: &'static str,
    /// What it computes, in Markdown.
    pub meaning: &'static str,
    /// Its inputs, in order.
    pub inputs: &'static [InputSchema],
    /// Its attributes.
    pub attrs: &'static [AttrSchema],
    /// The results that overwrite an input.
    pub updates: &'static [Update],
}

/// One input of an op.
#[derive(Debug)]
#[non_exhaustive]
pub struct InputSchema {
    /// What the manual and the errors call it.
    pub name: &'static str,
    /// Whether it may be left out.
    pub optional: bool,
}

/// One attribute of an op.
#[derive(Debug)]
#[non_exhaustive]
pub struct AttrSchema {
    /// Its name.
    pub name: &'static str,
    /// What it accepts.
    pub kind: AttrKind,
    /// Whether it must be given.
    pub required: bool,
    /// Its default, where that is a fixed value.
    pub default: fn() -> Option<Attr>,
}

/// A result that is a new version of an input, in the same memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Update {
    /// The index of the input.
    pub input: usize,
    /// The index of the result.
    pub result: usize,
}

impl Schema {
    /// The family of the ops that plugins declare.
    pub const OWN: &str = "own";

    /// The declaration of a plugin's own op, from each input's name and whether it is optional, and
    /// each attribute's name, kind and whether it is required. It is never freed.
    #[doc(hidden)]
    pub fn own<'a>(
        name: &str,
        meaning: &str,
        inputs: impl Iterator<Item = (&'a str, bool)>,
        attrs: impl Iterator<Item = (&'a str, AttrKind, bool)>,
    ) -> &'static Self {
        let keep = |text: &str| &*text.to_owned().leak();
        let inputs = inputs.map(|(name, optional)| InputSchema { name: keep(name), optional });
        let attrs = attrs.map(|(name, kind, required)| AttrSchema {
            name: keep(name),
            kind,
            required,
            default: || None,
        });
        Box::leak(Box::new(Self {
            name: keep(name),
            family: Self::OWN,
            meaning: keep(meaning),
            inputs: Vec::from_iter(inputs).leak(),
            attrs: Vec::from_iter(attrs).leak(),
            updates: &[],
        }))
    }

    /// The op with this name; else an error that suggests the nearest one.
    pub fn find(name: &str) -> Result<&'static Schema, OpError> {
        Self::find_among(name, SCHEMAS.iter())
    }

    /// As [`Self::find`], among these ops.
    #[doc(hidden)]
    pub fn find_among(
        name: &str,
        mut schemas: impl Iterator<Item = &'static Schema> + Clone,
    ) -> Result<&'static Schema, OpError> {
        let names = schemas.clone().map(|schema| schema.name);
        schemas.find(|schema| schema.name == name).ok_or_else(|| {
            let hint = match name.split_once('.') {
                Some((vendor, _)) => {
                    let siblings = names.filter(|other| other.split('.').next() == Some(vendor));
                    Some(suggestion(name, siblings))
                        .filter(|hint| !hint.is_empty())
                        .unwrap_or_else(|| "; no loaded plugin declares it".to_owned())
                }
                None => suggestion(name, names),
            };
            OpError::new(format!("unknown op {name:?}{hint}"))
        })
    }

    /// Whether the host does this op with strides alone, so that no plugin sees it.
    pub fn is_view(&self) -> bool {
        self.family == "views"
    }

    /// Refuses surplus inputs and unknown attributes.
    #[doc(hidden)]
    pub fn admit(&self, inputs: usize, attrs: &Attrs) -> Result<(), OpError> {
        ensure!(
            inputs <= self.inputs.len(),
            "got {inputs} inputs, but it takes {}",
            listing(self.inputs.iter().map(|input| input.name))
        );
        let known = || self.attrs.iter().map(|attr| attr.name);
        for (name, _) in attrs.iter() {
            ensure!(
                known().any(|known| known == name),
                "unknown attribute {name:?}; it takes {}",
                listing(known())
            );
        }
        Ok(())
    }
}

fn listing<'a>(names: impl Iterator<Item = &'a str>) -> String {
    let names: Vec<_> = names.collect();
    if names.is_empty() { "none".to_owned() } else { format!("`{}`", names.join("`, `")) }
}
