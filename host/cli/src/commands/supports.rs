//! `opdock supports`: asks each device about one node.

use anyhow::{Context, Result};
use opdock::ops::Schema;
use opdock::{Attrs, Device, Precision, Support, TensorType};
use serde_json::{Value as Json, json};

use crate::global::Global;
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// The op's name
    op: String,
    /// Each input, such as f16[256,16], or null for an optional one that is left out
    #[arg(value_parser = parse_input)]
    inputs: Vec<Input>,
    /// An attribute, such as eps=1e-5 or stride=2,2; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_attr)]
    attr: Vec<(String, Json)>,
}

/// An input's type, unless the input is left out.
type Input = Option<TensorType>;

/// A node to ask about.
pub struct Question {
    op: &'static str,
    inputs: Vec<Input>,
    attrs: Attrs,
}

/// A device's yes or no, with the reason for a no.
#[derive(PartialEq)]
pub struct Answer {
    pub supported: bool,
    pub reason: Option<String>,
}

impl Question {
    pub fn new(
        schema: &'static Schema,
        inputs: Vec<Input>,
        attrs: Vec<(String, Json)>,
    ) -> Result<Self> {
        // On a command line, a list of one integer is written as that integer.
        let takes_list = |name: &str| {
            schema
                .attrs
                .iter()
                .any(|attr| attr.name == name && attr.kind == opdock::ops::AttrKind::Ints)
        };
        let listed = |(name, value): (String, Json)| {
            let value = if value.is_number() && takes_list(&name) { json!([value]) } else { value };
            (name, value)
        };
        Ok(Self {
            op: schema.name,
            inputs,
            attrs: opdock::file::attrs(schema, &attrs.into_iter().map(listed).collect())?,
        })
    }

    /// An error means that the node itself is not valid.
    pub fn ask(&self, device: &Device) -> opdock::Result<Answer> {
        Ok(match device.supports(self.op, &self.inputs, &self.attrs)? {
            Support::Yes(Precision::Full) => Answer { supported: true, reason: None },
            Support::Yes(Precision::Reduced) => {
                Answer { supported: true, reason: Some("with reduced precision".into()) }
            }
            Support::No(reason) => Answer { supported: false, reason: Some(reason) },
        })
    }
}

pub fn run(args: &Args, global: &Global) -> Result<()> {
    let question = Question::new(
        Schema::find(&args.op.to_ascii_lowercase())?,
        args.inputs.clone(),
        args.attr.clone(),
    )?;
    let devices = global.devices(&global.registry()?)?;
    let answers =
        devices.iter().map(|device| Ok((device.id(), question.ask(device).context(question.op)?)));
    let answers = answers.collect::<Result<Vec<_>>>()?.into_iter();
    if global.json {
        let entry = |(id, answer): (_, Answer)| json!({ "id": id, "supported": answer.supported, "reason": answer.reason });
        return Ok(output::json(&json!({ "devices": answers.map(entry).collect::<Vec<_>>() }))?);
    }
    let row = |(id, answer): (&str, Answer)| {
        [
            id.to_owned(),
            if answer.supported { "yes" } else { "no" }.to_owned(),
            answer.reason.unwrap_or_default(),
        ]
    };
    Ok(output::table(&answers.map(row).collect::<Vec<_>>())?)
}

pub fn parse_input(text: &str) -> Result<Input> {
    if ["null", "none", "-"].contains(&text.to_ascii_lowercase().as_str()) {
        return Ok(None);
    }
    let parts = text.trim().strip_suffix(']').and_then(|text| text.split_once('['));
    let (dtype, extents) = parts.context("write it like f16[256,16]")?;
    let extents = extents.split(',').map(str::trim).filter(|extent| !extent.is_empty());
    let shape =
        extents.map(|extent| extent.parse().with_context(|| format!("{extent:?} is no extent")));
    Ok(Some(TensorType::new(dtype.trim().parse()?, shape.collect::<Result<Vec<usize>>>()?)))
}

/// A value is JSON, integers between commas, or else a word.
pub fn parse_attr(text: &str) -> Result<(String, Json)> {
    let (name, value) = text.split_once('=').context("write it as NAME=VALUE")?;
    let value = value
        .parse()
        .or_else(|_| format!("[{value}]").parse())
        .unwrap_or_else(|_| json!(value.trim()));
    Ok((name.trim().to_owned(), value))
}
