//! Moves bytes between the host and buffers, in the order of all other work.
//!
//! A mapped buffer is copied directly once the device is idle. Any other goes through two staging
//! buffers in turn, so that the host fills one while the device empties the other.

use std::ptr::NonNull;
use std::slice;
use std::sync::{Arc, Mutex, OnceLock};

use opdock_sdk::{Error, Result};
use rayon::prelude::*;

use super::commands::{Commands, Recorder};
use super::gpu::Gpu;
use super::memory::{Buffer, Home};

/// The size of each staging buffer.
pub const STAGING_BYTES: usize = 8 << 20;

/// Threads share the filling of a staging buffer in pieces of this size, two or more each.
const THREAD_BYTES: usize = 256 << 10;

/// Reading this much of the device's memory through its mapping is still faster than a submission.
const SHORT_READ_BYTES: usize = 1024;

/// Commands that are recorded anew for each use, and the staging buffer that they copy.
struct Lane {
    commands: Commands,
    staging: Option<Buffer>,
}

impl Lane {
    /// The staging buffer, made on first need, and its mapping.
    fn staging<'a>(
        staging: &'a mut Option<Buffer>,
        gpu: &Arc<Gpu>,
    ) -> Result<(&'a Buffer, NonNull<u8>)> {
        let buffer = match staging.take() {
            Some(buffer) => buffer,
            None => Buffer::new(gpu, STAGING_BYTES, Home::Host)?,
        };
        let mapping =
            buffer.writable().ok_or_else(|| Error::internal("host memory is not mapped"))?;
        Ok((staging.insert(buffer), mapping))
    }
}

pub struct Queue {
    gpu: Arc<Gpu>,
    /// The first was used longer ago.
    lanes: [Lane; 2],
}

fn check_range(buffer: &Buffer, offset: usize, len: usize) -> Result<()> {
    if offset.checked_add(len).is_none_or(|end| end > buffer.len) {
        let message = format!("{len} bytes at {offset} do not lie in a buffer of {}", buffer.len);
        return Err(Error::invalid(message));
    }
    Ok(())
}

/// Copies `out` from `source` once `wait` has returned. One thread copies far less than the bus
/// carries, and others take long to wake, so for a long copy they are woken before the wait.
///
/// # Safety
/// `source` has that many bytes, which are at rest if `wait` succeeds.
unsafe fn copy_after(
    wait: impl FnOnce() -> Result<()>,
    source: NonNull<u8>,
    out: &mut [u8],
) -> Result<()> {
    const SHORT_BYTES: usize = 1 << 20;
    const PIECE: usize = 64 << 10;
    const MOST_HELPERS: usize = 15;
    let (len, arrived) = (out.len(), OnceLock::<&[u8]>::new());
    // SAFETY: the caller vouches for the bytes.
    let arrive = || wait().map(|()| unsafe { slice::from_raw_parts(source.as_ptr(), len) });
    if len <= SHORT_BYTES {
        return arrive().map(|bytes| out.copy_from_slice(bytes));
    }
    let pieces = Mutex::new(out.chunks_mut(PIECE).enumerate());
    let drain = || {
        let bytes = loop {
            match arrived.get() {
                Some(bytes) => break bytes,
                None => std::thread::yield_now(),
            }
        };
        while let Some((index, piece)) = pieces.lock().ok().and_then(|mut pieces| pieces.next()) {
            let Some(bytes) = bytes.get(index * PIECE..index * PIECE + piece.len()) else { return };
            piece.copy_from_slice(bytes);
        }
    };
    rayon::in_place_scope(|scope| {
        for _ in 0..MOST_HELPERS.min(rayon::current_num_threads() - 1) {
            scope.spawn(|_| drain());
        }
        let outcome = arrive();
        arrived.get_or_init(|| outcome.as_ref().map_or(&[], |bytes| bytes));
        drain();
        outcome.map(drop)
    })
}

