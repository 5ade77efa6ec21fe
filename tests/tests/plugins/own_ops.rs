//! A plugin's own op, in every place that takes a standard one.

use opdock::{Attrs, DType, Graph, Policy, Registry, Support, TensorType};
use opdock_tests::{opdock, plugin_path, repository_path};

use crate::CPlugin;

const AXPY: &str = "template.axpy";

fn registry() -> Registry {
    Registry::builder().search(false).plugin(plugin_path("opdock-template-rust")).build().unwrap()
}

fn on(devices: &[&str]) -> Policy {
    Policy::default().with_devices(devices)
}

#[test]
fn it_runs_and_has_a_gradient() -> opdock::Result<()> {
    let registry = registry();
    let mut graph = registry.graph();
    let [x, y] = ["x", "y"].map(|name| graph.input(name, DType::F32, [2, 2]));
    // A view, which the plugin takes only once the host has had it copied.
    let turned = graph.permute(x, vec![1, 0])?;
    let z = graph.node(AXPY, &[Some(turned), Some(y)], &Attrs::new().with("a", 3))?;
    let squares = graph.sqr(z)?;
    let loss = graph.sum(squares)?;
    let dx = graph.gradients(loss, &[x])?[0];
    for (devices, takers) in [(&["cpu", "template"][..], 1), (&["cpu"], 0)] {
        let plan = registry.workspace(&on(devices))?.plan(&graph, [z, dx])?;
        assert_eq!(plan.nodes().iter().filter(|node| node.op == AXPY).count(), takers);
        let [z, dx] = plan.compile()?.run([(x, &[1f32, 2.0, 3.0, 4.0]), (y, &[0.5f32; 4])])?;
        assert_eq!(z.to_vec::<f32>()?, [3.5, 9.5, 6.5, 12.5]);
        assert_eq!(dx.to_vec::<f32>()?, [21.0, 39.0, 57.0, 75.0]);
    }
    Ok(())
}

#[test]
fn a_wrong_node_is_refused_with_its_cause() {
    let registry = registry();
    let mut graph = registry.graph();
    let [x, short] = [4, 3].map(|len| Some(graph.input("x", DType::F32, [len])));
    let none = Attrs::new;
    for (op, inputs, attrs, cause) in [
        (AXPY, &[x, short][..], none(), "one dtype and shape"),
        (AXPY, &[x], none(), "`y` is missing"),
        (AXPY, &[x, x, x], none(), "got 3 inputs"),
        (AXPY, &[x, x], none().with("b", 1), "unknown attribute \"b\""),
        (AXPY, &[x, x], none().with("a", true), "expected a number"),
        ("template.axpi", &[x, x], none(), "did you mean `template.axpy`"),
        ("other.axpy", &[x, x], none(), "no loaded plugin declares it"),
    ] {
        let error = graph.named("n").node(op, inputs, &attrs).unwrap_err().to_string();
        assert!(error.contains("\"n\"") && error.contains(cause), "{error}");
    }
    graph.node(AXPY, &[x, x], &none().with("a", 1)).unwrap();
    assert_eq!(graph.nodes()[0].attrs, none(), "a default is not sent");
    assert!(Graph::new().own_ops().is_empty());
}

#[test]
fn two_registries_keep_their_ops_apart() -> opdock::Result<()> {
    let (with, without) = (registry(), Registry::builder().search(false).build()?);
    assert!(with.schema(AXPY).is_ok() && without.schema(AXPY).is_err());
    let inputs = vec![Some(TensorType::new(DType::F32, [4])); 2];
    let ask = |id| with.device(id)?.supports(AXPY, &inputs, &Attrs::new());
    assert!(matches!([ask("template")?, ask("cpu")?], [Support::Yes(_), Support::No(_)]));
    Ok(())
}

