//! AVX2 with FMA and F16C, and optionally AVX-VNNI: a vector is two registers.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{ByteDot, Floats, Ints, LANES, Simd};
use crate::scratch::Line;

/// Proof of AVX2, FMA and F16C, and of AVX-VNNI if `VNNI`.
#[derive(Clone, Copy, Debug)]
pub struct Avx2<const VNNI: bool>(());

#[derive(Clone, Copy)]
pub struct F<const VNNI: bool>([__m256; 2]);

#[derive(Clone, Copy)]
pub struct I<const VNNI: bool>([__m256i; 2]);

impl<const VNNI: bool> Avx2<VNNI> {
    pub(super) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && (!VNNI || is_x86_feature_detected!("avxvnni"));
        present.then_some(Self(()))
    }

    pub(super) fn without_vnni(self) -> Avx2<false> {
        Avx2(())
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
#[inline(never)]
fn enabled<R>(work: impl FnOnce() -> R) -> R {
    work()
}

#[target_feature(enable = "avx2,fma,f16c,avxvnni")]
#[inline(never)]
fn enabled_with_vnni<R>(work: impl FnOnce() -> R) -> R {
    work()
}

/// Emits nothing, but keeps a chain of sums in its written order. Otherwise the compiler regroups
/// the additions of a register tile, and spills most of it.
#[target_feature(enable = "avx")]
#[inline]
fn pinned(mut sum: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!("/* {} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags))
    };
    sum
}

/// Evaluates an expression for the low register and for the high one.
macro_rules! both {
    (|$half:ident| $body:expr) => {
        [{ let $half = 0; $body }, { let $half = 1; $body }]
    };
    ($intrinsic:expr $(, $vector:expr)*) => {
        [$intrinsic($($vector.0[0]),*), $intrinsic($($vector.0[1]),*)]
    };
}

/// Implements the traits for one value of `VNNI`.
macro_rules! level {
    ($vnni:literal, $enabled:ident) => {
        impl Simd for Avx2<$vnni> {
            type F = F<$vnni>;
            type I = I<$vnni>;
            const WIDE: bool = false;
            const DOT: ByteDot = if $vnni { ByteDot::Unsigned } else { ByteDot::Halves };

            #[inline(always)]
            fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
                // SAFETY: `self` proves the features.
                unsafe { $enabled(work) }
            }

            #[inline(always)]
            unsafe fn stream(self, bytes: &[u8; 64], line: &mut Line) {
                let halves: [__m256; 2] = cast(*bytes);
                // SAFETY: `self` proves the features, a line is aligned, and the caller fences.
                unsafe { both!(|h| _mm256_stream_ps(line.0[8 * h..].as_mut_ptr(), halves[h])) };
            }

            intrinsics! {
                fn splat(self, value: f32) -> Self::F { F([_mm256_set1_ps(value); 2]) }
                fn splat_int(self, value: i32) -> Self::I { I([_mm256_set1_epi32(value); 2]) }
                fn load_words(self, bytes: &[u8; 64]) -> Self::I {
                    I(both!(|h| _mm256_loadu_si256(bytes[32 * h..].as_ptr().cast())))
                }
                fn load_u16(self, bytes: &[u8; 32]) -> Self::I {
                    I(both!(|h| _mm256_cvtepu16_epi32(_mm_loadu_si128(bytes[16 * h..].as_ptr().cast()))))
                }
                fn load_u8(self, bytes: &[u8; 16]) -> Self::I {
                    I(both!(|h| _mm256_cvtepu8_epi32(_mm_loadl_epi64(bytes[8 * h..].as_ptr().cast()))))
                }
                fn load_f16(self, bytes: &[u8; 32]) -> Self::F {
                    F(both!(|h| _mm256_cvtph_ps(_mm_loadu_si128(bytes[16 * h..].as_ptr().cast()))))
                }
            }
        }

        operators! { F<$vnni>:
            Add add(a, b: Self) F(both!(_mm256_add_ps, a, b));
            Sub sub(a, b: Self) F(both!(_mm256_sub_ps, a, b));
            Mul mul(a, b: Self) F(both!(_mm256_mul_ps, a, b));
            Div div(a, b: Self) F(both!(_mm256_div_ps, a, b));
        }

        operators! { I<$vnni>:
            Add add(a, b: Self) I(both!(_mm256_add_epi32, a, b));
            Sub sub(a, b: Self) I(both!(_mm256_sub_epi32, a, b));
            BitAnd bitand(a, b: Self) I(both!(_mm256_and_si256, a, b));
            BitOr bitor(a, b: Self) I(both!(_mm256_or_si256, a, b));
            BitXor bitxor(a, b: Self) I(both!(_mm256_xor_si256, a, b));
            Shl shl(a, bits: u32) I(both!(|h| _mm256_sllv_epi32(a.0[h], _mm256_set1_epi32(bits as i32))));
            Shr shr(a, bits: u32) I(both!(|h| _mm256_srlv_epi32(a.0[h], _mm256_set1_epi32(bits as i32))));
        }

        impl Floats for F<$vnni> {
            type Ints = I<$vnni>;

            intrinsics! {
                fn mul_add(self, factor: Self, addend: Self) -> Self { F(both!(_mm256_fmadd_ps, self, factor, addend)) }
                fn max(self, other: Self) -> Self { F(both!(_mm256_max_ps, self, other)) }
                fn min(self, other: Self) -> Self { F(both!(_mm256_min_ps, self, other)) }
                fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self {
                    let mask = Self(both!(_mm256_cmp_ps::<_CMP_LT_OQ>, self, other));
                    F(both!(_mm256_blendv_ps, otherwise, then, mask))
                }
                fn if_equal(self, other: Self, then: Self, otherwise: Self) -> Self {
                    let mask = Self(both!(_mm256_cmp_ps::<_CMP_EQ_OQ>, self, other));
                    F(both!(_mm256_blendv_ps, otherwise, then, mask))
                }
                fn sqrt(self) -> Self { F(both!(_mm256_sqrt_ps, self)) }
                fn floor(self) -> Self { F(both!(_mm256_floor_ps, self)) }
                fn ceil(self) -> Self { F(both!(_mm256_ceil_ps, self)) }
                fn trunc(self) -> Self { F(both!(_mm256_round_ps::<_MM_FROUND_TO_ZERO>, self)) }
                fn to_ints(self) -> Self::Ints { I(both!(_mm256_cvtps_epi32, self)) }
                fn to_bits(self) -> Self::Ints { I(both!(_mm256_castps_si256, self)) }
                fn to_array(self) -> [f32; LANES] { std::mem::transmute(self.0) }
                fn to_f16(self) -> [u16; LANES] { cast(both!(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>, self)) }
                fn unzip(self, next: Self) -> (Self, Self) {
                    let (low, high) = (Self([self.0[0], next.0[0]]), Self([self.0[1], next.0[1]]));
                    let even = Self(both!(_mm256_shuffle_ps::<0b10_00_10_00>, low, high));
                    let odd = Self(both!(_mm256_shuffle_ps::<0b11_01_11_01>, low, high));
                    let order = _mm256_setr_epi32(0, 1, 4, 5, 2, 3, 6, 7);
                    (
                        F(both!(|h| _mm256_permutevar8x32_ps(even.0[h], order))),
                        F(both!(|h| _mm256_permutevar8x32_ps(odd.0[h], order))),
                    )
                }
                fn swap_pairs(self) -> Self { F(both!(_mm256_permute_ps::<0b10_11_00_01>, self)) }
                fn reduce(self, combine: impl Fn(Self, Self) -> Self) -> f32 {
                    let eight = combine(self, F([self.0[1], self.0[0]]));
                    let four = combine(eight, F(both!(_mm256_permute2f128_ps::<1>, eight, eight)));
                    let two = combine(four, F(both!(_mm256_permute_ps::<0b01_00_11_10>, four)));
                    _mm256_cvtss_f32(combine(two, two.swap_pairs()).0[0])
                }
                fn reduce_each(vectors: [Self; LANES], combine: impl Fn(Self, Self) -> Self) -> Self {
                    // The low registers reduce vectors 0 to 7 and the high ones 8 to 15, so
                    // that only the last round crosses a 128-bit boundary.
                    let mut sums = [vectors[0]; 8];
                    for index in 0..8 {
                        let (low, high) = (vectors[index].0, vectors[index + 8].0);
                        sums[index] = combine(F([low[0], high[0]]), F([low[1], high[1]]));
                    }
                    for count in [4, 2] {
                        for index in 0..count {
                            let (a, b) = (sums[2 * index], sums[2 * index + 1]);
                            sums[index] = combine(
                                F(both!(_mm256_shuffle_ps::<0b10_00_10_00>, a, b)),
                                F(both!(_mm256_shuffle_ps::<0b11_01_11_01>, a, b)),
                            );
                        }
                    }
                    combine(
                        F(both!(_mm256_permute2f128_ps::<0x20>, sums[0], sums[1])),
                        F(both!(_mm256_permute2f128_ps::<0x31>, sums[0], sums[1])),
                    )
                }
            }
        }

        impl Ints for I<$vnni> {
            type Floats = F<$vnni>;

            intrinsics! {
                fn shr_signed(self, bits: u32) -> Self {
                    I(both!(|h| _mm256_srav_epi32(self.0[h], _mm256_set1_epi32(bits as i32))))
                }
                fn to_floats(self) -> Self::Floats { F(both!(_mm256_cvtepi32_ps, self)) }
                fn as_floats(self) -> Self::Floats { F(both!(_mm256_castsi256_ps, self)) }
                fn to_u16(self) -> [u16; LANES] {
                    cast(_mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packus_epi32(self.0[0], self.0[1])))
                }
                fn to_i8(self) -> [i8; LANES] {
                    let words = _mm256_packs_epi32(self.0[0], self.0[1]);
                    let bytes = _mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256::<1>(words));
                    cast(_mm_shuffle_epi32::<0b11_01_10_00>(bytes))
                }
                fn look_up(self, table: &[i8; 16]) -> Self {
                    I(both!(|h| _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(cast(*table)), self.0[h])))
                }
                fn dot(self, weights: Self, values: Self) -> Self {
                    if $vnni {
                        return I(both!(_mm256_dpbusd_avx_epi32, self, weights, values));
                    }
                    let products = Self(both!(_mm256_maddubs_epi16, weights, values));
                    I(both!(|h| pinned(_mm256_add_epi16(self.0[h], products.0[h]))))
                }
                fn dot_full(self, weights: Self, values: Self) -> Self {
                    if $vnni {
                        return self.dot(weights, values);
                    }
                    // Moving the weights' signs onto the values keeps a pair's sum within 16 bits.
                    let magnitudes = Self(both!(_mm256_abs_epi8, weights));
                    let signed = Self(both!(_mm256_sign_epi8, values, weights));
                    let sums = self + Self(both!(_mm256_maddubs_epi16, magnitudes, signed)).join_halves();
                    I(both!(pinned, sums))
                }
                fn join_halves(self) -> Self {
                    if $vnni { self } else { I(both!(|h| _mm256_madd_epi16(self.0[h], _mm256_set1_epi16(1)))) }
                }
            }
        }
    };
}

level!(false, enabled);
level!(true, enabled_with_vnni);
