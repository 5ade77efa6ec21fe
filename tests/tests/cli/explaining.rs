//! The commands and flags that explain: the plan's page, profiles, traces, `diff`, `report` and
//! `calibrate`. The second device is a mock, so they need no GPU.

use std::fs;

use opdock_tests::gguf::Gguf;
use opdock_tests::{Opdock, opdock, plugin_path, repository_path};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::column;

/// A folder with `model.gguf` and `linear.json`, which is also the cache's home.
struct Desk(TempDir);

impl Desk {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Gguf::tiny_llama().write(&folder, "model.gguf");
        fs::copy(repository_path("examples/linear.json"), folder.path().join("linear.json"))
            .unwrap();
        Self(folder)
    }

    fn command(&self, line: &str) -> Opdock {
        let mut command = opdock(line).env("XDG_CACHE_HOME", self.0.path());
        command.command().current_dir(&self.0);
        command
    }

    fn with_mock(&self, line: &str, device: Value) -> Opdock {
        self.command(line)
            .flag("--plugin", plugin_path("opdock-mock"))
            .flag("--option", format!("mock.devices={}", json!([device])))
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }
}

#[test]
fn a_plan_gives_refusals_times_and_layers() {
    let line = "plan -m model.gguf --kv-type f32,f32 --device cpu,mock --prefer mock";
    let plan = Desk::new().with_mock(line, json!({"refuses": ["get_rows"]})).json();
    let nodes = plan["nodes"].as_array().unwrap();
    let gather = nodes.iter().find(|node| node["op"] == "get_rows").unwrap();
    assert_eq!(gather["device"], "cpu:0");
    assert!(gather["refusals"]["mock:0"].is_string(), "{gather}");
    let product = nodes.iter().find(|node| node["op"] == "mul_mat").unwrap();
    assert!(product["seconds"].as_f64().unwrap() > 0.0, "{product}");
    assert_eq!(column(&plan["layers"], "layer"), [0, 1]);
    assert!(!plan["copies"].as_array().unwrap().is_empty());
}

#[test]
fn only_an_edge_that_is_copied_is_red() {
    let desk = Desk::new();
    fs::copy(repository_path("examples/experts.json"), desk.0.path().join("experts.json")).unwrap();
    let line = "plan experts.json --dot --device cpu,mock --prefer mock --no-self-test";
    let device = json!({"claims_all": true, "refuses": ["mul_mat_id", "get_rows", "cast"]});
    let dot = desk.with_mock(line, device).succeeds().stdout;
    let red = Vec::from_iter(dot.lines().filter(|line| line.contains("color=red")));
    assert!(red.len() == 1 && red[0].starts_with("  n1 -> n3"), "{dot}");
}

#[test]
fn the_page_needs_no_other_file_and_keeps_names_as_text() {
    let desk = Desk::new();
    let graph = desk.read("linear.json").replace("\"h\"", "\"</script><img src=x>\"");
    fs::write(desk.0.path().join("odd.json"), graph).unwrap();
    desk.command("plan odd.json --device cpu --html plan.html").succeeds();
    let page = desk.read("plan.html");
    assert!(page.contains(r"\u003c/script>\u003cimg src=x>"));
    assert!(!page.contains("<img") && !page.contains("<link") && !page.contains("<script src"));
}

#[test]
fn a_profile_times_each_group_and_a_trace_holds_them() {
    let desk = Desk::new();
    let line = "exec linear.json --device cpu --profile --trace trace.json";
    let groups = desk.command(line).json()["profile"][0]["groups"].clone();
    for key in ["seconds", "predicted_seconds"] {
        assert!(column(&groups, key).iter().all(|time| time.as_f64().unwrap() > 0.0), "{groups}");
    }
    assert!(groups.to_string().contains("mul_mat"), "{groups}");
    let trace: Value = serde_json::from_str(&desk.read("trace.json")).unwrap();
    let mut events = trace["traceEvents"].as_array().unwrap().iter();
    assert!(events.any(|event| event["ph"] == "X" && event["args"]["flops"].as_f64() > Some(0.0)));

    let line = "bench -m model.gguf -p 4 -n 2 -r 1 --device cpu --profile=overlapped";
    let text = desk.command(line).succeeds().stdout;
    assert!(["GFLOP/s", "predicted", "barriers"].iter().all(|word| text.contains(word)), "{text}");
}

