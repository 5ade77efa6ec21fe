//! Constants and state: the tensors that stay on a device from run to run.

use std::fmt;
use std::ops::{Deref, Range};
use std::sync::{Arc, OnceLock};

use memmap2::Mmap;
use opdock_ops::{DType, Dims, TensorType};

use super::{Array, Data};
use crate::Result;
use crate::error::invalid;

/// A weight. Clones are the same weight, which a [`Workspace`](crate::Workspace) loads once for
/// all the graphs that use it. It derefs to its dtype and shape.
#[derive(Clone, Debug)]
pub struct Constant(Arc<Source>);

#[derive(Debug)]
enum Source {
    Owned(Array),
    Mapped { ty: TensorType, file: Arc<Mmap>, offset: usize },
    Borrowed { ty: TensorType, lender: Lender },
    Computed { ty: TensorType, recipe: Recipe, kept: OnceLock<Array> },
}

type Fill = dyn Fn(&mut [u8]) + Send + Sync;

struct Recipe(Box<Fill>);

impl Recipe {
    fn array(&self, ty: &TensorType) -> Result<Array> {
        let mut array = Array::zeros(ty.clone())?;
        if !ty.is_empty() {
            self.0(array.as_bytes_mut());
        }
        Ok(array)
    }
}

impl fmt::Debug for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Recipe")
    }
}

struct Lender(Box<dyn AsRef<[u8]> + Send + Sync>);

impl fmt::Debug for Lender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Lender")
    }
}

impl Constant {
    /// A dense tensor in memory that `owner` keeps, such as a mapped file. A device that can import
    /// the host's memory uses it in place, unless it prefers a layout of its own.
    pub fn borrowed(
        ty: TensorType,
        owner: impl AsRef<[u8]> + Send + Sync + 'static,
    ) -> Result<Self> {
        ty.validate()?;
        super::check_fit("the constant", &ty, owner.as_ref())?;
        Ok(Self(Arc::new(Source::Borrowed { ty, lender: Lender(Box::new(owner)) })))
    }

    /// A dense tensor at `offset` in a mapped file. Its pages are released as it is loaded.
    ///
    /// # Safety
    /// The mapping is of a file, and no page of it has been written through a private mapping.
    /// Other pages, such as those of an anonymous one, would change when they are released: lend
    /// those with [`Self::borrowed`].
    #[doc(hidden)]
    pub unsafe fn mapped(
        dtype: DType,
        shape: impl Into<Dims>,
        file: Arc<Mmap>,
        offset: usize,
    ) -> Result<Self> {
        let ty = TensorType::new(dtype, shape);
        ty.validate()?;
        if offset.saturating_add(ty.bytes()) > file.len() {
            return Err(invalid!(
                "{ty} at offset {offset} runs past the file's {} bytes",
                file.len()
            ));
        }
        Ok(Self(Arc::new(Source::Mapped { ty, file, offset })))
    }

    /// A dense tensor whose bytes `fill` writes each time that a device loads it. Planning does not
    /// call it, and the host keeps a copy only if the bytes are asked for in another way.
    pub fn computed(
        ty: TensorType,
        fill: impl Fn(&mut [u8]) + Send + Sync + 'static,
    ) -> Result<Self> {
        ty.validate()?;
        let (recipe, kept) = (Recipe(Box::new(fill)), OnceLock::new());
        Ok(Self(Arc::new(Source::Computed { ty, recipe, kept })))
    }

    /// The same values, in memory that goes with the result if they had to be computed.
    pub(crate) fn at_hand(&self) -> Result<Self> {
        match &*self.0 {
            Source::Computed { ty, recipe, kept } if kept.get().is_none() => {
                Ok(recipe.array(ty)?.into())
            }
            _ => Ok(self.clone()),
        }
    }

    /// Equal for clones, and for nothing else while one is alive.
    pub(crate) fn identity(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    pub(crate) fn is_importable(&self) -> bool {
        matches!(*self.0, Source::Mapped { .. } | Source::Borrowed { .. })
    }

    /// Starts reading the `len` bytes of the file that follow this tensor's first `done`.
    pub(crate) fn prefetch(&self, done: usize, len: usize) {
        if let Source::Mapped { file, offset, .. } = &*self.0 {
            crate::platform::prefetch_pages(
                file,
                offset + done..file.len().min(offset + done + len),
            );
        }
    }

    /// Lets the system take back the pages of these bytes; they are read again if needed.
    pub(crate) fn release(&self, bytes: Range<usize>) {
        if let Source::Mapped { file, offset, .. } = &*self.0 {
            crate::platform::release_pages(file, offset + bytes.start..offset + bytes.end);
        }
    }
}

impl From<Array> for Constant {
    fn from(array: Array) -> Self {
        Self(Arc::new(Source::Owned(array)))
    }
}

impl From<&Constant> for Constant {
    fn from(constant: &Constant) -> Self {
        constant.clone()
    }
}

impl Deref for Constant {
    type Target = TensorType;

    fn deref(&self) -> &TensorType {
        match &*self.0 {
            Source::Owned(array) => array,
            Source::Mapped { ty, .. }
            | Source::Borrowed { ty, .. }
            | Source::Computed { ty, .. } => ty,
        }
    }
}

impl Data for Constant {
    fn dtype(&self) -> Option<DType> {
        Some(self.dtype)
    }

    /// # Panics
    /// If the values are [computed](Self::computed), and there is no memory for them.
    fn as_bytes(&self) -> &[u8] {
        self.try_as_bytes().unwrap_or_else(|error| panic!("{error}"))
    }

    fn try_as_bytes(&self) -> Result<&[u8]> {
        Ok(match &*self.0 {
            Source::Owned(array) => array.as_bytes(),
            Source::Mapped { ty, file, offset } => &file[*offset..][..ty.bytes()],
            Source::Borrowed { ty, lender } => &(*lender.0).as_ref()[..ty.bytes()],
            Source::Computed { ty, recipe, kept } => match kept.get() {
                Some(array) => array.as_bytes(),
                None => {
                    let array = recipe.array(ty)?;
                    kept.get_or_init(|| array).as_bytes()
                }
            },
        })
    }
}

/// A tensor that runs update in place, such as a KV cache. Clones are the same tensor; each
/// [`Workspace`](crate::Workspace) has its own values for it. It derefs to its dtype and shape.
#[derive(Clone, Debug)]
pub struct State(Arc<(TensorType, Option<Constant>)>);

impl State {
    /// State that starts as zeros.
    pub fn zeros(dtype: DType, shape: impl Into<Dims>) -> Result<Self> {
        let ty = TensorType::new(dtype, shape);
        ty.validate()?;
        Ok(Self(Arc::new((ty, None))))
    }

    /// State that starts with these values.
    pub fn new(initial: impl Into<Constant>) -> Self {
        let initial = initial.into();
        Self(Arc::new((TensorType::clone(&initial), Some(initial))))
    }

    /// The values that it starts with, unless they are zeros.
    pub fn initial(&self) -> Option<&Constant> {
        self.0.1.as_ref()
    }

    /// Equal for clones, and for nothing else while one is alive.
    pub(crate) fn identity(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }
}

impl Deref for State {
    type Target = TensorType;

    fn deref(&self) -> &TensorType {
        &self.0.0
    }
}
