//! Runs the `opdock` command as a user would, and checks how it ended.

use std::ffi::OsStr;
use std::io::{Seek, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::Value;

/// The command, with the words of `line` as its first arguments.
pub fn opdock(line: &str) -> Opdock {
    Opdock::at(&Opdock::program(), line)
}

/// A command line that has not run yet.
pub struct Opdock(Command);

impl Opdock {
    /// Where the command was built.
    pub fn program() -> std::path::PathBuf {
        crate::build_folder().join("opdock-under-test")
    }

    /// As [`opdock`], for a copy of the program.
    pub fn at(program: &Path, line: &str) -> Self {
        let mut command = Command::new(program);
        command.args(line.split_whitespace()).env_remove("OPDOCK_PLUGIN_PATH").stdin(Stdio::null());
        Self(command)
    }

    /// Adds one argument, which may hold spaces.
    pub fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.0.arg(argument);
        self
    }

    /// Adds a flag and its value.
    pub fn flag(self, flag: &str, value: impl AsRef<OsStr>) -> Self {
        self.arg(flag).arg(value)
    }

    /// Sets an environment variable.
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    /// Gives it this standard input.
    pub fn stdin(mut self, text: &str) -> Self {
        let mut file = tempfile::tempfile().expect("a temporary file");
        file.write_all(text.as_bytes()).and_then(|()| file.rewind()).expect("a temporary file");
        self.0.stdin(file);
        self
    }

    /// The underlying command, for what the methods here do not cover.
    pub fn command(&mut self) -> &mut Command {
        &mut self.0
    }

    /// Runs it to its end. Ending by a signal or a panic fails the test.
    #[track_caller]
    pub fn run(mut self) -> Outcome {
        let output = self.0.output().expect("the command starts");
        let stdout = String::from_utf8(output.stdout).expect("standard output is UTF-8");
        let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
        let Some(status @ 0..=2) = output.status.code() else {
            panic!("{:?} ended with {}\n{stderr}", self.0, output.status);
        };
        Outcome { status, stdout, stderr }
    }

    /// Runs it, and expects status 0.
    #[track_caller]
    pub fn succeeds(self) -> Outcome {
        let line = format!("{:?}", self.0);
        let outcome = self.run();
        assert_eq!(outcome.status, 0, "{line}\n{}{}", outcome.stdout, outcome.stderr);
        outcome
    }

    /// Runs it with `--json`, expects status 0, and parses standard output.
    #[track_caller]
    pub fn json(self) -> Value {
        self.arg("--json").succeeds().json()
    }

    /// Runs it, and expects status 1, no output, and one line of error that holds each of `words`.
    #[track_caller]
    pub fn fails_with(self, words: &[&str]) {
        let Outcome { status, stdout, stderr } = self.run();
        assert_eq!((status, stdout.as_str(), stderr.lines().count()), (1, "", 1), "{stderr}");
        assert!(words.iter().all(|word| stderr.contains(word)), "expected {words:?} in: {stderr}");
    }
}

/// How a command ended.
#[derive(Debug)]
pub struct Outcome {
    /// Its exit status: 0, 1 or 2.
    pub status: i32,
    /// Its results.
    pub stdout: String,
    /// Its progress, logs and errors.
    pub stderr: String,
}

impl Outcome {
    /// Standard output, as the one JSON value that it must be.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}
