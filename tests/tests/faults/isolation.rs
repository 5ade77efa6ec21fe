//! A plugin in a child process: it gives the same results, and its death is only an error.

use std::time::Duration;

use opdock::{
    Array, Attrs, Builder, Canceller, DType, Error, ErrorKind, Graph, Helper, Policy, Registry,
    State,
};
use opdock_tests::{Opdock, has_vulkan, opdock, plugin_path};

use crate::{Job, assert_right, sabotaged};

fn helper() -> Helper {
    Helper::new(Opdock::program())
}

fn on(device: &str) -> Policy {
    Policy::default().with_devices([device])
}

fn built_in() -> Builder {
    Registry::builder().search(false).cache_dir(None).self_test(false)
}

#[test]
fn an_isolated_cpu_gives_the_same_bits() {
    let (job, registry) = (Job::new(), built_in().isolate("cpu", helper()).build().unwrap());
    assert!(registry.plugin("cpu").unwrap().is_isolated());
    let expected = job.run(&built_in().build().unwrap(), &on("cpu")).unwrap();
    assert_eq!(job.run(&registry, &on("cpu")).unwrap(), expected);
}

#[test]
fn isolated_plugins_pass_the_kit_and_share_a_graph() {
    let checked = opdock("check --device cpu --isolate cpu --sample 150").json();
    assert!(checked["passed"].as_u64() > Some(150) && checked["unsupported"] == 0, "{checked}");
    if has_vulkan() {
        let example = opdock_tests::repository_path("examples/experts.json");
        let split = "exec --prefer vulkan --memory-limit vulkan:0=64KiB";
        let outputs =
            |flags| opdock(&format!("{split} {flags}")).arg(&example).json()["outputs"].take();
        assert_eq!(outputs("--isolate cpu,vulkan --profile"), outputs(""));
    }
}

#[test]
fn an_isolated_plugin_keeps_its_own_ops_and_is_never_loaded_here() -> opdock::Result<()> {
    let library = plugin_path("opdock-template-rust");
    let registry = built_in().plugin(&library).isolate("template", helper()).build()?;
    let mut graph = registry.graph();
    let x = graph.input("x", DType::F32, [2]);
    let y = graph.node("template.axpy", &[Some(x), Some(x)], &Attrs::new().with("a", 2))?;
    let [y] = registry
        .workspace(&on("template"))?
        .plan(&graph, [y])?
        .compile()?
        .run([(x, &[1f32, 2.0])])?;
    assert_eq!(y.to_vec::<f32>()?, [3.0, 6.0]);
    let mapped = std::fs::read_to_string("/proc/self/maps").unwrap();
    assert!(!mapped.contains("opdock_template_rust"));
    Ok(())
}

/// The saboteur strikes in this call. The job fails with `cause`, or is planned around it; and then
/// runs without it.
fn survives(function: &str, at: &str, how: &str, helper: Helper, cause: &str) {
    let job = Job::new();
    let builder = sabotaged(&[("function", function), ("at", at), ("how", how)]).built_in(true);
    let registry = builder.self_test(false).isolate("saboteur", helper).build().unwrap();
    let error = job.run(&registry, &on("saboteur")).expect_err(function).to_string();
    assert!(error.contains(cause), "{function}: {error}");
    let either = ["saboteur", "cpu"].into_iter().filter(|id| registry.device(id).is_ok());
    let either = Policy::default().with_devices(either);
    assert_right(&job.run(&registry, &either).expect(function), &job.expected(), function);
}

#[test]
fn a_segmentation_fault_in_any_call_is_an_error() {
    for function in
        ["list_devices", "open_device", "supports_op", "prepare", "choose", "allocate", "import"]
    {
        survives(function, "0", "segfault", helper(), "SIGSEGV");
    }
    for function in ["pack", "write", "compile", "run", "wait", "read"] {
        survives(function, "1", "segfault", helper(), "SIGSEGV");
    }
}

#[test]
fn a_hang_is_an_error() {
    survives(
        "run",
        "1",
        "hang",
        helper().deadline(Duration::from_secs(5)),
        "did not answer within 5s",
    );
}

#[test]
fn cancelling_reaches_the_child() {
    let builder = sabotaged(&[("function", "run"), ("at", "0"), ("how", "wait-for-cancel")]);
    let (job, canceller) = (Job::new(), Canceller::new());
    let registry = builder.isolate("saboteur", helper()).build().unwrap();
    let policy = Policy::default().with_canceller(canceller.clone());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(Duration::from_secs(1));
            canceller.cancel();
        });
        let outcome = job.run(&registry, &policy);
        assert!(
            matches!(outcome, Err(opdock_models::Error::Runtime(Error::Cancelled))),
            "{outcome:?}"
        );
    });
}

