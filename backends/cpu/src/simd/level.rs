//! Which instruction levels this processor has, and the step from one to its [`Simd`] type.

use super::Simd;
#[cfg(target_arch = "aarch64")]
use super::neon::Neon;
use super::portable::Portable;
#[cfg(target_arch = "x86_64")]
use super::{Amx, Avx512, Bf16, avx2::Avx2};

/// An instruction level that this processor has.
#[derive(Clone, Copy, Debug)]
pub enum Level {
    /// Plain Rust.
    Portable(Portable),
    /// AVX2, FMA and F16C.
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2<false>),
    /// Those and AVX-VNNI.
    #[cfg(target_arch = "x86_64")]
    AvxVnni(Avx2<true>),
    /// AVX-512 F, BW, DQ, VL and VNNI, and what else the products may use.
    #[cfg(target_arch = "x86_64")]
    Avx512 { s: Avx512, bf16: Option<Bf16>, amx: Option<Amx> },
    /// NEON with dot products.
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
}

/// Work that is generic over the level.
pub trait WithSimd {
    /// What the work gives.
    type Output;
    /// Whether it multiplies bytes. If not, levels that differ only there share their code.
    const MULTIPLIES_BYTES: bool = false;
    /// Does the work. It is not yet inside [`Simd::vectorize`].
    fn with<S: Simd>(self, s: S) -> Self::Output;
}

/// Gives a level if this processor has it.
type Detect = fn() -> Option<Level>;

impl Level {
    /// Every level of this architecture by name, slowest first.
    pub const ALL: &[(&str, Detect)] = &[
        ("portable", || Some(Self::Portable(Portable))),
        #[cfg(target_arch = "x86_64")]
        ("avx2", || Avx2::detect().map(Self::Avx2)),
        #[cfg(target_arch = "x86_64")]
        ("avx-vnni", || Avx2::detect().map(Self::AvxVnni)),
        #[cfg(target_arch = "x86_64")]
        ("avx512", || Some(Self::Avx512 { s: Avx512::detect()?, bf16: None, amx: None })),
        #[cfg(target_arch = "x86_64")]
        ("avx512-bf16", || {
            Some(Self::Avx512 { s: Avx512::detect()?, bf16: Some(Bf16::detect()?), amx: None })
        }),
        #[cfg(target_arch = "x86_64")]
        ("amx", || {
            Some(Self::Avx512 {
                s: Avx512::detect()?,
                bf16: Bf16::detect(),
                amx: Some(Amx::detect()?),
            })
        }),
        #[cfg(target_arch = "aarch64")]
        ("neon", || Neon::detect().map(Self::Neon)),
    ];

    /// Does `work` with this level's [`Simd`] type.
    pub fn dispatch<W: WithSimd>(self, work: W) -> W::Output {
        match self {
            Self::Portable(s) => work.with(s),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(s) => work.with(s),
            #[cfg(target_arch = "x86_64")]
            Self::AvxVnni(s) => {
                if W::MULTIPLIES_BYTES {
                    work.with(s)
                } else {
                    work.with(s.without_vnni())
                }
            }
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 { s, .. } => work.with(s),
            #[cfg(target_arch = "aarch64")]
            Self::Neon(s) => work.with(s),
        }
    }
}
