//! AVX-512 with VNNI: a vector is one register.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{ByteDot, Floats, Ints, LANES, Simd};
use crate::scratch::Line;

/// Proof of AVX-512 F, BW, DQ, VL and VNNI.
#[derive(Clone, Copy, Debug)]
pub struct Avx512(());

#[derive(Clone, Copy)]
pub struct F(__m512);

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct I(__m512i);

impl Avx512 {
    pub(super) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        present.then_some(Self(()))
    }
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
#[inline(never)]
fn enabled<R>(work: impl FnOnce() -> R) -> R {
    work()
}

impl Simd for Avx512 {
    type F = F;
    type I = I;
    const WIDE: bool = true;
    const DOT: ByteDot = ByteDot::Unsigned;

    #[inline(always)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        // SAFETY: `self` proves the features.
        unsafe { enabled(work) }
    }

    #[inline(always)]
    unsafe fn stream(self, bytes: &[u8; 64], line: &mut Line) {
        // SAFETY: `self` proves the features, a line is aligned, and the caller fences.
        unsafe { _mm512_stream_ps(line.0.as_mut_ptr(), self.load_words(bytes).as_floats().0) }
    }

    /// Ice Lake gains a sixth. Zen 4 and Sapphire Rapids, which have BF16, keep to four streams.
    #[inline(always)]
    fn favours_eight_streams(self) -> bool {
        !is_x86_feature_detected!("avx512bf16")
    }

    intrinsics! {
        fn splat(self, value: f32) -> F { F(_mm512_set1_ps(value)) }
        fn splat_int(self, value: i32) -> I { I(_mm512_set1_epi32(value)) }
        fn load_words(self, bytes: &[u8; 64]) -> I { I(_mm512_loadu_si512(bytes.as_ptr().cast())) }
        fn load_u16(self, bytes: &[u8; 32]) -> I { I(_mm512_cvtepu16_epi32(cast(*bytes))) }
        fn load_u8(self, bytes: &[u8; 16]) -> I { I(_mm512_cvtepu8_epi32(cast(*bytes))) }
        fn load_f16(self, bytes: &[u8; 32]) -> F { F(_mm512_cvtph_ps(cast(*bytes))) }
    }
}

operators! { F:
    Add add(a, b: F) F(_mm512_add_ps(a.0, b.0));
    Sub sub(a, b: F) F(_mm512_sub_ps(a.0, b.0));
    Mul mul(a, b: F) F(_mm512_mul_ps(a.0, b.0));
    Div div(a, b: F) F(_mm512_div_ps(a.0, b.0));
}

impl Floats for F {
    type Ints = I;

    intrinsics! {
        fn mul_add(self, factor: F, addend: F) -> F { F(_mm512_fmadd_ps(self.0, factor.0, addend.0)) }
        fn max(self, other: F) -> F { F(_mm512_max_ps(self.0, other.0)) }
        fn min(self, other: F) -> F { F(_mm512_min_ps(self.0, other.0)) }
        fn if_less(self, other: F, then: F, otherwise: F) -> F {
            let mask = _mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, other.0);
            F(_mm512_mask_blend_ps(mask, otherwise.0, then.0))
        }
        fn if_equal(self, other: F, then: F, otherwise: F) -> F {
            let mask = _mm512_cmp_ps_mask::<_CMP_EQ_OQ>(self.0, other.0);
            F(_mm512_mask_blend_ps(mask, otherwise.0, then.0))
        }
        fn sqrt(self) -> F { F(_mm512_sqrt_ps(self.0)) }
        fn floor(self) -> F { F(_mm512_roundscale_ps::<_MM_FROUND_TO_NEG_INF>(self.0)) }
        fn ceil(self) -> F { F(_mm512_roundscale_ps::<_MM_FROUND_TO_POS_INF>(self.0)) }
        fn trunc(self) -> F { F(_mm512_roundscale_ps::<_MM_FROUND_TO_ZERO>(self.0)) }
        fn to_ints(self) -> I { I(_mm512_cvtps_epi32(self.0)) }
        fn to_bits(self) -> I { I(_mm512_castps_si512(self.0)) }
        fn to_array(self) -> [f32; LANES] { std::mem::transmute(self.0) }
        fn to_f16(self) -> [u16; LANES] { cast(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0)) }
        fn unzip(self, next: F) -> (F, F) {
            let even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
            let odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
            (
                F(_mm512_permutex2var_ps(self.0, even, next.0)),
                F(_mm512_permutex2var_ps(self.0, odd, next.0)),
            )
        }
        fn swap_pairs(self) -> F { F(_mm512_permute_ps::<0b10_11_00_01>(self.0)) }
        fn reduce(self, combine: impl Fn(F, F) -> F) -> f32 {
            let eight = combine(self, F(_mm512_shuffle_f32x4::<0b01_00_11_10>(self.0, self.0)));
            let four = combine(eight, F(_mm512_shuffle_f32x4::<0b10_11_00_01>(eight.0, eight.0)));
            let two = combine(four, F(_mm512_permute_ps::<0b01_00_11_10>(four.0)));
            _mm512_cvtss_f32(combine(two, two.swap_pairs()).0)
        }
    }
}

