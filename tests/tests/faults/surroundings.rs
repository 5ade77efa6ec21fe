//! Damaged and contested caches, a full disk, no home folder, and no one to read the output.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use opdock_tests::gguf::Gguf;
use opdock_tests::{Opdock, has_vulkan, opdock, plugin_path};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::build_library;

/// A working folder with a graph, a model and data, and a home folder inside it.
struct Desk(TempDir);

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let paths = folder.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect()
}

impl Desk {
    fn new() -> Self {
        let desk = Self(tempfile::tempdir().unwrap());
        let graph = json!({"version": 1, "inputs": {"x": {"dtype": "f32", "shape": [8]}},
            "nodes": [{"name": "y", "op": "exp", "inputs": ["x"]}], "outputs": ["y"]});
        fs::write(desk.path("graph.json"), graph.to_string()).unwrap();
        fs::write(desk.path("data.jsonl"), "{\"tokens\": [1, 2, 3, 4, 5]}\n").unwrap();
        Gguf::tiny_llama().write(&desk.0, "model.gguf");
        fs::create_dir(desk.path("home")).unwrap();
        desk
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(name)
    }

    fn opdock(&self, line: &str) -> Opdock {
        let mut command = opdock(line).env("HOME", self.path("home"));
        command
            .command()
            .env_remove("XDG_CACHE_HOME")
            .env_remove("XDG_DATA_HOME")
            .current_dir(&self.0);
        command.env("MESA_SHADER_CACHE_DISABLE", "true")
    }

    /// Makes the home folder `full` or `read-only` for a command.
    fn disk(&self, state: &str) -> impl Fn(Opdock) -> Opdock + Sync {
        let library = self.path("bad_disk.so");
        build_library("bad_disk.c", &library, &[]);
        move |command| {
            command
                .env("LD_PRELOAD", &library)
                .env("BAD_DISK", state)
                .env("BAD_FOLDER", self.path("home"))
        }
    }

    fn cached(&self) -> Vec<PathBuf> {
        files_in(&self.path("home/.cache/opdock"))
    }

    /// The results of commands that use each kind of cache: probes, self-tests, calibrations and
    /// compiled kernels. None may warn.
    fn results(&self, adjust: impl Fn(Opdock) -> Opdock) -> Vec<Value> {
        let mock =
            json!([{"is_uncalibrated": true, "refuses": ["mul", "mul_mat"], "max_size": 1 << 16}]);
        let on_the_mock = |command| {
            self.opdock(&format!("{command} graph.json --device mock --option mock.devices={mock}"))
                .flag("--plugin", plugin_path("opdock-mock"))
        };
        let on_vulkan =
            has_vulkan().then(|| self.opdock("exec graph.json --device vulkan --no-self-test"));
        let result = |command: Opdock| {
            let outcome = adjust(command).arg("--json").succeeds();
            assert_eq!(outcome.stderr, "");
            outcome.json()["outputs"].take()
        };
        [on_the_mock("exec"), on_the_mock("plan")]
            .into_iter()
            .chain(on_vulkan)
            .map(result)
            .collect()
    }
}

#[test]
fn a_damaged_cache_is_made_again() {
    let desk = Desk::new();
    let (expected, files) = (desk.results(|command| command), desk.cached());
    let kinds = ["probe-", "self-test-", "calibration-", "kernels/"];
    for kind in &kinds[..if has_vulkan() { 4 } else { 3 }] {
        assert!(
            files.iter().any(|file| file.to_string_lossy().contains(kind)),
            "{kind}: {files:?}"
        );
    }
    let damages: [fn(&mut Vec<u8>); 3] = [
        |bytes| bytes.truncate(bytes.len() / 2),
        |bytes| bytes.fill(0),
        // A file of JSON stays one.
        |bytes| {
            let last_digit = bytes.iter().rposition(u8::is_ascii_digit).unwrap_or(0);
            bytes[last_digit] ^= 1;
        },
    ];
    for damage in damages {
        let spoil = |file: &PathBuf| {
            let mut bytes = fs::read(file).unwrap();
            damage(&mut bytes);
            fs::write(file, &bytes).map(|()| bytes).unwrap()
        };
        let damaged = Vec::from_iter(files.iter().map(spoil));
        assert_eq!(desk.results(|command| command), expected);
        for (file, damaged) in files.iter().zip(damaged) {
            assert!(fs::read(file).unwrap() != damaged, "{file:?} was believed");
        }
    }
    for file in &files {
        fs::remove_file(file).and_then(|()| fs::create_dir(file)).unwrap();
    }
    assert_eq!(desk.results(|command| command), expected);
}

