//! Enters an accepted layout in the workspace's ledger.

use std::collections::HashMap;
use std::sync::Arc;

use super::memory::{Layout, holds_homes};
use super::schedule::{Kind, Schedule};
use crate::workspace::{Guard, Home, Ledger, Member, Region};

/// A plan's memory.
pub struct Memory {
    /// For each local; `None` where it has no bytes.
    pub regions: Vec<Option<Region>>,
    /// The parts of the shared arenas that the plan uses.
    pub arenas: Vec<Region>,
    /// Empty unless the workspace has guards.
    pub guards: Vec<Guard>,
}

/// Gives every resident local its home.
pub fn commit(
    schedule: &mut Schedule,
    layout: &Layout,
    members: &[Member],
    ledger: &mut Ledger,
    guard: bool,
) -> Memory {
    let mut memory = Memory { regions: Vec::new(), arenas: Vec::new(), guards: Vec::new() };
    let mut slabs = HashMap::new();
    for (&(device, usage), arena) in &layout.arenas {
        for (position, &size) in arena.sizes().iter().enumerate() {
            let slab = if holds_homes(usage) {
                ledger.new_slab(&members[device].device, usage, size)
            } else {
                let slab = ledger.arena_slab(&members[device].device, usage, position, size);
                memory.arenas.push(Region::new(&slab, 0..size));
                slab
            };
            slabs.insert((device, usage, position), slab);
        }
    }
    for (local, slot) in schedule.locals.iter_mut().zip(&layout.slots) {
        let mut guards = Vec::new();
        let mut region = slot.map(|slot| {
            let (position, start) = slot.spot;
            let (slab, end) = (&slabs[&(local.device, slot.usage, position)], start + local.bytes);
            if guard {
                let margin = layout.arenas[&(local.device, slot.usage)].margin();
                let sides = [
                    ("before", start - margin / 2..start),
                    ("after", end + local.padding..start + slot.size - margin / 2),
                ];
                guards.extend(sides.map(|(side, bytes)| Guard {
                    region: Region::new(slab, bytes),
                    place: format!("{side} {:?}", local.name),
                }));
            }
            Region::new(slab, start..end)
        });
        if let Kind::Resident { resident, home, packing, spilled } = &mut local.kind {
            if let Some(region) = region {
                *home = Some(ledger.add_home(Home {
                    name: local.name.clone(),
                    device: local.device,
                    region,
                    packing: *packing,
                    spilled: *spilled,
                    guards,
                    resident: resident.clone(),
                    loaded: false.into(),
                    poisoned: false.into(),
                }));
            }
            region = home.as_ref().map(|home: &Arc<Home>| home.region.clone());
            guards = home.iter().flat_map(|home| home.guards.clone()).collect();
        }
        memory.regions.push(region);
        memory.guards.extend(guards);
    }
    memory
}