operators! { I:
    Add add(a, b: I) I(_mm512_add_epi32(a.0, b.0));
    Sub sub(a, b: I) I(_mm512_sub_epi32(a.0, b.0));
    BitAnd bitand(a, b: I) I(_mm512_and_si512(a.0, b.0));
    BitOr bitor(a, b: I) I(_mm512_or_si512(a.0, b.0));
    BitXor bitxor(a, b: I) I(_mm512_xor_si512(a.0, b.0));
    Shl shl(a, bits: u32) I(_mm512_sllv_epi32(a.0, _mm512_set1_epi32(bits as i32)));
    Shr shr(a, bits: u32) I(_mm512_srlv_epi32(a.0, _mm512_set1_epi32(bits as i32)));
}

impl Ints for I {
    type Floats = F;

    intrinsics! {
        fn shr_signed(self, bits: u32) -> I { I(_mm512_srav_epi32(self.0, _mm512_set1_epi32(bits as i32))) }
        fn to_floats(self) -> F { F(_mm512_cvtepi32_ps(self.0)) }
        fn as_floats(self) -> F { F(_mm512_castsi512_ps(self.0)) }
        fn to_u16(self) -> [u16; LANES] { cast(_mm512_cvtepi32_epi16(self.0)) }
        fn to_i8(self) -> [i8; LANES] { cast(_mm512_cvtepi32_epi8(self.0)) }
        fn look_up(self, table: &[i8; 16]) -> I {
            I(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(cast(*table)), self.0))
        }
        fn dot(self, weights: I, values: I) -> I { I(_mm512_dpbusd_epi32(self.0, weights.0, values.0)) }
    }
}

/// Proof of the AVX-512 BF16 instructions, besides those of [`Avx512`].
#[derive(Clone, Copy, Debug)]
pub struct Bf16(());

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16")]
#[inline(never)]
fn enabled_with_bf16<R>(work: impl FnOnce() -> R) -> R {
    work()
}

impl Bf16 {
    pub(super) fn detect() -> Option<Self> {
        Avx512::detect().and(is_x86_feature_detected!("avx512bf16").then_some(Self(())))
    }

    /// [`Simd::vectorize`], with these instructions too.
    #[inline(always)]
    pub fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        // SAFETY: `self` proves the features.
        unsafe { enabled_with_bf16(work) }
    }

    /// Adds to each lane the two products of the bf16 halves of `weights` and of `values`.
    /// Subnormals count as zero.
    #[inline(always)]
    pub fn dot(self, sums: F, weights: I, values: I) -> F {
        // SAFETY: `self` proves the features, and any bits are bf16.
        unsafe {
            let [weights, values] = std::mem::transmute::<[I; 2], [__m512bh; 2]>([weights, values]);
            F(_mm512_dpbf16_ps(sums.0, weights, values))
        }
    }
}
