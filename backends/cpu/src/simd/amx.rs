//! AMX: eight tile registers of up to 16 rows of 64 bytes, and a unit that multiplies them.
//!
//! Rust has no stable intrinsics for it. The compiler never uses the tiles itself, so they keep
//! their values from one `asm!` to the next.

use std::arch::asm;
use std::marker::PhantomData;

/// Proof of AMX, and of the kernel's permission to use it.
#[derive(Clone, Copy, Debug)]
pub struct Amx(());

impl Amx {
    /// Asks for the permission. Every processor that has tiles multiplies bytes and bf16.
    pub(super) fn detect() -> Option<Self> {
        crate::platform::request_amx().then_some(Self(()))
    }

    /// Zeroes this thread's tiles, and gives each its rows and its bytes in a row.
    ///
    /// # Safety
    /// No other [`Tiles`] lives on this thread. Rows are 1 to 16, and bytes 4, 8, … 64.
    #[inline(always)]
    pub unsafe fn tiles(self, shapes: [(usize, usize); 8]) -> Tiles {
        const PALETTE: u8 = 1;
        let mut configuration = [0u8; 64];
        configuration[0] = PALETTE;
        for (tile, (rows, bytes)) in shapes.into_iter().enumerate() {
            (configuration[16 + 2 * tile], configuration[48 + tile]) = (bytes as u8, rows as u8);
        }
        // SAFETY: `self` proves the instruction, and the caller that the shapes are valid.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &configuration, options(nostack, readonly)) };
        Tiles(PhantomData)
    }
}

/// A thread's tiles, numbered 0 to 7.
pub struct Tiles(PhantomData<*const ()>);

impl Tiles {
    /// Zeroes tile `T`.
    #[inline(always)]
    pub fn zero<const T: u8>(&mut self) {
        // SAFETY: the tile is configured.
        unsafe { asm!("tilezero tmm{}", const T, options(nostack, nomem)) };
    }

    /// Fills tile `T` from rows that are `pitch` bytes apart.
    ///
    /// # Safety
    /// As many rows and bytes as the tile has are valid for reading.
    #[inline(always)]
    pub unsafe fn load<const T: u8>(&mut self, from: *const u8, pitch: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            asm!("tileloadd tmm{}, [{} + {}]", const T, in(reg) from, in(reg) pitch, options(nostack, readonly));
        }
    }

    /// Writes tile `T` to rows that are `pitch` bytes apart.
    ///
    /// # Safety
    /// As many rows and bytes as the tile has are valid for writing.
    #[inline(always)]
    pub unsafe fn store<const T: u8>(&mut self, to: *mut u8, pitch: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            asm!("tilestored [{} + {}], tmm{}", in(reg) to, in(reg) pitch, const T, options(nostack));
        }
    }

    /// Adds to lane `l` of row `r` of `SUMS`, for each word `k` of row `r` of `X`, the four
    /// products of its signed bytes with those of lane `l` of row `k` of `W`.
    ///
    /// # Safety
    /// The three tiles differ, and their shapes agree in that way.
    #[inline(always)]
    pub unsafe fn dot_bytes<const SUMS: u8, const X: u8, const W: u8>(&mut self) {
        // SAFETY: the caller's promise.
        unsafe {
            asm!("tdpbssd tmm{}, tmm{}, tmm{}", const SUMS, const X, const W, options(nostack, nomem));
        }
    }

    /// Like [`Tiles::dot_bytes`], for words of two bf16 and sums of f32.
    ///
    /// # Safety
    /// As there.
    #[inline(always)]
    pub unsafe fn dot_pairs<const SUMS: u8, const X: u8, const W: u8>(&mut self) {
        // SAFETY: the caller's promise.
        unsafe {
            asm!("tdpbf16ps tmm{}, tmm{}, tmm{}", const SUMS, const X, const W, options(nostack, nomem));
        }
    }
}

impl Drop for Tiles {
    /// Spares the kernel saving 8 KiB at each switch of threads.
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: `self` proves the instruction.
        unsafe { asm!("tilerelease", options(nostack, nomem)) };
    }
}
