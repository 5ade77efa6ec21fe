//! A subgraph that a device has compiled. It keeps its buffers and its device alive.

use std::sync::Arc;

use opdock_abi::{self as abi, Sink, ext};
use opdock_sdk::wire::{Bump, Code, Wire};
use opdock_sdk::{Cancel, ProfileMode, Subgraph, Timing};

use super::table::entry;
use super::{Buffer, Device};
use crate::Result;

/// A compiled subgraph.
pub struct Executable {
    device: Device,
    handle: abi::Executable,
    running: bool,
    _buffers: Vec<Arc<Buffer>>,
}

impl Executable {
    /// `buffers` are all those that the subgraph names.
    pub fn new(
        device: &Device,
        subgraph: &Subgraph,
        buffers: Vec<Arc<Buffer>>,
        cancel: Cancel,
    ) -> Result<Self> {
        let (mut handle, arena) = (abi::Executable::default(), Bump::new());
        device.call(cancel, |table, device, call| {
            // SAFETY: the handle is live and locked, and every pointer outlives the call.
            unsafe { entry!(table, compile)(device, &subgraph.lend(&arena), &mut handle, call) }
        })?;
        Ok(Self { device: device.clone(), handle, running: false, _buffers: buffers })
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Starts a run, after any earlier one has ended.
    pub fn start(&mut self, cancel: Cancel) -> Result<()> {
        self.wait()?;
        // SAFETY: the handles are live, and no run of this executable is in progress.
        self.device.call(cancel, |table, device, call| unsafe {
            entry!(table, run)(device, self.handle, call)
        })?;
        self.running = true;
        Ok(())
    }

    /// Whether the device can time the groups of an executable.
    pub fn can_profile(device: &Device) -> bool {
        device.table().extension::<ext::Profile>().is_some_and(|table| table.profile.is_some())
    }

    /// Runs to the end, and gives the device's timings if it has any.
    pub fn profile(&mut self, mode: ProfileMode, cancel: Cancel) -> Result<Vec<Timing>> {
        let Some(profile) =
            self.device.table().extension::<ext::Profile>().and_then(|table| table.profile)
        else {
            return self.start(cancel).and_then(|()| self.wait()).map(|()| Vec::new());
        };
        let mut timings = Vec::new();
        let mut receive = |raw: &ext::Timing| {
            let first = raw.first_group as usize;
            timings.push(Timing {
                groups: first..first + raw.groups as usize,
                start: raw.start,
                seconds: raw.seconds,
            });
        };
        self.wait()?;
        self.device.call(cancel, |_, device, call| {
            // SAFETY: the handles are live, and no run of this executable is in progress.
            unsafe { profile(device, self.handle, mode.encode(), Sink::new(&mut receive), call) }
        })?;
        Ok(timings)
    }

    /// Blocks until the run, if there is one, has ended.
    pub fn wait(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.running) {
            return Ok(());
        }
        self.device.call(Cancel::never(), |table, device, call| {
            // SAFETY: the handles are live.
            unsafe { entry!(table, wait)(device, self.handle, call) }
        })
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        if let Err(error) = self.wait() {
            tracing::debug!("a run that no one waited for failed: {error}");
        }
        // SAFETY: the handles are live, and the run has ended.
        self.device
            .tidy(|table, device| unsafe { entry!(table, drop_executable)(device, self.handle) });
    }
}
