//! A plan in the terms of the graph that was asked for: an entry for each of its nodes, which
//! answers for the nodes that the planner made of it and for the copies that those cause.

use std::collections::HashMap;

use opdock::{Graph, GraphNode, Origin, Plan, PlannedCopy, PlannedNode, Value};
use serde::Serialize;

use super::Planned;
use crate::placement::layer_of;

pub struct Account<'a> {
    pub title: &'a str,
    pub graph: &'a Graph,
    pub plan: &'a Plan,
    /// The ids of the workspace's devices, the best first.
    pub devices: Vec<&'a str>,
    /// In the graph's order.
    pub entries: Vec<Entry<'a>>,
    /// The costliest first.
    pub fallbacks: Vec<Fallback<'a>>,
    /// The entries in each group that has more than one.
    groups: HashMap<usize, Vec<usize>>,
}

pub struct Entry<'a> {
    pub node: &'a GraphNode,
    /// `None` outside a model's layers.
    pub layer: Option<usize>,
    /// The node itself and the conversions that serve it, or its lowered form. Never empty.
    pub parts: &'a [PlannedNode],
    /// The part that speaks for all.
    pub main: &'a PlannedNode,
    /// The copies that bring its inputs.
    pub copies: Vec<&'a PlannedCopy>,
}

/// The nodes of one op that a device would not take for one reason.
#[derive(Serialize)]
pub struct Fallback<'a> {
    pub op: &'a str,
    pub refused_by: &'a str,
    pub reason: &'a str,
    /// Where they run: `refused_by` itself, if they were lowered there.
    pub device: &'a str,
    pub nodes: Vec<&'a str>,
    /// The time of the nodes themselves.
    pub node_seconds: f64,
    /// That of their copies from and to `refused_by`, and of the launch after each such crossing.
    pub detour_seconds: f64,
}

/// What some entries do on one device.
#[derive(Serialize)]
pub struct Share<'a> {
    pub device: &'a str,
    /// Views do not count.
    pub nodes: usize,
    pub seconds: f64,
}

impl<'a> Account<'a> {
    pub fn of(planned: &'a Planned) -> Self {
        let Planned { title, is_model, graph, plan, workspace } = planned;
        let mut incoming: HashMap<&str, Vec<_>> = HashMap::new();
        for copy in plan.copies() {
            if let Some(reader) = &copy.reader {
                incoming.entry(reader).or_default().push(copy);
            }
        }
        let entry = |parts: &'a [PlannedNode]| {
            let node = &graph.nodes()[parts[0].source];
            let main = parts.iter().max_by_key(|part| {
                (part.group.is_some(), !part.inserted, part.lowered_from.is_some())
            });
            Entry {
                node,
                layer: layer_of(&node.name).filter(|_| *is_model),
                parts,
                main: main.unwrap_or(&parts[0]),
                copies: parts
                    .iter()
                    .filter_map(|part| incoming.remove(&*part.name))
                    .flatten()
                    .collect(),
            }
        };
        let entries: Vec<_> =
            plan.nodes().chunk_by(|a, b| a.source == b.source).map(entry).collect();
        let mut groups: HashMap<_, Vec<_>> = HashMap::new();
        for (index, entry) in entries.iter().enumerate() {
            if let Some(group) = entry.main.group {
                groups.entry(group).or_default().push(index);
            }
        }
        groups.retain(|_, members| members.len() > 1);
        let devices = workspace.devices().map(|device| device.id()).collect();
        let fallbacks = fallbacks(planned, &entries);
        Self { title, graph, plan, devices, entries, fallbacks, groups }
    }

    /// The entries that run as one kernel with this one, itself included; none if it runs alone.
    pub fn fused_with(&self, entry: &Entry) -> &[usize] {
        entry.main.group.and_then(|group| self.groups.get(&group)).map_or(&[], Vec::as_slice)
    }

    /// The entry that computes a value, if a node does.
    pub fn producer(&self, value: Value) -> Option<usize> {
        let Ok(Origin::Node(node)) = self.graph.origin(value) else { return None };
        self.entries.binary_search_by_key(node, |entry| entry.main.source).ok()
    }

    /// Whether the entry reads this input from another device. A view is where its base is.
    pub fn crosses(&self, entry: &Entry, input: Value) -> bool {
        let maker = |value| Some(&self.entries[self.producer(value)?]);
        let mut makers = std::iter::successors(maker(input), |view| maker(view.node.inputs[0]?));
        let base = makers.find(|maker| !maker.is_idle() || !maker.node.schema.is_view());
        !entry.is_idle() && base.is_some_and(|base| base.main.device != entry.main.device)
    }

    /// The runs of entries that are in one layer, or in none.
    pub fn sections(&self) -> impl Iterator<Item = &[Entry<'a>]> {
        self.entries.chunk_by(|a, b| a.layer == b.layer)
    }

    /// The devices that do any of these entries' work.
    pub fn shares(&self, entries: &[Entry]) -> Vec<Share<'a>> {
        let share = |&device: &&'a str| {
            let parts = entries.iter().flat_map(|entry| entry.parts);
            let parts = parts.filter(|part| part.device == device && part.group.is_some());
            Share {
                device,
                nodes: parts.clone().count(),
                seconds: total(parts.map(|part| part.seconds)),
            }
        };
        self.devices.iter().map(share).filter(|share| share.nodes > 0).collect()
    }

    /// A device's place among the devices, which chooses its colour.
    pub fn rank(&self, device: &str) -> usize {
        self.devices.iter().position(|id| *id == device).unwrap_or(0)
    }
}

