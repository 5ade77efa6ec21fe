//! One decoder for each block format, over a packed block with a row in each lane.
//!
//! Every format comes down to groups of 16 or 32 values, each `scale·(code − OFFSET) + minimum`.
//! A *step* is four consecutive codes of each row, one in each byte of the row's lane. Byte
//! offsets below are those of the plain block in a GGUF file; see [`panel`](super::panel).

use opdock_sdk::DType;
use opdock_sdk::ops::blocks::IQ4_LEVELS;

use crate::simd::{Floats, Ints, LANES, Simd};

/// How a block format's values are made of codes and scales.
pub trait Format: 'static {
    /// The format.
    const DTYPE: DType;
    /// Steps in a group: 4 or 8.
    const STEPS: usize = 8;
    /// What a code is biased by. `(code − OFFSET)·127·2·STEPS` must fit 16 signed bits.
    const OFFSET: i32 = 0;
    /// Whether codes are instead signed bytes with all 8 bits in use.
    const FULL: bool = false;
    /// Whether groups have a minimum.
    const HAS_MINIMUM: bool = false;

    /// One step of a group.
    fn codes<S: Simd>(block: Block<S>, group: usize, step: usize) -> S::I;
    /// A group's scale.
    fn scale<S: Simd>(block: Block<S>, group: usize) -> S::F;
    /// A group's minimum.
    #[inline(always)]
    fn minimum<S: Simd>(block: Block<S>, _group: usize) -> S::F {
        block.s.zero()
    }
}

/// One block of each of a panel's rows.
#[derive(Clone, Copy)]
pub struct Block<'a, S> {
    pub s: S,
    pub bytes: &'a [u8],
}

impl<'a, S: Simd> Block<'a, S> {
    #[inline(always)]
    fn field<const BYTES: usize>(self, at: usize) -> &'a [u8; BYTES] {
        self.bytes[LANES * at..].first_chunk().expect("a field lies within its block")
    }

    #[inline(always)]
    fn half(self, at: usize) -> S::F {
        self.s.load_f16(self.field(at))
    }

    #[inline(always)]
    fn word(self, at: usize) -> S::I {
        self.s.load_words(self.field(at))
    }

    /// Of each byte of the word at `at`, `count` bits from bit `from`, moved to bit `to`.
    #[inline(always)]
    fn bits(self, at: usize, from: usize, count: usize, to: usize) -> S::I {
        let word = self.word(at);
        let moved = (word >> from.saturating_sub(to) as u32) << to.saturating_sub(from) as u32;
        moved & self.s.splat_int((((1 << count) - 1) << to) * 0x0101_0101)
    }

    #[inline(always)]
    fn nibbles(self, at: usize, which: usize) -> S::I {
        self.bits(at, 4 * which, 4, 0)
    }

    /// A step of 32 codes in 16 bytes: the low nibbles come first, then the high ones.
    #[inline(always)]
    fn split_nibbles(self, at: usize, step: usize) -> S::I {
        self.nibbles(at + 4 * (step % 4), step / 4)
    }

    /// One byte of each lane of `word`.
    #[inline(always)]
    fn byte_of(self, word: S::I, index: usize) -> S::F {
        ((word >> (8 * index) as u32) & self.s.splat_int(0xff)).to_floats()
    }

    /// The 6-bit scale (`which` = 0) or minimum (1) of a group of `q4_k` or `q5_k`.
    #[inline(always)]
    fn six_bits(self, which: usize, group: usize) -> S::F {
        let four = if group < 4 {
            self.bits(4 + 4 * which, 0, 6, 0)
        } else {
            self.nibbles(12, which) | self.bits(4 + 4 * which, 6, 2, 4)
        };
        self.byte_of(four, group % 4)
    }
}

/// Twice the 4-bit floats 0, ½, 1, 1½, 2, 3, 4, 6 and their negatives, plus 12.
const FOUR_BIT_FLOATS: [i8; 16] = [12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0];

/// Declares each format's type, and [`with_format`] to reach them from a dtype.
macro_rules! formats {
    (|$block:ident, $group:ident, $step:ident| $($name:ident {
        $(const $constant:ident: $type:ty = $value:expr;)*
        codes = $codes:expr;
        scale = $scale:expr;
        $(minimum = $minimum:expr;)?
    })*) => {
        $(
            #[allow(non_camel_case_types)]
            struct $name;

            #[allow(unused_variables)]
            impl Format for $name {
                const DTYPE: DType = DType::$name;
                $(const $constant: $type = $value;)*
                #[inline(always)]
                fn codes<S: Simd>($block: Block<S>, $group: usize, $step: usize) -> S::I { $codes }
                #[inline(always)]
                fn scale<S: Simd>($block: Block<S>, $group: usize) -> S::F { $scale }
                $(
                    const HAS_MINIMUM: bool = true;
                    #[inline(always)]
                    fn minimum<S: Simd>($block: Block<S>, $group: usize) -> S::F { $minimum }
                )?
            }
        )*

        /// Does `work` with the format of `dtype`, if it is a block format.
        pub fn with_format<W: WithFormat>(dtype: DType, work: W) -> Option<W::Output> {
            match dtype {
                $(DType::$name => Some(work.with::<$name>()),)*
                _ => None,
            }
        }
    };
}

