//! A plan for a terminal: its nodes, then its fallbacks, its time and its memory.
//!
//! A node has one row, with its predicted time on each device. Its copies, its fusion, and a reason
//! that is too long for the row go on lines beneath it.

use std::collections::HashMap;

use anyhow::Result;
use opdock::{Bytes, MemoryUse, PlannedCopy};

use super::account::{Account, Entry, Fallback, total};
use crate::layout::{self, WIDTH};
use crate::output;
use crate::units::{count, time};

/// Layers that are planned alike, each as its entries that do work; or entries outside any layer.
struct Alike<'a> {
    layers: Vec<usize>,
    members: Vec<Vec<&'a Entry<'a>>>,
}

/// A row of the table, with the lines that go above and beneath it.
#[derive(Default)]
struct Row {
    heading: Option<String>,
    cells: Vec<String>,
    reason: String,
    notes: Vec<String>,
}

/// Unless `every_node`, a model's views are left out and its like layers are shown once.
pub fn write(account: &Account, every_node: bool) -> Result<()> {
    let header =
        ["node", "op", "device"].iter().chain(&account.devices).map(|cell| cell.to_string());
    let mut rows = vec![Row { cells: header.collect(), reason: "why".into(), ..Row::default() }];
    if every_node || account.entries.iter().all(|entry| entry.layer.is_none()) {
        rows.extend(account.entries.iter().map(|entry| row(account, &[entry], None)));
    } else {
        rows.extend(alike(account).iter().flat_map(|alike| layer_rows(account, alike)));
    }
    let lines = layout::columns(rows.iter().map(|row| &row.cells[..]), 3);
    let mut reason_above = "";
    for (Row { heading, reason, notes, .. }, line) in rows.iter().zip(lines) {
        heading.iter().try_for_each(|heading| layout::paragraph(heading, 0))?;
        let fits = line.chars().count() + 2 + reason.chars().count() <= WIDTH;
        if fits {
            output::line(format_args!("{line}  {reason}"))?;
        } else if reason == reason_above && heading.is_none() {
            output::line(format_args!("{line}  as above"))?;
        } else {
            output::line(line)?;
            layout::paragraph(reason, 6)?;
        }
        notes.iter().try_for_each(|note| layout::paragraph(note, 6))?;
        reason_above = reason;
    }
    for copy in account.plan.copies().iter().filter(|copy| copy.reader.is_none()) {
        layout::paragraph(&format!("then {}", describe_copy(copy, &copy.tensor)), 0)?;
    }
    output::line("")?;
    summary(account)
}

/// The fallbacks, the time and the memory.
pub fn summary(account: &Account) -> Result<()> {
    for fallback in &account.fallbacks {
        layout::paragraph(&format!("fallback: {}", describe_fallback(fallback)), 0)?;
    }
    if !account.fallbacks.is_empty() {
        output::line("")?;
    }
    let seconds = account.plan.seconds().unwrap_or(0.0);
    layout::paragraph(&format!("predicted for {}: {}", account.title, time(seconds)), 0)?;
    let costs: Vec<_> = costs(account)
        .into_iter()
        .map(|(what, seconds)| [format!("  {what}"), time(seconds)])
        .collect();
    layout::table(&costs, 1)?;
    output::line("")?;

    let header = [
        "memory",
        "total",
        "weights",
        "imported",
        "copied",
        "state",
        "working",
        "arena",
        "peak live",
    ];
    let row = |used: &MemoryUse| {
        let MemoryUse { weights, imported, state, working, arena, peak_live, .. } = *used;
        let sizes =
            [used.total(), weights, imported, weights - imported, state, working, arena, peak_live];
        [used.device.clone()].into_iter().chain(sizes.map(|size| Bytes(size).to_string())).collect()
    };
    let mut rows = vec![header.map(String::from).to_vec()];
    rows.extend(account.plan.memory().iter().map(row));
    Ok(layout::table(&rows, 1)?)
}

/// The parts of the predicted time.
pub fn costs(account: &Account) -> Vec<(String, f64)> {
    let (shares, copies) = (account.shares(&account.entries), account.plan.copies());
    let mut costs: Vec<_> = shares
        .iter()
        .map(|share| {
            (format!("{} on {}", count(share.nodes, "node", "nodes"), share.device), share.seconds)
        })
        .collect();
    if !copies.is_empty() {
        let bytes = Bytes(copies.iter().filter(|copy| !copy.shared).map(|copy| copy.bytes).sum());
        let what = format!("{}, moving {bytes}", count(copies.len(), "copy", "copies"));
        costs.push((what, total(copies.iter().map(|copy| copy.seconds))));
    }
    let rest = account.plan.seconds().unwrap_or(0.0) - costs.iter().map(|cost| cost.1).sum::<f64>();
    costs.push(("launches, inputs and outputs".to_owned(), rest.max(0.0)));
    costs
}