#[test]
fn a_device_that_is_lost_in_this_process_is_planned_around() {
    let builder = sabotaged(&[("function", "run"), ("at", "1"), ("how", "3")]).built_in(true);
    let (job, registry) = (Job::new(), builder.build().unwrap());
    let both = Policy::default().with_devices(["saboteur", "cpu"]).with_preferred("saboteur");
    let lost = job.run(&registry, &both);
    assert!(matches!(
        lost,
        Err(opdock_models::Error::Runtime(Error::Plugin { kind: ErrorKind::DeviceLost, .. }))
    ));
    assert_right(&job.run(&registry, &both).unwrap(), &job.expected(), "afterwards");
}

#[test]
fn state_on_a_lost_device_fails_until_it_is_reset() -> opdock::Result<()> {
    let builder = sabotaged(&[("function", "run"), ("at", "0"), ("how", "3")]).built_in(true);
    let registry = builder.self_test(false).build()?;
    let both = Policy::default().with_devices(["saboteur", "cpu"]).with_preferred("saboteur");
    let workspace = registry.workspace(&both)?;
    let (mut graph, state) = (Graph::new(), State::new(Array::new([2], &[1f32, 2.0])?));
    let (x, kept) = (graph.input("x", DType::F32, [2]), graph.state("kept", &state));
    let rate = graph.constant("rate", Array::new([1], &[2f32])?);
    let y = graph.node("opt_step_sgd", &[Some(kept), Some(x), Some(rate), None], &Attrs::new())?;
    let run = || workspace.plan(&graph, [y])?.compile()?.run([(x, &[3f32, 3.0])]);
    for attempt in 0..2 {
        let outcome: opdock::Result<[Array; 1]> = run();
        assert!(outcome.is_err(), "attempt {attempt} gave {outcome:?}");
    }
    workspace.reset(&state)?;
    let [y] = run()?;
    assert_eq!(y.to_vec::<f32>()?, [-5.0, -4.0]);
    // A new workspace does not take the lost device for its best.
    assert_eq!(registry.workspace(&both)?.devices().next().unwrap().id(), "cpu:0");
    Ok(())
}

#[test]
fn the_kit_fails_a_plugin_that_cannot_open_or_answer() {
    let victim = format!("saboteur.victim={}", plugin_path("opdock-cpu").display());
    for (function, how, flags) in [
        ("open_device", "3", ""),
        ("supports_op", "3", ""),
        ("supports_op", "segfault", "--isolate saboteur"),
    ] {
        let line = format!("check --device saboteur --case sqr/9 --option saboteur.at=0 {flags}");
        let outcome = opdock(&line)
            .flag("--option", format!("saboteur.function={function}"))
            .flag("--option", format!("saboteur.how={how}"))
            .flag("--option", &victim)
            .flag("--plugin", plugin_path("opdock-saboteur"))
            .run();
        assert!(
            outcome.status == 1 && outcome.stdout.contains("0 passed, 1 failed"),
            "{outcome:?}"
        );
    }
}

#[test]
fn a_helper_that_forgets_to_serve_starts_no_other() {
    const FLAG: &str = "--serve-opdock-plugin";
    if std::env::args().next_back().as_deref() == Some(FLAG) {
        let error = built_in().isolate("cpu", helper()).build().err().unwrap();
        return assert!(error.to_string().contains("serve_if_asked"), "{error}");
    }
    let mut command = std::process::Command::new(std::env::current_exe().unwrap());
    let output = command.args(["forgets_to_serve", "--", FLAG]).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"), "{output:?}");
}

#[test]
fn the_command_names_what_went_wrong() {
    opdock("devices --isolate cpv").fails_with(&["cannot isolate \"cpv\""]);
    let victim = format!("saboteur.victim={}", plugin_path("opdock-cpu").display());
    opdock("exec --isolate saboteur --device saboteur --option saboteur.function=run")
        .arg("--option=saboteur.at=0")
        .arg("--option=saboteur.how=segfault")
        .flag("--option", victim)
        .flag("--plugin", plugin_path("opdock-saboteur"))
        .arg(opdock_tests::repository_path("examples/linear.json"))
        .fails_with(&["saboteur:0: its process crashed", "SIGSEGV"]);
}

#[test]
fn a_helper_that_is_none_is_refused() {
    for (program, cause) in [("/no/such/program", "cannot start"), ("true", "exit status: 0")] {
        let error = built_in().isolate("cpu", Helper::new(program)).build().err().unwrap();
        assert!(error.to_string().contains(cause), "{error}");
    }
}