/// Work that is generic over the format.
pub trait WithFormat {
    /// What the work gives.
    type Output;
    /// Does the work.
    fn with<F: Format>(self) -> Self::Output;
}

formats! { |block, group, step|
    // d, qs[16]
    Q4_0 {
        const OFFSET: i32 = 8;
        codes = block.split_nibbles(2, step);
        scale = block.half(0);
    }
    // d, m, qs[16]
    Q4_1 {
        codes = block.split_nibbles(4, step);
        scale = block.half(0);
        minimum = block.half(2);
    }
    // d, qh[4], qs[16]
    Q5_0 {
        const OFFSET: i32 = 16;
        codes = block.split_nibbles(6, step) | block.bits(2, step, 1, 4);
        scale = block.half(0);
    }
    // d, m, qh[4], qs[16]. The offset only keeps the sums small; the minimum undoes it.
    Q5_1 {
        const OFFSET: i32 = 16;
        codes = block.split_nibbles(8, step) | block.bits(4, step, 1, 4);
        scale = block.half(0);
        minimum = block.half(0).mul_add(block.s.splat(16.0), block.half(2));
    }
    // d, qs[32]
    Q8_0 {
        const FULL: bool = true;
        codes = block.word(2 + 4 * step);
        scale = block.half(0);
    }
    // scales[16], qs[64], d, dmin
    Q2_K {
        const STEPS: usize = 4;
        codes = block.bits(16 + group / 8 * 32 + group % 2 * 16 + 4 * step, group % 8 / 2 * 2, 2, 0);
        scale = block.half(80) * block.byte_of(block.nibbles(group / 4 * 4, 0), group % 4);
        minimum = (block.s.zero() - block.half(82)) * block.byte_of(block.nibbles(group / 4 * 4, 1), group % 4);
    }
    // hmask[32], qs[64], scales[12], d
    Q3_K {
        const STEPS: usize = 4;
        const OFFSET: i32 = 4;
        codes = {
            let column = group % 2 * 16 + 4 * step;
            block.bits(32 + group / 8 * 32 + column, group % 8 / 2 * 2, 2, 0) | block.bits(column, group / 2, 1, 2)
        };
        scale = {
            let four = block.nibbles(96 + group % 8 / 4 * 4, group / 8) | block.bits(104, group / 4 * 2, 2, 4);
            block.half(108) * (block.byte_of(four, group % 4) - block.s.splat(32.0))
        };
    }
    // d, dmin, scales[12], qs[128]
    Q4_K {
        codes = block.nibbles(16 + group / 2 * 32 + 4 * step, group % 2);
        scale = block.half(0) * block.six_bits(0, group);
        minimum = (block.s.zero() - block.half(2)) * block.six_bits(1, group);
    }
    // d, dmin, scales[12], qh[32], qs[128]. The offset is as in q5_1.
    Q5_K {
        const OFFSET: i32 = 16;
        codes = block.nibbles(48 + group / 2 * 32 + 4 * step, group % 2) | block.bits(16 + 4 * step, group, 1, 4);
        scale = Q4_K::scale(block, group);
        minimum = Q4_K::scale(block, group).mul_add(block.s.splat(16.0), Q4_K::minimum(block, group));
    }
    // ql[128], qh[64], scales[16], d
    Q6_K {
        const STEPS: usize = 4;
        const OFFSET: i32 = 32;
        codes = {
            let low = block.nibbles(group / 8 * 64 + group % 4 * 16 + 4 * step, group % 8 / 4);
            low | block.bits(128 + group / 8 * 32 + group % 2 * 16 + 4 * step, group % 8 / 2 * 2, 2, 4)
        };
        scale = {
            let on_top = block.word(192 + group / 4 * 4) << (24 - 8 * (group % 4)) as u32;
            block.half(208) * on_top.shr_signed(24).to_floats()
        };
    }
    // d, qs[16]
    IQ4_NL {
        const FULL: bool = true;
        codes = block.split_nibbles(2, step).look_up(&IQ4_LEVELS);
        scale = block.half(0);
    }
    // d, scales_h (16 bits), scales_l[4], qs[128]
    IQ4_XS {
        const FULL: bool = true;
        codes = block.split_nibbles(8 + 16 * group, step).look_up(&IQ4_LEVELS);
        scale = {
            let s = block.s;
            let low = (block.word(4) >> (4 * group) as u32) & s.splat_int(15);
            let high = (s.load_u16(block.field(2)) >> (2 * group) as u32) & s.splat_int(3);
            block.half(0) * ((low | (high << 4)) - s.splat_int(32)).to_floats()
        };
    }
    // e, qs[16]. The scale is 2^(e − 128), which is subnormal for e < 2.
    MXFP4 {
        const OFFSET: i32 = 12;
        codes = block.split_nibbles(1, step).look_up(&FOUR_BIT_FLOATS);
        scale = {
            let (e, one) = (block.s.load_u8(block.field(0)), block.s.splat_int(1));
            let (subnormal, normal) = (((e + one) << 21).as_floats(), ((e - one) << 23).as_floats());
            e.to_floats().if_less(block.s.splat(2.0), subnormal, normal)
        };
    }
    // d, signs[16]
    Q1_0 {
        const OFFSET: i32 = 1;
        codes = block.bits(2 + 4 * group, step, 1, 1);
        scale = block.half(0);
    }
}
