//! The vector abstraction that every kernel is written over.
//!
//! A vector has [`LANES`] lanes at every level: one register with AVX-512, two with AVX2, four
//! with NEON. So packed weights have one layout, and only register tiles differ between levels.
//!
//! A value of a [`Simd`] type proves that its instructions are present, and so does any vector,
//! because only such a value makes one. Code that is generic over `Simd` gets those instructions
//! only where it is inlined into [`Simd::vectorize`]: mark its functions and closures
//! `#[inline(always)]`, and prefer `for` loops to iterator adapters that take closures.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Shl, Shr, Sub};

use crate::scratch::Line;

/// Implements operators for a vector type. Each body runs the level's intrinsics.
macro_rules! operators {
    ($vector:ty: $($trait:ident $method:ident($a:ident, $b:ident: $other:ty) $body:expr;)*) => {$(
        impl std::ops::$trait<$other> for $vector {
            type Output = Self;
            #[inline(always)]
            #[allow(unused_unsafe)]
            fn $method(self, $b: $other) -> Self {
                let $a = self;
                // SAFETY: a vector exists only where its level's instructions do.
                unsafe { $body }
            }
        }
    )*};
}

/// Defines inlined methods whose bodies run the level's intrinsics.
macro_rules! intrinsics {
    ($(fn $name:ident($($parameter:tt)*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name($($parameter)*) $(-> $result)? {
            // SAFETY: `self` exists only where its level's instructions do, and every pointer
            // comes from a reference to as many bytes as are accessed.
            unsafe { $body }
        }
    )*};
}

#[cfg(target_arch = "x86_64")]
mod amx;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod element;
pub mod functions;
mod level;
pub mod math;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

#[cfg(target_arch = "x86_64")]
pub use amx::{Amx, Tiles};
#[cfg(target_arch = "x86_64")]
pub use avx512::{Avx512, Bf16};
pub use element::Element;
pub use level::{Level, WithSimd};
pub use portable::Portable;

/// The lanes of a vector.
pub const LANES: usize = 16;

/// How a level multiplies bytes; see [`Ints::dot`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ByteDot {
    /// Signed by signed, into 32 bits.
    Signed,
    /// Unsigned by signed, into 32 bits.
    Unsigned,
    /// Unsigned by signed, into two wrapping 16-bit halves.
    Halves,
}

/// An instruction level, and the proof that this processor has it.
pub trait Simd: Copy + Send + Sync + 'static {
    /// Sixteen `f32`.
    type F: Floats<Ints = Self::I>;
    /// Sixteen 32-bit integers, or sixty-four bytes.
    type I: Ints<Floats = Self::F>;
    /// Whether 32 whole vectors fit in registers, rather than 8.
    const WIDE: bool;
    /// Whether this is the fallback, where code should be small rather than fast.
    const IS_PORTABLE: bool = false;
    /// How bytes are multiplied.
    const DOT: ByteDot;

    /// Calls `work` in a function of its own that is compiled for this level.
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R;
    /// `value` in every lane.
    fn splat(self, value: f32) -> Self::F;
    /// `value` in every lane.
    fn splat_int(self, value: i32) -> Self::I;
    /// The lanes as they lie in memory.
    fn load_words(self, bytes: &[u8; 4 * LANES]) -> Self::I;
    /// Zero-extends 16-bit integers.
    fn load_u16(self, bytes: &[u8; 2 * LANES]) -> Self::I;
    /// Zero-extends bytes.
    fn load_u8(self, bytes: &[u8; LANES]) -> Self::I;
    /// Widens `f16` values.
    fn load_f16(self, bytes: &[u8; 2 * LANES]) -> Self::F;

    /// Stores a line past the caches, where the level can.
    ///
    /// # Safety
    /// On x86, this thread runs a store fence before anything accesses the line again.
    #[inline(always)]
    unsafe fn stream(self, bytes: &[u8; 4 * LANES], line: &mut Line) {
        *line = bytemuck::cast(*bytes);
    }

    /// Whether one token's weights come faster as eight streams that are fetched only as far as the
    /// second-level cache.
    #[inline(always)]
    fn favours_eight_streams(self) -> bool {
        false
    }

    /// Zero in every lane.
    #[inline(always)]
    fn zero(self) -> Self::F {
        self.splat(0.0)
    }

    /// The first [`LANES`] values, widened. A shorter slice is padded with zeros.
    #[inline(always)]
    fn load<E: Element>(self, values: &[E]) -> Self::F {
        self.load_or(values, E::default())
    }

    /// The first [`LANES`] values, widened. A shorter slice is padded with `padding`.
    #[inline(always)]
    fn load_or<E: Element>(self, values: &[E], padding: E) -> Self::F {
        match values.first_chunk() {
            Some(whole) => E::load(self, whole),
            None => E::load(self, &element::padded(values, padding)),
        }
    }

    /// Rounds the lanes into the first [`LANES`] values, or into all of a shorter slice.
    #[inline(always)]
    fn store<E: Element>(self, vector: Self::F, values: &mut [E]) {
        match values.first_chunk_mut() {
            Some(whole) => *whole = E::narrow(self, vector),
            None => element::copy_prefix(&E::narrow(self, vector), values),
        }
    }

    /// [`Simd::load`] with no bounds check, for inner loops.
    ///
    /// # Safety
    /// `from` is aligned for `E` and valid for reading [`LANES`] values.
    #[inline(always)]
    unsafe fn read<E: Element>(self, from: *const E) -> Self::F {
        // SAFETY: the caller's promise.
        E::load(self, unsafe { &*from.cast() })
    }
}

