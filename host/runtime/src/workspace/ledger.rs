//! The record of what a workspace's plans hold on each device.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use opdock_sdk::Usage;

use super::{Home, Slab};
use crate::Device;

/// Homes last as long as the workspace. An arena's slab lasts while a plan or session uses it.
#[derive(Default)]
pub struct Ledger {
    homes: HashMap<usize, Vec<Arc<Home>>>,
    /// The slabs that new plans share, by device id, usage and position in the arena.
    arenas: HashMap<(String, Usage, usize), Weak<Slab>>,
    slabs: Vec<Weak<Slab>>,
}

impl Ledger {
    /// The homes of the resident with this identity, the first-made first.
    pub fn homes(&self, identity: usize) -> &[Arc<Home>] {
        self.homes.get(&identity).map_or(&[], Vec::as_slice)
    }

    pub fn add_home(&mut self, home: Home) -> Arc<Home> {
        let home = Arc::new(home);
        self.homes.entry(home.resident.identity()).or_default().push(home.clone());
        home
    }

    /// The bytes promised on this device, allocated yet or not.
    pub fn held(&self, device: &Device) -> usize {
        let slabs = self.slabs.iter().filter_map(Weak::upgrade);
        slabs.filter(|slab| slab.device == *device).map(|slab| slab.size()).sum()
    }

    /// The bytes of arenas on this device that a new plan can use too.
    pub fn shareable(&self, device: &Device) -> usize {
        let slabs = self.arenas.values().filter_map(Weak::upgrade);
        slabs.filter(|slab| slab.device == *device).map(|slab| slab.size()).sum()
    }

    pub fn new_slab(&mut self, device: &Device, usage: Usage, size: usize) -> Arc<Slab> {
        let slab = Arc::new(Slab::new(device.clone(), usage, size));
        self.slabs.retain(|slab| slab.strong_count() > 0);
        self.slabs.push(Arc::downgrade(&slab));
        slab
    }

    /// What [`arena_slab`](Self::arena_slab) would add to the bytes held.
    pub fn arena_growth(
        &self,
        device: &Device,
        usage: Usage,
        position: usize,
        size: usize,
    ) -> usize {
        match self.current(device, usage, position) {
            Some(slab) if slab.size() >= size || !slab.is_allocated() => {
                size.saturating_sub(slab.size())
            }
            _ => size,
        }
    }

    /// A slab of at least `size` bytes that other plans may use too.
    pub fn arena_slab(
        &mut self,
        device: &Device,
        usage: Usage,
        position: usize,
        size: usize,
    ) -> Arc<Slab> {
        self.current(device, usage, position).filter(|slab| slab.grow_to(size)).unwrap_or_else(
            || {
                let slab = self.new_slab(device, usage, size);
                self.arenas
                    .insert((device.id().to_owned(), usage, position), Arc::downgrade(&slab));
                slab
            },
        )
    }

    fn current(&self, device: &Device, usage: Usage, position: usize) -> Option<Arc<Slab>> {
        self.arenas.get(&(device.id().to_owned(), usage, position))?.upgrade()
    }
}
