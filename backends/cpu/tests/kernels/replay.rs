//! A replay allocates nothing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use opdock_sdk::ops::Attrs;
use opdock_sdk::{DType, Role};

use crate::harness::{Graph, LEVELS, Setup};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn the_calling_thread_allocates_nothing_in_a_replay() {
    let mut graph = Graph::default();
    let (w, _) = graph.noise(Role::Constant, DType::Q8_0, &[256, 256]);
    let (mut x, _) = graph.noise(Role::Input, DType::F32, &[16, 256]);
    for _ in 0..8 {
        x = graph.node("mul_mat", &[Some(&w), Some(&x)], Attrs::default(), Role::Output);
        x = graph.node("tanh", &[Some(&x)], Attrs::default(), Role::Output);
    }
    for threads in [1, 3] {
        let level = LEVELS[LEVELS.len() - 1];
        let mut compiled = graph.compile(Setup { level, threads, optimise: true });
        compiled.run().unwrap();
        let before = ALLOCATIONS.get();
        for pause in [0, 0, 20, 0, 20] {
            // After the longer pause, the helpers must be woken.
            std::thread::sleep(std::time::Duration::from_millis(pause));
            compiled.run().unwrap();
        }
        assert!(before > 0);
        assert_eq!(ALLOCATIONS.get() - before, 0, "on {threads} threads");
    }
}
