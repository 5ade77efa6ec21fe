//! Tries a library in a child process first, so that a crash or a hang in it costs only that library.

use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use wait_timeout::ChildExt;

use super::Registry;

/// A program that calls [`run_probe`] with the arguments that follow its own.
#[derive(Clone, Debug)]
pub(super) struct Probe {
    pub command: Vec<OsString>,
    pub deadline: Duration,
}

impl Probe {
    /// Says why the library must not be loaded.
    pub fn survives(&self, library: &Path, options: &[(String, String)]) -> Result<(), String> {
        let Some((program, arguments)) = self.command.split_first() else { return Ok(()) };
        let mut command = Command::new(program);
        command
            .args(arguments)
            .arg(library)
            .args(options.iter().flat_map(|(name, value)| [name, value]));
        let unable = |error| format!("it could not be probed: {error}");
        let mut child = command
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .map_err(unable)?;
        match child.wait_timeout(self.deadline).map_err(unable)? {
            Some(status) if status.success() => Ok(()),
            Some(status) => {
                Err(format!("it crashed while it was loaded and asked for its devices ({status})"))
            }
            None => {
                child.kill().and_then(|()| child.wait()).map_err(unable)?;
                Err(format!("it did not answer within {:?}", self.deadline))
            }
        }
    }
}

/// The child's side of [`Builder::probe`](super::Builder::probe): loads the library that the
/// arguments name, and lists its devices. The program should then exit with status 0.
pub fn run_probe(arguments: impl IntoIterator<Item = OsString>) {
    let mut arguments = arguments.into_iter();
    let builder = arguments
        .next()
        .into_iter()
        .fold(Registry::builder(), |builder, library| builder.plugin(library));
    let words: Vec<_> = arguments.map(|word| word.to_string_lossy().into_owned()).collect();
    let builder = words
        .as_chunks()
        .0
        .iter()
        .fold(builder, |builder, [name, value]| builder.option(name, value));
    // Whatever fails without harm fails again in the parent, which reports it.
    if let Ok(registry) = builder.search(false).built_in(false).load_all() {
        registry.devices();
    }
}
