//! Reads a graph file's JSON. Each error says which input or node it is in.

use opdock_ops::{Attr, AttrKind, Attrs, Schema, TensorType};
use serde_json::{Map, Value as Json};

use super::{FileInput, FileNode, GraphFile, Role};
use crate::error::invalid;
use crate::{Error, Result};

/// Keys for people and their editors, allowed in every object.
const REMARKS: [&str; 3] = ["comment", "description", "$schema"];

pub(super) fn file(text: &str) -> Result<GraphFile> {
    let json = serde_json::from_str(&quote_non_finite(text))
        .map_err(|error| invalid!("bad JSON: {error}"))?;
    let top = Object::new(&json, &["version", "inputs", "nodes", "outputs"])?;
    if let Some(version) = top.0.get("version").filter(|version| version.as_f64() != Some(1.0)) {
        return Err(invalid!("its version is {}; this opdock reads version 1", brief(version)));
    }
    let inputs = top.get("inputs", "an object", Json::as_object)?.into_iter().flatten();
    let inputs = inputs
        .map(|(name, json)| input(name, json).map_err(|cause| invalid!("input {name:?}: {cause}")));
    let nodes =
        top.require("nodes", "a list", Json::as_array)?.iter().enumerate().map(|(index, json)| {
            node(json).map_err(|cause| match json["name"].as_str() {
                Some(name) => invalid!("node {name:?}: {cause}"),
                None => invalid!("node number {}: {cause}", index + 1),
            })
        });
    Ok(GraphFile {
        inputs: inputs.collect::<Result<_>>()?,
        nodes: nodes.collect::<Result<_>>()?,
        outputs: top.require("outputs", "a list of names", |json| list(json, name))?,
    })
}

/// Python's `json` writes `NaN` and `Infinity` bare, which is not JSON. Quoted, they are floats here.
fn quote_non_finite(text: &str) -> String {
    let (mut quoted, mut rest) = (String::with_capacity(text.len()), text.chars());
    let mut in_string = false;
    loop {
        let bare = ["NaN", "Infinity", "-Infinity"]
            .into_iter()
            .find(|word| !in_string && rest.as_str().starts_with(word));
        if let Some(word) = bare {
            quoted.extend(["\"", word, "\""]);
            rest.nth(word.len() - 1);
        }
        let Some(character) = rest.next() else { return quoted };
        quoted.push(character);
        match character {
            '"' => in_string = !in_string,
            '\\' => quoted.extend(rest.next()),
            _ => {}
        }
    }
}

fn input(name: &str, json: &Json) -> Result<FileInput> {
    let object = Object::new(json, &["dtype", "shape", "constant", "state"])?;
    let extent = |json: &Json| usize::try_from(integer(json)?).ok();
    let ty = TensorType::new(
        object.require("dtype", "a name", Json::as_str)?.trim().parse()?,
        object.require("shape", "a list of whole numbers, none negative", |json| {
            list(json, extent)
        })?,
    );
    ty.validate()?;
    let flag =
        |key| Ok::<_, Error>(object.get(key, "true or false", Json::as_bool)?.unwrap_or(false));
    let role = match (flag("constant")?, flag("state")?) {
        (false, false) => Role::Input,
        (true, false) => Role::Constant,
        (false, true) => Role::State,
        (true, true) => return Err(invalid!("it cannot be both constant and state")),
    };
    Ok(FileInput { name: name.to_owned(), ty, role })
}

fn node(json: &Json) -> Result<FileNode> {
    let object = Object::new(json, &["name", "op", "inputs", "attrs", "device"])?;
    let op = object.require("op", "a name", Json::as_str)?.trim().to_ascii_lowercase();
    // A plugin's own op is known only to the graph that the file is built into.
    let schema = (!op.contains('.')).then(|| Schema::find(&op)).transpose()?;
    let operand = |json: &Json| if json.is_null() { Some(None) } else { name(json).map(Some) };
    Ok(FileNode {
        name: object.require("name", "text", name)?,
        op,
        inputs: object
            .get("inputs", "a list of names or nulls", |json| list(json, operand))?
            .unwrap_or_default(),
        attrs: object
            .get("attrs", "an object", Json::as_object)?
            .map_or(Ok(Attrs::new()), |json| attrs(schema, json))?,
        device: object.get("device", "a device's id", name)?,
    })
}

