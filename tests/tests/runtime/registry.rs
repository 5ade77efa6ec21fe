//! Finding plugins, and refusing the files that are none.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use opdock::{DType, Error, ErrorKind, Graph};
use opdock_tests::{Opdock, opdock, plugin_path};
use serde_json::json;

use crate::support::*;

fn c_library(folder: &Path, name: &str, source: &str, link: &[&Path]) -> PathBuf {
    let (file, library) = (folder.join(format!("{name}.c")), folder.join(format!("lib{name}.so")));
    std::fs::write(&file, source).unwrap();
    let mut cc = Command::new("cc");
    assert!(
        cc.args(["-shared", "-fPIC", "-o"])
            .args([&library, &file])
            .args(link)
            .status()
            .unwrap()
            .success()
    );
    library
}

fn reason_for(path: &Path) -> String {
    let registry = builder().plugin(path).build().unwrap();
    assert!(registry.device("cpu").is_ok());
    let [skipped] = registry.broken() else { panic!("{:?}", registry.broken()) };
    assert_eq!(skipped.path, path);
    skipped.reason.clone()
}

#[test]
fn each_kind_of_bad_file_is_skipped_with_its_reason() {
    let folder = tempfile::tempdir().unwrap();
    let library = |name, source| c_library(folder.path(), name, source, &[]);
    let text = folder.path().join("notes.so");
    std::fs::write(
        &text,
        "This is a long line of text, and not a shared library of any kind at all.",
    )
    .unwrap();
    let needed = library("needed", "int helper(void) { return 1; }");
    let needy = c_library(
        folder.path(),
        "needy",
        "int helper(void); int opdock_plugin_entry(void) { return helper(); }",
        &[&needed],
    );
    std::fs::remove_file(needed).unwrap();
    let cases = [
        (text, "invalid ELF header"),
        (folder.path().join("absent.so"), "No such file"),
        (needy, "libneeded.so"),
        (library("plain", "int other;"), "not an opdock plugin"),
        (library("null", "void *opdock_plugin_entry(void) { return 0; }"), "no table"),
        (
            library("newer", "int t = 2; void *opdock_plugin_entry(void) { return &t; }"),
            "ABI version 2",
        ),
        (
            library("hollow", "long t[64] = {1}; void *opdock_plugin_entry(void) { return t; }"),
            "`load` of its table is null",
        ),
        (plugin_path("opdock-foreign"), "another layout"),
    ];
    for (path, expected) in cases {
        let reason = reason_for(&path);
        assert!(reason.contains(expected), "{path:?}: {reason}");
    }
}

#[test]
fn the_command_survives_a_plugin_that_crashes_as_it_loads() {
    let folder = tempfile::tempdir().unwrap();
    c_library(
        folder.path(),
        "crash",
        "void *opdock_plugin_entry(void) { return *(void *volatile *)0; }",
        &[],
    );
    let whole = std::fs::read(plugin_path("opdock-twelve")).unwrap();
    std::fs::write(folder.path().join("cut.so"), &whole[..20_000]).unwrap();
    let listing = opdock("devices").flag("--plugin", folder.path()).json();
    let skipped = listing["skipped"].as_array().unwrap();
    assert_eq!(
        skipped.iter().filter(|file| file["reason"].as_str().unwrap().contains("crashed")).count(),
        2,
        "{listing}"
    );
    assert!(listing["devices"].as_array().unwrap().iter().any(|device| device["id"] == "cpu:0"));
}

#[test]
fn a_probe_that_hangs_is_ended_at_its_deadline() {
    let helper = opdock::Helper::new("sh").arg("-c").arg("exec sleep 600");
    let builder = builder()
        .plugin(plugin_path("opdock-twelve"))
        .probe(helper.deadline(std::time::Duration::from_millis(50)));
    assert!(builder.build().unwrap().broken()[0].reason.contains("did not answer"));
}

