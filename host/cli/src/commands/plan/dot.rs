//! A plan in Graphviz's language: a box for each node in its device's colour, a frame around each
//! fused group, a bold edge for each copy, and an ellipse for each tensor that the graph is given.

use std::collections::BTreeSet;

use anyhow::Result;

use super::account::Account;
use crate::output;
use crate::units::time;

/// Colours in Graphviz's `pastel19` scheme.
const COLOURS: usize = 9;

pub fn write(account: &Account) -> Result<()> {
    let Account { graph, entries, .. } = account;
    let mut given = BTreeSet::new();
    output::line("digraph plan {")?;
    output::line("  node [shape=box, style=filled, colorscheme=pastel19];")?;
    for (index, entry) in entries.iter().enumerate() {
        let (name, op) = (escaped(&entry.node.name), escaped(entry.node.schema.name));
        let (device, reason) = (escaped(&entry.main.device), escaped(&entry.main.reason));
        let (cost, look) = if entry.is_idle() {
            (String::new(), "style=dashed".to_owned())
        } else {
            let colour = account.rank(&entry.main.device) % COLOURS + 1;
            (format!("\\n{}", time(entry.seconds())), format!("fillcolor={colour}"))
        };
        output::line(format_args!(
            "  n{index} [label=\"{name}\\n{op} on {device}{cost}\", tooltip=\"{reason}\", {look}];"
        ))?;
        for &input in entry.node.inputs.iter().flatten() {
            let producer = account.producer(input);
            let source =
                producer.map_or_else(|| format!("t{}", input.index()), |node| format!("n{node}"));
            given.extend(producer.is_none().then_some(input));
            let look = if account.crosses(entry, input) { ", style=bold, color=red" } else { "" };
            output::line(format_args!(
                "  {source} -> n{index} [label=\"{}\"{look}];",
                graph.ty(input)?
            ))?;
        }
        let fused = account.fused_with(entry);
        if fused.last() == Some(&index) {
            let members: String = fused.iter().map(|member| format!(" n{member};")).collect();
            let label = escaped(&entry.main.fusion);
            output::line(format_args!(
                "  subgraph cluster_{index} {{ label=\"{label}\";{members} }}"
            ))?;
        }
    }
    for value in given {
        let (index, name) = (value.index(), escaped(graph.name(value)?));
        output::line(format_args!("  t{index} [label=\"{name}\", shape=ellipse, style=solid];"))?;
    }
    Ok(output::line("}")?)
}

/// Text for a quoted string, in which Graphviz reads escapes and entities.
fn escaped(text: &str) -> String {
    output::escaped(text, "").replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;")
}