/// Sixteen `f32` lanes.
pub trait Floats:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    /// The integer vector of the same level.
    type Ints: Ints<Floats = Self>;

    /// `self * factor + addend`, fused where the level can.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// `if self > other { self } else { other }`: a NaN on either side gives `other`.
    fn max(self, other: Self) -> Self;
    /// `if self < other { self } else { other }`: a NaN on either side gives `other`.
    fn min(self, other: Self) -> Self;
    /// `if self < other { then } else { otherwise }`.
    fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self;
    /// `if self == other { then } else { otherwise }`.
    fn if_equal(self, other: Self, then: Self, otherwise: Self) -> Self;
    /// The square root.
    fn sqrt(self) -> Self;
    /// Rounds down.
    fn floor(self) -> Self;
    /// Rounds up.
    fn ceil(self) -> Self;
    /// Rounds toward zero.
    fn trunc(self) -> Self;
    /// The nearest integers, ties to even. Lanes that do not fit are unspecified.
    fn to_ints(self) -> Self::Ints;
    /// The same bits.
    fn to_bits(self) -> Self::Ints;
    /// The lanes.
    fn to_array(self) -> [f32; LANES];
    /// The bits of the nearest `f16` values.
    fn to_f16(self) -> [u16; LANES];
    /// The even lanes of `self` then of `next`, and likewise the odd lanes.
    fn unzip(self, next: Self) -> (Self, Self);
    /// Exchanges each even lane with the odd one after it.
    fn swap_pairs(self) -> Self;
    /// Combines the lanes with a commutative, associative `combine`.
    fn reduce(self, combine: impl Fn(Self, Self) -> Self) -> f32;

    /// Lane `i` is `vectors[i].reduce(combine)`, at a fraction of the cost.
    #[inline(always)]
    fn reduce_each(mut vectors: [Self; LANES], combine: impl Fn(Self, Self) -> Self) -> Self {
        for count in [8, 4, 2, 1] {
            for index in 0..count {
                let (even, odd) = vectors[2 * index].unzip(vectors[2 * index + 1]);
                vectors[index] = combine(even, odd);
            }
        }
        vectors[0]
    }

    /// The magnitudes.
    #[inline(always)]
    fn abs(self) -> Self {
        ((self.to_bits() << 1) >> 1).as_floats()
    }

    /// The sum of the lanes.
    #[inline(always)]
    fn sum(self) -> f32 {
        self.reduce(Self::add)
    }

    /// The largest lane; unspecified if one is NaN.
    #[inline(always)]
    fn max_lane(self) -> f32 {
        self.reduce(Self::max)
    }
}

/// Sixteen 32-bit lanes. Sums wrap, and `>>` shifts zeros in.
pub trait Ints:
    Copy
    + Add<Output = Self>
    + Sub<Output = Self>
    + BitAnd<Output = Self>
    + BitOr<Output = Self>
    + BitXor<Output = Self>
    + Shl<u32, Output = Self>
    + Shr<u32, Output = Self>
{
    /// The float vector of the same level.
    type Floats: Floats<Ints = Self>;

    /// Shifts right, copying the sign.
    fn shr_signed(self, bits: u32) -> Self;
    /// The nearest floats to the signed lanes.
    fn to_floats(self) -> Self::Floats;
    /// The same bits.
    fn as_floats(self) -> Self::Floats;
    /// The lanes, each of which must be below 65,536.
    fn to_u16(self) -> [u16; LANES];
    /// The lanes, each of which must fit a signed byte.
    fn to_i8(self) -> [i8; LANES];
    /// Replaces each byte, which must be below 16, with that entry of `table`.
    fn look_up(self, table: &[i8; 16]) -> Self;
    /// Adds to each lane the four products of the bytes of `weights` and of `values`.
    ///
    /// `values` are signed and above −128. `weights` are below 128, or any byte as
    /// [`ByteDot::Signed`] and [`ByteDot::Unsigned`] read it. With [`ByteDot::Halves`] a lane
    /// holds two sums, of its first two and last two products, until [`Ints::join_halves`].
    fn dot(self, weights: Self, values: Self) -> Self;

    /// Like [`Ints::dot`] for weights that take all 8 bits; the sums are always whole lanes.
    /// The weights are signed, except with [`ByteDot::Unsigned`].
    #[inline(always)]
    fn dot_full(self, weights: Self, values: Self) -> Self {
        self.dot(weights, values)
    }

    /// Finishes a chain of [`Ints::dot`].
    #[inline(always)]
    fn join_halves(self) -> Self {
        self
    }
}

