//! A subgraph that a device has compiled. It keeps its buffers and its device alive.

use std::sync::Arc;

use opdock_sdk::{Cancel, ProfileMode, Subgraph, Timing};

use super::backend::Handle;
use super::{Buffer, Device};
use crate::Result;

/// A compiled subgraph.
pub struct Executable {
    device: Device,
    handle: Handle,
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
        let handle = device.call(|backend, device| backend.compile(device, subgraph, cancel))?;
        Ok(Self { device: device.clone(), handle, running: false, _buffers: buffers })
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Starts a run, after any earlier one has ended.
    pub fn start(&mut self, cancel: Cancel) -> Result<()> {
        self.wait()?;
        self.device.call(|backend, device| backend.run(device, self.handle, cancel))?;
        self.running = true;
        Ok(())
    }

    /// Whether the device can time the groups of an executable.
    pub fn can_profile(device: &Device) -> bool {
        device.backend().manifest().can_profile
    }

    /// Runs to the end, and gives the device's timings if it has any.
    pub fn profile(&mut self, mode: ProfileMode, cancel: Cancel) -> Result<Vec<Timing>> {
        if !Self::can_profile(&self.device) {
            return self.start(cancel).and_then(|()| self.wait()).map(|()| Vec::new());
        }
        self.wait()?;
        self.device.call(|backend, device| backend.profile(device, self.handle, mode, cancel))
    }

    /// Blocks until the run, if there is one, has ended.
    pub fn wait(&mut self) -> Result<()> {
        if !self.running {
            return Ok(());
        }
        self.device.call(|backend, device| {
            self.running = false;
            backend.wait(device, self.handle)
        })
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        self.device.tidy(|backend, device| {
            if self.running
                && let Err(error) = backend.wait(device, self.handle)
            {
                tracing::debug!("a run that no one waited for failed: {error}");
            }
            backend.drop_executable(device, self.handle);
        });
    }
}
