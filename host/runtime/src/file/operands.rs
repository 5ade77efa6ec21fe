//! A node's inputs and attributes on one line, such as `f16[256,16] f32[4,16] precise=true`.

use opdock_ops::{AttrKind, Attrs, Schema, TensorType};
use serde_json::{Value as Json, json};

use crate::Result;
use crate::error::invalid;

/// A node with no graph around it.
#[derive(Clone, Debug)]
#[doc(hidden)]
pub struct Operands {
    /// Each input's type, unless it is left out.
    pub inputs: Vec<Option<TensorType>>,
    /// The attributes.
    pub attrs: Attrs,
}

impl Operands {
    /// Reads the words that `opdock supports` takes after the op's name. `--attr` may be left out.
    pub fn parse(schema: &Schema, text: &str) -> Result<Self> {
        let mut depth = 0;
        let words = text.split(|c: char| {
            depth += i32::from(c == '[') - i32::from(c == ']');
            c.is_whitespace() && depth == 0
        });
        let words =
            words.map(|word| word.trim_matches('\'')).filter(|word| !["", "--attr"].contains(word));
        let (attrs, inputs): (Vec<_>, Vec<_>) = words.partition(|word| word.contains('='));
        Ok(Self {
            inputs: inputs.into_iter().map(Self::input).collect::<Result<_>>()?,
            attrs: Self::attrs(schema, attrs)?,
        })
    }

    /// Reads an input: a type such as `f16[256,16]`, or `null`.
    pub fn input(text: &str) -> Result<Option<TensorType>> {
        if ["null", "none", "-"].contains(&text.to_ascii_lowercase().as_str()) {
            return Ok(None);
        }
        let parts = text.trim().strip_suffix(']').and_then(|text| text.split_once('['));
        let (dtype, extents) = parts.ok_or_else(|| invalid!("write it like f16[256,16]"))?;
        let extents = extents.split(',').map(str::trim).filter(|extent| !extent.is_empty());
        let shape = extents.map(|text| text.parse().map_err(|_| invalid!("{text:?} is no extent")));
        let shape = shape.collect::<Result<Vec<usize>>>()?;
        Ok(Some(TensorType::new(dtype.trim().parse()?, shape)))
    }

    /// Reads each `NAME=VALUE`. A value is JSON, integers between commas, or else a word.
    pub fn attrs<'a>(schema: &Schema, texts: impl IntoIterator<Item = &'a str>) -> Result<Attrs> {
        let attr = |text: &str| {
            let parts = text.split_once('=');
            let (name, value) = parts.ok_or_else(|| invalid!("write {text:?} as NAME=VALUE"))?;
            let (name, word) = (name.trim(), value.trim());
            let value: Json = (value.parse().or_else(|_| format!("[{value}]").parse()))
                .unwrap_or_else(|_| json!(word));
            let value = match schema.attrs.iter().find(|x| x.name == name).map(|x| x.kind) {
                // A list of one integer is written as that integer.
                Some(AttrKind::Ints) if value.is_number() => json!([value]),
                Some(AttrKind::Text) if !value.is_string() => json!(word),
                _ => value,
            };
            Ok((name.to_owned(), value))
        };
        super::parse::attrs(Some(schema), &texts.into_iter().map(attr).collect::<Result<_>>()?)
    }
}
