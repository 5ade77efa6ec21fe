//! Plugins that crash, exit or hang: at discovery under a probe, and anywhere when isolated.

use std::time::Duration;

use opdock::{Builder, Helper, Policy};

use crate::liar::{Liar, outcome, work};
use crate::{HELPER, Work};

const DISCOVERY: [&str; 5] = ["constructor", "entry", "extension", "load", "list_devices"];

fn isolated(liar: &Liar) -> Builder {
    liar.builder().isolate("liar", Helper::new(HELPER))
}

#[test]
fn a_probe_skips_a_plugin_that_dies_at_any_stage_of_discovery() {
    for stage in DISCOVERY {
        for (how, cause) in
            [("crashes=0", "SIGSEGV"), ("exits=0", "status: 0"), ("forks=0", "SIGSEGV")]
        {
            let liar = Liar::new(&format!("{stage}.{how}"));
            let reason = outcome(liar.builder().probe(Helper::new(HELPER))).unwrap_err();
            assert!(reason.contains("crashed") && reason.contains(cause), "{stage}: {reason}");
        }
    }
    println!("{} faults", 3 * DISCOVERY.len());
}

#[test]
fn a_probe_skips_a_plugin_that_hangs_at_any_stage_of_discovery() {
    for stage in DISCOVERY {
        let liar = Liar::new(&format!("{stage}.hangs=0"));
        // On a busy machine, a short deadline passes before the stage is reached.
        for milliseconds in
            (0..8).map(|doublings| 100 << doublings).take_while(|_| !liar.has_lied())
        {
            let helper = Helper::new(HELPER).deadline(Duration::from_millis(milliseconds));
            let registry = liar.builder().probe(helper).build().unwrap();
            let reason = &registry.broken().last().unwrap().reason;
            assert!(reason.contains("did not answer"), "{stage}: {reason}");
        }
        assert!(liar.has_lied(), "{stage}");
    }
    println!("{} faults", DISCOVERY.len());
}

#[test]
fn a_crash_in_any_function_of_an_isolated_plugin_is_at_worst_an_error() {
    let functions = "open_device allocate free write read supports_op compile run wait prepare \
                     choose pack rates seconds import profile infer decompose drop_executable \
                     device.kind=3,start_read device.kind=3,finish_read";
    for function in functions.split(' ').chain(DISCOVERY) {
        let error = outcome(isolated(&Liar::new(&format!("{function}.crashes=0")))).unwrap_err();
        assert!(error.contains("crashed"), "{function}: {error}");
    }
    for function in ["close_device", "unload"] {
        let liar = Liar::new(&format!("{function}.crashes=0"));
        assert!(outcome(isolated(&liar)).is_ok() && liar.has_lied(), "{function}");
    }
    println!("{} faults", functions.split(' ').count() + DISCOVERY.len() + 2);
}

#[test]
fn an_isolated_plugin_finds_its_standard_input_empty() {
    let liar = Liar::new("run.reads=0");
    assert!(outcome(isolated(&liar)).is_ok() && liar.has_lied());
}

#[test]
fn a_workspace_plans_around_a_child_that_died_with_its_weights() -> opdock::Result<()> {
    let liar = Liar::new("run.crashes=0");
    let registry = isolated(&liar).build()?;
    let workspace = registry.workspace(&Policy::default().with_preferred("liar"))?;
    let mut graph = opdock::Graph::new();
    let w = graph.constant("w", opdock::Array::new([2], &[-1f32, 2.0])?);
    let y = graph.relu(w)?;
    let run = || workspace.plan(&graph, [y])?.compile()?.run_all::<[f32]>([])?[0].to_vec::<f32>();
    assert!(run().unwrap_err().to_string().contains("crashed"));
    assert!(registry.device("liar")?.is_lost());
    assert_eq!(run()?, [0.0, 2.0]);
    Work::run_on_the_mock(&registry);
    Ok(())
}

#[test]
fn figures_from_a_device_that_was_failing_are_not_cached() {
    let cache = tempfile::tempdir().unwrap();
    let files_after = |lies: &str| {
        let liar = Liar::new(lies);
        let registry = isolated(&liar).cache_dir(Some(cache.path().into())).build().unwrap();
        registry.device("liar").unwrap().calibration();
        (work(&registry).is_ok(), cache.path().join("liar").read_dir().map_or(0, Iterator::count))
    };
    assert_eq!(files_after("cost.rates=0,read.crashes=0"), (false, 0));
    assert_eq!(files_after("cost.rates=0,read=6"), (false, 0));
    assert_eq!(files_after("cost.rates=0"), (true, 1));
}
