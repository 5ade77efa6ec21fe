//! Moves a tensor from one device to another.

use std::sync::Arc;

use crate::registry::{Buffer, Ticket};
use crate::workspace::Region;
use crate::{Device, Result};

/// A copy between two devices' memories goes through the host in pieces of this size.
const STAGING_BYTES: usize = 16 << 20;

/// A place in an allocated buffer.
pub struct Address {
    pub buffer: Arc<Buffer>,
    pub offset: usize,
}

impl Address {
    pub fn of(region: &Region) -> Result<Self> {
        Ok(Self { buffer: region.buffer()?, offset: region.offset })
    }

    /// Whether this place is these very bytes of the host, imported.
    pub fn is(&self, bytes: &[u8]) -> bool {
        self.buffer.imported_at().is_some_and(|start| start + self.offset == bytes.as_ptr().addr())
    }
}

pub struct Transfer {
    pub from: Address,
    pub to: Address,
    len: usize,
    /// Empty where one side is the host's memory.
    staging: Vec<u8>,
    /// The read that [`fetch`](Self::fetch) has started.
    ticket: Option<Ticket>,
}

impl Transfer {
    pub fn new(from: &Region, to: &Region) -> Result<Self> {
        let mut transfer = Self {
            from: Address::of(from)?,
            to: Address::of(to)?,
            len: from.len,
            staging: Vec::new(),
            ticket: None,
        };
        if !(transfer.is_shared()
            || transfer.is_direct(&transfer.from)
            || transfer.is_direct(&transfer.to))
        {
            transfer.staging = vec![0; from.len.min(STAGING_BYTES)];
        }
        Ok(transfer)
    }

    /// Whether both sides are the same memory of the host.
    fn is_shared(&self) -> bool {
        let address = |side: &Address| side.buffer.imported_at().map(|start| start + side.offset);
        address(&self.from).is_some() && address(&self.from) == address(&self.to)
    }

    fn is_direct(&self, side: &Address) -> bool {
        self.host_side(side).is_some()
    }

    /// The device whose runs must have ended before [`copy`](Self::copy).
    pub fn awaits(&self) -> Option<&Device> {
        let side = match () {
            () if self.is_shared() || self.is_direct(&self.from) => &self.from,
            () if self.is_direct(&self.to) => &self.to,
            () => return None,
        };
        Some(side.buffer.device())
    }

    /// Starts the read, as soon as the tensor's producer is under way, if the device can.
    pub fn fetch(&mut self) -> Result<()> {
        let lands_whole = self.is_direct(&self.to) || self.len <= self.staging.len();
        if lands_whole && !self.is_shared() && !self.is_direct(&self.from) {
            self.ticket = self.from.buffer.start_read(self.from.offset, self.len)?;
        }
        Ok(())
    }

    /// Ends a read that a failed run leaves behind.
    pub fn abandon(&mut self) {
        self.ticket = None;
    }

    /// # Safety
    /// No run of this workspace is in progress on the device that it [awaits](Self::awaits).
    pub unsafe fn copy(&mut self) -> Result<()> {
        if self.is_shared() {
            return Ok(());
        }
        let (from, to) = (&self.from, &self.to);
        if let Some(source) = self.host_side(from) {
            // SAFETY: the bytes are inside a live buffer, and by the caller's promise none changes.
            return to.buffer.write(to.offset, unsafe { &*source });
        }
        let target = self.host_side(to);
        let mut read = |done: usize, out: &mut [u8]| match self.ticket.take() {
            Some(ticket) => ticket.finish(out),
            None => from.buffer.read(from.offset + done, out),
        };
        if let Some(target) = target {
            // SAFETY: the bytes are inside a live buffer, and by the caller's promise none is in use.
            return read(0, unsafe { &mut *target });
        }
        for done in (0..self.len).step_by(STAGING_BYTES) {
            let piece = &mut self.staging[..STAGING_BYTES.min(self.len - done)];
            read(done, piece)?;
            to.buffer.write(to.offset + done, piece)?;
        }
        Ok(())
    }

    fn host_side(&self, side: &Address) -> Option<*mut [u8]> {
        side.buffer.in_host_memory(side.offset, self.len)
    }
}
