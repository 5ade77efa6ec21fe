//! `opdock diff`: names the first node where two devices disagree.
//!
//! `walk` goes through a graph one kernel at a time, and `piece` is such a kernel as a graph.

mod piece;
mod walk;

use std::borrow::Cow;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use opdock::Difference;
use opdock::{Device, Registry};
use serde_json::{Value as Json, json};

use self::walk::{Finding, Sides, Step, Walked};
use crate::global::Global;
use crate::graph_file::Loaded;
use crate::model::{ModelArgs, holding};
use crate::units::count;
use crate::{layout, output};

#[derive(clap::Args)]
pub struct Args {
    /// A graph file [default: the model's steps for a prompt and for one more token]
    #[arg(value_name = "GRAPH.json", conflicts_with_all = ["model_flags", "prompt", "tokens"])]
    graph: Option<PathBuf>,
    #[command(flatten)]
    model: ModelArgs,
    /// The device that is taken to be right; --device names the one in doubt
    #[arg(long, value_name = "DEVICE", default_value = "cpu")]
    against: String,
    /// Seeded tokens in the prompt
    #[arg(short, long, value_name = "N", default_value_t = 32)]
    prompt: u32,
    /// These token ids instead: all but the last are the prompt
    #[arg(long, value_name = "1,2,3", value_delimiter = ',', conflicts_with = "prompt")]
    tokens: Vec<u32>,
    /// A safetensors file with the graph file's inputs [default: seeded random values]
    #[arg(long, value_name = "FILE", requires = "graph")]
    inputs: Option<PathBuf>,
    /// The largest normalised mean squared error that is no disagreement
    #[arg(long, value_name = "E", default_value = "2e-3", value_parser = parse_tolerance)]
    tolerance: f64,
    /// Write the node as this graph file, and its inputs beside it as NAME.safetensors
    #[arg(long, value_name = "NAME.json")]
    save: Option<PathBuf>,
}

pub fn run(args: &Args, global: &Global) -> Result<()> {
    // The fault to be found may be one that the self-test would hide.
    let registry = Global { no_self_test: true, ..global.clone() }.registry()?;
    let reference = registry.device(&args.against)?;
    let mut others = global.devices(&registry)?;
    others.retain(|device| *device != reference);
    let [suspect] = &others[..] else {
        bail!("name one device to compare with {reference}, such as --device vulkan:0")
    };
    let sides = Sides::new(&registry, suspect, &reference, global.policy(), args.tolerance)?;
    let steps = match &args.graph {
        Some(path) => graph_file(path, args, &registry, &sides)?,
        None => model(args, &sides)?,
    };

    let finding = steps.iter().find_map(|(_, walked)| walked.finding.as_ref());
    let saved = finding.zip(args.save.as_deref());
    let saved = saved.map(|(finding, path)| finding.piece.save(path).map(|inputs| (path, inputs)));
    let saved = saved.transpose()?;
    output::even_unread(if global.json {
        output::json(&json!({
            "device": suspect.id(),
            "against": reference.id(),
            "steps": Vec::from_iter(steps.iter().map(step_json)),
            "first": finding.map(finding_json),
            "saved": saved.map(|(graph, inputs)| json!({ "graph": graph.to_string_lossy(), "inputs": inputs.to_string_lossy() })),
        }))
    } else {
        let shown = steps.iter().try_for_each(|(title, walked)| show(title, walked));
        shown.and(saved.map_or(Ok(()), |(graph, inputs)| show_saved(graph, &inputs, suspect)))
    })?;
    if let Some(finding) = finding {
        bail!("{suspect} disagrees with {reference} at {}", finding.piece);
    }
    let compared: usize = steps.iter().map(|(_, walked)| walked.compared).sum();
    ensure!(compared > 0, "{suspect} takes none of the nodes, so nothing was compared");
    if !global.json {
        let is_whole = steps.iter().all(|(_, walked)| walked.refused.is_empty());
        let nodes = if is_whole { "every node" } else { "the nodes that it takes" };
        output::line(format_args!("{suspect} agrees with {reference} at {nodes}"))?;
    }
    Ok(())
}

