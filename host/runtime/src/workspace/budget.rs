//! Turns heaps and the user's limits into budgets: each bounds what a set of devices hold together.

use super::Member;
use crate::DeviceKind;

/// The part of free memory that is left for drivers and for other programs.
const HEADROOM_DIVISOR: usize = 20;
const MAX_HEADROOM: usize = 1 << 30;

/// The most that some devices may hold between them.
#[derive(Clone, Debug)]
pub struct Budget {
    /// Positions in the workspace.
    pub devices: Vec<usize>,
    pub bytes: usize,
    /// Whether it is the user's limit, and not the free memory.
    pub is_limit: bool,
}

impl Budget {
    /// The sum of a figure over its devices.
    pub fn total(&self, figure: impl Fn(usize) -> usize) -> usize {
        self.devices.iter().fold(0, |sum, &device| sum.saturating_add(figure(device)))
    }
}

pub fn budgets(members: &[Member]) -> Vec<Budget> {
    let free = |device: usize, is_host_ram: bool| {
        let heaps = members[device]
            .device
            .info()
            .heaps
            .iter()
            .filter(|heap| heap.is_host_ram == is_host_ram);
        heaps.fold(0usize, |sum, heap| sum.saturating_add(heap.free))
    };
    let own = |device| free(device, false);
    let whole = |device| own(device).saturating_add(free(device, true));
    let all = || 0..members.len();
    let same_hardware = |a: usize, b: usize| {
        let uuid = |device: usize| members[device].device.info().uuid;
        a == b || (uuid(a).is_some() && uuid(a) == uuid(b))
    };
    let mut budgets = Vec::new();
    let mut add = |devices: Vec<usize>, free: usize| {
        budgets.push(Budget {
            devices,
            bytes: free - (free / HEADROOM_DIVISOR).min(MAX_HEADROOM),
            is_limit: false,
        });
    };

    // Devices that are one piece of hardware share its heaps.
    for first in all().filter(|&device| !(0..device).any(|earlier| same_hardware(earlier, device)))
    {
        let twins: Vec<_> = all().filter(|&other| same_hardware(first, other)).collect();
        add(twins.clone(), twins.into_iter().map(whole).max().unwrap_or(0));
    }
    // The host's RAM holds all of a device that has no memory of its own, and whatever exceeds the
    // memory carved out for the others. The processor knows best how much of it there is.
    let sharers: Vec<_> = all().filter(|&device| free(device, true) > 0).collect();
    let ram = sharers
        .iter()
        .map(|&device| (members[device].is(DeviceKind::Cpu), free(device, true)))
        .max();
    let ram = ram.map_or(0, |(_, bytes)| bytes);
    let (carved, plain): (Vec<usize>, Vec<_>) =
        sharers.iter().partition(|&&device| own(device) > 0);
    if plain.len() > 1 {
        add(plain.clone(), ram);
    }
    if !carved.is_empty() && sharers.len() > 1 {
        let distinct =
            carved.iter().filter(|&&a| !carved.iter().any(|&b| b < a && same_hardware(a, b)));
        add(sharers, distinct.fold(ram, |sum, &device| sum.saturating_add(own(device))));
    }
    for (device, member) in members.iter().enumerate() {
        budgets.extend(member.limit.map(|bytes| Budget {
            devices: vec![device],
            bytes,
            is_limit: true,
        }));
    }
    budgets
}
