//! Says which devices took which part of a model, and loads it there.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use opdock::{Bytes, Plan};
use opdock_models::Context;

use crate::output;

/// A stretch of a model, in running order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    Embeddings,
    Layer(usize),
    Output,
}

/// States the placement and the memory, then takes that memory and compiles a step of `tokens` tokens.
pub fn load(context: &mut Context, tokens: usize) -> Result<()> {
    for used in context.placement().memory() {
        let (device, parts) = (&used.device, parts_on(context.placement(), &used.device));
        let (weights, cache) = (Bytes(used.weights), Bytes(used.state));
        output::note(format_args!(
            "{device} runs {parts} ({weights} of weights, {cache} of cache)"
        ));
    }
    let bar = output::progress_bar().with_message("loading");
    Ok(context.prepare(tokens, |progress| {
        bar.set_length(progress.total as u64);
        bar.set_position(progress.done as u64);
    })?)
}

/// The layer that a node or tensor named `blk.N.rest` is in.
pub fn layer_of(name: &str) -> Option<usize> {
    name.strip_prefix("blk.")?.split_once('.')?.0.parse().ok()
}

/// `layer 3`, or `layers 3-7`.
pub fn layers(first: usize, last: usize) -> String {
    if first == last { format!("layer {first}") } else { format!("layers {first}-{last}") }
}

/// Such as `the embeddings, layers 0-10, part of layer 11`.
fn parts_on(plan: &Plan, device: &str) -> String {
    let mut devices: BTreeMap<Part, BTreeSet<&str>> = BTreeMap::new();
    let mut outside = Part::Embeddings;
    for node in plan.nodes().iter().filter(|node| node.group.is_some() && !node.inserted) {
        let layer = layer_of(&node.name).inspect(|_| outside = Part::Output);
        devices.entry(layer.map_or(outside, Part::Layer)).or_default().insert(&node.device);
    }
    // Each part that the device works on, and whether it does so alone.
    let ours = devices.iter().filter(|(_, devices)| devices.contains(device));
    let ours: Vec<_> = ours.map(|(&part, devices)| (part, devices.len() == 1)).collect();
    if ours.len() == devices.len() && ours.iter().all(|&(_, alone)| alone) {
        return "the whole model".to_owned();
    }
    let runs = ours.chunk_by(|a, b| {
        a.1 == b.1 && matches!((a.0, b.0), (Part::Layer(a), Part::Layer(b)) if a + 1 == b)
    });
    let describe = |run: &[(Part, bool)]| {
        let what = match run[0].0 {
            Part::Embeddings => "the embeddings".to_owned(),
            Part::Layer(first) => layers(first, first + run.len() - 1),
            Part::Output => "the output".to_owned(),
        };
        if run[0].1 { what } else { format!("part of {what}") }
    };
    runs.map(describe).collect::<Vec<_>>().join(", ")
}