/// Transposes a square of 16 × 16 lanes.
#[inline(always)]
pub fn transpose<F: Floats>(mut rows: [F; LANES]) -> [F; LANES] {
    for _ in 0..LANES.ilog2() {
        let before = rows;
        for index in 0..LANES / 2 {
            (rows[index], rows[index + LANES / 2]) = before[2 * index].unzip(before[2 * index + 1]);
        }
    }
    rows
}

/// Asks for the line at `address`, which need not be valid, in the second-level cache. That ties
/// up the first level's few fill buffers for less time than fetching all the way would.
///
/// It is assembly because the compiler moves the intrinsic: it gathers a loop's prefetches into
/// one burst, which costs a quarter of the bandwidth.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    let address = address.addr();
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults and changes no state.
    unsafe {
        std::arch::asm!("prefetcht1 [{}]", in(reg) address, options(nostack, nomem, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults and changes no state.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, nomem, preserves_flags));
    }
    let _ = address;
}

/// [`prefetch`] for four lines that are `GAP` bytes apart.
#[inline(always)]
pub fn prefetch_four<const GAP: usize>(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults and changes no state.
    unsafe {
        std::arch::asm!(
            "prefetcht1 [{at}]",
            "prefetcht1 [{at} + {gap}]",
            "prefetcht1 [{at} + 2 * {gap}]",
            "prefetcht1 [{at} + 3 * {gap}]",
            at = in(reg) address,
            gap = const GAP,
            options(nostack, nomem, preserves_flags),
        );
    }
    #[cfg(not(target_arch = "x86_64"))]
    (0..4).for_each(|index| prefetch(std::ptr::without_provenance(address + index * GAP)));
}

/// On x86, brings the lines `AHEAD` bytes past the first four of `bytes` into the first-level cache.
#[inline(always)]
pub fn prefetch_near<const AHEAD: usize>(bytes: &[u8]) {
    // Constant displacements save an instruction for each address.
    #[cfg(target_arch = "x86_64")]
    macro_rules! lines {
        ($($offset:literal)*) => {$(
            if $offset < bytes.len() {
                // SAFETY: a prefetch never faults and changes no state.
                unsafe {
                    std::arch::asm!(
                        "prefetcht0 [{at} + {ahead}]",
                        at = in(reg) bytes.as_ptr().addr(),
                        ahead = const AHEAD + $offset,
                        options(nostack, nomem, preserves_flags),
                    );
                }
            }
        )*};
    }
    #[cfg(target_arch = "x86_64")]
    lines!(0 64 128 192);
    let _ = bytes;
}

/// Asks for the lines of `place`, which is about to be written.
#[inline(always)]
pub fn prefetch_to_write<T>(place: *mut [T]) {
    for offset in (0..place.len() * size_of::<T>()).step_by(4 * LANES) {
        let address = place.addr() + offset;
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults, and processors that lack this one skip it.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, nomem, preserves_flags));
        }
        #[cfg(not(target_arch = "x86_64"))]
        prefetch(std::ptr::without_provenance(address));
    }
}

/// [`prefetch`] for each line of a range of addresses.
#[inline(always)]
pub fn prefetch_range(addresses: std::ops::Range<usize>) {
    let mut address = addresses.start;
    while address < addresses.end {
        prefetch(std::ptr::without_provenance(address));
        address += 4 * LANES;
    }
}

/// The same bytes, which the compiler can no longer tell to be the same.
#[inline(always)]
#[expect(clippy::pointers_in_nomem_asm_block, reason = "nothing is read through the pointer")]
pub fn disguised(bytes: &[u8]) -> &[u8] {
    let mut start = bytes.as_ptr();
    // SAFETY: there is no instruction, so the pointer stays that of `bytes`.
    unsafe {
        std::arch::asm!("/* {} */", inout(reg) start, options(nomem, nostack, preserves_flags));
        std::slice::from_raw_parts(start, bytes.len())
    }
}

/// The addresses of `place`.
#[inline(always)]
pub fn addresses<T>(place: *const [T]) -> std::ops::Range<usize> {
    place.addr()..place.addr() + place.len() * size_of::<T>()
}
