//! A workspace with its monitor, and the rule that a callback stays out of it.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

use opdock::{Policy, Registry};

use crate::error::{Error, Result, Status, guard};
use crate::handle::{Const, New, handle};
use crate::monitor::Monitor;
use crate::options::{Options, Reader};

/// Clones are the same workspace.
#[derive(Clone)]
pub struct Workspace {
    inner: opdock::Workspace,
    pub monitor: Monitor,
    /// The threads that are in a call here.
    inside: Arc<Mutex<Vec<ThreadId>>>,
}

handle!(Workspace, "opdock_workspace", opdock_workspace_free(workspace));

impl Workspace {
    /// Does work here, unless this thread already is. Then the caller is a callback, and would wait
    /// for a lock that its own thread holds.
    pub fn enter<T>(&self, work: impl FnOnce(&opdock::Workspace) -> Result<T>) -> Result<T> {
        let thread = thread::current().id();
        if self.inside().contains(&thread) {
            let message = "a callback may not use the workspace that it reports on";
            return Err(Error::new(Status::BUSY, message));
        }
        self.inside().push(thread);
        let outcome = crate::error::catch(|| work(&self.inner));
        self.inside().retain(|other| *other != thread);
        outcome
    }

    fn inside(&self) -> MutexGuard<'_, Vec<ThreadId>> {
        self.inside.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn policy(mut options: Reader, monitor: &Monitor) -> Result<Policy> {
    const LIMIT: &str = "memory_limit.";

    let mut policy = Policy::default().with_canceller(monitor.canceller.clone());
    policy.devices = options.texts("devices")?;
    policy.prefer = options.text("prefer")?;
    policy.explain = options.flag("explain")?.unwrap_or(false);
    for (name, bytes) in options.matching("memory_limit.DEVICE", |name| name.starts_with(LIMIT)) {
        policy.memory_limits.push((name[LIMIT.len()..].to_owned(), bytes.count(&name)?));
    }
    options.finish()?;
    Ok(policy)
}

#[unsafe(no_mangle)]
extern "C" fn opdock_workspace_new(
    registry: Const<Registry>,
    options: Const<Options>,
    monitor: Const<Monitor>,
    out: New<Workspace>,
    error: New<Error>,
) -> Status {
    let new = || {
        let (registry, monitor) = (registry.get("registry")?, Monitor::of(&monitor)?);
        let inner = registry.workspace(&policy(Reader::new(&options)?, &monitor)?)?;
        Ok(Workspace { inner, monitor, inside: Arc::default() })
    };
    guard(error, || out.make(new))
}
