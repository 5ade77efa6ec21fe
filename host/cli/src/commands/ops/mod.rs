//! `opdock ops`: which ops and dtypes each device supports, found by asking it about typical nodes.

mod samples;

use anyhow::Result;
use opdock::{DType, Device};
use serde_json::json;

use super::supports::Answer;
use crate::global::Global;
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// Write a Markdown table
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
}

/// What one device says of one op, for each dtype. An error is a dtype that the op does not define.
struct Cell<'a> {
    op: &'static str,
    device: &'a Device,
    answers: Vec<(DType, opdock::Result<Answer>)>,
}

pub fn run(args: &Args, global: &Global) -> Result<()> {
    let registry = global.registry()?;
    let devices = global.devices(&registry)?;
    let mut cells = Vec::new();
    for schema in registry.schemas() {
        let (op, nodes) = (schema.name, samples::nodes(&registry, schema)?);
        for device in &devices {
            let answers = nodes.iter().map(|(dtype, node)| (*dtype, Answer::of(device, op, node)));
            cells.push(Cell { op, device, answers: answers.collect() });
        }
    }
    if global.json {
        Ok(output::json(
            &json!({ "ops": cells.iter().flat_map(Cell::entries).collect::<Vec<_>>() }),
        )?)
    } else if args.markdown {
        let ids: Vec<_> = devices.iter().map(Device::id).collect();
        output::line(format_args!("| op | {} |", ids.join(" | ")))?;
        output::line(format_args!("|---|{}", "---|".repeat(ids.len())))?;
        for row in cells.chunk_by(|a, b| a.op == b.op) {
            let summaries: Vec<_> =
                row.iter().map(|cell| cell.summary().replace('|', "\\|")).collect();
            output::line(format_args!("| `{}` | {} |", row[0].op, summaries.join(" | ")))?;
        }
        Ok(())
    } else {
        // Devices that agree share a row.
        let mut rows = vec![["op", "devices", "dtypes"].map(String::from)];
        for alike in cells.chunk_by(|a, b| a.op == b.op && a.summary() == b.summary()) {
            let ids: Vec<_> = alike.iter().map(|cell| cell.device.id()).collect();
            rows.push([alike[0].op.to_owned(), ids.join(" "), alike[0].summary()]);
        }
        output::table(&rows)?;
        output::note("a dtype that is not shown is outside the op's definition; --json says why");
        Ok(())
    }
}

impl Cell<'_> {
    fn entries(&self) -> impl Iterator<Item = serde_json::Value> {
        self.answers.iter().map(|(dtype, answer)| {
            let (supported, reason) = match answer {
                Ok(answer) => (answer.supported, answer.reason.clone()),
                Err(undefined) => (false, Some(undefined.to_string())),
            };
            json!({ "op": self.op, "dtype": dtype.name(), "device": self.device.id(), "supported": supported, "reason": reason })
        })
    }

    /// Such as `f32 f16; not bf16 (the reason)`.
    fn summary(&self) -> String {
        let mut groups: Vec<(&Answer, Vec<&str>)> = Vec::new();
        for (dtype, answer) in &self.answers {
            let Ok(answer) = answer else { continue };
            match groups.iter_mut().find(|(other, _)| *other == answer) {
                Some((_, dtypes)) => dtypes.push(dtype.name()),
                None => groups.push((answer, vec![dtype.name()])),
            }
        }
        groups.sort_by_key(|(answer, _)| !answer.supported);
        let describe = |(answer, dtypes): &(&Answer, Vec<&str>)| {
            let reason =
                answer.reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default();
            format!("{}{}{reason}", if answer.supported { "" } else { "not " }, dtypes.join(" "))
        };
        groups.iter().map(describe).collect::<Vec<_>>().join("; ")
    }
}
