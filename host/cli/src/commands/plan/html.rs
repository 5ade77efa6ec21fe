//! A plan as one page that needs no other file. The facts are worded here and embedded as JSON;
//! `page/draw.js` lays them out, and puts them into the document only as text.

use anyhow::Result;
use opdock::{Bytes, MemoryUse, Origin, PlannedNode, Value};
use serde_json::{Value as Json, json};

use super::account::{Account, Entry};
use super::text::{costs, describe_copy, describe_fallback};
use crate::units::time;

pub fn page(account: &Account) -> Result<String> {
    // With no `<` in the data, no name can end its element.
    let data = facts(account)?.to_string().replace('<', "\\u003c");
    Ok(format!(
        include_str!("page/frame.html"),
        style = include_str!("page/style.css"),
        script = include_str!("page/draw.js"),
        data = data,
    ))
}

fn facts(account: &Account) -> Result<Json> {
    let nodes = account.entries.iter().map(|entry| node(account, entry));
    let costs = costs(account).into_iter().map(|(what, seconds)| [what, time(seconds)]);
    let fallbacks = account.fallbacks.iter().map(|fallback| {
        let first = account.entries.iter().position(|entry| entry.node.name == fallback.nodes[0]);
        json!({ "text": describe_fallback(fallback), "node": first })
    });
    Ok(json!({
        "title": account.title,
        "predicted": time(account.plan.seconds().unwrap_or(0.0)),
        "devices": account.devices,
        "costs": Vec::from_iter(costs),
        "fallbacks": Vec::from_iter(fallbacks),
        "memory": Vec::from_iter(account.plan.memory().iter().map(memory)),
        "nodes": nodes.collect::<Result<Vec<_>>>()?,
    }))
}

fn node(account: &Account, entry: &Entry) -> Result<Json> {
    let (graph, Entry { node, main, .. }) = (account.graph, entry);
    let tensor = |&value: &Value| {
        let role = match graph.origin(value)? {
            Origin::Input => "input ",
            Origin::Constant(_) => "weight ",
            Origin::State(_) => "state ",
            _ => "",
        };
        let ty = format!("{role}{}", graph.ty(value)?);
        let (node, crosses) = (account.producer(value), account.crosses(entry, value));
        Ok(json!({ "name": graph.name(value)?, "type": ty, "node": node, "crosses": crosses }))
    };
    let verdict = |&device: &&str| {
        let refusal = main.refusals.iter().find(|(id, _)| id == device).map(|(_, why)| why.clone());
        let words = entry.seconds_on(device).map(time).into_iter().chain(refusal);
        [device.to_owned(), Vec::from_iter(words).join("; ")]
    };
    let part = |part: &PlannedNode| {
        [format!("{} on {}", part.op, part.device), time(part.seconds.unwrap_or(0.0))]
    };
    let parts = if entry.parts.iter().any(|part| part.inserted) { entry.parts } else { &[] };
    Ok(json!({
        "name": node.name,
        "op": node.schema.name,
        "device": main.device,
        "layer": entry.layer,
        "idle": entry.is_idle(),
        "time": time(entry.seconds()),
        "reason": main.reason,
        "verdicts": Vec::from_iter(account.devices.iter().filter(|_| !entry.is_idle()).map(verdict)),
        "fusion": main.fusion,
        "fused": account.fused_with(entry),
        "parts": Vec::from_iter(parts.iter().map(part)),
        "copies": Vec::from_iter(entry.copies.iter().map(|copy| describe_copy(copy, &copy.tensor))),
        "inputs": node.inputs.iter().flatten().map(tensor).collect::<Result<Vec<_>>>()?,
        "outputs": node.outputs.iter().map(tensor).collect::<Result<Vec<_>>>()?,
    }))
}

fn memory(used: &MemoryUse) -> Json {
    let part = |(name, bytes): (&str, usize)| json!({ "name": name, "bytes": bytes, "size": Bytes(bytes).to_string() });
    let parts = [
        ("imported weights", used.imported),
        ("copied weights", used.weights - used.imported),
        ("state", used.state),
        ("working", used.working),
    ];
    json!({
        "device": used.device,
        "bytes": used.total(),
        "size": Bytes(used.total()).to_string(),
        "parts": parts.map(part),
        "arena": format!("arena {}, peak live {}", Bytes(used.arena), Bytes(used.peak_live)),
    })
}
