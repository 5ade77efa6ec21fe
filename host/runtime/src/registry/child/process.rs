//! The child as the host sees it: asked one thing at a time, under a deadline, and killed if it fails.

use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use opdock_sdk::{Cancel, Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::protocol::{self, Hello, Reply, Request, VERSION};
use super::{FLAG, Helper};
use crate::platform::{self, SharedMemory, Socket};
use crate::registry::backend::Manifest;
use crate::registry::log;

/// How often a waiting host looks at the deadline and at its cancellation flag.
const POLL: Duration = Duration::from_millis(10);
/// How long a child may take to end, once its socket is closed.
const GRACE: Duration = Duration::from_secs(2);

pub struct Process {
    /// `None` once it has been ended.
    child: Option<Child>,
    socket: Socket,
    deadline: Duration,
    flag: SharedMemory,
    staging: Option<SharedMemory>,
    /// Why it is gone.
    pub end: Option<Error>,
}

impl Process {
    /// Starts the helper, and has it open the library. Unless `is_heard`, what it prints is dropped.
    pub fn start(helper: &Helper, library: &Path, is_heard: bool) -> Result<(Self, Manifest)> {
        // Else each helper would start another, without end.
        if std::env::args_os().next_back().is_some_and(|last| last == FLAG) {
            return Err(Error::internal(
                "this program was started as a helper, and must first call serve_if_asked",
            ));
        }
        let unable =
            |error| Error::internal(format_args!("cannot start {:?}: {error}", helper.program));
        let mut command = Command::new(&helper.program);
        // Standard output is for the host's results.
        let printed = || if is_heard { io::stderr().into() } else { Stdio::null() };
        command.args(&helper.arguments).arg(FLAG).stdout(printed()).stderr(printed());
        let flag = SharedMemory::new(size_of::<u32>()).map_err(unable)?;
        let (child, socket) = platform::spawn_with_socket(command, POLL).map_err(unable)?;
        let hello = Hello {
            version: VERSION.to_owned(),
            library: platform::path_for_child(library).into(),
            log_level: log::most_detailed(),
            flag: flag.path(),
        };
        let mut process = Self {
            child: Some(child),
            socket,
            deadline: helper.deadline,
            flag,
            staging: None,
            end: None,
        };
        let manifest = process.ask(&hello, Cancel::never())?;
        Ok((process, manifest))
    }

    /// Makes one call. Once the child has failed, every call fails at once, as a lost device's does.
    pub fn ask<T: DeserializeOwned>(
        &mut self,
        request: &impl Serialize,
        cancel: Cancel,
    ) -> Result<T> {
        if let Some(end) = &self.end {
            return Err(end.clone());
        }
        let mut line = Line { process: self, cancel, start: Instant::now() };
        line.pass_on_cancellation();
        match protocol::send(&mut line, request)
            .and_then(|()| protocol::receive::<Reply<T>>(&mut line))
        {
            Ok((messages, outcome)) => {
                messages.into_iter().for_each(log::Message::emit);
                outcome
            }
            Err(error) => {
                let end = Error::new(opdock_sdk::ErrorKind::DeviceLost, self.stop(&error));
                Err(self.end.insert(end).clone())
            }
        }
    }

    /// The first `len` bytes of the memory through which writes and reads pass.
    pub fn staging(&mut self, len: usize) -> Result<&mut [u8]> {
        if self.staging.as_ref().is_none_or(|memory| memory.len() < len) {
            let larger = SharedMemory::new(len.next_power_of_two().max(1 << 20));
            let mut larger = larger.map_err(Error::out_of_memory)?;
            self.ask::<()>(&Request::Stage(larger.path()), Cancel::never())?;
            larger.withdraw_path();
            self.staging = Some(larger);
        }
        Ok(&mut self.staging.as_mut().expect("it was just made").bytes()[..len])
    }

    /// Ends the child after this error on its socket, and says what became of it.
    fn stop(&mut self, error: &io::Error) -> String {
        let is_hung = error.kind() == ErrorKind::TimedOut;
        match self.reap(if is_hung { Duration::ZERO } else { GRACE }) {
            _ if is_hung => {
                format!("its process did not answer within {:?}, and was ended", self.deadline)
            }
            Some(status) => format!("its process crashed ({status})"),
            // The status is lost to a host that ignores SIGCHLD, or reaps all its children.
            None if error.kind() != ErrorKind::Other => "its process crashed".to_owned(),
            None => format!("its process made no sense ({error}), and was ended"),
        }
    }

    /// The child's status if it ends within `patience`; else it is killed.
    fn reap(&mut self, patience: Duration) -> Option<ExitStatus> {
        let mut child = self.child.take()?;
        if let Some(status) = ended(&mut child, patience) {
            return status.ok();
        }
        // One that is stuck inside a kernel driver outlives its killing, for as long as that likes.
        if child.kill().is_ok() && ended(&mut child, GRACE).is_none() {
            let _ = std::thread::Builder::new().spawn(move || child.wait());
        }
        None
    }

    fn has_ended(&mut self) -> bool {
        self.child.as_mut().is_none_or(|child| !matches!(child.try_wait(), Ok(None)))
    }
}

/// How the child ended, if it does within `patience`.
fn ended(child: &mut Child, patience: Duration) -> Option<io::Result<ExitStatus>> {
    let start = Instant::now();
    loop {
        match child.try_wait().transpose() {
            None if start.elapsed() < patience => std::thread::sleep(Duration::from_millis(1)),
            status => return status,
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // The child takes the end of its input as its leave to exit.
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
        self.reap(GRACE);
    }
}

/// The socket for the length of one call.
struct Line<'a> {
    process: &'a mut Process,
    cancel: Cancel<'a>,
    start: Instant,
}

impl Line<'_> {
    fn pass_on_cancellation(&self) {
        self.process.flag.word().store(self.cancel.is_set().into(), Ordering::Relaxed);
    }

    fn patiently(
        &mut self,
        mut attempt: impl FnMut(&mut Socket) -> io::Result<usize>,
    ) -> io::Result<usize> {
        // One more attempt follows any bad news: the reply may have come while the host was stopped.
        let mut bad_news: Option<ErrorKind> = None;
        loop {
            match attempt(&mut self.process.socket) {
                // A host that is being profiled may be interrupted before any attempt times out.
                Err(error)
                    if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                outcome => return outcome,
            }
            if let Some(kind) = bad_news {
                return Err(kind.into());
            }
            self.pass_on_cancellation();
            // A process that the plugin has forked keeps the socket open after the child's death.
            if self.process.has_ended() {
                bad_news = Some(ErrorKind::UnexpectedEof);
            } else if self.start.elapsed() > self.process.deadline {
                bad_news = Some(ErrorKind::TimedOut);
            }
        }
    }
}

impl Read for Line<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.patiently(|socket| socket.read(out))
    }
}

impl Write for Line<'_> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.patiently(|socket| socket.write(data))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