#[test]
fn plugins_are_found_in_each_place_and_the_first_of_a_name_wins() {
    let root = tempfile::tempdir().unwrap();
    let places = ["named", "environment", "data/opdock/plugins", "bin/plugins"]
        .map(|place| root.path().join(place));
    for place in &places {
        std::fs::create_dir_all(place).unwrap();
        std::fs::copy(plugin_path("opdock-twelve"), place.join("any name.so")).unwrap();
    }
    let program = root.path().join("bin/opdock");
    // A copy made by this process could still be open for writing in another test's child.
    assert!(Command::new("cp").arg(Opdock::program()).arg(&program).status().unwrap().success());
    let reasons = || {
        let command = Opdock::at(&program, "devices")
            .flag("--plugin", &places[0])
            .env("OPDOCK_PLUGIN_PATH", &places[1]);
        let listing = command.env("XDG_DATA_HOME", root.path().join("data")).json();
        let files = listing["skipped"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|file| file["path"].as_str().unwrap().ends_with("name.so"));
        files.map(|file| file["reason"].as_str().unwrap().to_owned()).collect::<Vec<_>>()
    };
    for (index, winner) in places.iter().enumerate().take(3) {
        let reasons = reasons();
        assert_eq!(reasons.len(), 3 - index);
        assert!(
            reasons.iter().all(|reason| reason.starts_with(winner.to_str().unwrap())),
            "{reasons:?}"
        );
        std::fs::remove_file(winner.join("any name.so")).unwrap();
    }
    assert!(reasons().is_empty());
    std::fs::set_permissions(&places[3], std::fs::Permissions::from_mode(0o777)).unwrap();
    assert!(reasons()[0].contains("other users may change"));
}

#[test]
fn no_plugin_is_loaded_unasked_from_the_current_folder_or_from_one_that_others_may_change() {
    let root = tempfile::tempdir().unwrap();
    let (above, folder) = (root.path().join("above"), root.path().join("above/plugins"));
    let library = folder.join("libtwelve.so");
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::copy(plugin_path("opdock-twelve"), &library).unwrap();
    let loads = |path: &Path, flags: &str| {
        let mut command =
            opdock(&format!("devices --no-self-test {flags}")).env("OPDOCK_PLUGIN_PATH", path);
        command.command().current_dir(&folder);
        command.succeeds().stdout.contains("twelve:0")
    };
    assert!(loads(&folder, "") && loads(Path::new(""), "--plugin ."));
    for relative in ["", ":", ".", "libtwelve.so", "../plugins"] {
        assert!(!loads(Path::new(relative), ""), "{relative}");
    }
    let chmod = |path: &Path, mode| {
        std::fs::set_permissions(path, std::fs::Permissions::from_mode(mode)).unwrap()
    };
    for (open, mode) in [(&library, 0o777), (&folder, 0o1777), (&above, 0o777)] {
        chmod(open, mode);
        assert!(!loads(&folder, "") && loads(&library, ""), "{open:?}");
        chmod(open, 0o755);
    }

    let (shared, link) = (root.path().join("shared"), root.path().join("link"));
    std::fs::create_dir(&shared).unwrap();
    std::os::unix::fs::symlink(&folder, shared.join("current")).unwrap();
    std::os::unix::fs::symlink("shared/current/", &link).unwrap();
    for (mode, is_trusted) in [(0o755, true), (0o777, false), (0o1777, true)] {
        chmod(&shared, mode);
        assert_eq!([loads(&shared.join("current"), ""), loads(&link, "")], [is_trusted; 2]);
    }
}

#[test]
fn wrong_options_and_devices_are_named() {
    assert_error(builder().option("cpu.thread", "1").build(), &["no option \"thread\"", "threads"]);
    assert_error(builder().option("gpu.x", "1").build(), &["no plugin \"gpu\""]);
    assert_error(builder().option("threads", "1").build(), &["plugin.option"]);
    assert_error(builder().option("cpu.threads", "many").build(), &["threads", "many"]);
    let registry = mocks(json!([]));
    assert_error(registry.device("cpu:1"), &["unknown device", "cpu has cpu:0"]);
    assert_error(registry.device("mock"), &["mock has no devices"]);
    assert_eq!(registry.device(" CPU ").unwrap().id(), "cpu:0");
    assert!(
        mocks(json!([{"alignment": 3}]))
            .plugin("mock")
            .unwrap()
            .devices()
            .unwrap_err()
            .contains("alignment of 3")
    );
}

