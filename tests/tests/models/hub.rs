//! Downloads, against a hub of our own on the loopback interface.

use std::fs;
use std::net::TcpListener;
use std::path::PathBuf;

use opdock_models::{Error, Hub};
use opdock_tests::gguf::Gguf;
use opdock_tests::hub::{COMMIT, TestHub};
use opdock_tests::{Opdock, opdock};
use tempfile::TempDir;

const GGUF: &str = "org/name/tiny.gguf";

struct Setup {
    hub: TestHub,
    home: TempDir,
}

impl Setup {
    /// A hub with a GGUF file and a safetensors model, and an empty cache.
    fn new() -> Self {
        let saved = crate::seeded_folder("llama3");
        let files = ["config.json", "model.safetensors"]
            .map(|name| (name.into(), fs::read(saved.join(name)).unwrap()));
        let hub = TestHub::start(
            files.into_iter().chain([("tiny.gguf".into(), Gguf::tiny_llama().bytes())]),
        );
        Self { hub, home: tempfile::tempdir().unwrap() }
    }

    fn load(&self, model: &str) -> Opdock {
        let mut command = opdock(&format!("plan --device cpu -m {model}"));
        for name in ["HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"] {
            command.command().env_remove(name);
        }
        command
            .env("HF_ENDPOINT", &self.hub.endpoint)
            .env("HF_HOME", self.home.path())
            .env("NO_PROXY", "127.0.0.1")
    }

    fn snapshot(&self, file: &str) -> PathBuf {
        self.home.path().join("hub/models--org--name/snapshots").join(COMMIT).join(file)
    }

    #[track_caller]
    fn assert_cached(&self, file: &str) {
        assert!(
            fs::read(self.snapshot(file)).unwrap() == self.hub.repository().files[file],
            "{file} differs"
        );
    }
}

#[test]
fn every_file_that_shapes_a_prompt_is_downloaded() {
    let setup = Setup::new();
    let files = ["special_tokens_map.json", "chat_template.json"];
    setup.hub.repository().files.extend(files.map(|file| (file.into(), b"{}".into())));
    setup.load("org/name").succeeds();
    files.into_iter().for_each(|file| setup.assert_cached(file));
}

#[test]
fn a_files_name_is_escaped_in_its_address() {
    let setup = Setup::new();
    setup.hub.repository().files.insert("%C3%A9%231.gguf".into(), Gguf::tiny_llama().bytes());
    setup.load("org/name/é#1.gguf").succeeds();
    assert!(setup.snapshot("é#1.gguf").exists());
}

#[test]
fn a_model_is_downloaded_once_into_the_standard_cache() {
    let setup = Setup::new();
    for (model, file) in [(GGUF, "tiny.gguf"), ("org/name", "model.safetensors")] {
        setup.load(model).succeeds();
        setup.assert_cached(file);
        setup.hub.repository().requests.clear();
        setup.load(model).succeeds();
        setup.load(model).env("HF_HUB_OFFLINE", "1").succeeds();
        assert_eq!(setup.hub.repository().requests, []);
    }
    assert_eq!(
        fs::read_to_string(setup.home.path().join("hub/models--org--name/refs/main")).unwrap(),
        COMMIT
    );
}

#[test]
fn an_interrupted_download_is_never_a_model_and_is_resumed() {
    for (model, file) in [(GGUF, "tiny.gguf"), ("org/name", "model.safetensors")] {
        for ignores_ranges in [false, true] {
            let setup = Setup::new();
            setup.hub.repository().cut_after = Some(20_000);
            setup.load(model).fails_with(&[file, "interrupted after 20000 bytes"]);
            assert!(!setup.snapshot(file).exists());
            setup.load(model).env("HF_HUB_OFFLINE", "1").fails_with(&["not all in the cache"]);

            setup.hub.repository().cut_after = None;
            setup.hub.repository().ignores_ranges = ignores_ranges;
            setup.load(model).succeeds();
            setup.assert_cached(file);
            assert_eq!(
                setup.hub.repository().requests.last(),
                Some(&("GET".into(), file.into(), 20_000))
            );
        }
    }
}

#[test]
fn two_processes_can_download_at_once() {
    let setup = Setup::new();
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| setup.load(GGUF).succeeds());
        }
    });
    setup.assert_cached("tiny.gguf");
}

#[test]
fn a_gated_model_needs_the_token() {
    let setup = Setup::new();
    setup.hub.repository().token = Some("secret".into());
    setup.load(GGUF).fails_with(&["401", "HF_TOKEN"]);
    setup.load(GGUF).env("HF_TOKEN", "secret").succeeds();
}

#[test]
fn a_hub_that_cannot_serve_is_one_line() {
    let setup = Setup::new();
    setup.load("org/name/other.gguf").fails_with(&["org/name", "no other.gguf"]);
    setup.hub.repository().is_portal = true;
    setup.load(GGUF).fails_with(&["does not answer as a Hugging Face hub"]);

    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", silent.local_addr().unwrap());
    let load = || setup.load(GGUF).env("HF_ENDPOINT", &endpoint).env("HF_HUB_ETAG_TIMEOUT", "1");
    load().fails_with(&["cannot reach the hub", &endpoint]);
    drop(silent);
    load().fails_with(&["cannot reach the hub", &endpoint]);
}

#[test]
fn a_download_can_be_cancelled_and_resumed() {
    let (setup, canceller) = (Setup::new(), opdock::Canceller::new());
    let mut hub = Hub::from_env().with_canceller(canceller.clone());
    hub.endpoint = setup.hub.endpoint.clone();
    hub.cache = Some(setup.home.path().join("hub"));
    hub.offline = false;
    let stopped = hub.resolve(GGUF, &mut |progress| {
        if progress.done > 0 {
            canceller.cancel();
        }
    });
    assert!(matches!(stopped, Err(Error::Runtime(opdock::Error::Cancelled))), "{stopped:?}");
    assert!(!setup.snapshot("tiny.gguf").exists());
    canceller.resume();
    hub.resolve(GGUF, &mut |_| ()).unwrap();
    setup.assert_cached("tiny.gguf");
}
