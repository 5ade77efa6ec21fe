//! `opdock supports`: asks each device about one node.

use anyhow::{Context, Result, ensure};
use opdock::file::Operands;
use opdock::{Device, Precision, Support, TensorType};
use serde_json::json;

use crate::global::Global;
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// The op's name
    op: String,
    /// Each input, such as f16[256,16], or null for an optional one that is left out
    #[arg(value_parser = Operands::input)]
    inputs: Vec<Input>,
    /// An attribute, such as eps=1e-5 or stride=2,2; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_attr)]
    attr: Vec<String>,
}

/// An input's type, unless the input is left out.
type Input = Option<TensorType>;

/// A device's yes or no, with the reason for a no.
#[derive(PartialEq)]
pub struct Answer {
    pub supported: bool,
    pub reason: Option<String>,
}

impl Answer {
    /// An error means that the node itself is not valid.
    pub fn of(device: &Device, op: &str, node: &Operands) -> opdock::Result<Self> {
        Ok(match device.supports(op, &node.inputs, &node.attrs)? {
            Support::Yes(Precision::Full) => Answer { supported: true, reason: None },
            Support::Yes(_) => {
                Answer { supported: true, reason: Some("with reduced precision".into()) }
            }
            Support::No(reason) => Answer { supported: false, reason: Some(reason) },
        })
    }
}

pub fn run(args: &Args, global: &Global) -> Result<()> {
    let registry = global.registry()?;
    let schema = registry.schema(&args.op.to_ascii_lowercase())?;
    let attrs = Operands::attrs(schema, args.attr.iter().map(String::as_str))?;
    let node = Operands { inputs: args.inputs.clone(), attrs };
    let devices = global.devices(&registry)?;
    let ask = |device| Answer::of(device, schema.name, &node).context(schema.name);
    let answers = devices.iter().map(|device| Ok((device.id(), ask(device)?)));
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

fn parse_attr(text: &str) -> Result<String> {
    ensure!(text.contains('='), "write it as NAME=VALUE");
    Ok(text.to_owned())
}
