//! Turns waiting into fetching. Decoding is bound by memory, which would otherwise stand idle
//! whenever a thread waits for the end of a step.

use std::ops::Range;

use super::{Step, share};
use crate::simd::prefetch_range;

/// The most that a thread fetches for one step: a part of the smallest second-level cache.
const BUDGET: usize = 192 << 10;
/// Bytes fetched between two looks at the step that is waited for.
const BURST: usize = 1024;

/// For each thread, the addresses that its share of a step reads first. It may be empty.
#[derive(Default)]
pub struct Ahead(Vec<Vec<Range<usize>>>);

impl Ahead {
    /// From what each of `tasks` reads.
    pub fn of_shares(
        tasks: usize,
        threads: usize,
        reads: impl Fn(usize) -> Vec<Range<usize>>,
    ) -> Self {
        let first_reads = |thread| {
            let mut left = BUDGET;
            let reads =
                share(tasks, thread, threads).map(&reads).take_while(|ranges| !ranges.is_empty());
            let within_budget = |range: Range<usize>| {
                let len = range.len().min(left);
                left -= len;
                (len > 0).then_some(range.start..range.start + len)
            };
            reads.flatten().map_while(within_budget).collect()
        };
        let shares: Vec<Vec<_>> = (0..threads).map(first_reads).collect();
        Self(if shares.iter().all(Vec::is_empty) { Vec::new() } else { shares })
    }
}

/// How far a thread has fetched.
#[derive(Default)]
pub(super) struct Fetcher<'a> {
    /// The step that is being fetched for.
    position: usize,
    current: Range<usize>,
    rest: &'a [Range<usize>],
}

impl<'a> Fetcher<'a> {
    /// Aims at the first step after `done` that reads weights, unless it already does.
    pub fn aim(&mut self, steps: &'a [Step], done: usize, thread: usize) {
        if self.position <= done {
            let found = steps
                .iter()
                .enumerate()
                .skip(done + 1)
                .find_map(|(position, step)| Some((position, step.ahead.0.get(thread)?)));
            let (position, rest) =
                found.map_or((usize::MAX, &[][..]), |(position, ranges)| (position, ranges));
            *self = Self { position, current: 0..0, rest };
        }
    }

    /// Fetches a little, and says whether there was anything left to fetch.
    pub fn fetch(&mut self) -> bool {
        if self.current.is_empty() {
            let Some(next) = self.rest.split_off_first() else { return false };
            self.current = next.clone();
        }
        let end = self.current.end.min(self.current.start + BURST);
        prefetch_range(std::mem::replace(&mut self.current.start, end)..end);
        true
    }
}
