//! The float types that a vector loads from and rounds to.

use bytemuck::{Pod, cast, cast_ref};
use half::{bf16, f16};

use super::{Floats, Ints, LANES, Simd};

/// `f32`, `f16` or `bf16`.
pub trait Element: Pod + Default + Send + Sync {
    /// Widens a whole vector.
    fn load<S: Simd>(s: S, values: &[Self; LANES]) -> S::F;
    /// Rounds a whole vector to nearest, ties to even.
    fn narrow<S: Simd>(s: S, vector: S::F) -> [Self; LANES];
}

impl Element for f32 {
    #[inline(always)]
    fn load<S: Simd>(s: S, values: &[Self; LANES]) -> S::F {
        s.load_words(cast_ref(values)).as_floats()
    }

    #[inline(always)]
    fn narrow<S: Simd>(_: S, vector: S::F) -> [Self; LANES] {
        vector.to_array()
    }
}

impl Element for f16 {
    #[inline(always)]
    fn load<S: Simd>(s: S, values: &[Self; LANES]) -> S::F {
        s.load_f16(cast_ref(values))
    }

    #[inline(always)]
    fn narrow<S: Simd>(_: S, vector: S::F) -> [Self; LANES] {
        cast(vector.to_f16())
    }
}

impl Element for bf16 {
    #[inline(always)]
    fn load<S: Simd>(s: S, values: &[Self; LANES]) -> S::F {
        (s.load_u16(cast_ref(values)) << 16).as_floats()
    }

    #[inline(always)]
    fn narrow<S: Simd>(s: S, vector: S::F) -> [Self; LANES] {
        let bits = vector.to_bits();
        let rounded = bits + s.splat_int(0x7fff) + ((bits >> 16) & s.splat_int(1));
        // Rounding could carry a NaN's payload into an infinity.
        let quiet = bits | s.splat_int(0x0040_0000);
        let chosen = vector.if_equal(vector, rounded.as_floats(), quiet.as_floats());
        cast((chosen.to_bits() >> 16).to_u16())
    }
}

/// A row's last, short run of values as a whole vector. Out of line, to keep loops small.
#[cold]
pub(super) fn padded<E: Element>(values: &[E], padding: E) -> [E; LANES] {
    let mut whole = [padding; LANES];
    whole[..values.len()].copy_from_slice(values);
    whole
}

/// The inverse of [`padded`].
#[cold]
pub(super) fn copy_prefix<E: Element>(whole: &[E; LANES], values: &mut [E]) {
    values.copy_from_slice(&whole[..values.len()]);
}