pub fn describe_fallback(fallback: &Fallback) -> String {
    let Fallback { op, refused_by, reason, device, nodes, detour_seconds, .. } = fallback;
    let which = match nodes[..] {
        [name] => format!("{op} {name:?}"),
        _ => format!("{} {op} nodes", nodes.len()),
    };
    let cost = time(fallback.seconds());
    if refused_by == device {
        return format!("{which} lowered on {device}: {cost}");
    }
    let detour = time(*detour_seconds);
    format!(
        "{which} on {device}: {cost}, of which {detour} for copies and launches ({refused_by}: {reason})"
    )
}

pub fn describe_copy(copy: &PlannedCopy, tensor: &str) -> String {
    let PlannedCopy { from, to, bytes, shared, .. } = copy;
    let (verb, cost) = (if *shared { "share" } else { "copy" }, time(copy.seconds.unwrap_or(0.0)));
    format!("{verb} {tensor} from {from} to {to}: {}, {cost}", Bytes(*bytes))
}

/// Sorts the layers into those that read the same but for their times, which follow their dtypes.
fn alike<'a>(account: &'a Account) -> Vec<Alike<'a>> {
    let (mut all, mut places) = (Vec::new(), HashMap::new());
    for section in account.sections() {
        let entries: Vec<_> = section.iter().filter(|entry| !entry.is_idle()).collect();
        let layer = section[0].layer;
        let words = |entry: &&Entry| {
            let Row { mut cells, reason, notes, .. } = row(account, &[entry], layer);
            cells.truncate(3);
            (cells, reason, notes)
        };
        let place = match layer {
            Some(_) => {
                *places.entry(Vec::from_iter(entries.iter().map(words))).or_insert(all.len())
            }
            None => all.len(),
        };
        if place == all.len() {
            all.push(Alike { layers: Vec::new(), members: Vec::new() });
        }
        all[place].layers.extend(layer);
        all[place].members.push(entries);
    }
    all
}

fn layer_rows(account: &Account, Alike { layers, members }: &Alike) -> Vec<Row> {
    let across = |index: usize| Vec::from_iter(members.iter().map(|entries| entries[index]));
    let mut rows: Vec<_> = (0..members[0].len())
        .map(|index| row(account, &across(index), layers.first().copied()))
        .collect();
    if let (Some(first), false) = (rows.first_mut(), layers.is_empty()) {
        let seconds: f64 =
            members.iter().flatten().map(|entry| entry.seconds() + entry.copy_seconds()).sum();
        let span = |run: &[usize]| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        };
        let spans = Vec::from_iter(layers.chunk_by(|a, b| a + 1 == *b).map(span)).join(", ");
        first.heading = Some(match layers.len() {
            1 => format!("layer {spans}: {}", time(seconds)),
            len => format!(
                "layers {spans}: {} each, {} in all",
                time(seconds / len as f64),
                time(seconds)
            ),
        });
    }
    rows
}

/// One row for the same node in several layers, with their mean times. The first is in `layer`,
/// whose prefix is left out of the names.
fn row(account: &Account, same: &[&Entry], layer: Option<usize>) -> Row {
    let entry @ Entry { node, main, parts, copies, .. } = same[0];
    let local = |text: &str| match layer {
        Some(layer) => text
            .replace(&format!("blk.{layer}."), "")
            .replace(&format!("blk.{}.", layer.wrapping_sub(1)), "the layer before's "),
        None => text.to_owned(),
    };
    let mean_on = |device: &&str| match same
        .iter()
        .map(|entry| entry.seconds_on(device))
        .sum::<Option<f64>>()
    {
        _ if entry.is_idle() => String::new(),
        Some(seconds) => time(seconds / same.len() as f64),
        None => "refused".to_owned(),
    };
    let indent = if layer.is_some() { "  " } else { "" };
    let mut cells = vec![
        format!("{indent}{}", local(&node.name)),
        node.schema.name.to_owned(),
        main.device.clone(),
    ];
    cells.extend(account.devices.iter().map(mean_on));

    let mut notes: Vec<_> =
        copies.iter().map(|copy| describe_copy(copy, &local(&copy.tensor))).collect();
    if parts.iter().any(|part| part.inserted) {
        let working = parts.iter().filter(|part| part.group.is_some());
        notes.push(format!(
            "runs as {}",
            Vec::from_iter(working.map(|part| part.op.as_str())).join(", ")
        ));
    }
    let fused = account.fused_with(entry);
    if fused.last().is_some_and(|&last| std::ptr::eq(&account.entries[last], entry)) {
        let names =
            Vec::from_iter(fused.iter().map(|&index| local(&account.entries[index].node.name)));
        let label =
            if main.fusion.is_empty() { String::new() } else { format!(" as {}", main.fusion) };
        notes.push(format!("fused{label}: {}", names.join(", ")));
    }
    Row { heading: None, cells, reason: local(&main.reason), notes }
}