fn square_root(registry: &opdock::Registry, devices: &str) -> opdock::Result<Vec<f32>> {
    let mut graph = Graph::new();
    let x = graph.input("x", DType::F32, [1]);
    let root = graph.sqrt(x)?;
    let y = graph.sqrt(root)?;
    let [y] =
        registry.workspace(&on(devices))?.plan(&graph, [y])?.compile()?.run([(x, &[16f32])])?;
    y.to_vec()
}

#[test]
fn a_panic_in_any_call_is_an_error_and_the_host_goes_on() {
    for call in [
        "devices", "open", "select", "prepare", "allocate", "compile", "write", "run", "read",
        "wait",
    ] {
        let registry = mocks(json!([{"panics_in": call}]));
        assert_error(square_root(&registry, "mock"), &["panicked"]);
        assert_eq!(square_root(&registry, "cpu").unwrap(), [2.0]);
    }
}

#[test]
fn a_wrong_answer_from_prepare_is_the_plugins_fault() {
    for (fault, expected) in [("reverse", "before"), ("drop", "left out"), ("elide", "elided")] {
        let outcome = square_root(&mocks(json!([{"prepare": fault}])), "mock");
        assert!(matches!(outcome, Err(Error::Plugin { kind: ErrorKind::Internal, .. })));
        assert_error(outcome, &["mock:0", expected]);
    }
}

#[test]
fn a_plugins_log_reaches_the_hosts() {
    let lines = logs(|| assert_eq!(square_root(&mocks(json!([{}])), "mock").unwrap(), [2.0]));
    assert!(lines.contains(&"mock: 0 compile".to_owned()), "{lines:?}");
}

#[test]
fn two_registries_keep_their_own_options() {
    let (one, two) = (mocks(json!([{}])), mocks(json!([{}, {}])));
    assert!(one.device("mock:1").is_err() && two.device("mock:1").is_ok());
}

#[test]
fn a_calibration_is_cached_until_something_that_it_depends_on_changes() {
    use opdock::CalibrationSource::{Cached, Measured, Plugin};
    let cache = tempfile::tempdir().unwrap();
    let device = |spec: serde_json::Value| {
        let builder =
            builder().cache_dir(Some(cache.path().into())).plugin(plugin_path("opdock-mock"));
        builder
            .option("mock.devices", json!([spec]).to_string())
            .build()
            .unwrap()
            .device("mock")
            .unwrap()
    };
    let spec = json!({"is_uncalibrated": true, "refuses": ["mul_mat"]});
    let first = device(spec.clone()).calibration();
    let second = device(spec.clone()).calibration();
    assert_eq!((first.source, second.source), (Measured, Cached));
    assert!((second.bytes_per_second / first.bytes_per_second - 1.0).abs() < 1e-9);
    for file in cache.path().join("mock").read_dir().unwrap() {
        std::fs::write(file.unwrap().path(), "{\"key\"").unwrap();
    }
    assert_eq!(device(spec).calibration().source, Measured);
    assert_eq!(
        device(json!({"is_uncalibrated": true, "refuses": ["mul_mat", "mul"]}))
            .calibration()
            .source,
        Measured
    );
    assert_eq!(device(json!({})).calibration().source, Plugin);

    let full = json!({"is_uncalibrated": true, "really_has": 4096});
    let sources = [(); 2].map(|()| device(full.clone()).calibration().source);
    assert_eq!(sources, [Measured, Measured], "figures of a full device were kept");
}

#[test]
fn a_compiler_that_starts_slowly_leaves_no_figure_unmeasured() {
    let calibration = |mut spec: serde_json::Value| {
        spec["is_uncalibrated"] = json!(true);
        mocks(json!([spec])).device("mock").unwrap().calibration()
    };
    let unmeasured = calibration(json!({"really_has": 0}));
    let cold = calibration(json!({"warm_up": 2.0}));
    assert_ne!(cold.upload, unmeasured.upload);
    assert_ne!(cold.bytes_per_second, unmeasured.bytes_per_second);
    assert_ne!(cold.products[0].flops, cold.bytes_per_second);
}