/// Reads an op's attributes as a graph file writes them.
pub fn attrs(schema: Option<&Schema>, json: &Map<String, Json>) -> Result<Attrs> {
    const MAX_ATTRS: usize = 64;

    if json.len() > MAX_ATTRS {
        return Err(invalid!("it has {} attributes, and the limit is {MAX_ATTRS}", json.len()));
    }
    let declared = schema.map_or(&[][..], |schema| schema.attrs);
    let attr = |(name, json): (&String, &Json)| {
        let is_float =
            declared.iter().any(|attr| attr.name == name && attr.kind == AttrKind::Float);
        let attr = match json {
            Json::Bool(flag) => Some(Attr::Bool(*flag)),
            Json::Number(number) => integer(json)
                .filter(|_| !is_float)
                .map(Attr::Int)
                .or(number.as_f64().map(Attr::Float)),
            // JSON has no numbers for "inf" and "nan".
            Json::String(text) => text
                .parse()
                .ok()
                .filter(|_| is_float)
                .map(Attr::Float)
                .or(Some(Attr::Text(text.clone()))),
            _ => list(json, integer).map(Attr::Ints),
        };
        let wrong = || {
            invalid!(
                "`{name}` is {}, but must be a flag, a number, text or a list of integers",
                brief(json)
            )
        };
        Ok((name.clone(), attr.ok_or_else(wrong)?))
    };
    json.iter().filter(|(_, json)| !json.is_null()).map(attr).collect()
}

/// A JSON object with no unknown key, so that a misspelt one is never ignored.
struct Object<'a>(&'a Map<String, Json>);

impl<'a> Object<'a> {
    fn new(json: &'a Json, keys: &[&str]) -> Result<Self> {
        let object = json
            .as_object()
            .ok_or_else(|| invalid!("expected an object with {}", keys.join(", ")))?;
        match object
            .keys()
            .find(|key| !keys.contains(&key.as_str()) && !REMARKS.contains(&key.as_str()))
        {
            Some(key) => Err(invalid!("unknown key {key:?}; the keys are {}", keys.join(", "))),
            None => Ok(Self(object)),
        }
    }

    fn get<T>(
        &self,
        key: &str,
        expected: &str,
        read: impl Fn(&'a Json) -> Option<T>,
    ) -> Result<Option<T>> {
        let read = |json| {
            read(json).ok_or_else(|| invalid!("{key:?} is {}, but must be {expected}", brief(json)))
        };
        self.0.get(key).filter(|json| !json.is_null()).map(read).transpose()
    }

    fn require<T>(
        &self,
        key: &str,
        expected: &str,
        read: impl Fn(&'a Json) -> Option<T>,
    ) -> Result<T> {
        self.get(key, expected, read)?.ok_or_else(|| invalid!("{key:?} is missing"))
    }
}

fn name(json: &Json) -> Option<String> {
    json.as_str().map(str::to_owned)
}

fn list<T>(json: &Json, element: impl Fn(&Json) -> Option<T>) -> Option<Vec<T>> {
    json.as_array()?.iter().map(element).collect()
}

/// An integer, which a script may have written as `4.0`.
fn integer(json: &Json) -> Option<i64> {
    let whole = |number: &f64| number.fract() == 0.0 && number.abs() < 2f64.powi(53);
    json.as_i64().or_else(|| json.as_f64().filter(whole).map(|number| number as i64))
}

fn brief(json: &Json) -> String {
    format!("{:.60}", json.to_string())
}
