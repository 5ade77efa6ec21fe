//! Hands out offsets in a set of buffers, and takes them back: best fit, with neighbours merged.

use std::collections::{BTreeMap, BTreeSet};

/// A place in an arena: which buffer, and where in it.
pub type Spot = (usize, usize);

pub struct Arena {
    /// A buffer grows up to this size; a larger request gets one to itself.
    capacity: usize,
    /// Where each buffer's first block starts.
    margin: usize,
    sizes: Vec<usize>,
    gaps: BTreeMap<Spot, usize>,
    gaps_by_size: BTreeSet<(usize, Spot)>,
}

impl Arena {
    pub fn new(capacity: usize, margin: usize) -> Self {
        Self {
            capacity,
            margin,
            sizes: Vec::new(),
            gaps: BTreeMap::new(),
            gaps_by_size: BTreeSet::new(),
        }
    }

    /// The size that each buffer needs.
    pub fn sizes(&self) -> &[usize] {
        &self.sizes
    }

    /// Ends the handing out: the one buffer's offsets have been replaced by some that need less.
    pub fn shrink_to(&mut self, size: usize) {
        *self = Self { sizes: vec![size], ..Self::new(self.capacity, self.margin) };
    }

    pub fn margin(&self) -> usize {
        self.margin
    }

    pub fn take(&mut self, size: usize) -> Spot {
        if let Some(&(gap, (buffer, offset))) = self.gaps_by_size.range((size, (0, 0))..).next() {
            self.remove_gap((buffer, offset));
            self.add_gap((buffer, offset + size), gap - size);
            return (buffer, offset);
        }
        // Grow a buffer, from the start of the gap at its end if it has one.
        let ends = self
            .sizes
            .iter()
            .enumerate()
            .map(|(buffer, &end)| self.gap_ending_at((buffer, end)).unwrap_or((buffer, end)));
        let spot = ends.into_iter().find(|(_, offset)| offset + size <= self.capacity);
        let (buffer, offset) = spot.unwrap_or_else(|| {
            self.sizes.push(0);
            (self.sizes.len() - 1, self.margin)
        });
        self.remove_gap((buffer, offset));
        self.sizes[buffer] = offset + size;
        (buffer, offset)
    }

    pub fn give_back(&mut self, (buffer, offset): Spot, size: usize) {
        let after = self.remove_gap((buffer, offset + size));
        let start = self.gap_ending_at((buffer, offset)).unwrap_or((buffer, offset));
        let before = self.remove_gap(start);
        self.add_gap(start, before + size + after);
    }

    fn gap_ending_at(&self, end: Spot) -> Option<Spot> {
        let (&(buffer, offset), size) = self.gaps.range(..end).next_back()?;
        ((buffer, offset + size) == end).then_some((buffer, offset))
    }

    fn add_gap(&mut self, spot: Spot, size: usize) {
        if size > 0 {
            self.gaps.insert(spot, size);
            self.gaps_by_size.insert((size, spot));
        }
    }

    /// The size of the gap that started there, or 0.
    fn remove_gap(&mut self, spot: Spot) -> usize {
        let size = self.gaps.remove(&spot).unwrap_or(0);
        self.gaps_by_size.remove(&(size, spot));
        size
    }
}
