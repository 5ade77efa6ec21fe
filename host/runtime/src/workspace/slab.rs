//! Memory that plans have been promised, and that is allocated when one of them is compiled.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use opdock_sdk::Usage;

use crate::registry::{Buffer, HostPages};
use crate::{Device, Result, lock};

/// Fills guards and unwritten memory. It is a NaN in every float type.
pub const GUARD_BYTE: u8 = 0xFF;

/// The most that one write of a repeated byte sends.
const FILL_CHUNK: usize = 1 << 20;

/// One buffer, now or later.
pub struct Slab {
    pub device: Device,
    usage: Usage,
    /// The host's memory to import, in place of allocating.
    pages: Option<HostPages>,
    state: Mutex<(usize, Option<Arc<Buffer>>)>,
}

impl Slab {
    pub fn new(device: &Device, usage: Usage, size: usize) -> Self {
        Self { device: device.clone(), usage, pages: None, state: Mutex::new((size, None)) }
    }

    /// A slab that is these pages or, if the device refuses them, ordinary memory of their size.
    pub fn importing(device: &Device, usage: Usage, pages: HostPages) -> Self {
        Self { pages: Some(pages.clone()), ..Self::new(device, usage, pages.size) }
    }

    /// Gives up the buffer unless a session holds it, and says whether it is gone.
    pub fn free_if_unused(&self) -> bool {
        let (_, buffer) = &mut *lock(&self.state);
        buffer.take_if(|buffer| Arc::strong_count(buffer) == 1);
        buffer.is_none()
    }

    pub fn size(&self) -> usize {
        lock(&self.state).0
    }

    pub fn is_allocated(&self) -> bool {
        lock(&self.state).1.is_some()
    }

    /// Makes the slab at least `size` bytes, which fails once it is allocated and smaller.
    pub fn grow_to(&self, size: usize) -> bool {
        let (current, buffer) = &mut *lock(&self.state);
        if buffer.is_none() {
            *current = size.max(*current);
        }
        *current >= size
    }

    pub fn buffer(&self) -> Result<Arc<Buffer>> {
        let (size, buffer) = &mut *lock(&self.state);
        if let Some(buffer) = buffer {
            return Ok(buffer.clone());
        }
        let imported = self.pages.as_ref().and_then(|pages| {
            Buffer::import(&self.device, pages)
                .inspect_err(|error| tracing::debug!("an import is refused: {error}"))
                .ok()
        });
        let made = imported.map_or_else(|| Buffer::new(&self.device, *size, self.usage), Ok)?;
        Ok(buffer.insert(Arc::new(made)).clone())
    }
}

/// Bytes in a slab.
#[derive(Clone)]
pub struct Region {
    pub slab: Arc<Slab>,
    pub offset: usize,
    pub len: usize,
}

impl Region {
    pub fn new(slab: &Arc<Slab>, bytes: Range<usize>) -> Self {
        Self { slab: slab.clone(), offset: bytes.start, len: bytes.len() }
    }

    pub fn buffer(&self) -> Result<Arc<Buffer>> {
        self.slab.buffer()
    }

    pub fn fill(&self, byte: u8) -> Result<()> {
        let (buffer, chunk) = (self.buffer()?, vec![byte; self.len.min(FILL_CHUNK)]);
        (0..self.len).step_by(FILL_CHUNK).try_for_each(|done| {
            buffer.write(self.offset + done, &chunk[..chunk.len().min(self.len - done)])
        })
    }
}

/// Bytes beside a tensor that no kernel may change.
#[derive(Clone)]
pub struct Guard {
    pub region: Region,
    /// Such as `after "y"`.
    pub place: String,
}

impl Guard {
    pub fn check(&self) -> Result<()> {
        let mut bytes = vec![0; self.region.len];
        self.region.buffer()?.read(self.region.offset, &mut bytes)?;
        match bytes.iter().filter(|&&byte| byte != GUARD_BYTE).count() {
            0 => Ok(()),
            changed => {
                let message =
                    format_args!("a kernel overwrote {changed} guard bytes {}", self.place);
                Err(self.region.slab.device.fault(message))
            }
        }
    }
}
