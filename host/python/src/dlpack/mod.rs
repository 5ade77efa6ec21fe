//! DLPack, the protocol by which Python's array libraries lend each other memory: the structures of
//! `dlpack.h` 1.0, and opdock's dtypes in their terms.

mod export;
mod import;

use std::ffi::{CStr, c_void};
use std::fmt;

use opdock::DType;

pub(crate) use self::export::export;
pub(crate) use self::import::Foreign;

/// The type and the number of the device that is the host's memory.
pub(crate) const HOST: (i32, i32) = (1, 0);
const VERSION: [u32; 2] = [1, 0];
const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

/// `DLDataType`.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Scalar {
    code: u8,
    bits: u8,
    lanes: u16,
}

const DTYPES: [(DType, Scalar); 5] = [
    (DType::I32, Scalar::new(0, 32)),
    (DType::I64, Scalar::new(0, 64)),
    (DType::F16, Scalar::new(2, 16)),
    (DType::F32, Scalar::new(2, 32)),
    (DType::BF16, Scalar::new(4, 16)),
];

impl Scalar {
    pub(crate) const BYTE: Self = Self::new(1, 8);

    const fn new(code: u8, bits: u8) -> Self {
        Self { code, bits, lanes: 1 }
    }

    pub(crate) fn of(dtype: DType) -> Option<Self> {
        DTYPES.iter().find(|pair| pair.0 == dtype).map(|pair| pair.1)
    }

    fn dtype(self) -> Option<DType> {
        DTYPES.iter().find(|pair| pair.1 == self).map(|pair| pair.0)
    }

    fn is_unsigned(self) -> bool {
        self.code == Self::BYTE.code
    }

    fn bytes(self) -> usize {
        usize::from(self.bits / 8)
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let families = ["int", "uint", "float", "handle", "bfloat", "complex", "bool"];
        match families.get(usize::from(self.code)) {
            Some(family) => write!(f, "{family}{}", self.bits),
            None => write!(f, "DLPack's type {} of {} bits", self.code, self.bits),
        }
    }
}

/// `DLTensor`. Strides count values, and are null for a dense array.
#[repr(C)]
#[derive(Clone, Copy)]
struct Description {
    data: *mut c_void,
    device: [i32; 2],
    ndim: i32,
    scalar: Scalar,
    shape: *mut i64,
    strides: *mut i64,
    byte_offset: u64,
}

type Deleter<T> = Option<unsafe extern "C" fn(*mut T)>;

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Deleter<Self>,
    flags: u64,
    description: Description,
}

/// `DLManagedTensor`, from before 1.0.
#[repr(C)]
struct Legacy {
    description: Description,
    context: *mut c_void,
    deleter: Deleter<Self>,
}

/// What a capsule holds.
trait Managed: Sized + 'static {
    /// The capsule's name, and its name once a consumer owns the contents.
    const NAMES: [&'static CStr; 2];

    fn new(description: Description, flags: u64, deleter: Deleter<Self>) -> Self;

    /// # Safety
    /// `this` is live. Of another major version, only the fields up to the deleter are read.
    unsafe fn deleter(this: *const Self) -> Deleter<Self>;

    /// The array and its flags, unless this is of another major version.
    ///
    /// # Safety
    /// As for [`Self::deleter`].
    unsafe fn contents(this: *const Self) -> Option<(Description, u64)>;
}

impl Managed for Versioned {
    const NAMES: [&'static CStr; 2] = [c"dltensor_versioned", c"used_dltensor_versioned"];

    fn new(description: Description, flags: u64, deleter: Deleter<Self>) -> Self {
        Self { version: VERSION, context: std::ptr::null_mut(), deleter, flags, description }
    }

    unsafe fn deleter(this: *const Self) -> Deleter<Self> {
        // SAFETY: the caller's promise; every version has the deleter here.
        unsafe { (*this).deleter }
    }

    unsafe fn contents(this: *const Self) -> Option<(Description, u64)> {
        // SAFETY: the caller's promise; the later fields are read only if the version has them.
        unsafe { ((*this).version[0] == VERSION[0]).then(|| ((*this).description, (*this).flags)) }
    }
}

impl Managed for Legacy {
    const NAMES: [&'static CStr; 2] = [c"dltensor", c"used_dltensor"];

    fn new(description: Description, _flags: u64, deleter: Deleter<Self>) -> Self {
        Self { description, context: std::ptr::null_mut(), deleter }
    }

    unsafe fn deleter(this: *const Self) -> Deleter<Self> {
        // SAFETY: the caller's promise.
        unsafe { (*this).deleter }
    }

    unsafe fn contents(this: *const Self) -> Option<(Description, u64)> {
        // SAFETY: the caller's promise.
        Some((unsafe { (*this).description }, 0))
    }
}
