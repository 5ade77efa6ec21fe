//! A plan for programs. docs/inspecting.md lists the keys.

use opdock::{MemoryUse, PlannedCopy, PlannedNode, Precision};
use serde_json::{Map, Value as Json, json};

use super::account::{Account, Entry, total};

pub fn of(account: &Account) -> Json {
    let plan = account.plan;
    let nodes = account
        .entries
        .iter()
        .flat_map(|entry| entry.parts.iter().map(move |part| node(entry, part)));
    let layers = account.sections().filter_map(|entries| {
        let copies = || entries.iter().flat_map(|entry| &entry.copies);
        Some(json!({
            "layer": entries[0].layer?,
            "devices": account.shares(entries),
            "copies": copies().count(),
            "copy_seconds": total(copies().map(|copy| copy.seconds)),
        }))
    });
    let totals = plan.memory().iter().map(|used| (used.device.clone(), json!(used.total())));
    // `json!` would copy each of these lists again.
    Json::from_iter([
        ("nodes", Json::from_iter(nodes)),
        ("copies", plan.copies().iter().map(copy).collect()),
        ("memory", totals.collect()),
        ("memory_use", plan.memory().iter().map(memory_use).collect()),
        ("seconds", json!(plan.seconds())),
        ("devices", json!(account.shares(&account.entries))),
        ("layers", layers.collect()),
        ("fallbacks", json!(account.fallbacks)),
    ])
}

fn node(entry: &Entry, part: &PlannedNode) -> Json {
    let refusals = part.refusals.iter().map(|(device, why)| (device.clone(), json!(why)));
    let alternatives =
        part.alternatives.iter().map(|other| (other.device.clone(), json!(other.seconds)));
    json!({
        "name": part.name,
        "op": part.op,
        "device": part.device,
        "reason": part.reason,
        "refusals": Map::from_iter(refusals),
        "seconds": part.seconds,
        "alternatives": Map::from_iter(alternatives),
        "reduced_precision": part.precision == Precision::Reduced,
        "source": entry.node.name,
        "inserted": part.inserted,
        "lowered_from": part.lowered_from,
        "group": part.group,
        "fusion": part.fusion,
    })
}

fn copy(copy: &PlannedCopy) -> Json {
    let PlannedCopy { tensor, from, to, bytes, reader, seconds, shared, .. } = copy;
    json!({
        "tensor": tensor, "from": from, "to": to, "bytes": bytes,
        "reader": reader, "seconds": seconds, "shared": shared,
    })
}

fn memory_use(used: &MemoryUse) -> Json {
    let MemoryUse { device, weights, imported, state, working, arena, peak_live, .. } = used;
    json!({
        "device": device, "weights": weights, "imported": imported, "copied": weights - imported,
        "state": state, "working": working, "arena": arena, "peak_live": peak_live,
    })
}
