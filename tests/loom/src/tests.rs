//! What must hold in every interleaving.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use loom::cell::UnsafeCell;
use loom::sync::{Condvar, Mutex};

use crate::pool::{Ahead, BadIndex, Failure, Pool, Step, Tasks};
use crate::scratch::Scratch;

/// Two threads that spin while a third works have far more than this.
const MAX_INTERLEAVINGS: usize = 10_000;

fn explore(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    let (mut builder, count) = (loom::model::Builder::new(), Arc::new(AtomicUsize::new(0)));
    builder.preemption_bound.get_or_insert(preemptions);
    builder.max_permutations.get_or_insert(MAX_INTERLEAVINGS);
    builder.checkpoint_interval = 1000;
    builder.max_branches = 10_000;
    let counted = Arc::clone(&count);
    builder.check(move || {
        counted.fetch_add(1, Relaxed);
        model();
    });
    println!("{} interleavings", count.load(Relaxed));
}

/// Plain memory, as a tensor's is. Loom fails any two accesses that the pool has not ordered.
struct Cells(Vec<UnsafeCell<usize>>);

// SAFETY: loom runs one thread at a time, and reports what would have been a race.
unsafe impl Sync for Cells {}

impl Cells {
    fn new(len: usize) -> Arc<Self> {
        Arc::new(Self((0..len).map(|_| UnsafeCell::new(0)).collect()))
    }

    fn get(&self, at: usize) -> usize {
        // SAFETY: as for `Sync`.
        self.0[at].with(|cell| unsafe { *cell })
    }

    fn add(&self, at: usize, value: usize) {
        // SAFETY: as for `Sync`.
        self.0[at].with_mut(|cell| unsafe { *cell += value });
    }

    fn all(&self) -> Vec<usize> {
        (0..self.0.len()).map(|at| self.get(at)).collect()
    }
}

fn step(
    tasks: usize,
    cells: &Arc<Cells>,
    task: impl Fn(&Cells, usize) -> Result<(), BadIndex> + Send + Sync + 'static,
) -> Step {
    let cells = Arc::clone(cells);
    let body = move |tasks: &mut Tasks, _: Scratch| tasks.try_for_each(|at| task(&cells, at));
    Step { tasks, body: Box::new(body), ahead: Ahead::default() }
}

/// Each task adds 1 to its own cell.
fn count(tasks: usize, cells: &Arc<Cells>) -> Step {
    step(tasks, cells, |cells, at| {
        cells.add(at, 1);
        Ok(())
    })
}

/// Each task adds the first `tasks` cells to one after them.
fn sum(tasks: usize, cells: &Arc<Cells>) -> Step {
    step(tasks, cells, move |cells, at| {
        cells.add(tasks + at, (0..tasks).map(|other| cells.get(other)).sum());
        Ok(())
    })
}

#[test]
fn each_task_runs_once_and_sees_all_of_the_step_before() {
    for (threads, preemptions) in [(2, 2), (3, 1)] {
        explore(preemptions, move || {
            let (cells, mut pool) = (Cells::new(4), Pool::new(threads).unwrap());
            let steps = [count(2, &cells), sum(2, &cells)].into();
            assert!(pool.run(&steps, &|| false).is_ok());
            assert_eq!(cells.all(), [1, 1, 2, 2]);
        });
    }
}

#[test]
fn a_helper_that_is_late_for_one_run_takes_nothing_from_the_next() {
    explore(2, || {
        let (cells, mut pool) = (Cells::new(3), Pool::new(2).unwrap());
        // Helpers are not told of the second run, which has only a lone task.
        for tasks in [2, 1, 3] {
            cells.add(0, 10);
            assert!(pool.run(&[count(tasks, &cells)].into(), &|| false).is_ok());
        }
        assert_eq!(cells.all(), [33, 2, 1]);
    });
}

#[test]
fn a_helper_is_woken_wherever_it_is_on_its_way_to_sleep() {
    explore(3, || {
        let (cells, mut pool) = (Cells::new(2), Pool::new(2).unwrap());
        for _ in 0..2 {
            // Each task waits for the other, so a lost alarm is a deadlock.
            let (arrived, news) = (Mutex::new(0), Condvar::new());
            let meet = step(2, &cells, move |cells, at| {
                let mut arrived = arrived.lock().unwrap();
                *arrived += 1;
                news.notify_all();
                while *arrived < 2 {
                    arrived = news.wait(arrived).unwrap();
                }
                cells.add(at, 1);
                Ok(())
            });
            assert!(pool.run(&[meet].into(), &|| false).is_ok());
        }
        assert_eq!(cells.all(), [2, 2]);
    });
}

#[test]
fn a_failure_stops_its_own_run_and_not_the_next() {
    explore(1, || {
        let (cells, mut pool) = (Cells::new(2), Pool::new(2).unwrap());
        let bad = BadIndex { index: 7, extent: 1 };
        let faulty = step(2, &cells, move |_, at| if at == 1 { Err(bad) } else { Ok(()) });
        let outcome = pool.run(&[faulty, count(2, &cells)].into(), &|| false);
        assert!(matches!(outcome, Err(Failure::BadIndex(0, BadIndex { index: 7, .. }))));
        assert_eq!(cells.all(), [0, 0]);
        assert!(pool.run(&[count(2, &cells)].into(), &|| false).is_ok());
        assert_eq!(cells.all(), [1, 1]);
    });
}

#[test]
fn a_cancelled_run_has_no_task_in_progress_when_it_returns() {
    explore(2, || {
        let (cells, mut pool) = (Cells::new(2), Pool::new(2).unwrap());
        let steps = [count(2, &cells)].into();
        // The helper may do it all before the caller has looked at the flag.
        let outcome = pool.run(&steps, &|| true);
        let before = cells.all();
        assert!(matches!(outcome, Err(Failure::Cancelled)) || before == [1, 1]);
        assert!(pool.run(&steps, &|| false).is_ok());
        assert_eq!(cells.all(), [before[0] + 1, before[1] + 1]);
    });
}
