//! Graph files, through `exec`, `plan` and `bench --graph`.

use std::fs;

use opdock::file::GraphFile;
use opdock_tests::{Opdock, has_vulkan, opdock, repository_path};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use crate::column;

const GRAPH: &str = r#"{
  "version": 1,
  "inputs": {
    "w": {"dtype": "q8_0", "shape": [2, 32], "constant": true},
    "x": {"dtype": "f32", "shape": [1, 32]}
  },
  "nodes": [
    {"name": "h", "op": "mul_mat", "inputs": ["w", "x"], "attrs": {"precise": true}},
    {"name": "y", "op": "leaky_relu", "inputs": ["h"], "attrs": {"slope": 0.25}}
  ],
  "outputs": ["y"]
}"#;

/// A folder with a graph file, and inputs for [`GRAPH`] that give `y = [64, -4]`.
struct Files(TempDir);

impl Files {
    fn new(graph: &str) -> Self {
        let files = Self(tempdir().unwrap());
        fs::write(files.0.path().join("graph.json"), graph).unwrap();
        // Two blocks with the scale 0.5, of fours and of minus ones.
        let w = [&[0, 0x38][..], &[4; 32], &[0, 0x38], &[255; 32]].concat();
        files.write_inputs(&[
            ("w", Dtype::U8, &[2, 34], &w),
            ("x", Dtype::F32, &[1, 32], bytemuck::cast_slice(&[1f32; 32])),
        ]);
        files
    }

    fn write_inputs(&self, tensors: &[(&str, Dtype, &[usize], &[u8])]) {
        let views = tensors.iter().map(|&(name, dtype, shape, bytes)| {
            (name, TensorView::new(dtype, shape.into(), bytes).unwrap())
        });
        fs::write(
            self.0.path().join("in.safetensors"),
            safetensors::serialize(views, None).unwrap(),
        )
        .unwrap();
    }

    fn command(&self, line: &str) -> Opdock {
        let mut command = opdock(line);
        command.command().current_dir(&self.0);
        command
    }

    fn exec(&self) -> Opdock {
        self.command("exec graph.json --inputs in.safetensors -o out.safetensors")
    }

    fn output(&self, name: &str) -> (Dtype, Vec<usize>, Vec<u8>) {
        self.exec().succeeds();
        let bytes = fs::read(self.0.path().join("out.safetensors")).unwrap();
        let tensor = SafeTensors::deserialize(&bytes).unwrap().tensor(name).unwrap();
        (tensor.dtype(), tensor.shape().to_vec(), tensor.data().to_vec())
    }

    #[track_caller]
    fn assert_right(&self) {
        assert_eq!(
            self.output("y"),
            (Dtype::F32, vec![1, 2], bytemuck::cast_slice(&[64f32, -4.0]).to_vec())
        );
    }
}

fn edited(from: &str, to: &str) -> Files {
    assert!(GRAPH.contains(from), "{from}");
    Files::new(&GRAPH.replace(from, to))
}

