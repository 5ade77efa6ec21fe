//! A plan as a table of nodes, then its copies and its memory.

use anyhow::Result;
use opdock::{Bytes, MemoryUse, Plan, PlannedCopy, PlannedNode};

use crate::output;
use crate::placement::{layer_of, layers};

type Row = [String; 5];

pub fn write(plan: &Plan, by_layer: bool) -> Result<()> {
    let mut rows = vec![["node", "op", "device", "reason", "fusion"].map(String::from)];
    if by_layer {
        rows.extend(layer_rows(plan));
    } else {
        rows.extend(plan.nodes().iter().map(|node| row(node, "")));
    }
    output::table(&rows)?;
    output::line("")?;
    for PlannedCopy { tensor, from, to, bytes, .. } in plan.copies() {
        output::line(format_args!("copy {tensor} from {from} to {to}: {}", Bytes(*bytes)))?;
    }
    for used @ MemoryUse { device, weights, state, working, .. } in plan.memory() {
        let [total, weights, state, working] =
            [used.total(), *weights, *state, *working].map(Bytes);
        output::line(format_args!(
            "{device} holds {total}: {weights} of weights, {state} of state, {working} to work in"
        ))?;
    }
    Ok(())
}

/// A node's row, with a layer's `scope` left out of its names.
fn row(node: &PlannedNode, scope: &str) -> Row {
    [&node.name, &node.op, &node.device, &node.reason, &node.fusion]
        .map(|cell| cell.replace(scope, ""))
}

/// The nodes that do work. Layers that are planned alike are shown once, under a heading.
fn layer_rows(plan: &Plan) -> Vec<Row> {
    let working: Vec<_> = plan.nodes().iter().filter(|node| node.group.is_some()).collect();
    let section = |nodes: &[&PlannedNode]| {
        let layer = layer_of(&nodes[0].name);
        let scope = layer.map(|layer| format!("blk.{layer}.")).unwrap_or_default();
        (layer, nodes.iter().map(|node| row(node, &scope)).collect::<Vec<_>>())
    };
    let sections: Vec<_> =
        working.chunk_by(|a, b| layer_of(&a.name) == layer_of(&b.name)).map(section).collect();
    let mut rows = Vec::new();
    for alike in sections.chunk_by(|a, b| a.0.is_some() && b.0.is_some() && a.1 == b.1) {
        let (first, nodes) = &alike[0];
        let heading = first.map(|first| layers(first, first + alike.len() - 1));
        let indent = if heading.is_some() { "  " } else { "" };
        rows.extend(
            heading.map(|heading| {
                [heading, String::new(), String::new(), String::new(), String::new()]
            }),
        );
        rows.extend(nodes.iter().cloned().map(|mut row| {
            row[0].insert_str(0, indent);
            row
        }));
    }
    rows
}
