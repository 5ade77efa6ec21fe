//! A plan in Graphviz's language: a box for each node in its device's colour, and an ellipse for
//! each tensor that the graph is given.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use opdock::{Graph, Origin, Plan};

use crate::output;

/// Colours in Graphviz's `pastel19` scheme.
const COLOURS: usize = 9;

pub fn write(graph: &Graph, plan: &Plan) -> Result<()> {
    let planned: HashMap<_, _> =
        plan.nodes().iter().filter(|node| !node.inserted).map(|node| (&node.name, node)).collect();
    let mut given = BTreeSet::new();
    output::line("digraph plan {")?;
    output::line("  node [shape=box, style=filled, colorscheme=pastel19];")?;
    for (index, node) in graph.nodes().iter().enumerate() {
        let Some(placed) = planned.get(&node.name) else { continue };
        let colour =
            plan.memory().iter().position(|used| used.device == placed.device).unwrap_or(0)
                % COLOURS
                + 1;
        let label =
            format!("{}\\n{} on {}", escaped(&node.name), placed.op, escaped(&placed.device));
        let reason = escaped(&placed.reason);
        output::line(format_args!(
            "  n{index} [label=\"{label}\", tooltip=\"{reason}\", fillcolor={colour}];"
        ))?;
        for &input in node.inputs.iter().flatten() {
            let source = match graph.origin(input)? {
                Origin::Node(producer) => format!("n{producer}"),
                _ => {
                    given.insert(input);
                    format!("t{}", input.index())
                }
            };
            output::line(format_args!("  {source} -> n{index} [label=\"{}\"];", graph.ty(input)?))?;
        }
    }
    for value in given {
        let (index, name) = (value.index(), escaped(graph.name(value)?));
        output::line(format_args!("  t{index} [label=\"{name}\", shape=ellipse, style=solid];"))?;
    }
    Ok(output::line("}")?)
}

fn escaped(text: &str) -> String {
    text.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;")
}
