//! Assigns memory. Working tensors share an arena by liveness; inputs, outputs and new homes are
//! laid end to end.

use std::collections::BTreeMap;

use opdock_sdk::{Role, Usage};

use super::arena::{Arena, Spot};
use super::schedule::{Kind, Local, Schedule, Step};
use crate::workspace::{Ledger, Member};

/// Weights are spread over buffers of about this size, which drivers find more easily than one.
const WEIGHT_BUFFER: usize = 1 << 30;

/// The least distance between tensors under [`Policy::guard`](crate::Policy::guard).
const GUARD_BYTES: usize = 1024;

/// Where a local lives.
#[derive(Clone, Copy)]
pub struct Slot {
    pub usage: Usage,
    pub spot: Spot,
    /// With its padding, alignment and guard.
    pub size: usize,
}

pub struct Layout {
    /// For each local; `None` where it has no bytes, or a home already.
    pub slots: Vec<Option<Slot>>,
    /// By device and usage.
    pub arenas: BTreeMap<(usize, Usage), Arena>,
}

/// Whether buffers of this usage hold homes, and not memory that plans share.
pub fn holds_homes(usage: Usage) -> bool {
    matches!(usage, Usage::Weights | Usage::State)
}

impl Layout {
    /// The bytes that this layout would add to what the workspace holds on a device.
    pub fn growth(&self, device: usize, member: &Member, ledger: &Ledger) -> usize {
        let arenas = self.arenas.iter().filter(|((other, _), _)| *other == device);
        let buffers = arenas.flat_map(|((_, usage), arena)| {
            arena.sizes().iter().enumerate().map(move |buffer| (*usage, buffer))
        });
        buffers
            .map(|(usage, (position, &size))| match holds_homes(usage) {
                true => size,
                false => ledger.arena_growth(&member.device, usage, position, size),
            })
            .sum()
    }
}

/// When a local is in use, in ticks: each copy and each group is one.
#[derive(Clone, Copy)]
struct Life {
    first: usize,
    last: usize,
    is_read: bool,
}

pub fn assign(schedule: &Schedule, members: &[Member], guard: bool) -> Layout {
    let lives = lives(schedule);
    // At one tick, all takes come before any release, the largest take first.
    let mut events = Vec::new();
    for (id, (local, life)) in schedule.locals.iter().zip(&lives).enumerate() {
        let Some((usage, life)) = life.and_then(|life| Some((usage(local, life)?, life))) else {
            continue;
        };
        events.push((life.first, false, std::cmp::Reverse(local.bytes), id, usage));
        if usage == Usage::Work && !local.is_output && !guard {
            events.push((life.last, true, std::cmp::Reverse(0), id, usage));
        }
    }
    events.sort_unstable();

    let mut layout = Layout { slots: vec![None; lives.len()], arenas: BTreeMap::new() };
    for (_, _, _, id, usage) in events {
        let local = &schedule.locals[id];
        let buffers = members[local.device].device.info().buffers;
        let margin = if guard { GUARD_BYTES.next_multiple_of(buffers.alignment) } else { 0 };
        let capacity =
            if holds_homes(usage) { buffers.max_size.min(WEIGHT_BUFFER) } else { buffers.max_size };
        let arena = layout
            .arenas
            .entry((local.device, usage))
            .or_insert_with(|| Arena::new(capacity, margin));
        match layout.slots[id] {
            Some(slot) => arena.give_back(slot.spot, slot.size),
            None => {
                let size =
                    (local.bytes + local.padding).next_multiple_of(buffers.alignment) + margin;
                layout.slots[id] = Some(Slot { usage, spot: arena.take(size), size });
            }
        }
    }
    layout
}

fn usage(local: &Local, life: Life) -> Option<Usage> {
    let usage = match &local.kind {
        Kind::Input => Usage::Upload,
        Kind::Resident { home: Some(_), .. } => return None,
        Kind::Resident { resident, .. } if resident.role() == Role::State => Usage::State,
        Kind::Resident { .. } => Usage::Weights,
        Kind::Working if local.is_output && !life.is_read => Usage::Download,
        Kind::Working => Usage::Work,
    };
    (local.bytes > 0).then_some(usage)
}

fn lives(schedule: &Schedule) -> Vec<Option<Life>> {
    let mut lives = vec![None; schedule.locals.len()];
    let mut touch = |local: u32, tick: usize, is_read: bool| {
        let life = lives[local as usize].get_or_insert(Life { first: tick, last: tick, is_read });
        life.last = tick;
        life.is_read |= is_read;
    };
    let mut tick = 0;
    for step in &schedule.steps {
        match step {
            Step::Copy { from, to } => {
                touch(*from, tick, false);
                touch(*to, tick, false);
                tick += 1;
            }
            Step::Run(split) => {
                for (fusion, scratch) in &split.groups {
                    for node in fusion.nodes.iter().map(|&index| &split.nodes[index]) {
                        node.inputs
                            .iter()
                            .flatten()
                            .for_each(|input| touch(input.storage, tick, true));
                        node.outputs.iter().for_each(|output| touch(output.storage, tick, false));
                    }
                    scratch.iter().for_each(|&scratch| touch(scratch, tick, true));
                    tick += 1;
                }
            }
        }
    }
    lives
}
