//! Runs a workspace's work without the GIL, one call at a time.
//!
//! Python handles signals only on its main thread, and only when asked. So long work goes to a thread
//! of its own, while the caller's thread watches for Ctrl-C, polls `cancel` and calls `progress`.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Condvar, Mutex, PoisonError};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use opdock::Canceller;
use pyo3::prelude::*;

use crate::convert::record;
use crate::error::{Result, invalid};
use crate::lock;

/// How often a waiting thread looks for a reason to stop.
const POLL: Duration = Duration::from_millis(20);
/// As much as a main thread has.
const STACK_BYTES: usize = 8 << 20;

/// The `progress` and `cancel` arguments of a call.
#[derive(Default)]
pub(crate) struct Watch {
    pub progress: Option<Py<PyAny>>,
    pub cancel: Option<Py<PyAny>>,
}

/// The fields of an `opdock.Progress`.
type Report = (&'static str, u64, Option<u64>, String);

impl Watch {
    pub(crate) fn cancel(cancel: Option<Py<PyAny>>) -> Self {
        Self { progress: None, cancel }
    }

    /// Delivers any report, and says whether the work should stop.
    fn look(&self, report: Option<Report>) -> PyResult<bool> {
        let looked = Python::try_attach(|py| {
            py.check_signals()?;
            if let Some((progress, report)) = self.progress.as_ref().zip(report) {
                progress.call1(py, (record(py, "Progress", report)?,))?;
            }
            let is_set = |cancel: &Py<PyAny>| cancel.call_method0(py, "is_set")?.is_truthy(py);
            self.cancel.as_ref().map_or(Ok(false), is_set)
        });
        // Otherwise the interpreter is shutting down.
        looked.unwrap_or(Ok(true))
    }
}

/// How work tells the caller's thread of its progress.
pub(crate) struct Reporter {
    /// Each report goes with a channel that closes once it has been heard.
    reports: Sender<(Report, Sender<()>)>,
    is_heard: bool,
}

impl Reporter {
    /// Waits for the callback, so that what it cancels stops at once.
    pub(crate) fn tell(&self, stage: &'static str, done: u64, total: Option<u64>, text: &str) {
        if self.is_heard {
            let (receipt, heard) = mpsc::channel();
            if self.reports.send(((stage, done, total, text.to_owned()), receipt)).is_ok() {
                let _closed = heard.recv();
            }
        }
    }

    pub(crate) fn prepared(&self, progress: opdock::Progress) {
        self.tell(progress.stage.name(), progress.done as u64, Some(progress.total as u64), "");
    }
}

/// Whether some work was over too soon, the last time, to be worth a thread.
#[derive(Default)]
pub(crate) struct Pace(AtomicBool);

/// The way to a workspace. Its canceller is set only on behalf of the call that is inside.
#[derive(Default)]
pub(crate) struct Gate {
    pub canceller: Canceller,
    inside: Mutex<Option<ThreadId>>,
    left: Condvar,
}

struct Turn<'a>(&'a Gate);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.canceller.resume();
        *lock(&self.0.inside) = None;
        self.0.left.notify_one();
    }
}

impl Gate {
    /// For work that is short, or must not stop halfway.
    pub(crate) fn whole<T: Send>(
        &self,
        py: Python,
        work: impl FnOnce() -> Result<T> + Send,
    ) -> Result<T> {
        py.detach(|| self.enter(&Watch::default()).and_then(|_turn| work()))
    }

    /// For work that reports its progress and heeds the canceller. An exception from a signal handler
    /// or from the callback cancels it, and is raised once it has stopped.
    pub(crate) fn watched<T: Send>(
        &self,
        py: Python,
        watch: &Watch,
        work: impl FnOnce(&Reporter) -> Result<T> + Send,
    ) -> Result<T> {
        py.detach(|| self.enter(watch).and_then(|_turn| self.supervise(watch, work)))
    }

    /// As [`Self::watched`], for work that takes about as long each time.
    pub(crate) fn repeated<T: Send>(
        &self,
        py: Python,
        watch: &Watch,
        pace: &Pace,
        work: impl FnOnce() -> Result<T> + Send,
    ) -> Result<T> {
        py.detach(|| {
            let (_turn, start) = (self.enter(watch)?, Instant::now());
            let is_brief = pace.0.load(Ordering::Relaxed);
            let result = if is_brief { work() } else { self.supervise(watch, |_| work()) }?;
            pace.0.store(start.elapsed() < POLL, Ordering::Relaxed);
            Ok(result)
        })
    }

    fn enter(&self, watch: &Watch) -> Result<Turn<'_>> {
        let (me, mut has_waited) = (thread::current().id(), false);
        loop {
            if (has_waited || watch.cancel.is_some()) && watch.look(None)? {
                return Err(opdock::Error::Cancelled.into());
            }
            let inside = lock(&self.inside);
            if *inside == Some(me) {
                return Err(invalid!(
                    "a callback or a signal handler cannot use the workspace whose work it interrupts"
                ));
            }
            let waited = self.left.wait_timeout_while(inside, POLL, |inside| inside.is_some());
            let (mut inside, _) = waited.unwrap_or_else(PoisonError::into_inner);
            if inside.is_none() {
                *inside = Some(me);
                return Ok(Turn(self));
            }
            has_waited = true;
        }
    }

    fn supervise<T: Send>(
        &self,
        watch: &Watch,
        work: impl FnOnce(&Reporter) -> Result<T> + Send,
    ) -> Result<T> {
        let (reports, heard) = mpsc::channel();
        let reporter = Reporter { reports, is_heard: watch.progress.is_some() };
        thread::scope(|scope| {
            let worker = thread::Builder::new().name("opdock".into()).stack_size(STACK_BYTES);
            let worker =
                worker.spawn_scoped(scope, move || work(&reporter)).map_err(PyErr::from)?;
            let (mut raised, heard) = (None, heard);
            loop {
                let (report, _receipt) = match heard.recv_timeout(POLL) {
                    Err(RecvTimeoutError::Disconnected) => break,
                    received => received.ok().unzip(),
                };
                if raised.is_none() {
                    let stops = watch.look(report).map_err(|error| raised = Some(error));
                    if stops != Ok(false) {
                        self.canceller.cancel();
                    }
                }
            }
            // PyO3 raises the panic as an exception.
            let result = worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            raised.map_or(result, |error| Err(error.into()))
        })
    }
}