impl Queue {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        let lane = || Commands::new(gpu).map(|commands| Lane { commands, staging: None });
        Ok(Self { gpu: gpu.clone(), lanes: [lane()?, lane()?] })
    }

    /// A new buffer that reads as zeros.
    pub fn allocate(&mut self, len: usize, home: Home) -> Result<Buffer> {
        let buffer = Buffer::new(&self.gpu, len, home)?;
        if let Some(mapping) = buffer.writable() {
            // SAFETY: the mapping has `len` bytes, and no work knows the buffer.
            unsafe { mapping.write_bytes(0, len) };
            return Ok(buffer);
        }
        self.lanes.swap(0, 1);
        let commands = &mut self.lanes[1].commands;
        commands.record(|recorder| recorder.zero(&buffer))?;
        // SAFETY: the command uses only the buffer.
        unsafe { commands.submit() }?;
        Ok(buffer)
    }

    /// Puts `bytes` in a staging buffer, and submits what `consume` records. It may return early.
    ///
    /// # Safety
    /// That of [`Commands::submit`], for those commands.
    pub unsafe fn stage(
        &mut self,
        bytes: &[u8],
        consume: impl FnOnce(&mut Recorder, &Buffer),
    ) -> Result<()> {
        self.lanes.swap(0, 1);
        let Lane { commands, staging } = &mut self.lanes[1];
        let (staging, mapping) = Lane::staging(staging, &self.gpu)?;
        check_range(staging, 0, bytes.len())?;
        commands.record(|recorder| consume(recorder, staging))?;
        // SAFETY: the bytes fit, and recording waited for the staging buffer's last use.
        let staged = unsafe { slice::from_raw_parts_mut(mapping.as_ptr(), bytes.len()) };
        // One thread would load a model so slowly that the driver lowers the idle device's clock.
        let pieces = staged.par_chunks_mut(THREAD_BYTES).zip(bytes.par_chunks(THREAD_BYTES));
        pieces.with_min_len(2).for_each(|(to, from)| to.copy_from_slice(from));
        // SAFETY: the caller's promise.
        unsafe { commands.submit() }
    }

    pub fn write(&mut self, buffer: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        check_range(buffer, offset, bytes.len())?;
        if let Some(mapping) = buffer.writable() {
            self.gpu.wait_idle()?;
            // SAFETY: the range is inside the mapping, and the device is idle.
            unsafe { mapping.as_ptr().add(offset).copy_from(bytes.as_ptr(), bytes.len()) };
            return Ok(());
        }
        for (piece, at) in bytes.chunks(STAGING_BYTES).zip((offset..).step_by(STAGING_BYTES)) {
            // SAFETY: the copy stays inside both buffers.
            unsafe {
                self.stage(piece, |recorder, staging| {
                    recorder.copy((staging, 0), (buffer, at), piece.len())
                })
            }?;
        }
        Ok(())
    }

    pub fn read(&mut self, buffer: &Buffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        check_range(buffer, offset, bytes.len())?;
        if let Some(mapping) =
            buffer.readable().or(buffer.writable().filter(|_| bytes.len() <= SHORT_READ_BYTES))
        {
            self.gpu.wait_idle()?;
            // SAFETY: the range is inside the mapping, and the device is idle.
            unsafe { mapping.as_ptr().add(offset).copy_to(bytes.as_mut_ptr(), bytes.len()) };
            return Ok(());
        }
        // The helpers of a copy should not spin through earlier work.
        self.gpu.wait_idle()?;
        let Lane { commands, staging } = &mut self.lanes[0];
        let (staging, mapping) = Lane::staging(staging, &self.gpu)?;
        for (piece, at) in bytes.chunks_mut(STAGING_BYTES).zip((offset..).step_by(STAGING_BYTES)) {
            commands.record(|recorder| recorder.copy((buffer, at), (staging, 0), piece.len()))?;
            // SAFETY: the copy stays inside both buffers, and has finished when the host reads.
            unsafe {
                commands.submit()?;
                copy_after(|| commands.wait(), mapping, piece)?;
            }
        }
        Ok(())
    }
}
