//! A Rust plugin may panic in any call, once or from then on, and leaks nothing.

use std::collections::BTreeSet;
use std::sync::Mutex;

use opdock::{Builder, Helper, Policy};

use crate::{HELPER, Work, beside_the_mock, plugin_path};

const CALLS: &str = "allocate choose close compile decompose devices finish_read free \
                     host_pointer import infer load open pack precision prepare profile rates read \
                     release run seconds select start_read unload wait write";

const WORK: Work = Work { device: "panicky", op: "exp", attempts: 2 };

/// The plugin's journal of what `act` does with it, when it panics in the calls `from..to`.
fn journal(from: u64, to: u64, act: impl FnOnce(Builder)) -> Vec<String> {
    static ONE_INSTANCE: Mutex<()> = Mutex::new(());

    let _turn = ONE_INSTANCE.lock();
    let file = tempfile::NamedTempFile::new().unwrap();
    act(beside_the_mock(plugin_path("panicky"))
        .option("panicky.journal", file.path().to_str().unwrap())
        .option("panicky.from", from.to_string())
        .option("panicky.to", to.to_string()));
    std::fs::read_to_string(file).unwrap().lines().map(str::to_owned).collect()
}

/// Checks that each thing ends, and no later than what it belongs to.
#[track_caller]
fn assert_tidy(journal: &[String]) {
    let mut live = Vec::new();
    for line in journal {
        match line.split_at(1) {
            ("+", thing) => live.push(thing),
            ("-", thing) => {
                live.remove(live.iter().position(|other| *other == thing).unwrap());
                let left: &[&str] = if thing == "device" { &["instance"] } else { &[] };
                assert!(!["device", "instance"].contains(&thing) || live == left, "{journal:?}");
            }
            _ => {}
        }
    }
    assert!(live.is_empty(), "{live:?} leak in {journal:?}");
}

fn panic_in_each_call(lasts: bool) {
    let mut struck = BTreeSet::new();
    for at in 0.. {
        let mut outcome = Ok(());
        let journal = journal(at, if lasts { u64::MAX } else { at + 1 }, |builder| {
            outcome = builder.build().and_then(|registry| {
                let outcome = WORK.run(&registry);
                Work::run_on_the_mock(&registry);
                outcome
            });
        });
        assert_tidy(&journal);
        let Some(call) = journal.iter().find_map(|line| line.strip_prefix('!')) else {
            println!("{at} faults");
            break;
        };
        // After one panic a second attempt succeeds, unless the device never came to be.
        if let Err(error) = outcome {
            let is_final = lasts || ["load", "devices", "open"].contains(&call);
            assert!(is_final && error.to_string().contains("panicked"), "{call} at {at}: {error}");
        }
        struck.insert(call.to_owned());
    }
    assert_eq!(Vec::from_iter(struck).join(" "), CALLS);
}

#[test]
fn after_a_panic_in_any_call_the_same_plan_or_session_works() {
    panic_in_each_call(false);
}

#[test]
fn panics_that_never_stop_are_errors_and_leak_nothing() {
    panic_in_each_call(true);
}

#[test]
fn a_panic_while_ops_are_declared_leaves_the_plugin_without_them() {
    let helper = Helper::new("env").arg("PANIC_IN_OPS=1").arg(HELPER);
    let registry =
        beside_the_mock(plugin_path("panicky")).isolate("panicky", helper).build().unwrap();
    assert!(registry.own_ops().is_empty());
    WORK.run(&registry).unwrap();
}

#[test]
fn a_session_outlives_its_registry_and_the_library_outlives_both() {
    let outlive = |builder: Builder| {
        let (registry, (graph, x, outputs)) = (builder.build().unwrap(), WORK.graph().unwrap());
        let plan = registry.workspace(&Policy::default()).unwrap().plan(&graph, outputs);
        let mut session = plan.unwrap().compile().unwrap();
        drop((registry, graph));
        WORK.check(&[0.5; 64], session.run([(x, &[0.5f32; 64])]).unwrap());
    };
    let here = journal(0, 0, outlive);
    let isolated =
        journal(0, 0, |builder| outlive(builder.isolate("panicky", Helper::new(HELPER))));
    for journal in [here, isolated] {
        assert_tidy(&journal);
        assert_eq!(journal.last().unwrap(), "-instance");
    }
    assert!(std::fs::read_to_string("/proc/self/maps").unwrap().contains("opdock_panicky"));
}
