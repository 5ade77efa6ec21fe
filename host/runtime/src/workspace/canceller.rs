//! The flag that stops work.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use opdock_sdk::Cancel;

use crate::Result;

/// Stops a workspace's work from another thread, or from a signal handler.
#[derive(Clone, Debug, Default)]
pub struct Canceller(Arc<AtomicU32>);

impl Canceller {
    /// One that has not cancelled anything, for [`Policy::canceller`](crate::Policy::canceller).
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether work is being refused.
    pub fn is_cancelled(&self) -> bool {
        self.flag().is_set()
    }

    /// Makes the work in progress, and all that follows until [`resume`](Self::resume), fail with
    /// [`Error::Cancelled`](crate::Error::Cancelled).
    pub fn cancel(&self) {
        self.0.store(1, Ordering::Relaxed);
    }

    /// Lets work run again.
    pub fn resume(&self) {
        self.0.store(0, Ordering::Relaxed);
    }

    pub(crate) fn flag(&self) -> Cancel<'_> {
        Cancel(&self.0)
    }

    pub(crate) fn check(&self) -> Result<()> {
        if self.is_cancelled() { Err(crate::Error::Cancelled) } else { Ok(()) }
    }
}
