//! Orders dispatches into stages, with a barrier between stages and none inside one.

use std::ops::Range;

/// The device addresses that a dispatch touches.
#[derive(Clone, Default)]
pub struct Footprint {
    pub reads: Vec<Range<u64>>,
    pub writes: Vec<Range<u64>>,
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

/// A dispatch moves ahead of at most this many others, which keeps the time linear.
const LOOK_BACK: usize = 256;

/// Groups the indices of `footprints`, which are in a valid order, into stages. Each goes into the
/// stage after the last one that it conflicts with, so independent work overlaps.
pub fn stages(footprints: &[Footprint]) -> Vec<Vec<usize>> {
    let mut stages: Vec<Vec<usize>> = Vec::new();
    for (index, footprint) in footprints.iter().enumerate() {
        let mut passed = 0;
        let last_conflict = stages.iter().rposition(|stage| {
            passed += stage.len();
            passed > LOOK_BACK
                || stage.iter().any(|&other| footprint.conflicts_with(&footprints[other]))
        });
        match stages.get_mut(last_conflict.map_or(0, |stage| stage + 1)) {
            Some(stage) => stage.push(index),
            None => stages.push(vec![index]),
        }
    }
    stages
}

#[cfg(test)]
mod tests {
    use super::*;

    fn copy(from: Range<u64>, to: Range<u64>) -> Footprint {
        Footprint { reads: vec![from], writes: vec![to] }
    }

    #[test]
    fn each_kind_of_hazard_gets_a_barrier() {
        for second in [copy(19..20, 30..40), copy(30..40, 9..10), copy(30..40, 19..25)] {
            assert_eq!(stages(&[copy(0..10, 10..20), second]), [[0], [1]]);
        }
    }

    #[test]
    fn shared_reads_neighbours_and_empty_spans_need_none() {
        let footprints = [copy(0..10, 10..20), copy(0..10, 20..30), copy(15..15, 30..40)];
        assert_eq!(stages(&footprints), [[0, 1, 2]]);
    }

    #[test]
    fn independent_chains_interleave() {
        let footprints = [copy(0..1, 1..2), copy(1..2, 2..3), copy(5..6, 6..7), copy(6..7, 7..8)];
        assert_eq!(stages(&footprints), [[0, 2], [1, 3]]);
    }
}
