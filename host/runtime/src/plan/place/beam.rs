//! A beam search over the tasks in their order.
//!
//! What the rest of a placement costs depends only on the last task's device and on where the live
//! tensors are. So partial placements that agree on those are merged, and the cheapest few go on.
//! With a wide enough beam this is exact; with any width it is linear in the number of tasks.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashSet};

use super::problem::{Candidate, Datum, Holding, Item, Problem, Tariff, duplicates};
use crate::workspace::Budget;

/// Live tensors past this many are not followed, and their copies are taken to be free.
const MAX_TRACKED: usize = 128;

/// Where a live storage is: a bit for each device that has it, under the device that it comes from.
/// Past 56 devices the bits repeat, which only blurs the prediction.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Whereabouts(u64);

impl Whereabouts {
    /// The origin of what the host supplies and no device houses.
    const HOST: usize = 0xFF;

    fn new(origin: usize, devices: &[usize]) -> Self {
        devices
            .iter()
            .fold(Self((origin.min(Self::HOST) as u64) << 56), |at, &device| at.with(device))
    }

    fn with(self, device: usize) -> Self {
        Self(self.0 | 1 << (device % 56))
    }

    fn has(self, device: usize) -> bool {
        self.with(device) == self
    }

    fn origin(self) -> Option<usize> {
        Some((self.0 >> 56) as usize).filter(|&origin| origin != Self::HOST)
    }

    fn at_start(datum: &Datum) -> Self {
        let homes = datum.holding.homes();
        Self::new(homes.first().copied().unwrap_or(Self::HOST), homes)
    }
}

/// One task's placement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pick {
    pub device: usize,
    /// Whether its constants that have no home are streamed, and stay without one.
    pub streams: bool,
}

pub struct Solution {
    pub picks: Vec<Pick>,
    pub seconds: f64,
    /// For each device, the bytes of its new homes.
    pub housed: Vec<usize>,
}

/// How one search treats memory.
#[derive(Clone, Copy)]
pub struct Terms<'a> {
    /// For each device, the seconds that a byte of new homes is charged.
    pub prices: &'a [f64],
    /// The budgets that no partial placement may pass.
    pub walls: &'a [Budget],
    pub width: usize,
}

/// The partial placements after some task. Each has a row in `places` and in `housed`.
#[derive(Default)]
struct Front {
    heads: Vec<Head>,
    places: Vec<Whereabouts>,
    housed: Vec<usize>,
}

#[derive(Clone, Copy)]
struct Head {
    seconds: f64,
    /// The seconds, plus the price of the memory.
    cost: f64,
    /// The last pick, and the one before it, as indices into the trail.
    pick: Option<Pick>,
    before: usize,
    row: usize,
}

pub struct Search<'a> {
    problem: &'a Problem,
    tariffs: &'a [Tariff],
    /// For each storage, its column in a row of `places`, and the first and last item to touch it.
    columns: Vec<Option<usize>>,
    spans: Vec<(usize, usize)>,
    row_len: usize,
}

impl<'a> Search<'a> {
    pub fn new(problem: &'a Problem, tariffs: &'a [Tariff]) -> Self {
        let mut spans = vec![(usize::MAX, 0); problem.data.len()];
        for (index, item) in problem.items.iter().enumerate() {
            item.reads
                .iter()
                .chain(&item.writes)
                .for_each(|&id| spans[id] = (spans[id].0.min(index), index));
        }
        let (mut columns, mut vacant, mut row_len) = (vec![None; spans.len()], Vec::new(), 0);
        for (index, item) in problem.items.iter().enumerate() {
            for &id in item.reads.iter().chain(&item.writes) {
                if spans[id].0 == index && spans[id].1 > index && columns[id].is_none() {
                    columns[id] = vacant.pop().or((row_len < MAX_TRACKED).then_some(row_len));
                    row_len = row_len.max(columns[id].map_or(0, |column| column + 1));
                }
            }
            vacant.extend(
                item.reads.iter().filter(|&&id| spans[id].1 == index).filter_map(|&id| columns[id]),
            );
        }
        Self { problem, tariffs, columns, spans, row_len }
    }

