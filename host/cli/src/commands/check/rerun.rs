//! This command again, for one device: as a worker, or as the line that reproduces a failure.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

/// The flags that choose devices and cases, and whether each takes a value.
const DROPPED: [(&str, bool); 7] = [
    ("--device", true),
    ("--prefer", true),
    ("--op", true),
    ("--case", true),
    ("--sample", true),
    ("--jobs", true),
    ("--json", false),
];

/// The part of the command line that decides what a case is, and how a device behaves.
pub struct Rerun {
    program: PathBuf,
    /// The program's name as the user typed it, then the arguments.
    words: Vec<OsString>,
}

impl Rerun {
    /// `threads` is added as `--threads`.
    pub fn of_this_command(threads: Option<usize>) -> Result<Self> {
        let (mut given, mut words) = (std::env::args_os(), Vec::new());
        while let Some(word) = given.next() {
            let text = word.to_string_lossy();
            match DROPPED.iter().find(|(flag, _)| text.split('=').next() == Some(flag)) {
                Some((flag, true)) if text == *flag => drop(given.next()),
                Some(_) => {}
                None => words.push(word),
            }
        }
        words.extend(threads.map(|threads| format!("--threads={threads}").into()));
        Ok(Self { program: std::env::current_exe().context("cannot find this program")?, words })
    }

    pub fn worker(&self, device: &str) -> Command {
        let mut command = Command::new(&self.program);
        command.args(self.words.iter().skip(1)).args(["--device", device, "--worker"]);
        command
    }

    /// The shell command that runs one case.
    pub fn line(&self, device: &str, case: &str) -> String {
        let words: Vec<_> = self.words.iter().map(|word| word.to_string_lossy()).collect();
        let words = words.iter().map(|word| &**word).chain(["--device", device, "--case", case]);
        shlex::try_join(words).expect("an argument holds no NUL")
    }
}
