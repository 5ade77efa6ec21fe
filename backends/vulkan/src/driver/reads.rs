//! Reads that do not block: each is a copy, in the queue's order, into host memory of its own.

use std::sync::Arc;

use opdock_sdk::{Error, Result};

use super::commands::Commands;
use super::gpu::Gpu;
use super::memory::{Buffer, Home};

/// A read in progress, or the means for the next one.
pub struct Read {
    commands: Commands,
    landing: Buffer,
}

/// Finished reads are kept for reuse, because freeing one would wait for all later work.
#[derive(Default)]
pub struct Reads {
    spare: Vec<Read>,
}

impl Reads {
    /// Queues a copy of `len` bytes at `offset`, which lie inside `buffer`.
    pub fn start(
        &mut self,
        gpu: &Arc<Gpu>,
        buffer: &Buffer,
        offset: usize,
        len: usize,
    ) -> Result<Read> {
        let fitting = self.spare.iter().enumerate().filter(|(_, read)| read.landing.len >= len);
        let mut read = match fitting.min_by_key(|(_, read)| read.landing.len) {
            Some((index, _)) => self.spare.swap_remove(index),
            None => {
                // It replaces a smaller one, so there are never more than were once in flight.
                self.spare.pop();
                Read { commands: Commands::new(gpu)?, landing: Buffer::new(gpu, len, Home::Host)? }
            }
        };
        if len > 0 {
            let Read { commands, landing } = &mut read;
            commands.record(|recorder| recorder.copy((buffer, offset), (landing, 0), len))?;
            // SAFETY: the copy stays inside both buffers, and each waits for it before it goes.
            unsafe { commands.submit() }?;
        }
        Ok(read)
    }

    /// Blocks until the copy is done, and gives its bytes.
    pub fn finish(&mut self, read: Read, out: &mut [u8]) -> Result<()> {
        let mapping = read.landing.writable().filter(|_| out.len() <= read.landing.len);
        let mapping = mapping.ok_or_else(|| Error::invalid("the read has not that many bytes"))?;
        read.commands.wait()?;
        // SAFETY: the mapping is long enough, and the only work that writes it has finished.
        unsafe { mapping.as_ptr().copy_to_nonoverlapping(out.as_mut_ptr(), out.len()) };
        self.spare.push(read);
        Ok(())
    }
}
