//! A device's buffers and executables. Each keeps alive what it depends on.

use std::sync::Arc;

use opdock_abi::{self as abi, Slice, ext};
use opdock_sdk::wire::{Bump, Code, Wire};
use opdock_sdk::{Cancel, DeviceKind, Subgraph, Tensor, Usage};

use super::Device;
use super::table::entry;
use crate::{Error, Result};

/// Memory on a device. It starts as zeros.
pub struct Buffer {
    device: Device,
    handle: abi::Buffer,
    size: usize,
    host_pointer: *mut u8,
}

// SAFETY: the handle is used under the device's lock, and the pointer only as `in_host_memory` allows.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    pub fn new(device: &Device, size: usize, usage: Usage) -> Result<Self> {
        let mut out =
            abi::Allocation { buffer: abi::Buffer::NONE, host_pointer: std::ptr::null_mut() };
        let allocated = device.call(Cancel::never(), |table, device, call| {
            // SAFETY: the handle is live and locked, and every pointer outlives the call.
            unsafe { entry!(table, allocate)(device, size as u64, usage.encode(), &mut out, call) }
        });
        if let Err(Error::Plugin { source_name, kind, message }) = allocated {
            let message = format!("cannot allocate {}: {message}", crate::Bytes(size));
            return Err(Error::Plugin { source_name, kind, message });
        }
        allocated?;
        Ok(Self {
            device: device.clone(),
            handle: out.buffer,
            size,
            host_pointer: out.host_pointer,
        })
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn handle(&self) -> abi::Buffer {
        self.handle
    }

    /// The address of `len` bytes at `offset`, if this is the processor's ordinary memory. It may
    /// be used while no run that touches those bytes is in progress.
    pub fn in_host_memory(&self, offset: usize, len: usize) -> Option<*mut [u8]> {
        let direct = self.device.info().kind == DeviceKind::Cpu && !self.host_pointer.is_null();
        let start = self.host_pointer.wrapping_add(offset);
        (direct && offset + len <= self.size)
            .then_some(std::ptr::slice_from_raw_parts_mut(start, len))
    }

    pub fn write(&self, offset: usize, data: &[u8]) -> Result<()> {
        debug_assert!(offset + data.len() <= self.size);
        self.device.call(Cancel::never(), |table, device, call| {
            // SAFETY: the handles are live, and the range is one that the planner assigned.
            unsafe {
                entry!(table, write)(device, self.handle, offset as u64, Slice::new(data), call)
            }
        })
    }

    pub fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        debug_assert!(offset + out.len() <= self.size);
        let (start, len) = (out.as_mut_ptr(), out.len() as u64);
        self.device.call(Cancel::never(), |table, device, call| {
            // SAFETY: the handles are live, and the range is one that the planner assigned.
            unsafe { entry!(table, read)(device, self.handle, offset as u64, start, len, call) }
        })
    }

    /// Stores rows of a constant that lives in this buffer, in the plugin's layout.
    pub fn pack(&self, constant: &Tensor, first_row: usize, rows: &[u8]) -> Result<()> {
        let table = self.device.table().extension::<ext::PackWeights>();
        let pack = table.and_then(|table| table.pack);
        let pack = pack.ok_or_else(|| self.device.fault("its pack_weights extension has gone"))?;
        let arena = Bump::new();
        self.device.call(Cancel::never(), |_, device, call| {
            // SAFETY: the handle is live and locked, and every pointer outlives the call.
            unsafe {
                pack(device, &constant.lend(&arena), first_row as u64, Slice::new(rows), call)
            }
        })
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the handles are live; every executable that used the buffer held it until dropped.
        self.device.tidy(|table, device| unsafe { entry!(table, free)(device, self.handle) });
    }
}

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
