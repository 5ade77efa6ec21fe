//! Reports progress to C, and lets C cancel.

use std::ffi::{c_char, c_void};

use opdock::{Canceller, Progress};

use crate::arguments::c_string;
use crate::error::{Error, Result, Status, guard};
use crate::handle::{Const, New, handle};

#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Stage(u32);

impl Stage {
    pub const DOWNLOAD: Self = Self(0);
    pub const LOAD: Self = Self(1);
    pub const COMPILE: Self = Self(2);
    pub const PROMPT: Self = Self(3);
    pub const REPLY: Self = Self(4);
}

/// What C wants its callback to be given. Rust never looks behind it.
#[repr(transparent)]
#[derive(Clone, Copy, Default)]
pub struct User(*mut c_void);

// SAFETY: it is only handed back to C, and the header says on which threads.
unsafe impl Send for User {}
// SAFETY: as above.
unsafe impl Sync for User {}

type ProgressFn = Option<
    unsafe extern "C" fn(user: User, stage: Stage, name: *const c_char, done: u64, total: u64),
>;

#[derive(Clone, Default)]
pub struct Monitor {
    pub canceller: Canceller,
    progress: ProgressFn,
    user: User,
}

handle!(Monitor, "opdock_monitor", opdock_monitor_free(monitor));

impl Monitor {
    /// C's monitor, or one that hears nothing and never cancels.
    pub fn of(monitor: &Const<Self>) -> Result<Self> {
        Ok(monitor.optional("monitor")?.map(|monitor| Self::clone(&monitor)).unwrap_or_default())
    }

    pub fn report(&self, stage: Stage, name: &str, done: u64, total: u64) {
        if let Some(progress) = self.progress {
            // SAFETY: C keeps the callback valid while the monitor is in use; the name outlives it.
            unsafe { progress(self.user, stage, c_string(name).as_ptr(), done, total) }
        }
    }

    pub fn count(&self, stage: Stage, done: usize, total: usize) {
        self.report(stage, "", done as u64, total as u64);
    }

    /// Reports on a plan that is being loaded and compiled.
    pub fn prepared(&self, Progress { stage, done, total, .. }: Progress) {
        match stage {
            opdock::Stage::Load => self.count(Stage::LOAD, done, total),
            opdock::Stage::Compile => self.count(Stage::COMPILE, done, total),
            _ => {}
        }
    }

    /// Fails if the monitor has cancelled.
    pub fn check(&self) -> Result<()> {
        if self.canceller.is_cancelled() { Err(opdock::Error::Cancelled.into()) } else { Ok(()) }
    }
}

#[unsafe(no_mangle)]
extern "C" fn opdock_monitor_new(
    progress: ProgressFn,
    user: User,
    out: New<Monitor>,
    error: New<Error>,
) -> Status {
    guard(error, || out.make(|| Ok(Monitor { canceller: Canceller::new(), progress, user })))
}

#[unsafe(no_mangle)]
extern "C" fn opdock_monitor_cancel(monitor: Const<Monitor>) {
    if let Some(monitor) = monitor.peek() {
        monitor.canceller.cancel();
    }
}

#[unsafe(no_mangle)]
extern "C" fn opdock_monitor_resume(monitor: Const<Monitor>) {
    if let Some(monitor) = monitor.peek() {
        monitor.canceller.resume();
    }
}