    /// The cheapest placement found; `None` if every partial one ran into a wall.
    pub fn run(&self, terms: Terms) -> Option<Solution> {
        let (row_len, devices) = (self.row_len, self.tariffs.len());
        let start = Head { seconds: 0.0, cost: 0.0, pick: None, before: 0, row: 0 };
        let mut front = Front {
            heads: vec![start],
            places: vec![Whereabouts::default(); row_len],
            housed: vec![0; devices],
        };
        let (mut next, mut trail, mut seen) = (Front::default(), Vec::new(), FxHashSet::default());
        for (index, item) in self.problem.items.iter().enumerate() {
            next.heads.clear();
            next.places.clear();
            next.housed.clear();
            let may_stream =
                !terms.walls.is_empty() || terms.prices.iter().any(|&price| price > 0.0);
            for head in &front.heads {
                trail.push((head.pick, head.before));
                for &candidate in &item.candidates {
                    for streams in [false, true] {
                        if !streams || (may_stream && self.streaming_wins(item, candidate)) {
                            let head = Head { before: trail.len() - 1, ..*head };
                            self.extend(
                                &front,
                                head,
                                index,
                                (candidate, streams),
                                terms,
                                &mut next,
                            );
                        }
                    }
                }
            }
            self.prune(&mut next, terms, &mut seen);
            std::mem::swap(&mut front, &mut next);
        }
        let best = front.heads.first()?;
        let steps = std::iter::successors(Some((best.pick, best.before)), |&(pick, before)| {
            pick.map(|_| trail[before])
        });
        let mut picks: Vec<_> = steps.filter_map(|(pick, _)| pick).collect();
        picks.reverse();
        Some(Solution {
            picks,
            seconds: best.seconds,
            housed: front.housed[best.row * devices..][..devices].to_vec(),
        })
    }

    /// Whether bringing the item's homeless weights to this device beats using them on the CPU.
    fn streaming_wins(&self, item: &Item, candidate: Candidate) -> bool {
        let tariff = &self.tariffs[candidate.device];
        let homeless = item.reads.iter().map(|&id| &self.problem.data[id]).filter(|datum| {
            matches!(&datum.holding, Holding::Constant(homes) if homes.is_empty())
                && !duplicates(tariff.is_cpu, datum.bytes)
        });
        let upload: f64 = homeless.map(|datum| tariff.upload.seconds(datum.bytes)).sum();
        let mut on_cpu = item.candidates.iter().filter(|other| self.tariffs[other.device].is_cpu);
        upload > 0.0 && on_cpu.any(|cpu| candidate.seconds + tariff.launch + upload < cpu.seconds)
    }

