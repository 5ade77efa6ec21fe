//! Writes a graph as a graph file.

use std::collections::HashSet;

use opdock_ops::Attr;
use serde_json::{Map, Value as Json, json};

use crate::error::invalid;
use crate::{Graph, GraphNode, Origin, Result, Value};

/// The text of a file that gives this graph, with an input or a node on each line. It holds no
/// values. Every value needs a name of its own.
pub fn write(graph: &Graph, outputs: &[Value]) -> Result<String> {
    let (mut names, mut inputs) = (HashSet::new(), Vec::new());
    for value in graph.values() {
        let (name, ty) = (graph.name(value)?, graph.ty(value)?);
        if !names.insert(name) {
            return Err(invalid!("two values are named {name:?}, which a graph file cannot say"));
        }
        let mut input = json!({ "dtype": ty.dtype.name(), "shape": ty.shape[..] });
        match graph.origin(value)? {
            Origin::Node(_) => continue,
            Origin::Input => {}
            Origin::Constant(_) => input["constant"] = json!(true),
            Origin::State(_) => input["state"] = json!(true),
        }
        inputs.push(format!("\n    {}: {input}", json!(name)));
    }
    let nodes = graph.nodes().iter().map(|each| Ok(format!("\n    {}", node(graph, each)?)));
    let (inputs, nodes) = (inputs.join(","), nodes.collect::<Result<Vec<_>>>()?.join(","));
    let outputs =
        json!(outputs.iter().map(|&value| graph.name(value)).collect::<Result<Vec<_>>>()?);
    Ok(format!(
        "{{\n  \"version\": 1,\n  \"inputs\": {{{inputs}\n  }},\n  \"nodes\": [{nodes}\n  ],\n  \"outputs\": {outputs}\n}}\n"
    ))
}

fn node(graph: &Graph, node: &GraphNode) -> Result<Json> {
    let given = node.inputs.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
    let inputs =
        node.inputs[..given].iter().map(|input| input.map(|value| graph.name(value)).transpose());
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    let mut json = json!({ "name": node.name, "op": node.schema.name, "inputs": inputs });
    let attrs: Map<_, _> =
        node.attrs.iter().map(|(name, value)| (name.to_owned(), attr(value))).collect();
    if !attrs.is_empty() {
        json["attrs"] = attrs.into();
    }
    if let Some(device) = &node.device {
        json["device"] = json!(device);
    }
    Ok(json)
}

fn attr(attr: &Attr) -> Json {
    match attr {
        Attr::Bool(flag) => json!(flag),
        Attr::Int(number) => json!(number),
        Attr::Float(number) if number.is_finite() => json!(number),
        Attr::Text(text) => json!(text),
        Attr::Ints(list) => json!(list),
        // JSON has no numbers for "inf" and "NaN".
        other => json!(other.to_string()),
    }
}
