//! Tensors in the host's memory.

use std::ops::Deref;

use half::{bf16, f16};
use opdock_ops::{DType, Dims, TensorType};

use crate::Result;
use crate::error::invalid;

/// A Rust type that holds a tensor's values. `u8` is the raw bytes of any dtype.
pub trait Element: bytemuck::Pod {
    /// `None` for raw bytes.
    const DTYPE: Option<DType>;
}

macro_rules! elements {
    ($($type:ty => $dtype:expr),*) => {$(
        impl Element for $type {
            const DTYPE: Option<DType> = $dtype;
        }
    )*};
}

elements! {
    f32 => Some(DType::F32), f16 => Some(DType::F16), bf16 => Some(DType::BF16),
    i32 => Some(DType::I32), i64 => Some(DType::I64), u8 => None
}

/// Dense values that can fill a tensor: an [`Array`], or a slice, array or `Vec` of [`Element`]s.
pub trait Data {
    /// The dtype, or `None` for raw bytes.
    fn dtype(&self) -> Option<DType>;

    /// The values' bytes.
    fn as_bytes(&self) -> &[u8];

    /// As [`Self::as_bytes`], for values that have yet to be made and may find no memory.
    #[doc(hidden)]
    fn try_as_bytes(&self) -> Result<&[u8]> {
        Ok(self.as_bytes())
    }
}

macro_rules! sequences {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        impl<T: Element, $($generics)*> Data for $type {
            fn dtype(&self) -> Option<DType> {
                T::DTYPE
            }

            fn as_bytes(&self) -> &[u8] {
                bytemuck::cast_slice(self)
            }
        }
    )*};
}

sequences!([] [T], [] Vec<T>, [const N: usize] [T; N]);

/// The bytes of `data`, if they are exactly the values of the tensor that `what` describes. Use
/// these, since an application's [`Data`] may give others when it is asked again.
pub(crate) fn check_fit<'a, D: Data + ?Sized>(
    what: impl std::fmt::Display,
    ty: &TensorType,
    data: &'a D,
) -> Result<&'a [u8]> {
    let bytes = data.try_as_bytes()?;
    let len = bytes.len();
    match data.dtype() {
        dtype if dtype.unwrap_or(ty.dtype) == ty.dtype && len == ty.bytes() => Ok(bytes),
        Some(dtype) => {
            let values = len / dtype.block_bytes() * dtype.block_len();
            Err(invalid!("{what} is {ty}, but the data is {values} {dtype} values"))
        }
        None => {
            Err(invalid!("{what} is {ty}, which is {} bytes, but the data is {len}", ty.bytes()))
        }
    }
}

/// The bytes of a valid `ty`, all zero.
fn zeroed<T: Element>(ty: &TensorType) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(ty.bytes() / size_of::<T>())
        .map_err(|()| crate::Error::NoRoom(format!("the host has no memory for {ty}")))
}

/// A dense tensor in the host's memory. It derefs to its dtype and shape.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Array {
    ty: TensorType,
    bytes: Vec<u8>,
}

impl Array {
    /// A copy of `values`, in this shape.
    pub fn new<T: Element>(shape: impl Into<Dims>, values: &[T]) -> Result<Self> {
        let dtype = T::DTYPE.ok_or_else(|| invalid!("raw bytes need a dtype: use from_bytes"))?;
        let ty = TensorType::new(dtype, shape);
        ty.validate()?;
        let given = check_fit("the array", &ty, values.as_bytes())?;
        let mut bytes = zeroed(&ty)?;
        bytes.copy_from_slice(given);
        Ok(Self { ty, bytes })
    }

    /// Takes the raw bytes of a tensor of any dtype.
    pub fn from_bytes(ty: TensorType, bytes: Vec<u8>) -> Result<Self> {
        ty.validate()?;
        check_fit("the array", &ty, &bytes)?;
        Ok(Self { ty, bytes })
    }

    /// A tensor whose bytes are all zero. It fails where there is no memory for it.
    pub fn zeros(ty: TensorType) -> Result<Self> {
        ty.validate()?;
        Ok(Self { bytes: zeroed(&ty)?, ty })
    }

    /// The dtype and the shape.
    pub fn ty(&self) -> &TensorType {
        &self.ty
    }

    /// The raw bytes, to change.
    pub fn as_bytes_mut(&mut self) -> &mut [u8] {
        &mut self.bytes
    }

    /// The raw bytes.
    pub fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }

    /// A copy of the values, which must be of this type.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        match T::DTYPE {
            Some(dtype) if dtype != self.dtype => {
                Err(invalid!("the array is {}, not {dtype}", self.ty))
            }
            _ if !self.bytes.len().is_multiple_of(size_of::<T>()) => {
                Err(invalid!("{} is no whole number of {}-byte values", self.ty, size_of::<T>()))
            }
            _ => {
                let mut values = zeroed(&self.ty)?;
                bytemuck::cast_slice_mut(&mut values).copy_from_slice(&self.bytes);
                Ok(values)
            }
        }
    }
}

impl Deref for Array {
    type Target = TensorType;

    fn deref(&self) -> &TensorType {
        &self.ty
    }
}

impl Data for Array {
    fn dtype(&self) -> Option<DType> {
        Some(self.ty.dtype)
    }

    fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }
}
