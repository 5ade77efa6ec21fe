//! Moves a tensor from one device to another.

use std::sync::Arc;

use crate::Result;
use crate::registry::Buffer;
use crate::workspace::Region;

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
}

pub struct Transfer {
    pub from: Address,
    pub to: Address,
    len: usize,
    /// Empty where one side is the host's memory.
    staging: Vec<u8>,
}

impl Transfer {
    pub fn new(from: &Region, to: &Region) -> Result<Self> {
        let mut transfer = Self {
            from: Address::of(from)?,
            to: Address::of(to)?,
            len: from.len,
            staging: Vec::new(),
        };
        if transfer.host_side(&transfer.from).or(transfer.host_side(&transfer.to)).is_none() {
            transfer.staging = vec![0; from.len.min(STAGING_BYTES)];
        }
        Ok(transfer)
    }

    /// Whether [`copy`](Self::copy) touches this side's memory directly.
    pub fn is_direct(&self, side: &Address) -> bool {
        self.host_side(side).is_some()
    }

    /// # Safety
    /// No run of this workspace is in progress on a side that [is direct](Self::is_direct).
    pub unsafe fn copy(&mut self) -> Result<()> {
        let (from, to) = (&self.from, &self.to);
        if let Some(source) = self.host_side(from) {
            // SAFETY: the bytes are inside a live buffer, and by the caller's promise none changes.
            return to.buffer.write(to.offset, unsafe { &*source });
        }
        if let Some(target) = self.host_side(to) {
            // SAFETY: the bytes are inside a live buffer, and by the caller's promise none is in use.
            return from.buffer.read(from.offset, unsafe { &mut *target });
        }
        for done in (0..self.len).step_by(STAGING_BYTES) {
            let piece = &mut self.staging[..STAGING_BYTES.min(self.len - done)];
            from.buffer.read(from.offset + done, piece)?;
            to.buffer.write(to.offset + done, piece)?;
        }
        Ok(())
    }

    fn host_side(&self, side: &Address) -> Option<*mut [u8]> {
        side.buffer.in_host_memory(side.offset, self.len)
    }
}
