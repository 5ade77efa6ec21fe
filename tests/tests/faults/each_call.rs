//! Fails each call into the plugin in turn, its allocations among them.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;

use opdock::Policy;
use opdock_abi::Status;
use opdock_saboteur::Tally;

use crate::{Job, assert_right, sabotaged};

thread_local!(static HELD: Cell<isize> = const { Cell::new(0) });

/// Counts the bytes that the host holds, by thread. The job uses only one.
struct Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HELD.set(HELD.get() + layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HELD.set(HELD.get() - layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Fails each call of `function` with `status`, a job for each. Gives how many there were, and how
/// many of the jobs gave the right result all the same.
fn fail_each(function: &str, status: Status) -> (u64, u64) {
    let (job, policy) = (Job::new(), Policy::default());
    let (expected, mut survived) = (job.expected(), 0);
    for at in 0.. {
        let (tally, held) = (Tally::default(), HELD.get());
        {
            let what = format!("{function} {at}, {status:?}");
            let [address, at, how] =
                [(&raw const tally).addr() as u64, at, status.0.into()].map(|n| n.to_string());
            let options =
                [("tally", &*address), ("function", function), ("at", &at), ("how", &how)];
            // A plugin that does not load makes its options an error.
            if let Ok(registry) = sabotaged(&options).build() {
                let is_usable = || registry.devices().iter().any(|device| !device.is_lost());
                match job.run(&registry, &policy) {
                    Ok(found) => {
                        assert_right(&found, &expected, &what);
                        survived += 1;
                    }
                    Err(_) if is_usable() => {
                        assert_right(&job.run(&registry, &policy).expect(&what), &expected, &what)
                    }
                    Err(error) => {
                        assert!(error.to_string().contains("sabotage"), "{what}: {error}")
                    }
                }
            }
        }
        assert_eq!(tally.live.load(Relaxed), 0, "{function} {at} leaks on the device");
        assert_eq!(HELD.get(), held, "{function} {at} leaks on the host");
        if tally.calls.load(Relaxed) <= at {
            println!("{function}, {status:?}: {at} faults, {} of them survived", survived - 1);
            return (at, survived - 1);
        }
    }
    unreachable!("a job makes only so many calls")
}

const FUNCTIONS: [&str; 13] = [
    "load",
    "list_devices",
    "open_device",
    "allocate",
    "import",
    "write",
    "read",
    "prepare",
    "choose",
    "pack",
    "compile",
    "run",
    "wait",
];

fn fail_all(status: Status) {
    for function in FUNCTIONS {
        assert!(fail_each(function, status).0 > 0, "the job never calls {function}");
    }
}

#[test]
fn as_an_internal_fault() {
    fail_all(Status::INTERNAL);
}

#[test]
fn for_lack_of_memory() {
    fail_all(Status::OUT_OF_MEMORY);
}

#[test]
fn as_a_lost_device() {
    fail_all(Status::DEVICE_LOST);
}

#[test]
fn a_yes_may_be_followed_by_a_refusal_to_compile() {
    assert!(fail_each("compile", Status::UNSUPPORTED).0 > 0);
}

#[test]
fn any_answer_about_a_node_may_be_a_fault() {
    let (faults, survived) = fail_each("supports_op", Status::INTERNAL);
    assert!(faults > 100 && survived > 0);
}
