//! Converts between the owned types and the ABI's descriptors. The host uses it too.

mod graph;
mod info;
mod own_ops;

pub use bumpalo::Bump;
use opdock_abi::{Slice, Str};

use crate::{Error, Result};

/// An owned type that has a descriptor.
pub trait Wire: Sized {
    /// The descriptor.
    type Raw;

    /// A descriptor that is valid for as long as both `self` and `arena` are.
    fn lend(&self, arena: &Bump) -> Self::Raw;

    /// An owned copy.
    ///
    /// # Safety
    /// Every pointer in `raw` is null or valid.
    unsafe fn copy(raw: &Self::Raw) -> Result<Self>;
}

/// Lends each of `values`, as [`Wire::lend`] does.
pub fn lend_all<W: Wire>(values: &[W], arena: &Bump) -> Slice<W::Raw> {
    Slice::new(arena.alloc_slice_fill_iter(values.iter().map(|value| value.lend(arena))))
}

/// Copies each descriptor.
///
/// # Safety
/// `raw` and every pointer in it are null or valid.
pub unsafe fn copy_all<W: Wire>(raw: Slice<W::Raw>) -> Result<Vec<W>> {
    // SAFETY: the caller's promise.
    unsafe { raw.get().iter().map(|raw| W::copy(raw)).collect() }
}

/// An enum that crosses as a `u32` code.
pub trait Code: Copy {
    /// The code's newtype.
    type Raw;

    /// The code for this value.
    fn encode(self) -> Self::Raw;

    /// The value for a code; an unknown code gives the most cautious one.
    fn decode(raw: Self::Raw) -> Self;
}

macro_rules! codes {
    ($($type:ident = $raw:ident { $($variant:ident = $code:ident),* } else $unknown:ident;)*) => {$(
        impl Code for crate::$type {
            type Raw = opdock_abi::$raw;

            fn encode(self) -> Self::Raw {
                match self { $(Self::$variant => Self::Raw::$code),* }
            }

            fn decode(raw: Self::Raw) -> Self {
                match raw {
                    $(opdock_abi::$raw::$code => Self::$variant,)*
                    _ => Self::$unknown,
                }
            }
        }
    )*};
}

codes! {
    ErrorKind = Status {
        Unsupported = UNSUPPORTED, OutOfMemory = OUT_OF_MEMORY, DeviceLost = DEVICE_LOST,
        Cancelled = CANCELLED, InvalidArgument = INVALID_ARGUMENT, Internal = INTERNAL
    } else Internal;
    DeviceKind = DeviceKind {
        Cpu = CPU, DiscreteGpu = DISCRETE_GPU, IntegratedGpu = INTEGRATED_GPU,
        Accelerator = ACCELERATOR, Software = SOFTWARE
    } else Accelerator;
    Usage = Usage {
        Work = WORK, Weights = WEIGHTS, State = STATE, Upload = UPLOAD, Download = DOWNLOAD
    } else Work;
    Role = Role {
        Intermediate = INTERMEDIATE, Input = INPUT, Output = OUTPUT, Constant = CONSTANT,
        State = STATE
    } else State;
    Precision = Precision { Full = FULL, Reduced = REDUCED } else Reduced;
    ProfileMode = ProfileMode { Serial = SERIAL, Overlapped = OVERLAPPED } else Serial;
}

impl Wire for String {
    type Raw = Str;

    fn lend(&self, _: &Bump) -> Str {
        Str::of(self)
    }

    unsafe fn copy(raw: &Str) -> Result<Self> {
        // SAFETY: the caller's promise.
        Ok(unsafe { raw.text() })
    }
}

fn unknown(what: &str, code: u32) -> Error {
    Error::unsupported(format_args!("unknown {what} code {code}"))
}