#[test]
fn several_processes_may_fill_one_cache_at_once() {
    let desk = Desk::new();
    let all = std::thread::scope(|scope| {
        let threads = [(); 4].map(|()| scope.spawn(|| desk.results(|command| command)));
        threads.map(|thread| thread.join().unwrap())
    });
    let contents = || Vec::from_iter(desk.cached().iter().map(|file| fs::read(file).unwrap()));
    let (before, expected) = (contents(), desk.results(|command| command));
    assert!(all.iter().all(|results| *results == expected));
    assert!(contents() == before, "some file was not whole");
    assert!(
        !desk.cached().iter().any(|file| file
            .file_name()
            .unwrap()
            .to_string_lossy()
            .contains("tmp"))
    );
}

#[test]
fn a_home_that_is_full_read_only_or_missing_only_keeps_no_cache() {
    let (desk, expected) = (Desk::new(), Desk::new().results(|command| command));
    for state in ["full", "read-only"] {
        assert_eq!(desk.results(desk.disk(state)), expected, "{state}");
        assert_eq!(desk.cached(), [] as [PathBuf; 0], "{state}");
    }
    // Not even root can make a folder inside a file.
    assert_eq!(desk.results(|command| command.env("HOME", desk.path("graph.json/home"))), expected);
}

#[test]
fn a_full_disk_is_one_line_and_spares_the_last_checkpoint() {
    let desk = Desk::new();
    let (full, model) = (desk.disk("full"), "-m model.gguf --device cpu");
    let train = |flags| {
        desk.opdock(&format!("train {model} --data data.jsonl --seq 4 -o home/out {flags}"))
    };
    train("--steps 2").succeeds();
    let contents = || {
        let files = files_in(&desk.path("home/out")).into_iter();
        std::collections::BTreeMap::from_iter(
            files.map(|file| (file.clone(), fs::read(file).unwrap())),
        )
    };
    let before = contents();
    for command in [
        train("--resume --steps 3"),
        desk.opdock(&format!("logits {model} --tokens 1,2 -o home/logits.npy")),
        desk.opdock("plan graph.json --device cpu --html home/plan.html"),
        desk.opdock("export -m model.gguf -o home/copy.gguf"),
    ] {
        let outcome = full(command).run();
        let last = outcome.stderr.lines().last().unwrap_or_default();
        assert!(
            outcome.status == 1 && last.contains("No space") && last.contains("home/"),
            "{outcome:?}"
        );
    }
    let after = contents();
    let changed = Vec::from_iter(after.keys().filter(|file| before.get(*file) != after.get(*file)));
    assert!(after == before, "{changed:?}");
    train("--resume --steps 3").succeeds();

    let mut command = desk.opdock("devices --device cpu");
    command.command().stdout(fs::File::create("/dev/full").unwrap());
    command.fails_with(&["No space"]);
}

#[test]
fn a_limit_on_the_size_of_files_is_an_error_for_those_in_memory() {
    let desk = Desk::new();
    let graph = fs::read_to_string(desk.path("graph.json")).unwrap();
    fs::write(desk.path("large.json"), graph.replace("[8]", "[4000000]")).unwrap();
    let limited = |line: &str| {
        let mut shell = Opdock::at(Path::new("sh"), "-c")
            .arg(format!("ulimit -f 2048 && exec \"$0\" {line} \"$@\""))
            .arg(Opdock::program());
        shell.command().current_dir(&desk.0);
        shell.env("XDG_CACHE_HOME", desk.path("home"))
    };
    let cpu = |line| limited(line).flag("--plugin", plugin_path("opdock-cpu"));
    cpu("exec large.json").succeeds();
    for command in [limited("exec graph.json"), cpu("exec large.json --isolate cpu")] {
        let outcome = command.run();
        let last = outcome.stderr.lines().last().unwrap_or_default();
        assert!(outcome.status == 1 && last.contains("ulimit -f"), "{outcome:?}");
    }
}

#[test]
fn no_command_minds_that_no_one_reads_its_output() {
    let desk = Desk::new();
    let model = "-m model.gguf";
    for line in [
        "--help".to_owned(),
        "devices".to_owned(),
        "exec graph.json --isolate cpu -vvv".to_owned(),
        "check --case sqr/0 --json".to_owned(),
        format!("run hello -n 3 {model}"),
        format!("inspect {model}"),
        format!("bench -p 4 -n 2 -r 1 {model}"),
        format!("train {model} --data data.jsonl --seq 4 --steps 2 -o out --json"),
    ] {
        let closed = || Stdio::from(std::io::pipe().unwrap().1);
        let mut command = desk.opdock(&format!("{line} --device cpu"));
        command.command().stdout(closed()).stderr(closed());
        command.succeeds();
    }
}