#[test]
fn diff_names_the_first_wrong_node_and_saves_it_for_exec() {
    let desk = Desk::new();
    let line = "diff -m model.gguf -p 3 --kv-type f32,f32 --device mock --against cpu";
    assert!(desk.with_mock(line, json!({})).json()["first"].is_null());

    let wrong = json!({"wrong_op": "mul_mat"});
    let outcome = desk.with_mock(&format!("{line} --save node.json --json"), wrong.clone()).run();
    assert_eq!(outcome.status, 1);
    let first = &outcome.json()["first"];
    assert!(first["nodes"][0].as_str().unwrap().starts_with("blk.0."), "{first}");

    let exec = "exec node.json --inputs node.safetensors --no-self-test --device";
    let values = |device: &str| {
        let outputs = desk.with_mock(&format!("{exec} {device}"), wrong.clone()).json();
        outputs["outputs"][0]["first_values"].clone()
    };
    assert_ne!(values("cpu"), values("mock"));

    let mut unread = desk.with_mock(line, wrong.clone());
    unread.command().stdout(std::io::pipe().unwrap().1);
    assert_eq!(unread.run().status, 1);

    fs::remove_file(desk.0.path().join("node.json")).unwrap();
    let saving = desk.with_mock(&format!("{line} --save node.json"), wrong);
    saving.fails_with(&["would replace node.safetensors"]);
}

#[test]
fn no_result_is_written_over_weights() {
    let desk = Desk::new();
    desk.command("exec linear.json --device cpu -o w.safetensors").succeeds();
    let contents = |name| fs::read(desk.0.path().join(name)).unwrap();
    for name in ["model.gguf", "w.safetensors"] {
        let before = contents(name);
        for line in ["logits --tokens 1 -o", "plan --html", "run hi -n 1 --trace"] {
            let command = desk.command(&format!("{line} {name} -m model.gguf --device cpu"));
            command.fails_with(&[name, "holds a model's weights"]);
        }
        assert!(contents(name) == before);
    }
}

#[test]
fn flags_before_the_subcommand_add_to_those_after_it() {
    let desk = Desk::new();
    let limits = "--memory-limit cpu=1KiB exec linear.json --device cpu --memory-limit mock=1GiB";
    desk.with_mock(limits, json!({})).fails_with(&["is missing"]);
    desk.command("--isolate exec exec linear.json --isolate cpu").fails_with(&["\"exec\""]);
    desk.command("-v --isolate=cpu exec linear.json --device cpu --isolate-timeout 99").succeeds();
    assert_eq!(desk.command("--json plan linear.json --dot").run().status, 2);
}

#[test]
fn a_report_holds_the_machine_the_flags_and_the_plan_or_why_there_is_none() {
    let desk = Desk::new();
    let report = desk.command("report -m model.gguf --device cpu --threads 1").json();
    assert_eq!(report["flags"], json!(["--device cpu", "--threads 1"]));
    assert!(report["devices"][0]["heaps"][0]["size"].is_u64() && report["version"].is_string());
    assert!(!report["plan"]["nodes"].as_array().unwrap().is_empty());
    let text = desk.command("report -m absent.gguf --device cpu").succeeds().stdout;
    assert!(text.contains("there is none") && text.contains("absent.gguf"), "{text}");
}

#[test]
fn calibrate_measures_and_plans_reuse_its_figures() {
    let desk = Desk::new();
    let figures = |line| desk.command(line).json()["devices"][0].clone();
    let (measured, cached) =
        (figures("calibrate --device cpu"), figures("calibrate --cached --device cpu"));
    assert_eq!([&measured["source"], &cached["source"]], ["measured", "cached"]);
    let rate = |figures: &Value| figures["bytes_per_second"].as_f64().unwrap();
    assert!((rate(&measured) / rate(&cached) - 1.0).abs() < 1e-9);
}
