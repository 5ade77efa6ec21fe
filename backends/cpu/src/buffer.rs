//! Zeroed memory, on huge pages where it is large enough for them.

use memmap2::{MmapOptions, MmapRaw};
use opdock_sdk::{Error, Result};

use crate::view::Address;

const HUGE_PAGE: usize = 2 << 20;

/// An anonymous mapping. Its pages cost nothing until they are touched.
pub struct Buffer {
    map: MmapRaw,
    /// Where the buffer starts in the mapping: on a huge page's boundary, if it spans one.
    start: usize,
}

impl Buffer {
    /// `size` bytes of zeros.
    pub fn new(size: usize) -> Result<Self> {
        let alignment = if size >= HUGE_PAGE { HUGE_PAGE } else { 1 };
        let map = MmapOptions::new().len(size.saturating_add(alignment)).map_anon();
        let map = map.map_err(|cause| {
            Error::out_of_memory(format!("cannot allocate {size} bytes: {cause}"))
        })?;
        let start = map.as_ptr().addr().wrapping_neg() % alignment;
        #[cfg(target_os = "linux")]
        if let Err(cause) = map.advise(memmap2::Advice::HugePage) {
            tracing::debug!("no huge pages: {cause}");
        }
        Ok(Self { map: map.into(), start })
    }

    /// The address `offset` bytes in.
    pub fn at(&self, offset: usize) -> Address {
        Address(self.map.as_mut_ptr().wrapping_add(self.start + offset))
    }
}
