//! `--prefer`: gives a device, in the graph's order, every node that it takes and has room for.
//!
//! Two rules keep a model that overflows the device in two pieces. A device that is at least half
//! full takes no more weights after one has not fitted. And a node with no weights follows the
//! latest of its inputs off the device, if that one overflowed.

use super::problem::{Holding, Problem};

/// What the preferred device makes of a task.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Claim {
    Taken,
    /// It has no room, or the task belongs with those that it has no room for.
    Overflowed,
    /// It has no kernel, or the task is pinned.
    Passed,
}

/// `room` is for weights and state. `claims` starts as `Taken` where the device could run the task.
pub fn claim(problem: &Problem, device: usize, mut room: usize, claims: &mut [Claim]) {
    let (half, mut full) = (room / 2, false);
    let homed =
        |holding: &Holding| holding.homes().first().map(|_| holding.homes().contains(&device));
    // For each resident, whether it lives on the device; `None` until it lives anywhere.
    let mut here: Vec<_> = problem.data.iter().map(|datum| homed(&datum.holding)).collect();
    let mut producers = vec![None; problem.data.len()];
    for (index, item) in problem.items.iter().enumerate() {
        let residents =
            || item.reads.iter().copied().filter(|&id| problem.data[id].holding.is_resident());
        if claims[index] == Claim::Taken {
            let needed: usize =
                residents().filter(|&id| here[id].is_none()).map(|id| problem.data[id].bytes).sum();
            let latest = item.reads.iter().filter_map(|&id| producers[id]).max();
            let overflows = match residents().max_by_key(|&id| problem.data[id].bytes) {
                Some(largest) if here[largest] == Some(false) => true,
                Some(_) => needed > 0 && (full || needed > room),
                None => latest.is_some_and(|producer: usize| claims[producer] == Claim::Overflowed),
            };
            if overflows {
                full |= needed > room && room < half;
                claims[index] = Claim::Overflowed;
            } else {
                room -= needed;
            }
        }
        residents().for_each(|id| _ = here[id].get_or_insert(claims[index] == Claim::Taken));
        item.writes.iter().for_each(|&id| producers[id] = Some(index));
    }
}