#[test]
fn the_commands_know_it() {
    let run = |line: &str| opdock(line).flag("--plugin", plugin_path("opdock-template-rust"));
    let asked = run("supports template.axpy f16[4] f16[4] --attr a=2 --device template").json();
    assert_eq!(asked["devices"][0]["reason"], "no kernel for f16");
    run("supports template.axpy f32[4] f32[5]").fails_with(&["one dtype and shape"]);
    let ops = run("ops --device template").json();
    let taken = ops["ops"].as_array().unwrap().iter().filter(|entry| entry["op"] == AXPY);
    let taken = taken.filter(|entry| entry["supported"] == true).map(|entry| &entry["dtype"]);
    assert_eq!(Vec::from_iter(taken), ["f32"]);
    let example = repository_path("backends/template-rust/example.json");
    opdock("exec").arg(example).fails_with(&["\"mixed\"", "no loaded plugin declares it"]);
}

#[test]
fn check_holds_it_to_its_decomposition() {
    let check = |edits: &[(&str, &str)]| {
        let plugin = CPlugin::new("mine", edits);
        opdock("check --json --device mine --op mine.axpy").flag("--plugin", &plugin.library).run()
    };
    let wrong = check(&[("a * x + y; }", "a * (x + y); }")]).json();
    assert_eq!(wrong["failures"][0]["op"], "mine.axpy");

    let bare = check(&[("infer, decompose}", "infer, NULL}")]).json();
    assert!(bare["passed"] == 0 && bare["failed"] == 0 && bare["unsupported"] != 0, "{bare}");

    let no_examples = check(&[(".examples = OPDOCK_SLICE(axpy_examples),", "")]).json();
    assert!(no_examples["passed"].as_u64() > Some(20) && no_examples["failed"] == 0);

    let dangling = check(&[("{2, 1}", "{7, 1}")]).stderr;
    assert!(dangling.contains("decomposition of mine.axpy: there is no value 7"), "{dangling}");
}

#[test]
fn a_bad_declaration_skips_its_plugin() {
    for (edit, reason) in [
        (("AXPY \"mine.axpy\"", "AXPY \"add\""), "vendor.name"),
        (("infer, decompose}", "NULL, decompose}"), "`infer`"),
    ] {
        let plugin = CPlugin::new("mine", &[edit]);
        let registry = Registry::builder().plugin(&plugin.library).build().unwrap();
        assert!(registry.broken()[0].reason.contains(reason), "{:?}", registry.broken());
    }
}

#[test]
fn one_name_has_one_declaration() {
    let first = CPlugin::new("mine", &[]);
    let build = |edits: &[(&str, &str)]| {
        let second = CPlugin::new(
            "other",
            &[&[("AXPY \"other.axpy\"", "AXPY \"mine.axpy\"")], edits].concat(),
        );
        Registry::builder().plugin(&first.library).plugin(&second.library).build().unwrap()
    };
    assert!(build(&[]).device("other").is_ok());
    let registry = build(&[(".real = 1}", ".real = 2}")]);
    assert!(registry.broken()[0].reason.contains("mine declares mine.axpy otherwise"));
}

#[test]
fn diff_compares_it_with_its_decomposition() {
    let diff = |edits: &[(&str, &str)]| {
        let plugin = CPlugin::new("mine", edits);
        let command = opdock("diff --device mine --against cpu").flag("--plugin", &plugin.library);
        command.arg(plugin.folder.join("example.json")).run().stderr
    };
    assert!(!diff(&[]).contains("error"));
    assert!(
        diff(&[("a * x + y; }", "a * (x + y); }")]).contains("disagrees with cpu:0 at mine.axpy")
    );
}

#[test]
fn a_bad_example_is_its_own_plugins_fault_alone() {
    let run = |example: &str, line: &str| {
        let plugin = CPlugin::new("mine", &[("f32[7] f32[7]", example)]);
        opdock(line).flag("--plugin", &plugin.library).run()
    };
    let own = "check --json --device mine --op mine.axpy";
    assert_eq!(run("'f32[2, 7]' f32[2, 7]", own).json()["failed"], 0);
    assert!(run("f32[7] f32[8]", own).stderr.contains("its example"));
    assert_eq!(run("f32[7] f32[8]", "check --json --device cpu --case relu/1").json()["passed"], 1);
    assert!(run("f32[7] f32[8]", "ops --device cpu").stdout.contains("mul_mat"));
}
