//! The record of what a workspace's plans hold on each device.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};

use opdock_sdk::Usage;

use super::{Budget, Home, Slab};
use crate::Device;

/// Homes last as long as the workspace and their device. An arena's slab lasts while a plan or session uses it.
pub struct Ledger {
    pub budgets: Vec<Budget>,
    /// For each device, the working memory that homes should leave free.
    pub reserved: Vec<usize>,
    /// Counts the times that promised memory was taken back. A plan from before is void.
    pub generation: usize,
    homes: HashMap<usize, Vec<Arc<Home>>>,
    /// The slabs that new plans share, by device id, usage and position in the arena.
    arenas: HashMap<(String, Usage, usize), Weak<Slab>>,
    slabs: Vec<Weak<Slab>>,
}

impl Ledger {
    pub fn new(budgets: Vec<Budget>, devices: usize) -> Self {
        let (homes, arenas, slabs) = Default::default();
        Self { budgets, reserved: vec![0; devices], generation: 0, homes, arenas, slabs }
    }

    /// Forgets every home that has no values yet, and frees the slabs that then serve no one.
    pub fn take_back(&mut self) {
        self.generation += 1;
        self.homes.values_mut().for_each(|homes| homes.retain(|home| home.is_loaded()));
        let kept: HashSet<_> =
            self.homes.values().flatten().map(|home| Arc::as_ptr(&home.region.slab)).collect();
        let is_kept = |slab: &Weak<Slab>| {
            kept.contains(&slab.as_ptr())
                || slab.upgrade().is_some_and(|slab| !slab.free_if_unused())
        };
        self.slabs.retain(is_kept);
        let left: HashSet<_> = self.slabs.iter().map(Weak::as_ptr).collect();
        self.arenas.retain(|_, slab| left.contains(&slab.as_ptr()));
    }

    pub fn forget(&mut self, is_gone: impl Fn(&Home) -> bool) {
        self.homes.values_mut().for_each(|homes| homes.retain(|home| !is_gone(home)));
    }

    /// The bytes that this device has really given.
    pub fn allocated(&self, device: &Device) -> usize {
        let slabs = self.slabs.iter().filter_map(Weak::upgrade);
        slabs
            .filter(|slab| slab.device == *device && slab.is_allocated())
            .map(|slab| slab.size())
            .sum()
    }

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

    pub fn add_slab(&mut self, slab: Slab) -> Arc<Slab> {
        let slab = Arc::new(slab);
        if self.slabs.len() == self.slabs.capacity() {
            self.slabs.retain(|slab| slab.strong_count() > 0);
        }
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
                let slab = self.add_slab(Slab::new(device, usage, size));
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
