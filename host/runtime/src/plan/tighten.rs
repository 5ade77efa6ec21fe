//! A second try at an arena's offsets. Handing them out in time order can strand a large tensor
//! behind small ones; with every lifetime known, the large ones can go first.

use std::cmp::Reverse;
use std::ops::RangeInclusive;

/// The most overlaps that one attempt looks at, for each tensor. Wide graphs would need more, in
/// proportion to their size, and keep the offsets that they have.
const EFFORT: usize = 400;

/// A tensor's size, and the ticks at which it is in use.
pub struct Tenant {
    pub size: usize,
    pub ticks: RangeInclusive<usize>,
}

/// The offsets and the arena's size, for the best of a few orders. `least` cannot be beaten.
pub fn tighten(tenants: &[Tenant], least: usize) -> Option<(Vec<usize>, usize)> {
    let life = |tenant: &Tenant| tenant.ticks.end() - tenant.ticks.start() + 1;
    let weights: [&dyn Fn(&Tenant) -> usize; 3] =
        [&|tenant| tenant.size, &|tenant| tenant.size.saturating_mul(life(tenant)), &life];
    let mut best: Option<(Vec<usize>, usize)> = None;
    for weight in weights {
        let mut order: Vec<_> = (0..tenants.len()).collect();
        order.sort_by_key(|&index| Reverse(weight(&tenants[index])));
        best = best.into_iter().chain([first_fit(tenants, &order)?]).min_by_key(|(_, size)| *size);
        if best.as_ref().is_some_and(|(_, size)| *size <= least) {
            break;
        }
    }
    best
}

/// Gives each tenant in turn the lowest offset that is free for its whole life.
fn first_fit(tenants: &[Tenant], order: &[usize]) -> Option<(Vec<usize>, usize)> {
    let ticks = tenants.iter().map(|tenant| tenant.ticks.end() + 1).max()?;
    // For each tick, the bytes that are taken then.
    let mut taken: Vec<Vec<(usize, usize)>> = vec![Vec::new(); ticks];
    let (mut offsets, mut size, mut effort) = (vec![0; tenants.len()], 0, EFFORT * tenants.len());
    let mut obstacles = Vec::new();
    for &index in order {
        let tenant = &tenants[index];
        obstacles.clear();
        obstacles.extend(taken[tenant.ticks.clone()].iter().flatten().copied());
        effort = effort.checked_sub(obstacles.len() + tenant.ticks.clone().count())?;
        obstacles.sort_unstable();
        let past = |offset: usize, &(start, end): &(usize, usize)| {
            if start < offset + tenant.size { offset.max(end) } else { offset }
        };
        offsets[index] = obstacles.iter().fold(0, past);
        let end = offsets[index] + tenant.size;
        taken[tenant.ticks.clone()].iter_mut().for_each(|bytes| bytes.push((offsets[index], end)));
        size = size.max(end);
    }
    Some((offsets, size))
}
