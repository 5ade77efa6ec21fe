//! NEON with dot products: a vector is four registers.

use std::arch::aarch64::*;
use std::mem::transmute;

use bytemuck::cast;

use super::{ByteDot, Floats, Ints, LANES, Simd};

/// Proof of NEON and its dot products.
#[derive(Clone, Copy, Debug)]
pub struct Neon(());

#[derive(Clone, Copy)]
pub struct F([float32x4_t; 4]);

#[derive(Clone, Copy)]
pub struct I([uint32x4_t; 4]);

impl Neon {
    pub(super) fn detect() -> Option<Self> {
        std::arch::is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

#[target_feature(enable = "neon,dotprod")]
#[inline(never)]
fn enabled<R>(work: impl FnOnce() -> R) -> R {
    work()
}

/// The intrinsic for this instruction is not stable yet.
#[target_feature(enable = "neon,dotprod")]
#[inline]
fn sdot(mut sums: uint32x4_t, a: uint32x4_t, b: uint32x4_t) -> uint32x4_t {
    // SAFETY: the function's features include the instruction, which touches only its registers.
    unsafe {
        std::arch::asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
            inout(vreg) sums,
            in(vreg) a,
            in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

/// Evaluates an expression for each of the four registers.
macro_rules! each {
    (|$quarter:ident| $body:expr) => {
        each!(@ $quarter, $body, 0 1 2 3)
    };
    (@ $quarter:ident, $body:expr, $($index:literal)*) => {
        [$({ let $quarter: usize = $index; $body }),*]
    };
    ($intrinsic:expr $(, $vector:expr)*) => {
        each!(|quarter| $intrinsic($($vector.0[quarter]),*))
    };
}

impl Simd for Neon {
    type F = F;
    type I = I;
    const WIDE: bool = false;
    const DOT: ByteDot = ByteDot::Signed;

    #[inline(always)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        // SAFETY: `self` proves the features.
        unsafe { enabled(work) }
    }

    intrinsics! {
        fn splat(self, value: f32) -> F { F([vdupq_n_f32(value); 4]) }
        fn splat_int(self, value: i32) -> I { I([vdupq_n_u32(value as u32); 4]) }
        fn load_words(self, bytes: &[u8; 64]) -> I {
            I(each!(|q| vreinterpretq_u32_u8(vld1q_u8(bytes[16 * q..].as_ptr()))))
        }
        fn load_u16(self, bytes: &[u8; 32]) -> I {
            I(each!(|q| vmovl_u16(vreinterpret_u16_u8(vld1_u8(bytes[8 * q..].as_ptr())))))
        }
        fn load_u8(self, bytes: &[u8; 16]) -> I {
            let bytes = vld1q_u8(bytes.as_ptr());
            let (low, high) = (vmovl_u8(vget_low_u8(bytes)), vmovl_high_u8(bytes));
            let widen = |half| [vmovl_u16(vget_low_u16(half)), vmovl_high_u16(half)];
            I(cast([widen(low), widen(high)]))
        }
        fn load_f16(self, bytes: &[u8; 32]) -> F {
            F(each!(|q| vcvt_f32_f16(transmute::<uint8x8_t, float16x4_t>(vld1_u8(bytes[8 * q..].as_ptr())))))
        }
    }
}

operators! { F:
    Add add(a, b: F) F(each!(vaddq_f32, a, b));
    Sub sub(a, b: F) F(each!(vsubq_f32, a, b));
    Mul mul(a, b: F) F(each!(vmulq_f32, a, b));
    Div div(a, b: F) F(each!(vdivq_f32, a, b));
}

impl Floats for F {
    type Ints = I;

    intrinsics! {
        fn mul_add(self, factor: F, addend: F) -> F { F(each!(vfmaq_f32, addend, self, factor)) }
        // Neither of NEON's maxima treats NaN as the trait says.
        fn max(self, other: F) -> F { F(each!(vbslq_f32, I(each!(vcgtq_f32, self, other)), self, other)) }
        fn min(self, other: F) -> F { F(each!(vbslq_f32, I(each!(vcltq_f32, self, other)), self, other)) }
        fn if_less(self, other: F, then: F, otherwise: F) -> F {
            F(each!(|q| vbslq_f32(vcltq_f32(self.0[q], other.0[q]), then.0[q], otherwise.0[q])))
        }
        fn if_equal(self, other: F, then: F, otherwise: F) -> F {
            F(each!(|q| vbslq_f32(vceqq_f32(self.0[q], other.0[q]), then.0[q], otherwise.0[q])))
        }
        fn abs(self) -> F { F(each!(vabsq_f32, self)) }
        fn sqrt(self) -> F { F(each!(vsqrtq_f32, self)) }
        fn floor(self) -> F { F(each!(vrndmq_f32, self)) }
        fn ceil(self) -> F { F(each!(vrndpq_f32, self)) }
        fn trunc(self) -> F { F(each!(vrndq_f32, self)) }
        fn to_ints(self) -> I { I(each!(|q| vreinterpretq_u32_s32(vcvtnq_s32_f32(self.0[q])))) }
        fn to_bits(self) -> I { I(each!(vreinterpretq_u32_f32, self)) }
        fn to_array(self) -> [f32; LANES] { transmute(self.0) }
        fn to_f16(self) -> [u16; LANES] { transmute(each!(vcvt_f16_f32, self)) }
        fn unzip(self, next: F) -> (F, F) {
            let first = F([self.0[0], self.0[2], next.0[0], next.0[2]]);
            let second = F([self.0[1], self.0[3], next.0[1], next.0[3]]);
            (F(each!(vuzp1q_f32, first, second)), F(each!(vuzp2q_f32, first, second)))
        }
        fn swap_pairs(self) -> F { F(each!(vrev64q_f32, self)) }
        fn reduce(self, combine: impl Fn(F, F) -> F) -> f32 {
            let eight = combine(self, F(each!(|q| self.0[q ^ 2])));
            let four = combine(eight, F(each!(|q| eight.0[q ^ 1])));
            let two = combine(four, F(each!(vextq_f32::<2>, four, four)));
            vgetq_lane_f32::<0>(combine(two, two.swap_pairs()).0[0])
        }
    }
}

operators! { I:
    Add add(a, b: I) I(each!(vaddq_u32, a, b));
    Sub sub(a, b: I) I(each!(vsubq_u32, a, b));
    BitAnd bitand(a, b: I) I(each!(vandq_u32, a, b));
    BitOr bitor(a, b: I) I(each!(vorrq_u32, a, b));
    BitXor bitxor(a, b: I) I(each!(veorq_u32, a, b));
    Shl shl(a, bits: u32) I(each!(|q| vshlq_u32(a.0[q], vdupq_n_s32(bits as i32))));
    Shr shr(a, bits: u32) I(each!(|q| vshlq_u32(a.0[q], vdupq_n_s32(-(bits as i32)))));
}

impl I {
    intrinsics! {
        fn low_halves(self) -> [uint16x8_t; 2] {
            let [a, b, c, d] = each!(vreinterpretq_u16_u32, self);
            [vuzp1q_u16(a, b), vuzp1q_u16(c, d)]
        }
    }
}

impl Ints for I {
    type Floats = F;

    intrinsics! {
        fn shr_signed(self, bits: u32) -> I {
            I(each!(|q| cast(vshlq_s32(cast(self.0[q]), vdupq_n_s32(-(bits as i32))))))
        }
        fn to_floats(self) -> F { F(each!(|q| vcvtq_f32_s32(cast(self.0[q])))) }
        fn as_floats(self) -> F { F(each!(vreinterpretq_f32_u32, self)) }
        fn to_u16(self) -> [u16; LANES] { transmute(self.low_halves()) }
        fn to_i8(self) -> [i8; LANES] {
            let [low, high] = self.low_halves();
            cast(vuzp1q_u8(cast(low), cast(high)))
        }
        fn look_up(self, table: &[i8; 16]) -> I {
            I(each!(|q| cast(vqtbl1q_u8(cast(*table), cast(self.0[q])))))
        }
        fn dot(self, weights: I, values: I) -> I { I(each!(sdot, self, weights, values)) }
    }
}
