//! Says which launches need not wait for the one before them.
//!
//! A kernel can wait only for its predecessor, and none ends before its predecessor has. Launches
//! that touch no memory of each other's form a run: the first lets the next start once all earlier
//! work has ended, and the others then start at once. To start a kernel sooner than that would let
//! its blocks pile up on the few cores that are free. But a small kernel takes less time than the next
//! needs to start, and leaves it every core, so it lets that one start at once.

use std::ops::Range;

/// The device addresses that a launch touches.
#[derive(Clone, Default)]
pub struct Footprint {
    pub reads: Vec<Range<u64>>,
    pub writes: Vec<Range<u64>>,
    /// It needs few cores, and little of each.
    pub is_small: bool,
}

fn overlap(some: &[Range<u64>], others: &[Range<u64>]) -> bool {
    some.iter().any(|a| others.iter().any(|b| a.start.max(b.start) < a.end.min(b.end)))
}

impl Footprint {
    fn conflicts_with(&self, other: &Self) -> bool {
        overlap(&self.writes, &other.reads)
            || overlap(&self.reads, &other.writes)
            || overlap(&self.writes, &other.writes)
    }
}

/// The codes of common.cuh.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    Leads,
    Follows,
    Passes,
}

/// Keeps the time linear.
const LONGEST_RUN: usize = 16;

/// The part that each launch plays.
pub fn orders(footprints: &[Footprint]) -> Vec<Order> {
    let (mut orders, mut leader) = (Vec::new(), 0);
    for (index, footprint) in footprints.iter().enumerate() {
        let run = &footprints[leader..index];
        if (1..LONGEST_RUN).contains(&run.len())
            && !run.iter().any(|other| footprint.conflicts_with(other))
        {
            orders.push(Order::Follows);
        } else {
            leader = index;
            orders.push(Order::Leads);
        }
    }
    for index in 1..orders.len().saturating_sub(1) {
        let is_alone = orders[index..][..2] == [Order::Leads; 2];
        if is_alone && footprints[index].is_small && orders[index - 1] != Order::Passes {
            orders[index] = Order::Passes;
        }
    }
    orders
}

/// Whether the launch after those `before` finds `bytes` final as it starts. Only the launches from
/// the last leader on can still be running then.
pub fn is_settled(before: &[Footprint], orders: &[Order], bytes: Range<u64>) -> bool {
    let leader = orders[..before.len()].iter().rposition(|&order| order == Order::Leads);
    let bytes = [bytes];
    !before[leader.unwrap_or(0)..].iter().any(|other| overlap(&other.writes, &bytes))
}

#[cfg(test)]
mod tests {
    use super::Order::*;
    use super::*;

    fn copy(from: Range<u64>, to: Range<u64>) -> Footprint {
        Footprint { reads: vec![from], writes: vec![to], is_small: false }
    }

    #[test]
    fn each_kind_of_hazard_waits() {
        for second in [copy(19..20, 30..40), copy(30..40, 9..10), copy(30..40, 19..25)] {
            assert_eq!(orders(&[copy(0..10, 10..20), second]), [Leads, Leads]);
        }
    }

    #[test]
    fn what_the_run_before_writes_is_not_settled() {
        let footprints = [copy(0..1, 1..2), copy(1..2, 2..3), copy(1..2, 3..4), copy(3..4, 4..5)];
        let is_settled = |bytes| is_settled(&footprints[..3], &orders(&footprints), bytes);
        assert_eq!([1..2, 2..3, 3..4].map(is_settled), [true, false, false]);
    }

    #[test]
    fn a_small_launch_passes_unless_others_follow_it() {
        let small = |from, to| Footprint { is_small: true, ..copy(from, to) };
        let mut footprints = [copy(0..1, 1..2), small(1..2, 2..3), copy(2..3, 3..4)];
        assert_eq!(orders(&footprints), [Leads, Passes, Leads]);
        assert!(!is_settled(&footprints[..2], &orders(&footprints), 1..2));
        footprints[2] = copy(1..2, 3..4);
        assert_eq!(orders(&footprints), [Leads, Leads, Follows]);
    }

    #[test]
    fn a_run_ends_at_a_conflict_with_any_of_its_members() {
        let footprints = [copy(0..1, 1..2), copy(0..1, 2..3), copy(0..1, 3..4), copy(1..2, 4..5)];
        assert_eq!(orders(&footprints), [Leads, Follows, Follows, Leads]);
    }
}
