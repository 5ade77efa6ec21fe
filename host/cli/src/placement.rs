//! Says which devices took which part of a model, and loads it there.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use opdock::{Bytes, Plan, Progress};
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
    for used in context.decoding().memory() {
        let (device, parts) = (&used.device, parts_on(context.decoding(), &used.device));
        let (weights, cache) = (Bytes(used.weights), Bytes(used.state));
        output::note(format_args!(
            "{device} runs {parts} ({weights} of weights, {cache} of cache)"
        ));
    }
    Ok(context.prepare(tokens, progress())?)
}

/// Shows a bar for the loading of weights, then for compiling, until it is dropped.
pub fn progress() -> impl FnMut(Progress) {
    let bar = output::progress_bar().with_message("loading");
    move |progress| match progress.stage {
        opdock::Stage::Load => {
            bar.set_message("loading");
            bar.set_length(progress.total as u64);
            bar.set_position(progress.done as u64);
        }
        // The bar counts bytes, so it stays where loading left it.
        _ => bar.set_message("compiling"),
    }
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
    in_words(&ours)
}

/// Each part comes with whether the device has all of it.
fn in_words(parts: &[(Part, bool)]) -> String {
    const MOST_RUNS: usize = 5;
    let runs = parts.chunk_by(|a, b| {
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
    let is_layer = |part: &Part| matches!(part, Part::Layer(_));
    if runs.clone().filter(|run| is_layer(&run[0].0)).count() <= MOST_RUNS {
        return runs.map(describe).collect::<Vec<_>>().join(", ");
    }
    let counts = [(true, "all"), (false, "part")].into_iter().filter_map(|(whole, share)| {
        let count = parts.iter().filter(|part| is_layer(&part.0) && part.1 == whole).count();
        let plural = if count == 1 { "" } else { "s" };
        (count > 0).then(|| format!("{share} of {count} layer{plural}"))
    });
    let end = |end: Part| runs.clone().filter(move |run| run[0].0 == end).map(describe);
    end(Part::Embeddings).chain(counts).chain(end(Part::Output)).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_runs_of_layers_are_listed_and_many_are_counted() {
        let with_layers = |count, is_whole: fn(usize) -> bool| {
            let layers = (0..count).map(|layer| (Part::Layer(layer), is_whole(layer)));
            in_words(&Vec::from_iter(layers.chain([(Part::Output, true)])))
        };
        assert_eq!(with_layers(4, |layer| layer < 3), "layers 0-2, part of layer 3, the output");
        assert_eq!(
            with_layers(12, |layer| layer % 3 > 0),
            "all of 8 layers, part of 4 layers, the output"
        );
    }
}
