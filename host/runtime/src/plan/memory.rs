//! Assigns memory. Working tensors share an arena by liveness; inputs, outputs and new homes are
//! laid end to end.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use opdock_sdk::{Role, Usage};

use super::arena::{Arena, Spot};
use super::schedule::{Kind, Local, Schedule, Step};
use super::tighten::{Tenant, tighten};
use crate::platform::page_size;
use crate::workspace::{Form, Ledger, Member};

/// Weights are spread over buffers of about this size, which drivers find more easily than one.
const WEIGHT_BUFFER: usize = 1 << 30;

/// The least distance between tensors under [`Policy::guard`](crate::Policy::guard).
const GUARD_BYTES: usize = 1024;

/// Where a local lives.
#[derive(Clone, Copy)]
pub enum Slot {
    /// It has no bytes, or a home already.
    None,
    /// `size` includes its padding, alignment and guard.
    Arena { usage: Usage, spot: Spot, size: usize },
    /// At this offset in the host's memory that the plan's devices share.
    Shared(usize),
    /// In its mapped file.
    Imported,
}

/// What a layout needs on one device.
#[derive(Default)]
pub struct Needs {
    pub arenas: BTreeMap<Usage, Arena>,
    /// The pages of the weights that it imports.
    pub imported: usize,
    pub shares: bool,
    /// The most bytes of the working arena that are in use at once.
    pub peak_live: usize,
    live: usize,
}

pub struct Layout {
    /// For each local.
    pub slots: Vec<Slot>,
    /// For each device.
    pub needs: Vec<Needs>,
    /// The size of the host's memory that devices share.
    pub shared_bytes: usize,
}

/// Whether buffers of this usage hold homes, and not memory that plans share.
pub fn holds_homes(usage: Usage) -> bool {
    matches!(usage, Usage::Weights | Usage::State)
}

impl Layout {
    /// The bytes that this layout would add to what the workspace holds on a device.
    pub fn growth(&self, device: usize, member: &Member, ledger: &Ledger) -> usize {
        let needs = &self.needs[device];
        let mut growth = needs.imported + if needs.shares { self.shared_bytes } else { 0 };
        for (&usage, arena) in &needs.arenas {
            for (position, &size) in arena.sizes().iter().enumerate() {
                growth += if holds_homes(usage) {
                    size
                } else {
                    ledger.arena_growth(&member.device, usage, position, size)
                };
            }
        }
        growth
    }

    /// The size of a device's arenas for inputs, outputs and working tensors.
    pub fn working(&self, device: usize) -> usize {
        let arenas = self.needs[device].arenas.iter().filter(|(usage, _)| !holds_homes(**usage));
        arenas.flat_map(|(_, arena)| arena.sizes()).sum()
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
    let needs = members.iter().map(|_| Needs::default()).collect();
    let mut layout =
        Layout { slots: vec![Slot::None; schedule.locals.len()], needs, shared_bytes: 0 };
    let lives = lives(schedule);
    let (mut events, mut shared) = (Vec::new(), HashMap::new());
    for (id, (local, life)) in schedule.locals.iter().zip(&lives).enumerate() {
        let Some((usage, life)) = life.and_then(|life| Some((usage(local, life)?, life))) else {
            continue;
        };
        let needs = &mut layout.needs[local.device];
        if let Some(piece) = local.shared {
            let offset = *shared.entry(piece).or_insert(layout.shared_bytes);
            let end = (offset + local.bytes).next_multiple_of(page_size());
            (layout.slots[id], layout.shared_bytes, needs.shares) =
                (Slot::Shared(offset), layout.shared_bytes.max(end), true);
        } else if let Form::Imported { .. } = local.form {
            layout.slots[id] = Slot::Imported;
            needs.imported += local.bytes + 2 * page_size();
        } else {
            // At one tick, all takes come before any release, the largest take first.
            events.push((life.first, false, Reverse(local.bytes), id, usage));
            if usage == Usage::Work && !local.is_output && !guard {
                events.push((life.last, true, Reverse(0), id, usage));
            }
        }
    }
    events.sort_unstable();

    for (_, _, _, id, usage) in events {
        let local = &schedule.locals[id];
        let (needs, buffers) =
            (&mut layout.needs[local.device], members[local.device].device.info().buffers);
        let margin = if guard { GUARD_BYTES.next_multiple_of(buffers.alignment) } else { 0 };
        let capacity =
            if holds_homes(usage) { buffers.max_size.min(WEIGHT_BUFFER) } else { buffers.max_size };
        let arena = needs.arenas.entry(usage).or_insert_with(|| Arena::new(capacity, margin));
        if let Slot::Arena { spot, size, .. } = layout.slots[id] {
            arena.give_back(spot, size);
            needs.live -= size;
        } else {
            let size = (local.bytes + local.padding).next_multiple_of(buffers.alignment) + margin;
            layout.slots[id] = Slot::Arena { usage, spot: arena.take(size), size };
            needs.live += if usage == Usage::Work { size } else { 0 };
            needs.peak_live = needs.peak_live.max(needs.live);
        }
    }
    for device in (0..members.len()).filter(|_| !guard) {
        tighten_arena(&mut layout, device, schedule, &lives);
    }
    layout
}

/// Lays a device's working arena out again, if it is one buffer and wastes over a fiftieth.
fn tighten_arena(layout: &mut Layout, device: usize, schedule: &Schedule, lives: &[Option<Life>]) {
    let needs = &mut layout.needs[device];
    let Some(arena) = needs.arenas.get_mut(&Usage::Work) else { return };
    let (good_enough, &[current]) = (needs.peak_live + needs.peak_live / 50, arena.sizes()) else {
        return;
    };
    if current <= good_enough {
        return;
    }
    let end = lives.iter().flatten().map(|life| life.last).max().unwrap_or(0);
    let (mut spots, mut tenants) = (Vec::new(), Vec::new());
    for ((slot, local), life) in layout.slots.iter_mut().zip(&schedule.locals).zip(lives) {
        if let (Slot::Arena { usage: Usage::Work, spot, size }, Some(life), true) =
            (slot, life, local.device == device)
        {
            tenants.push(Tenant {
                size: *size,
                ticks: life.first..=if local.is_output { end } else { life.last },
            });
            spots.push(spot);
        }
    }
    if let Some((offsets, size)) =
        tighten(&tenants, good_enough).filter(|(_, size)| *size < current)
    {
        spots.into_iter().zip(offsets).for_each(|(spot, offset)| spot.1 = offset);
        arena.shrink_to(size);
    }
}

fn usage(local: &Local, life: Life) -> Option<Usage> {
    let usage = match &local.kind {
        Kind::Input => Usage::Upload,
        Kind::Resident { home: Some(_), .. } => return None,
        Kind::Resident { resident, .. } if resident.role() == Role::State => Usage::State,
        Kind::Resident { .. } => Usage::Weights,
        Kind::Working if local.is_output && !life.is_read => Usage::Download,
        Kind::Working | Kind::Streamed(_) => Usage::Work,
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
            Step::Stream { to, .. } => {
                touch(*to, tick, false);
                tick += 1;
            }
            Step::Copy { from, to, .. } => {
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
