//! Names and metadata from a file stay text, in every command that shows them.

use std::path::Path;

use opdock_tests::gguf::{Gguf, Tensor};
use opdock_tests::{Outcome, opdock};
use serde_json::json;

/// Clears a terminal in two ways, overwrites and reorders its line, and ends a DOT string and a script.
const NAME: &str = "N\x1b[2J\u{9b}2J\x07\x7f\r\u{202e}\"];\\</script><img src=x>";

/// Runs a command in `folder`, as text and as JSON, and checks that nothing in either steers a terminal.
#[track_caller]
fn shown(folder: &Path, line: &str) -> [Outcome; 2] {
    ["", "--json"].map(|json| {
        let mut command = opdock(&format!("{line} --device cpu --no-self-test -vvv {json}"));
        command.command().current_dir(folder);
        let outcome = command.env("XDG_CACHE_HOME", folder).run();
        let all = [outcome.stdout.as_str(), &outcome.stderr].concat();
        let steers = |c: char| c != '\n' && c.is_control() || c == '\u{202e}';
        assert!(!all.contains(steers), "{line} {json}: {all:?}");
        outcome
    })
}

fn write_graph(folder: &Path, node: serde_json::Value) {
    let graph = json!({
        "inputs": { NAME: { "dtype": "f32", "shape": [2, 2] } },
        "nodes": [node],
        "outputs": [format!("{NAME}!")],
    });
    std::fs::write(folder.join("g.json"), graph.to_string()).unwrap();
}

#[test]
fn in_a_graph_file() {
    let (folder, node) = (tempfile::tempdir().unwrap(), format!("{NAME}!"));
    let folder = folder.path();
    write_graph(folder, json!({ "name": node, "op": "neg", "inputs": [NAME] }));
    for line in ["plan g.json", "report g.json", "bench --graph g.json --profile"] {
        assert_eq!(shown(folder, line).map(|outcome| outcome.status), [0, 0], "{line}");
    }
    let [text, json] = shown(folder, "exec g.json");
    assert!(text.stdout.contains(r"N\u{1b}[2J\u{9b}2J\u{7}\u{7f}\r\u{202e}"), "{text:?}");
    assert_eq!(json.json()["outputs"][0]["name"], node);

    let [dot, _] = shown(folder, "plan g.json --dot");
    assert!(dot.stdout.contains(r#"\\u{202e}\"];\\</script><img src=x>!\nneg on"#), "{dot:?}");
    shown(folder, "plan g.json --html plan.html");
    let page = std::fs::read_to_string(folder.join("plan.html")).unwrap();
    assert!(page.contains(r"\u003c/script>\u003cimg") && !page.contains("<img"));
    assert!(!page.contains("innerHTML"));
}

#[test]
fn in_a_graph_files_errors() {
    let folder = tempfile::tempdir().unwrap();
    for (key, value) in [
        ("op", json!(NAME)),
        ("inputs", json!([NAME.repeat(2)])),
        ("attrs", json!({ NAME: [NAME] })),
        ("device", json!(NAME)),
        (NAME, json!(1)),
    ] {
        let mut node = json!({ "name": format!("{NAME}!"), "op": "neg", "inputs": [NAME] });
        node[key] = value;
        write_graph(folder.path(), node);
        let [text, _] = shown(folder.path(), "exec g.json");
        assert!(text.status == 1 && text.stderr.contains(r"\u{1b}[2"), "{text:?}");
    }
}

#[test]
fn in_a_models_file() {
    let folder = tempfile::tempdir().unwrap();
    let named = Gguf::tiny_llama().with("general.name", NAME).with(NAME, NAME);
    named.write(&folder, "m.gguf");
    let [text, json] = shown(folder.path(), "inspect -m m.gguf");
    assert!(text.stdout.contains(r"N\u{1b}[2J"), "{text:?}");
    assert_eq!(json.json()["metadata"][NAME], NAME);
    for line in ["plan -m m.gguf", "report -m m.gguf"] {
        assert_eq!(shown(folder.path(), line).map(|outcome| outcome.status), [0, 0], "{line}");
    }

    let mut foreign = named.clone();
    foreign.tensors.insert(NAME.into(), Tensor { code: 16, ..Tensor::f32(&[1], &[0.0]) });
    let raising = format!("{{{{ raise_exception('{}') }}}}", NAME.replace('\\', ""));
    for file in [
        foreign,
        named.clone().with("general.architecture", NAME),
        named.clone().with("llama.block_count", NAME),
        named.clone().with("tokenizer.ggml.pre", NAME),
        named.with("tokenizer.chat_template", raising.as_str()),
    ] {
        file.write(&folder, "m.gguf");
        let [text, _] = shown(folder.path(), "run -m m.gguf hi");
        assert!(text.status == 1 && text.stderr.contains(r"\u{9b}2J"), "{text:?}");
    }
}
