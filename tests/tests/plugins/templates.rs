//! Both templates pass `check`, and take their nodes of a graph. `.ci/templates` builds the Rust one
//! outside the repository, which needs the network.

use std::fs;
use std::path::Path;

use opdock_tests::{opdock, plugin_path, repository_path};

use crate::CPlugin;

fn works(name: &str, library: &Path, example: &Path) {
    let run = |line: &str| opdock(line).flag("--plugin", library);
    for op in ["relu", &format!("{name}.axpy")] {
        let checked = run(&format!("check --device {name} --op {op}")).json();
        assert!(checked["passed"].as_u64() >= Some(5) && checked["failed"] == 0, "{checked}");
    }
    let flags = format!("--device cpu,{name} --prefer {name}");
    let plan = run(&format!("plan {flags}")).arg(example).json();
    let nodes = plan["nodes"].as_array().unwrap();
    for node in nodes {
        let is_ours = node["op"] == "relu" || node["op"] == format!("{name}.axpy");
        let device = if is_ours { format!("{name}:0") } else { "cpu:0".to_owned() };
        assert_eq!(node["device"], device, "{node}");
    }
    assert!(nodes.len() >= 3);
    run(&format!("exec {flags}")).arg(example).succeeds();
}

#[test]
fn the_c_template_works_under_a_new_name() {
    let plugin = CPlugin::new("my-npu", &[]);
    works("my-npu", &plugin.library, &plugin.folder.join("example.json"));
}

#[test]
fn the_rust_template_works() {
    let example = repository_path("backends/template-rust/example.json");
    works("template", &plugin_path("opdock-template-rust"), &example);
}

#[test]
fn the_templates_stay_small() {
    let lines = |path| fs::read_to_string(repository_path(path)).unwrap().lines().count();
    assert!(lines("backends/template-c/plugin.c") < 300);
    assert!(lines("backends/template-rust/src/lib.rs") < 150);
}

#[test]
fn a_rust_project_is_named_throughout() {
    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().join("my-npu");
    let written = opdock("new-plugin").arg(&folder).json();
    assert_eq!(written["library"], "target/release/libmy_npu.so");
    let read = |file: &str| fs::read_to_string(folder.join(file)).unwrap();
    for file in ["src/lib.rs", "README.md", "example.json"] {
        assert!(read(file).contains("my-npu.axpy") && !read(file).contains("template"), "{file}");
    }
    assert!(read("README.md").contains("libmy_npu.so"));
    assert!(read("Cargo.toml").contains("abi/sdk\" }"));
}

#[test]
fn new_plugin_replaces_nothing_and_refuses_bad_names() {
    let parent = tempfile::tempdir().unwrap();
    let new = |name: &str| opdock("new-plugin").arg(parent.path().join(name));
    new("mine").succeeds();
    fs::write(parent.path().join("mine/src/lib.rs"), "my work").unwrap();
    new("mine").fails_with(&["already exists"]);
    assert_eq!(fs::read_to_string(parent.path().join("mine/src/lib.rs")).unwrap(), "my work");
    for name in ["Mine", "9lives", "a.b", "a\"b"] {
        new(name).fails_with(&["lower-case"]);
    }
    new("cpu").fails_with(&["a part of opdock"]);
    new("other").flag("--sdk", parent.path()).fails_with(&["no Cargo.toml"]);
    assert_eq!(parent.path().read_dir().unwrap().count(), 1);
}