impl Entry<'_> {
    /// Whether it needs no kernel.
    pub fn is_idle(&self) -> bool {
        self.main.group.is_none()
    }

    pub fn seconds(&self) -> f64 {
        total(self.parts.iter().map(|part| part.seconds))
    }

    /// Its predicted time on a device, if that can compute it.
    pub fn seconds_on(&self, device: &str) -> Option<f64> {
        if device == self.main.device {
            return Some(self.seconds());
        }
        let estimate = self.main.alternatives.iter().find(|estimate| estimate.device == device);
        estimate.map(|estimate| estimate.seconds)
    }

    pub fn copy_seconds(&self) -> f64 {
        total(self.copies.iter().map(|copy| copy.seconds))
    }
}

impl Fallback<'_> {
    pub fn seconds(&self) -> f64 {
        self.node_seconds + self.detour_seconds
    }
}

/// The sum of the predictions that there are.
pub fn total(seconds: impl Iterator<Item = Option<f64>>) -> f64 {
    // `sum` would give −0 for none.
    seconds.flatten().fold(0.0, |sum, seconds| sum + seconds)
}

/// A node falls back where a device that ranks above its own refused it, or where it is lowered.
fn fallbacks<'a>(planned: &'a Planned, entries: &[Entry<'a>]) -> Vec<Fallback<'a>> {
    let devices: Vec<_> = planned.workspace.devices().collect();
    let mut outgoing: HashMap<&str, Vec<&PlannedCopy>> = HashMap::new();
    for copy in planned.plan.copies() {
        outgoing.entry(&copy.tensor).or_default().push(copy);
    }
    let crossing = |copies: Vec<&PlannedCopy>| {
        let target =
            copies.first().and_then(|copy| devices.iter().find(|device| device.id() == copy.to));
        let launch = target.map(|device| device.calibration().run_seconds);
        total(copies.iter().map(|copy| copy.seconds).chain([launch]))
    };

    let mut found = HashMap::new();
    for entry @ Entry { node, main, .. } in entries {
        let mut better = devices.iter().take_while(|device| device.id() != main.device);
        let refusal =
            better.find_map(|device| main.refusals.iter().find(|(id, _)| id == device.id()));
        let (refused_by, reason): (&str, &str) = match refusal {
            Some((device, reason)) => (device, reason),
            None if main.lowered_from.is_some() => (&main.device, "it is lowered there"),
            None => continue,
        };
        let (op, device) = (node.schema.name, main.device.as_str());
        let fallback = found.entry((op, refused_by, reason, device)).or_insert_with(|| {
            let (nodes, node_seconds, detour_seconds) = Default::default();
            Fallback { op, refused_by, reason, device, nodes, node_seconds, detour_seconds }
        });
        fallback.nodes.push(&node.name);
        fallback.node_seconds += entry.seconds();
        if refused_by != device {
            let there = entry.copies.iter().copied().filter(|copy| copy.from == refused_by);
            let results = entry.parts.iter().flat_map(|part| &part.outputs);
            let back = results.filter_map(|name| outgoing.get(name.as_str())).flatten().copied();
            let back = back.filter(|copy| copy.to == refused_by);
            fallback.detour_seconds += crossing(there.collect()) + crossing(back.collect());
        }
    }
    let mut found: Vec<_> = found.into_values().collect();
    found.sort_by(|a, b| b.seconds().total_cmp(&a.seconds()).then(a.nodes.cmp(&b.nodes)));
    found
}