    /// Adds to `next` what `head` becomes with the item at `index` on the candidate.
    fn extend(
        &self,
        front: &Front,
        head: Head,
        index: usize,
        (candidate, streams): (Candidate, bool),
        terms: Terms,
        next: &mut Front,
    ) {
        let (row_len, devices, row) = (self.row_len, self.tariffs.len(), next.heads.len());
        next.places.extend_from_slice(&front.places[head.row * row_len..][..row_len]);
        next.housed.extend_from_slice(&front.housed[head.row * devices..][..devices]);
        let (places, housed) =
            (&mut next.places[row * row_len..], &mut next.housed[row * devices..]);
        let (item, device) = (&self.problem.items[index], candidate.device);
        let tariff = &self.tariffs[device];

        let (mut seconds, mut housing, mut borrowed, mut streamed) =
            (candidate.seconds, 0, 0, false);
        for &id in &item.reads {
            let (datum, column, (first, last)) =
                (&self.problem.data[id], self.columns[id], self.spans[id]);
            let mut at = match column {
                _ if first == index => Whereabouts::at_start(datum),
                Some(column) => places[column],
                None => Whereabouts::new(device, &[device]),
            };
            let is_small = duplicates(tariff.is_cpu, datum.bytes);
            match (&datum.holding, at.origin()) {
                // A borrowed state takes room for each node that touches it.
                (Holding::State(_), Some(home)) if home != device && at.has(device) => {
                    borrowed += datum.bytes;
                }
                _ if at.has(device) => {}
                (Holding::Constant(_), origin) if !is_small && (streams || origin.is_some()) => {
                    seconds += tariff.upload.seconds(datum.bytes);
                    (borrowed, streamed) = (borrowed + datum.bytes, true);
                }
                // A second home is charged like a stream, so that it is made only where it must be.
                (Holding::Constant(_), Some(_)) => {
                    seconds += datum.bytes as f64 / tariff.upload.bytes_per_second;
                    housing += datum.bytes;
                }
                (Holding::Constant(_) | Holding::State(_), None) => {
                    at = Whereabouts::new(device, &[]);
                    housing += datum.bytes;
                }
                (_, None) => seconds += tariff.upload.seconds(datum.bytes),
                (holding, Some(origin)) => {
                    seconds += self.tariffs[origin].links[device].seconds(datum.bytes);
                    borrowed += if holding.is_resident() { datum.bytes } else { 0 };
                }
            }
            at = at.with(device);
            if item.writes.contains(&id) {
                let home = at.origin().filter(|_| datum.holding.is_resident()).unwrap_or(device);
                seconds +=
                    if home == device { 0.0 } else { tariff.links[home].seconds(datum.bytes) };
                at = Whereabouts::new(home, &[home, device]);
            }
            if let Some(column) = column {
                places[column] = if last == index { Whereabouts::default() } else { at };
            }
        }
        for &id in &item.writes {
            let (datum, (first, _)) = (&self.problem.data[id], self.spans[id]);
            seconds += if datum.is_output { tariff.download.seconds(datum.bytes) } else { 0.0 };
            if let Some(column) =
                self.columns[id].filter(|_| first == index && !datum.holding.is_resident())
            {
                places[column] = Whereabouts::new(device, &[device]);
            }
        }
        if streamed || head.pick.is_none_or(|pick| pick.device != device) {
            seconds += tariff.launch;
        }
        housed[device] += housing;

        let is_walled =
            |wall: &Budget| housing > 0 && wall.total(|device| housed[device]) > wall.bytes;
        if borrowed > candidate.spare || terms.walls.iter().any(is_walled) {
            next.places.truncate(row * row_len);
            next.housed.truncate(row * devices);
            return;
        }
        // Later tasks pay a little more, so that equal layers leave a device one by one as its
        // price rises, the last first.
        let price =
            terms.prices[device] * (1.0 + 0.05 * index as f64 / self.problem.items.len() as f64);
        let (cost, pick) =
            (head.cost + seconds + price * housing as f64, Some(Pick { device, streams }));
        next.heads.push(Head {
            seconds: head.seconds + seconds,
            cost,
            pick,
            before: head.before,
            row,
        });
    }

    /// Keeps the cheapest of each state: up to the width, and at least one that ends on each device.
    fn prune(&self, front: &mut Front, terms: Terms, seen: &mut FxHashSet<u64>) {
        let (row_len, devices) = (self.row_len, self.tariffs.len());
        front.heads.sort_by(|a, b| a.cost.total_cmp(&b.cost));
        seen.clear();
        let (mut kept, mut ends) = (0, Whereabouts::default());
        front.heads.retain(|head| {
            let device = head.pick.map_or(0, |pick| pick.device);
            let housed = if terms.walls.is_empty() {
                &[]
            } else {
                &front.housed[head.row * devices..][..devices]
            };
            let state = (device, &front.places[head.row * row_len..][..row_len], housed);
            let keep = (kept < terms.width || !ends.has(device))
                && seen.insert(FxBuildHasher.hash_one(state));
            (kept, ends) = (kept + usize::from(keep), ends.with(device));
            keep
        });
    }
}
