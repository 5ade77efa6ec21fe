//! The fallback in plain Rust: a vector is an array, and the compiler does what it can.

use bytemuck::cast;
use half::f16;

use super::{ByteDot, Floats, Ints, LANES, Simd};

/// The level that every processor has.
#[derive(Clone, Copy, Debug)]
pub struct Portable;

#[derive(Clone, Copy)]
pub struct F([f32; LANES]);

#[derive(Clone, Copy)]
pub struct I([i32; LANES]);

/// An array with the expression's value for each lane.
macro_rules! lanes {
    (|$lane:ident| $body:expr) => {
        std::array::from_fn(|$lane| $body)
    };
}

/// Defines methods that stay out of line: unrolled into every kernel, sixteen scalar lanes would
/// take longer to compile than all the other levels together.
macro_rules! out_of_line {
    ($(fn $name:ident($($parameter:tt)*) -> $result:ty $body:block)*) => {$(
        #[inline(never)]
        fn $name($($parameter)*) -> $result $body
    )*};
}

impl Simd for Portable {
    type F = F;
    type I = I;
    const WIDE: bool = false;
    const IS_PORTABLE: bool = true;
    const DOT: ByteDot = ByteDot::Signed;

    #[inline(never)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline]
    fn splat(self, value: f32) -> F {
        F([value; LANES])
    }

    #[inline]
    fn splat_int(self, value: i32) -> I {
        I([value; LANES])
    }

    #[inline]
    fn load_words(self, bytes: &[u8; 64]) -> I {
        I(cast(*bytes))
    }

    out_of_line! {
        fn load_u16(self, bytes: &[u8; 32]) -> I { I(cast::<_, [u16; LANES]>(*bytes).map(i32::from)) }
        fn load_u8(self, bytes: &[u8; 16]) -> I { I(bytes.map(i32::from)) }
        fn load_f16(self, bytes: &[u8; 32]) -> F { F(cast::<_, [f16; LANES]>(*bytes).map(f16::to_f32)) }
    }
}

operators! { F:
    Add add(a, b: F) F(lanes!(|i| a.0[i] + b.0[i]));
    Sub sub(a, b: F) F(lanes!(|i| a.0[i] - b.0[i]));
    Mul mul(a, b: F) F(lanes!(|i| a.0[i] * b.0[i]));
    Div div(a, b: F) F(lanes!(|i| a.0[i] / b.0[i]));
}

impl Floats for F {
    type Ints = I;

    #[inline]
    fn mul_add(self, factor: F, addend: F) -> F {
        self * factor + addend
    }

    #[inline]
    fn to_bits(self) -> I {
        I(cast(self.0))
    }

    #[inline]
    fn to_array(self) -> [f32; LANES] {
        self.0
    }

    out_of_line! {
        fn max(self, other: F) -> F { other.if_less(self, self, other) }
        fn min(self, other: F) -> F { self.if_less(other, self, other) }
        fn if_less(self, other: F, then: F, otherwise: F) -> F {
            F(lanes!(|i| if self.0[i] < other.0[i] { then.0[i] } else { otherwise.0[i] }))
        }
        fn if_equal(self, other: F, then: F, otherwise: F) -> F {
            F(lanes!(|i| if self.0[i] == other.0[i] { then.0[i] } else { otherwise.0[i] }))
        }
        fn sqrt(self) -> F { F(self.0.map(f32::sqrt)) }
        fn floor(self) -> F { F(self.0.map(f32::floor)) }
        fn ceil(self) -> F { F(self.0.map(f32::ceil)) }
        fn trunc(self) -> F { F(self.0.map(f32::trunc)) }
        fn to_ints(self) -> I { I(self.0.map(|lane| lane.round_ties_even() as i32)) }
        fn to_f16(self) -> [u16; LANES] { cast(self.0.map(f16::from_f32)) }
        fn unzip(self, next: F) -> (F, F) {
            let pairs: [[f32; 2]; LANES] = cast([self.0, next.0]);
            (F(pairs.map(|pair| pair[0])), F(pairs.map(|pair| pair[1])))
        }
        fn swap_pairs(self) -> F { F(lanes!(|i| self.0[i ^ 1])) }
        fn reduce(self, combine: impl Fn(F, F) -> F) -> f32 {
            let fold = |vector: F, distance| combine(vector, F(lanes!(|i| vector.0[i ^ distance])));
            [8usize, 4, 2, 1].into_iter().fold(self, fold).0[0]
        }
    }
}

operators! { I:
    Add add(a, b: I) I(lanes!(|i| a.0[i].wrapping_add(b.0[i])));
    Sub sub(a, b: I) I(lanes!(|i| a.0[i].wrapping_sub(b.0[i])));
    BitAnd bitand(a, b: I) I(lanes!(|i| a.0[i] & b.0[i]));
    BitOr bitor(a, b: I) I(lanes!(|i| a.0[i] | b.0[i]));
    BitXor bitxor(a, b: I) I(lanes!(|i| a.0[i] ^ b.0[i]));
    Shl shl(a, bits: u32) I(lanes!(|i| a.0[i] << bits));
    Shr shr(a, bits: u32) I(lanes!(|i| (a.0[i] as u32 >> bits) as i32));
}

impl Ints for I {
    type Floats = F;

    #[inline]
    fn as_floats(self) -> F {
        F(cast(self.0))
    }

    out_of_line! {
        fn shr_signed(self, bits: u32) -> I { I(self.0.map(|lane| lane >> bits)) }
        fn to_floats(self) -> F { F(self.0.map(|lane| lane as f32)) }
        fn to_u16(self) -> [u16; LANES] { self.0.map(|lane| lane as u16) }
        fn to_i8(self) -> [i8; LANES] { self.0.map(|lane| lane as i8) }
        fn look_up(self, table: &[i8; 16]) -> I {
            I(cast(cast::<_, [u8; 64]>(self.0).map(|index| table[usize::from(index & 15)])))
        }
        fn dot(self, weights: I, values: I) -> I {
            let byte = |lane: i32, index: u32| i32::from((lane >> (8 * index)) as i8);
            let sum = |a, b| (0..4).map(|index| byte(a, index) * byte(b, index)).sum();
            self + I(lanes!(|i| sum(weights.0[i], values.0[i])))
        }
    }
}
