//! What a plugin needs of the machine.

use std::process::Command;

use opdock_tests::gguf::Gguf;
use opdock_tests::{Opdock, opdock, repository_path, skip};

#[test]
fn a_missing_dependency_is_listed_by_devices_and_warned_of_once_by_run() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    std::fs::write(path("all.c"), "int opdock_plugin_entry(void) { return 0; }").unwrap();
    for flags in ["-o libneeded.so", "-o needy.so -Wl,--no-as-needed -L. -lneeded"] {
        let mut cc = Command::new("cc");
        cc.args(["-shared", "all.c"]).args(flags.split(' ')).current_dir(&folder);
        assert!(cc.status().unwrap().success());
    }
    std::fs::remove_file(path("libneeded.so")).unwrap();
    let with_it = |line| opdock(line).flag("--plugin", path("needy.so"));
    assert!(with_it("devices --device cpu").succeeds().stdout.contains("libneeded.so"));
    let model = Gguf::tiny_llama().write(&folder, "model.gguf");
    let notes = with_it("run hello -n 3 --device cpu").flag("-m", model).succeeds().stderr;
    let warnings = Vec::from_iter(notes.lines().filter(|line| line.starts_with("warning")));
    assert!(matches!(warnings[..], [only] if only.contains("libneeded.so")), "{notes}");
}

#[test]
#[cfg(target_arch = "x86_64")]
fn the_same_program_runs_on_a_processor_with_no_avx() {
    if Command::new("qemu-x86_64").arg("-version").output().is_err() {
        return skip("qemu-user is not installed");
    }
    let emulated = |line: &str| {
        let command = Opdock::at("qemu-x86_64".as_ref(), "-cpu qemu64").arg(Opdock::program());
        line.split(' ').fold(command, Opdock::arg)
    };
    let listing = emulated("devices --device cpu").json();
    assert!(listing["devices"][0]["features"].to_string().contains("portable"), "{listing}");
    let example = repository_path("examples/experts.json");
    let outputs = |command: Opdock| command.arg(&example).json()["outputs"].take();
    let portable = opdock("exec --device cpu --option cpu.level=portable");
    assert_eq!(outputs(emulated("exec --device cpu")), outputs(portable));
}
