//! Memory on a device, and the calls that fill and read it. A buffer keeps its device alive.

use std::sync::Arc;

use opdock_sdk::{BufferId, DeviceKind, Tensor, Usage};

use super::Device;
use super::backend::{Handle, Place};
use crate::{Error, Result};

/// A range of the host's memory that a device may import.
#[derive(Clone)]
pub struct HostPages {
    pub address: usize,
    pub size: usize,
    /// A file's pages are read-only.
    pub is_file: bool,
    /// Keeps the pages mapped; `None` where a borrow does.
    pub _owner: Option<Arc<dyn Send + Sync>>,
}

impl HostPages {
    /// The range with this alignment around `bytes`, and where they start in it. The alignment is
    /// at most a page, so the whole range is mapped.
    pub fn around(
        bytes: *const [u8],
        alignment: usize,
        is_file: bool,
        owner: Option<Arc<dyn Send + Sync>>,
    ) -> (Self, usize) {
        let start = bytes.cast::<u8>().expose_provenance();
        let lead = start % alignment;
        let size = (lead + bytes.len()).next_multiple_of(alignment);
        (Self { address: start - lead, size, is_file, _owner: owner }, lead)
    }
}

/// Memory on a device.
pub struct Buffer {
    device: Device,
    handle: BufferId,
    size: usize,
    host_pointer: *mut u8,
    imported: Option<HostPages>,
}

// SAFETY: the handle is used under the device's lock, and the pointer only as `in_host_memory` allows.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

fn checked(device: &Device, handle: BufferId) -> Result<BufferId> {
    match handle {
        BufferId::NONE => Err(device.fault("it made a buffer with the handle 0")),
        handle => Ok(handle),
    }
}

impl Buffer {
    /// A buffer of zeros.
    pub fn new(device: &Device, size: usize, usage: Usage) -> Result<Self> {
        let out = match device.call(|backend, device| backend.allocate(device, size, usage)) {
            Err(Error::Plugin { source_name, kind, message }) => {
                let message = format!("cannot allocate {}: {message}", crate::Bytes(size));
                return Err(Error::Plugin { source_name, kind, message });
            }
            allocated => allocated?,
        };
        // The host reads values of any dtype through the pointer, and can do without it.
        let is_usable = out.host_pointer.cast::<u64>().is_aligned();
        Ok(Self {
            device: device.clone(),
            handle: checked(device, out.buffer)?,
            size,
            host_pointer: if is_usable { out.host_pointer } else { std::ptr::null_mut() },
            imported: None,
        })
    }

    /// A buffer over the host's memory, which must stay mapped while the buffer is used.
    pub fn import(device: &Device, pages: &HostPages) -> Result<Self> {
        Ok(Self {
            handle: checked(device, device.call(|backend, device| backend.import(device, pages))?)?,
            device: device.clone(),
            size: pages.size,
            host_pointer: std::ptr::with_exposed_provenance_mut(pages.address),
            imported: Some(pages.clone()),
        })
    }

    /// Where the host's memory that it imported starts.
    pub fn imported_at(&self) -> Option<usize> {
        self.imported.as_ref().map(|pages| pages.address)
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn handle(&self) -> BufferId {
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

    /// Where `len` bytes start. A plugin is promised that they are in the buffer.
    fn place(&self, device: Handle, offset: usize, len: usize) -> Place {
        assert!(offset + len <= self.size, "the planner assigns only ranges that exist");
        Place { device, buffer: self.handle, offset }
    }

    pub fn write(&self, offset: usize, data: &[u8]) -> Result<()> {
        self.device
            .call(|backend, device| backend.write(self.place(device, offset, data.len()), data))
    }

    pub fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        self.device.call(|backend, device| backend.read(self.place(device, offset, out.len()), out))
    }

    /// Queues a read, where the device has the `async` extension.
    pub fn start_read(self: &Arc<Self>, offset: usize, len: usize) -> Result<Option<Ticket>> {
        let handle = self
            .device
            .call(|backend, device| backend.start_read(self.place(device, offset, len), len))?;
        Ok(handle.map(|handle| Ticket { buffer: self.clone(), handle: Some(handle), len }))
    }

    /// Stores rows of a constant that lives in this buffer, in the plugin's layout.
    pub fn pack(&self, constant: &Tensor, first_row: usize, rows: &[u8]) -> Result<()> {
        self.device.call(|backend, device| backend.pack(device, constant, first_row, rows))
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // Every executable that used the buffer held it until dropped.
        self.device.tidy(|backend, device| backend.free(device, self.handle));
    }
}

/// A read in progress.
pub struct Ticket {
    buffer: Arc<Buffer>,
    handle: Option<Handle>,
    len: usize,
}

impl Ticket {
    /// Waits for the bytes. `out` has the length that was asked for.
    pub fn finish(mut self, out: &mut [u8]) -> Result<()> {
        self.buffer.device.call(|backend, device| match self.handle.take() {
            Some(ticket) => backend.finish_read(device, ticket, &mut out[..self.len]),
            None => Ok(()),
        })
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        // Only a run that has already failed abandons a read.
        if let Some(ticket) = self.handle {
            let mut out = vec![0; self.len];
            self.buffer
                .device
                .tidy(|backend, device| drop(backend.finish_read(device, ticket, &mut out)));
        }
    }
}
