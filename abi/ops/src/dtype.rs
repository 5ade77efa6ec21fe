//! Element types, and the size of each one's blocks.

use std::fmt;
use std::str::FromStr;

use crate::error::{OpError, suggestion};

macro_rules! dtypes {
    ($($(#[$doc:meta])* $variant:ident $name:literal = $code:literal, $len:literal in $bytes:literal;)*) => {
        /// How a tensor's values are stored. A plain type counts as a block of one value.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[derive(serde::Serialize, serde::Deserialize)]
        #[allow(non_camel_case_types)]
        #[non_exhaustive]
        pub enum DType {
            $($(#[$doc])* $variant = $code,)*
        }

        impl DType {
            /// Every dtype: floats, integers, then block formats.
            pub const ALL: &[DType] = &[$(Self::$variant),*];

            /// The dtype with this GGUF type id.
            pub const fn from_code(code: u32) -> Option<Self> {
                match code {
                    $($code => Some(Self::$variant),)*
                    _ => None,
                }
            }

            /// The lower-case name, such as `q4_k`.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),* }
            }

            /// Values in one block.
            #[inline]
            pub const fn block_len(self) -> usize {
                match self { $(Self::$variant => $len),* }
            }

            /// Bytes in one block.
            #[inline]
            pub const fn block_bytes(self) -> usize {
                match self { $(Self::$variant => $bytes),* }
            }
        }
    };
}

dtypes! {
    /// IEEE single precision.
    F32 "f32" = 0, 1 in 4;
    /// IEEE half precision.
    F16 "f16" = 1, 1 in 2;
    /// The upper half of an f32.
    BF16 "bf16" = 30, 1 in 2;
    /// A signed 32-bit integer.
    I32 "i32" = 26, 1 in 4;
    /// A signed 64-bit integer.
    I64 "i64" = 27, 1 in 8;
    /// 4 bits and a scale.
    Q4_0 "q4_0" = 2, 32 in 18;
    /// 4 bits, a scale and a minimum.
    Q4_1 "q4_1" = 3, 32 in 20;
    /// 5 bits and a scale.
    Q5_0 "q5_0" = 6, 32 in 22;
    /// 5 bits, a scale and a minimum.
    Q5_1 "q5_1" = 7, 32 in 24;
    /// 8 bits and a scale.
    Q8_0 "q8_0" = 8, 32 in 34;
    /// 2 bits, with a 4-bit scale and minimum for every 16 values.
    Q2_K "q2_k" = 10, 256 in 84;
    /// 3 bits, with a 6-bit scale for every 16 values.
    Q3_K "q3_k" = 11, 256 in 110;
    /// 4 bits, with a 6-bit scale and minimum for every 32 values.
    Q4_K "q4_k" = 12, 256 in 144;
    /// 5 bits, with a 6-bit scale and minimum for every 32 values.
    Q5_K "q5_k" = 13, 256 in 176;
    /// 6 bits, with an 8-bit scale for every 16 values.
    Q6_K "q6_k" = 14, 256 in 210;
    /// 4-bit indices into a fixed table, and a scale.
    IQ4_NL "iq4_nl" = 20, 32 in 18;
    /// 4-bit indices into a fixed table, with a 6-bit scale for every 32 values.
    IQ4_XS "iq4_xs" = 23, 256 in 136;
    /// 4-bit floats and a power of two.
    MXFP4 "mxfp4" = 39, 32 in 17;
    /// A sign bit for each value, and a scale.
    Q1_0 "q1_0" = 41, 128 in 18;
}

impl DType {
    /// The GGUF type id, which is also the code in the ABI.
    pub const fn code(self) -> u32 {
        self as u32
    }

    /// Whether this is `f32`, `f16` or `bf16`.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16)
    }

    /// Whether this is `i32` or `i64`.
    pub const fn is_int(self) -> bool {
        matches!(self, Self::I32 | Self::I64)
    }

    /// Whether this is a quantised format.
    #[inline]
    pub const fn is_block(self) -> bool {
        self.block_len() > 1
    }

    /// Whether this is a block format that `cast` and `set_rows` can write.
    pub const fn is_encodable(self) -> bool {
        matches!(self, Self::Q4_0 | Self::Q4_1 | Self::Q5_0 | Self::Q5_1 | Self::Q8_0 | Self::Q1_0)
    }

    /// Bytes in `len` values, which must be whole blocks.
    #[inline]
    pub const fn row_bytes(self, len: usize) -> usize {
        len / self.block_len() * self.block_bytes()
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = OpError;

    /// Reads a name in any case.
    fn from_str(name: &str) -> Result<Self, OpError> {
        let all = || Self::ALL.iter().copied();
        all().find(|dtype| dtype.name().eq_ignore_ascii_case(name)).ok_or_else(|| {
            OpError::new(format!(
                "unknown dtype {name:?}{}",
                suggestion(name, all().map(Self::name))
            ))
        })
    }
}
