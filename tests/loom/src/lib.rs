//! Runs the CPU plugin's pool under loom, which tries each interleaving of its threads and each
//! stale value that its atomics' orderings allow. `build.rs` supplies the pool's real source.
//!
//! `LOOM_MAX_PREEMPTIONS` and `LOOM_MAX_PERMUTATIONS` replace the tests' bounds.

#![cfg(test)]
#![allow(dead_code, reason = "the plugin uses more of the pool than these tests")]

mod model;
mod tests;

include!(concat!(env!("OUT_DIR"), "/pool.rs"));

/// The pool only passes these on.
mod scratch {
    pub type Line = [u8; 1];

    pub struct Scratch;

    impl Scratch {
        pub fn new(_: &mut [Line]) -> Self {
            Self
        }
    }
}

mod simd {
    pub fn prefetch_range(_: std::ops::Range<usize>) {}
}