fn graph_file(
    path: &Path,
    args: &Args,
    registry: &Registry,
    sides: &Sides,
) -> Result<Vec<(String, Walked)>> {
    let loaded = match &args.inputs {
        Some(inputs) => Loaded::with_inputs(path, registry, inputs)?,
        None => Loaded::seeded(path, registry, 0)?,
    };
    let step = Step { graph: loaded.graph(), inputs: loaded.inputs(), outputs: loaded.outputs() };
    Ok(vec![(path.display().to_string(), sides.walk(&step)?)])
}

/// The prompt a batch at a time and then one token, as far as the devices agree.
fn model(args: &Args, sides: &Sides) -> Result<Vec<(String, Walked)>> {
    let model = args.model.open()?;
    let len = if args.tokens.is_empty() { args.prompt as usize + 1 } else { args.tokens.len() };
    let options = holding(&model, len, args.model.options_or(len))?;
    let options = options.with_batch(options.batch.min(len - 1).max(1));
    let mut context = model.context(sides.whole().clone(), options)?;
    let mut random = fastrand::Rng::with_seed(1);
    let seeded = (args.tokens.len()..len).map(|_| random.u32(..context.vocabulary() as u32));
    let tokens = Vec::from_iter(args.tokens.iter().copied().chain(seeded));
    context.check_tokens(&tokens)?;

    let (prompt, last) = tokens.split_at(len - 1);
    let (mut steps, mut start) = (Vec::<(String, Walked)>::new(), 0);
    for batch in prompt.chunks(context.batch()).chain([last]) {
        let (graph, inputs, logits) = context.describe_step(start, batch)?;
        let walked = sides.walk(&Step { graph: &graph, inputs: &inputs, outputs: &[logits] })?;
        let agrees = walked.finding.is_none();
        steps.push((
            format!("{} at position {start}", count(batch.len(), "token", "tokens")),
            walked,
        ));
        start += batch.len();
        if !agrees {
            break;
        }
    }
    Ok(steps)
}

fn show_saved(graph: &Path, inputs: &Path, suspect: &Device) -> io::Result<()> {
    let quoted = |path: &Path| {
        shlex::try_quote(&path.to_string_lossy()).map(Cow::into_owned).map_err(io::Error::other)
    };
    let (graph, inputs) = (quoted(graph)?, quoted(inputs)?);
    output::line("saved; run it with:")?;
    output::line(format_args!("  opdock exec {graph} --inputs {inputs} --device {suspect}"))
}

fn show(title: &str, walked: &Walked) -> io::Result<()> {
    let Walked { compared, refused, largest, whole, finding } = walked;
    output::line(format_args!("{title}: {} agree", count(*compared, "node", "nodes")))?;
    if let Some((name, error)) = largest {
        output::line(format_args!("  the largest error is {error:.1e}, at {name}"))?;
    }
    if let [first, ..] = &refused[..] {
        let nodes = count(refused.len(), "node", "nodes");
        layout::paragraph(&format!("not compared: {nodes}, from {first}"), 2)?;
    }
    if let Some(error) = whole {
        output::line(format_args!(
            "  run whole, where errors add up, the outputs' is {error:.1e}"
        ))?;
    }
    let Some(Finding { piece, fault }) = finding else { return Ok(()) };
    output::line(format_args!("first disagreement: {piece}"))?;
    for (name, ty) in piece.operands() {
        output::line(format_args!("  reads {name}: {ty}"))?;
    }
    layout::paragraph(&fault.to_string(), 2)
}

fn step_json((title, walked): &(String, Walked)) -> Json {
    let Walked { compared, refused, largest, whole, .. } = walked;
    let largest = largest.as_ref().map(|(node, error)| json!({ "node": node, "error": error }));
    json!({ "step": title, "agree": compared, "refused": refused, "largest": largest, "whole_error": whole })
}

fn finding_json(Finding { piece, fault }: &Finding) -> Json {
    let (names, ops): (Vec<_>, Vec<_>) =
        piece.kernels().map(|node| (&node.name, node.schema.name)).unzip();
    let mut json = json!({ "nodes": names, "ops": ops, "reason": fault.to_string() });
    if let walk::Fault::Differs {
        tensor,
        difference: Difference { error, index, actual, expected, .. },
    } = fault
    {
        json["difference"] = json!({ "tensor": tensor, "error": error, "index": index, "actual": actual, "expected": expected });
    }
    json
}

fn parse_tolerance(text: &str) -> Result<f64> {
    let tolerance = text.parse().ok().filter(|tolerance: &f64| *tolerance >= 0.0);
    tolerance.context("write a number that is not negative, like 1e-4")
}
