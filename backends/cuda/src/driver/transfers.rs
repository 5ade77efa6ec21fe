//! Copies between the caller's memory and buffers, by way of pinned memory.

use std::ops::Range;
use std::slice;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use opdock_sdk::Result;
use rayon::prelude::*;

use super::memory::Buffer;
use super::stream::{Event, Stream};

/// The most that one copy moves. There are two halves of this size: the host fills one while the
/// device drains the other.
pub const STAGING_BYTES: usize = 16 << 20;

/// One thread copies less than the bus carries, the more so from a file that is not mapped yet.
fn copy_quickly(to: &mut [u8], from: &[u8]) {
    const PIECE: usize = 512 << 10;
    if to.len() < 4 * PIECE {
        return to.copy_from_slice(from);
    }
    to.par_chunks_mut(PIECE)
        .zip(from.par_chunks(PIECE))
        .for_each(|(to, from)| to.copy_from_slice(from));
}

/// # Safety
/// The device does not touch the range meanwhile.
unsafe fn read_pinned(buffer: &Buffer, offset: usize, out: &mut [u8]) {
    let start = buffer.host_pointer().expect("the buffer is pinned");
    assert!(offset + out.len() <= buffer.len, "a read leaves its buffer");
    // SAFETY: the range is inside the buffer, and the caller vouches that it is at rest.
    copy_quickly(out, unsafe { slice::from_raw_parts(start.as_ptr().add(offset), out.len()) });
}

/// Reads pinned memory while the device still fills it. Each of the `arrivals` is an event, and the
/// bytes that are there by then. Sleeping threads take as long to wake as megabytes take to arrive, so
/// they are woken first, and the caller does not sleep at all.
///
/// # Safety
/// The device does not touch those bytes after their event, and the last event covers all of `out`.
unsafe fn read_arriving(
    buffer: &Buffer,
    offset: usize,
    out: &mut [u8],
    arrivals: &[(Event, usize)],
) -> Result<()> {
    const PIECE: usize = 64 << 10;
    const MOST_HELPERS: usize = 15;
    let (arrived, pieces) = (AtomicUsize::new(0), Mutex::new(out.chunks_mut(PIECE).enumerate()));
    let drain = || {
        while let Some((index, piece)) = pieces.lock().ok().and_then(|mut pieces| pieces.next()) {
            while arrived.load(Ordering::Acquire) < index * PIECE + piece.len() {
                std::thread::yield_now();
            }
            // SAFETY: the piece has arrived, or the device is lost and writes no more.
            unsafe { read_pinned(buffer, offset + index * PIECE, piece) };
        }
    };
    rayon::in_place_scope(|scope| {
        for _ in 0..MOST_HELPERS.min(rayon::current_num_threads() - 1) {
            scope.spawn(|_| drain());
        }
        let outcome = arrivals.iter().try_for_each(|(event, bytes)| {
            event.wait().map(|()| arrived.store(*bytes, Ordering::Release))
        });
        arrived.store(usize::MAX, Ordering::Release);
        drain();
        outcome
    })
}

/// A read in progress.
pub struct Read {
    landing: Buffer,
    done: Event,
}

/// The stream must be idle when this is dropped.
pub struct Transfers {
    staging: Buffer,
    /// What is still free of the half that is being filled.
    free: Range<usize>,
    /// The end of the last use of the other half.
    other_half: Option<Event>,
    /// The landings of finished reads.
    spare: Vec<Buffer>,
}

impl Transfers {
    pub fn new(stream: &Stream) -> Result<Self> {
        let staging = Buffer::pinned(&stream.context, 2 * STAGING_BYTES)?;
        Ok(Self { staging, free: 0..STAGING_BYTES, other_half: None, spare: Vec::new() })
    }

    /// The offset of `len` bytes that no queued copy uses.
    fn reserve(&mut self, stream: &Stream, len: usize) -> Result<usize> {
        if self.free.len() < len {
            self.other_half.replace(stream.mark()?).map_or(Ok(()), |event| event.wait())?;
            let start = self.free.end % self.staging.len;
            self.free = start..start + STAGING_BYTES;
        }
        let start = self.free.start;
        self.free.start += len.next_multiple_of(256);
        Ok(start)
    }

    pub fn write(
        &mut self,
        stream: &Stream,
        buffer: &Buffer,
        offset: usize,
        data: &[u8],
    ) -> Result<()> {
        let start = self.staging.host_pointer().expect("staging is pinned");
        for (piece, offset) in data.chunks(STAGING_BYTES).zip((offset..).step_by(STAGING_BYTES)) {
            let at = self.reserve(stream, piece.len())?;
            // SAFETY: the range is inside the staging buffer, and nothing else uses it.
            copy_quickly(
                unsafe { slice::from_raw_parts_mut(start.as_ptr().add(at), piece.len()) },
                piece,
            );
            stream.copy((buffer, offset), (&self.staging, at), piece.len())?;
        }
        Ok(())
    }

    pub fn read(
        &mut self,
        stream: &Stream,
        buffer: &Buffer,
        offset: usize,
        out: &mut [u8],
    ) -> Result<()> {
        if buffer.host_pointer().is_some() {
            stream.wait()?;
            // SAFETY: the device is idle.
            unsafe { read_pinned(buffer, offset, out) };
            return Ok(());
        }
        for (piece, offset) in out.chunks_mut(STAGING_BYTES).zip((offset..).step_by(STAGING_BYTES))
        {
            let at = self.reserve(stream, piece.len())?;
            self.read_through(stream, at, (buffer, offset), piece)?;
        }
        Ok(())
    }

    /// Reads by way of the staging memory that was reserved `at` an offset.
    fn read_through(
        &self,
        stream: &Stream,
        at: usize,
        (buffer, offset): (&Buffer, usize),
        out: &mut [u8],
    ) -> Result<()> {
        /// The bytes of one copy on the bus.
        const PART: usize = 512 << 10;
        let copy = |start, end| {
            stream.copy((&self.staging, at + start), (buffer, offset + start), end - start)
        };
        if out.len() <= 2 * PART {
            copy(0, out.len()).and_then(|()| stream.wait())?;
            // SAFETY: the device is idle.
            unsafe { read_pinned(&self.staging, at, out) };
            return Ok(());
        }
        let (computed, mut arrivals) = (stream.mark()?, Vec::new());
        for start in (0..out.len()).step_by(PART) {
            let end = out.len().min(start + PART);
            arrivals.push((copy(start, end).and_then(|()| stream.mark())?, end));
        }
        computed.wait()?;
        // SAFETY: each event follows the one copy into its part.
        unsafe { read_arriving(&self.staging, at, out, &arrivals) }
    }

    pub fn start_read(
        &mut self,
        stream: &Stream,
        buffer: &Buffer,
        offset: usize,
        len: usize,
    ) -> Result<Read> {
        let landing = match self.spare.iter().position(|spare| spare.len >= len) {
            Some(index) => self.spare.swap_remove(index),
            None => {
                self.spare.pop();
                Buffer::pinned(&stream.context, len.max(4096))?
            }
        };
        stream.copy((&landing, 0), (buffer, offset), len)?;
        // The landing must outlive the copy.
        let done = stream.mark().inspect_err(|_| drop(stream.wait()))?;
        Ok(Read { landing, done })
    }

    pub fn finish_read(&mut self, read: Read, out: &mut [u8]) -> Result<()> {
        read.done.wait()?;
        // SAFETY: the one copy into the landing has ended.
        unsafe { read_pinned(&read.landing, 0, out) };
        if read.landing.len <= STAGING_BYTES {
            self.spare.push(read.landing);
        }
        Ok(())
    }
}