#[test]
fn a_graph_runs_however_it_was_saved() {
    let mut reversed: Value = GRAPH.parse().unwrap();
    reversed["nodes"].as_array_mut().unwrap().reverse();
    for files in [
        Files::new(GRAPH),
        Files::new(&format!("\u{feff}{GRAPH}\n").replace('\n', "\r\n")),
        Files::new(&reversed.to_string()),
        edited("q8_0", "Q8_0"),
        edited("[1, 32]", "[1.0, 32.0]"),
        edited(r#"["h"]"#, r#"["h.0"], "device": null, "comment": "the activation""#),
    ] {
        files.assert_right();
    }
}

#[test]
fn an_output_cannot_take_the_name_that_safetensors_keeps() {
    edited("\"y\"", "\"__metadata__\"").exec().fails_with(&["keeps the name \"__metadata__\""]);
}

#[test]
fn infinity_may_be_written_as_python_writes_it() {
    for min in ["-Infinity", "\"-inf\""] {
        let graph = GRAPH.replace("leaky_relu", "clamp").replace("\"y\"", r#""\"NaN""#);
        let files =
            Files::new(&graph.replace("\"slope\": 0.25", &format!(r#""min": {min}, "max": 1"#)));
        assert_eq!(files.output("\"NaN").2, bytemuck::cast_slice::<f32, u8>(&[1.0, -16.0]));
    }
}

#[test]
fn seeded_inputs_do_not_depend_on_their_order() {
    let mut swapped: Value = GRAPH.parse().unwrap();
    swapped["inputs"] = json!({ "x": swapped["inputs"]["x"], "w": swapped["inputs"]["w"] });
    let outputs = |graph: &str| Files::new(graph).command("exec graph.json").json();
    assert_eq!(outputs(&swapped.to_string()), outputs(GRAPH));
}

#[test]
fn an_error_names_the_node_and_the_cause() {
    for (from, to, words) in [
        (r#"["w", "x"]"#, r#"["w", "y"]"#, &["cycle", r#""h" reads "y" reads "h""#][..]),
        (r#"["h"]"#, r#"["y"]"#, &["cycle", r#""y" reads "y""#]),
        ("leaky_relu", "leaky_rule", &["\"y\"", "unknown op", "`leaky_relu`"]),
        ("[1, 32]", "[1, 64]", &["mul_mat \"h\"", "[2, 32]", "[1, 64]"]),
        ("slope", "alpha", &["\"y\"", "unknown attribute \"alpha\"", "`slope`"]),
        ("0.25", "\"steep\"", &["\"y\"", "`slope`", "a number"]),
        (r#""attrs": {"slope""#, r#""attr": {"slope""#, &["\"y\"", "unknown key \"attr\""]),
        (r#"["h"]"#, r#"["hh"]"#, &["\"y\"", "\"hh\"", "did you mean \"h\""]),
        (r#"["h"]"#, r#"["h.1"]"#, &["\"y\"", "no result 1"]),
        (r#""name": "y""#, r#""name": "x""#, &["\"x\"", "already has this name"]),
        (r#""name": "y", "#, "", &["node number 2", "\"name\" is missing"]),
        (r#"["y"]"#, r#"["z"]"#, &["outputs", "\"z\""]),
        ("\"f32\"", "\"float\"", &["input \"x\"", "unknown dtype"]),
        ("[2, 32]", "[2, 33]", &["input \"w\"", "32"]),
        ("[1, 32]", "[-1, 32]", &["input \"x\"", "negative"]),
        ("\"version\": 1", "\"version\": 2", &["version is 2"]),
        ("],\n  \"outputs", "]\n  \"outputs", &["bad JSON", "line 11"]),
    ] {
        let files = edited(from, to);
        for command in [files.exec(), files.command("plan graph.json")] {
            command.fails_with(&[words, &["graph.json"]].concat());
        }
    }
    edited(r#"["h"]"#, r#"["h"], "device": "tpu:0""#).exec().fails_with(&["\"y\"", "tpu:0"]);
    opdock("exec lost.json").fails_with(&["lost.json", "No such file"]);
}

#[test]
fn wrong_inputs_are_named() {
    let files = Files::new(GRAPH);
    files.write_inputs(&[("w", Dtype::U8, &[2, 34], &[0; 68])]);
    files.exec().fails_with(&["in.safetensors", "no tensor for the input \"x\""]);
    files.write_inputs(&[("w", Dtype::U8, &[2, 32], &[0; 64])]);
    files.exec().fails_with(&["\"w\" is U8[2, 32]", "U8[2, 34]"]);
    files
        .command("exec graph.json --inputs graph.json")
        .fails_with(&["not a whole safetensors file"]);
}

#[test]
fn state_starts_as_zeros_and_an_index_out_of_range_names_its_node() {
    let graph = json!({
        "version": 1,
        "inputs": {
            "table": { "dtype": "f16", "shape": [3, 1], "state": true },
            "row": { "dtype": "f32", "shape": [1, 1] },
            "id": { "dtype": "i64", "shape": [1] },
        },
        "nodes": [{ "name": "stored", "op": "set_rows", "inputs": ["table", "row", "id"] }],
        "outputs": ["stored"],
    });
    let files = Files::new(&graph.to_string());
    let store_at = |id: i64| {
        files.write_inputs(&[
            ("row", Dtype::F32, &[1, 1], &1f32.to_le_bytes()),
            ("id", Dtype::I64, &[1], &id.to_le_bytes()),
        ])
    };
    store_at(1);
    assert_eq!(files.output("stored"), (Dtype::F16, vec![3, 1], vec![0, 0, 0, 0x3c, 0, 0]));
    store_at(3);
    files.exec().fails_with(&["stored"]);
}

#[test]
fn the_examples_run_on_seeded_inputs() {
    let examples =
        fs::read_dir(repository_path("examples")).unwrap().map(|entry| entry.unwrap().path());
    let examples: Vec<_> =
        examples.filter(|path| path.extension().is_some_and(|end| end == "json")).collect();
    assert!(examples.len() >= 4);
    for example in examples {
        let exec = |seed| {
            opdock(&format!("exec --device cpu --seed {seed}")).arg(&example).json()["outputs"]
                .take()
        };
        let outputs = exec(1);
        assert!(outputs == exec(1) && outputs != exec(2), "{example:?}");
        let values = column(&outputs, "first_values")
            .into_iter()
            .flat_map(|values| values.as_array().unwrap());
        assert!(values.clone().all(Value::is_number), "{example:?} gives {outputs}");
        assert!(
            opdock("bench -r 1 --graph").arg(&example).json()["seconds"].as_f64().unwrap() > 0.0
        );
    }
}

#[test]
fn a_pinned_node_shows_in_the_plan_with_its_copy() {
    if !has_vulkan() {
        return;
    }
    let files = edited(r#"["h"]"#, r#"["h"], "device": "vulkan:0""#);
    files.assert_right();
    let plan = files.command("plan graph.json --prefer cpu").json();
    assert_eq!(column(&plan["nodes"], "device"), ["cpu:0", "vulkan:0"]);
    let copies = ["tensor", "from", "to", "bytes"].map(|key| column(&plan["copies"], key));
    assert_eq!(json!(copies), json!([["h"], ["cpu:0"], ["vulkan:0"], [8]]));
    assert!(plan["memory"]["cpu:0"].as_u64().unwrap() >= 68);
}

#[test]
fn names_stay_text_in_a_table_and_in_dot() {
    let files = edited("\"h\"", r#""h\"\u001b[2J""#);
    assert!(files.command("plan graph.json").succeeds().stdout.contains(r#"h"\u{1b}[2J"#));
    let dot = files.command("plan graph.json --dot").succeeds().stdout;
    assert!(
        dot.contains(r#"label="h\""#) && dot.contains("n0 -> n1") && !dot.contains('\x1b'),
        "{dot}"
    );
}

#[test]
fn a_long_chain_written_backwards_is_sorted() {
    const LEN: usize = 100_000;
    let node = |index: usize| {
        format!(r#"{{"name": "n{}", "op": "neg", "inputs": ["n{index}"]}}"#, index + 1)
    };
    let nodes = (0..LEN).rev().map(node).collect::<Vec<_>>().join(",");
    let text = format!(
        r#"{{"inputs": {{"n0": {{"dtype": "f32", "shape": []}}}}, "nodes": [{nodes}], "outputs": ["n{LEN}"]}}"#
    );
    let built = text
        .parse::<GraphFile>()
        .unwrap()
        .build(opdock::Graph::new(), |_| unreachable!("it has no constant"))
        .unwrap();
    assert!(
        built.graph.nodes().iter().zip(1..).all(|(node, index)| node.name == format!("n{index}"))
    );
    assert_eq!(built.graph.nodes().len(), LEN);
}

#[test]
fn a_damaged_graph_file_never_panics() {
    let whole = fs::read_to_string(repository_path("examples/attention.json")).unwrap();
    let words: Vec<_> = whole.split_inclusive([' ', ',', '[', ']', '{', '}', ':']).collect();
    let odd = [
        "0,",
        "-1,",
        "9223372036854775807,",
        "1e308]",
        "0]",
        "null,",
        "\"q\",",
        "\"q6_k\",",
        "[",
        "",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let mut builds = || {
        let mut words = words.clone();
        let at = random.usize(..words.len());
        words[at] = random.choice(odd).unwrap();
        words
            .concat()
            .parse::<GraphFile>()
            .and_then(|file| {
                file.build(opdock::Graph::new(), |input| opdock::Array::zeros(input.ty.clone()))
            })
            .is_ok()
    };
    assert!((1..5000).contains(&(0..5000).filter(|_| builds()).count()));
}
