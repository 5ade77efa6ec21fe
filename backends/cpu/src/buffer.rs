//! Zeroed memory, on huge pages where it is large enough for them; or the host's own.

use memmap2::{MmapOptions, MmapRaw};
use opdock_sdk::{Error, HostMemory, Result};

use crate::view::Address;

const HUGE_PAGE: usize = 2 << 20;

/// An anonymous mapping, whose pages cost nothing until they are touched; or imported memory.
pub struct Buffer {
    /// On a huge page's boundary, if the mapping spans one.
    start: Address,
    _map: Option<MmapRaw>,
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
        crate::platform::prefer_huge_pages(&map);
        let map = MmapRaw::from(map);
        Ok(Self { start: Address(map.as_mut_ptr().wrapping_add(start)), _map: Some(map) })
    }

    /// Memory that the host keeps alive.
    pub fn imported(memory: HostMemory) -> Self {
        Self { start: Address(memory.address.as_ptr()), _map: None }
    }

    /// The address `offset` bytes in.
    pub fn at(&self, offset: usize) -> Address {
        Address(self.start.0.wrapping_add(offset))
    }
}
