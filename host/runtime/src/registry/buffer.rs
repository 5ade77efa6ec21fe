//! Memory on a device, and the calls that fill and read it. A buffer keeps its device alive.

use std::sync::Arc;

use opdock_abi::{self as abi, Slice, ext};
use opdock_sdk::wire::{Bump, Code, Wire};
use opdock_sdk::{Cancel, DeviceKind, Tensor, Usage};

use super::Device;
use super::table::entry;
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
    handle: abi::Buffer,
    size: usize,
    host_pointer: *mut u8,
    imported: Option<HostPages>,
}

// SAFETY: the handle is used under the device's lock, and the pointer only as `in_host_memory` allows.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// A buffer of zeros.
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
            imported: None,
        })
    }

    /// A buffer over the host's memory, which must stay mapped while the buffer is used.
    pub fn import(device: &Device, pages: &HostPages) -> Result<Self> {
        let import = device.table().extension::<ext::HostImport>().and_then(|table| table.import);
        let import = import.ok_or_else(|| device.fault("it has no host_import extension"))?;
        let memory = ext::HostMemory {
            address: std::ptr::with_exposed_provenance_mut(pages.address),
            size: pages.size as u64,
            read_only: pages.is_file.into(),
            is_file_mapping: pages.is_file.into(),
        };
        let mut out =
            abi::Allocation { buffer: abi::Buffer::NONE, host_pointer: std::ptr::null_mut() };
        // SAFETY: the handle is live and locked, and every pointer outlives the call.
        device.call(Cancel::never(), |_, device, call| unsafe {
            import(device, &memory, &mut out, call)
        })?;
        let (host_pointer, imported) = (memory.address, Some(pages.clone()));
        Ok(Self {
            device: device.clone(),
            handle: out.buffer,
            size: pages.size,
            host_pointer,
            imported,
        })
    }

    /// Where the host's memory that it imported starts.
    pub fn imported_at(&self) -> Option<usize> {
        self.imported.as_ref().map(|pages| pages.address)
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

    /// Queues a read, where the device has the `async` extension.
    pub fn start_read(self: &Arc<Self>, offset: usize, len: usize) -> Result<Option<Ticket>> {
        let Some(&ext::Async { start_read: Some(start), finish_read: Some(_) }) =
            self.device.table().extension()
        else {
            return Ok(None);
        };
        let mut handle = ext::Ticket::default();
        self.device.call(Cancel::never(), |_, device, call| {
            // SAFETY: the handles are live, and the range is one that the planner assigned.
            unsafe { start(device, self.handle, offset as u64, len as u64, &mut handle, call) }
        })?;
        Ok(Some(Ticket { buffer: self.clone(), handle: Some(handle), len }))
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

/// A read in progress.
pub struct Ticket {
    buffer: Arc<Buffer>,
    handle: Option<ext::Ticket>,
    len: usize,
}

impl Ticket {
    /// Waits for the bytes. `out` has the length that was asked for.
    pub fn finish(mut self, out: &mut [u8]) -> Result<()> {
        self.end(out)
    }

    fn end(&mut self, out: &mut [u8]) -> Result<()> {
        let device = &self.buffer.device;
        let finish = device.table().extension::<ext::Async>().and_then(|table| table.finish_read);
        let Some((finish, ticket)) = finish.zip(self.handle.take()) else { return Ok(()) };
        let (start, len) = (out[..self.len].as_mut_ptr(), self.len as u64);
        // SAFETY: the handles are live, this is the ticket's last use, and `out` is long enough.
        device.call(Cancel::never(), |_, device, call| unsafe {
            finish(device, ticket, start, len, call)
        })
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if self.handle.is_some() {
            // Only a run that has already failed abandons a read.
            let _ = self.end(&mut vec![0; self.len]);
        }
    }
}
