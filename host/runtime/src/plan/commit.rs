//! Enters an accepted layout in the workspace's ledger.

use std::collections::HashMap;
use std::sync::Arc;

use memmap2::MmapRaw;
use opdock_sdk::Usage;

use super::memory::{Layout, Slot, holds_homes};
use super::schedule::{Kind, Local, Schedule};
use crate::registry::HostPages;
use crate::workspace::{Form, Guard, Home, Ledger, Member, Region, Resident, Slab};
use crate::{Data, Device, Error, Result};

/// A plan's memory.
#[derive(Default)]
pub struct Memory {
    /// For each local; `None` where it has no bytes.
    pub regions: Vec<Option<Region>>,
    /// The parts of the arenas that the plan uses.
    pub arenas: Vec<Region>,
    /// Empty unless the workspace has guards.
    pub guards: Vec<Guard>,
    /// The ledger's when the plan was entered.
    pub generation: usize,
}

/// Also gives every resident local its home.
pub fn commit(
    schedule: &mut Schedule,
    layout: &Layout,
    members: &[Member],
    ledger: &mut Ledger,
) -> Result<Memory> {
    let mut memory = Memory { generation: ledger.generation, ..Memory::default() };
    let shared_pages =
        (layout.shared_bytes > 0).then(|| anonymous_pages(layout.shared_bytes)).transpose()?;
    let (mut slabs, mut shared) = (HashMap::new(), HashMap::new());
    for (index, (needs, Member { device, .. })) in layout.needs.iter().zip(members).enumerate() {
        for (&usage, arena) in &needs.arenas {
            for (position, &size) in arena.sizes().iter().enumerate() {
                let slab = if holds_homes(usage) {
                    ledger.add_slab(Slab::new(device, usage, size))
                } else {
                    let slab = ledger.arena_slab(device, usage, position, size);
                    memory.arenas.push(Region::new(&slab, 0..size));
                    slab
                };
                slabs.insert((index, usage, position), slab);
            }
        }
        if let Some(pages) = shared_pages.clone().filter(|_| needs.shares) {
            let slab = ledger.add_slab(Slab::importing(device, Usage::Work, pages));
            memory.arenas.push(Region::new(&slab, 0..layout.shared_bytes));
            shared.insert(index, slab);
        }
    }
    for (local, slot) in schedule.locals.iter_mut().zip(&layout.slots) {
        let mut guards = Vec::new();
        let mut region = match *slot {
            Slot::None => None,
            Slot::Shared(start) => {
                Some(Region::new(&shared[&local.device], start..start + local.bytes))
            }
            Slot::Imported => imported_region(local, &members[local.device].device, ledger),
            Slot::Arena { usage, spot: (position, start), size } => {
                let (slab, end) = (&slabs[&(local.device, usage, position)], start + local.bytes);
                // The margin between two tensors is half each one's guard.
                let half = layout.needs[local.device].arenas[&usage].margin() / 2;
                if half > 0 {
                    let sides = [
                        ("before", start - half..start),
                        ("after", end + local.padding..start + size - half),
                    ];
                    let guard = |(side, bytes)| Guard {
                        region: Region::new(slab, bytes),
                        place: format!("{side} {:?}", local.name),
                    };
                    guards.extend(sides.map(guard));
                }
                Some(Region::new(slab, start..end))
            }
        };
        if let Kind::Resident { resident, home } = &mut local.kind {
            if let Some(region) = region {
                *home = Some(ledger.add_home(Home {
                    name: local.name.to_string(),
                    device: local.device,
                    region,
                    form: local.form,
                    guards,
                    resident: resident.clone(),
                    loaded: false.into(),
                    poisoned: false.into(),
                }));
            }
            region = home.as_ref().map(|home| home.region.clone());
            guards = home.iter().flat_map(|home| home.guards.clone()).collect();
        }
        memory.regions.push(region);
        memory.guards.extend(guards);
    }
    Ok(memory)
}

fn anonymous_pages(size: usize) -> Result<HostPages> {
    let map = memmap2::MmapMut::map_anon(size)
        .map_err(|error| Error::NoRoom(format!("the host has no memory to share: {error}")))?;
    let map = Arc::new(MmapRaw::from(map));
    Ok(HostPages::around(
        std::ptr::slice_from_raw_parts(map.as_mut_ptr(), size),
        1,
        false,
        Some(map),
    )
    .0)
}

/// A slab of the pages around a constant in its file, and the constant's part of it.
fn imported_region(local: &Local, device: &Device, ledger: &mut Ledger) -> Option<Region> {
    let (Kind::Resident { resident: Resident::Constant(constant), .. }, Form::Imported { lead }) =
        (&local.kind, local.form)
    else {
        return None;
    };
    let alignment = device.useful_import()?.alignment.max(device.info().buffers.alignment);
    let (pages, offset) =
        HostPages::around(constant.as_bytes(), alignment, true, Some(Arc::new(constant.clone())));
    let slab = ledger.add_slab(Slab::importing(device, Usage::Weights, pages));
    Some(Region::new(&slab, offset - lead..offset + constant.bytes()))
}
