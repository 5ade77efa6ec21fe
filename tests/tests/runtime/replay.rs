//! Replay allocates nothing, and a model's arena wastes little.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use opdock::{DType, Graph};
use opdock_models::{Checkpoint, ContextOptions, Model};
use opdock_tests::default_model;

use crate::support::*;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

/// Counts the host's allocations. A plugin has an allocator of its own, and tests its own.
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
fn the_host_allocates_nothing_in_a_replay() -> opdock::Result<()> {
    let mut graph = Graph::new();
    let x = graph.input("x", DType::F32, [4]);
    let y = (0..101).try_fold(x, |x, _| graph.neg(x))?;
    let mut session = builder().build()?.workspace(&on("cpu"))?.plan(&graph, [y])?.compile()?;
    let (before, mut result) = (ALLOCATIONS.get(), [0f32; 4]);
    for _ in 0..10 {
        let mut run = session.start();
        run.write(x, &[1f32; 4])?;
        run.execute()?;
        run.read(y, &mut result)?;
    }
    assert!(before > 0);
    assert_eq!((ALLOCATIONS.get() - before, result), (0, [-1.0; 4]));
    Ok(())
}

#[test]
fn a_models_arena_is_within_a_tenth_of_its_peak_of_live_bytes() {
    let Some(model) = default_model() else { return };
    let model = Model::new(Checkpoint::open(model).unwrap()).unwrap();
    let workspace = builder().build().unwrap().workspace(&on("cpu")).unwrap();
    let mut context = model.context(workspace, ContextOptions::default()).unwrap();
    for tokens in [1, 2, 7, 16, 40, 64, 200, context.batch()] {
        let (_, plan) = context.plan(tokens).unwrap();
        let used = &plan.memory()[0];
        println!("{tokens} tokens: {used:?}");
        assert!(used.peak_live > 0 && 10 * used.arena <= 11 * used.peak_live, "{used:?}");
    }
}
