//! A tensor's dtype and shape, and the arithmetic on them that everyone needs.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use crate::error::{OpError, ensure};
use crate::{DType, Dims};

/// The most axes that a tensor may have.
pub const MAX_RANK: usize = 8;

/// The most values, and bytes, in a tensor: sums and small multiples of sizes cannot overflow.
const MAX_SIZE: usize = 1 << 48;

/// A dtype and a shape, in NumPy's order: a row is the last axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct TensorType {
    /// How the values are stored.
    pub dtype: DType,
    /// The extent of each axis, in values.
    pub shape: Dims,
}

impl TensorType {
    /// A type that has not been [validated](Self::validate).
    pub fn new(dtype: DType, shape: impl Into<Dims>) -> Self {
        Self { dtype, shape: shape.into() }
    }

    /// Checks the rank, the size, and that rows are whole blocks. Other methods rely on this.
    pub fn validate(&self) -> Result<(), OpError> {
        let rank = self.rank();
        ensure!(rank <= MAX_RANK, "a tensor has {rank} axes; the limit is {MAX_RANK}");
        // An empty axis hides the other extents from the size, but not from the strides.
        let values = self.shape.iter().fold(1usize, |n, &extent| n.saturating_mul(extent.max(1)));
        ensure!(
            values <= MAX_SIZE && self.dtype.row_bytes(values) <= MAX_SIZE,
            "{self} is too large; the limit is 2^48 values or bytes"
        );
        let block = self.dtype.block_len();
        ensure!(
            self.row_len().is_multiple_of(block),
            "the rows of {self} are not whole blocks of {block} values"
        );
        Ok(())
    }

    /// The number of axes.
    #[inline]
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of values.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether some axis has no extent.
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// The extent of the last axis; 1 at rank 0.
    #[inline]
    pub fn row_len(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    /// Every extent but the last.
    #[inline]
    pub fn outer_shape(&self) -> &[usize] {
        &self.shape[..self.rank().saturating_sub(1)]
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.outer_shape().iter().product()
    }

    /// The size when stored densely.
    pub fn bytes(&self) -> usize {
        self.dtype.row_bytes(self.len())
    }

    /// The extent of `axis` in steps of its stride: blocks for the last axis, else values.
    pub fn steps(&self, axis: usize) -> usize {
        let last = axis + 1 == self.rank();
        self.shape[axis] / if last { self.dtype.block_len() } else { 1 }
    }

    /// The byte strides of dense, row-major storage. The last is the size of one block.
    pub fn dense_strides(&self) -> Dims {
        let mut strides = Dims::zeros(self.rank());
        let mut stride = self.dtype.block_bytes();
        for axis in (0..self.rank()).rev() {
            strides[axis] = stride;
            stride *= self.steps(axis).max(1);
        }
        strides
    }

    /// Whether `strides` mean dense, row-major storage. An axis of one step may have any stride.
    pub fn is_dense(&self, strides: &[usize]) -> bool {
        let mut expected = self.dtype.block_bytes();
        self.is_empty()
            || (0..self.rank()).rev().filter(|&axis| self.steps(axis) > 1).all(|axis| {
                let matches = strides[axis] == expected;
                expected *= self.steps(axis);
                matches
            })
    }

    /// Bytes from the start of the first value to the end of the last, under `strides`.
    pub fn span(&self, strides: &[usize]) -> usize {
        if self.is_empty() {
            return 0;
        }
        let last: usize = (0..self.rank()).map(|axis| (self.steps(axis) - 1) * strides[axis]).sum();
        last + self.dtype.block_bytes()
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}

impl FromStr for TensorType {
    type Err = OpError;

    /// Reads and validates a type such as `f16[256,16]`.
    fn from_str(text: &str) -> Result<Self, OpError> {
        let malformed = || OpError::new(format!("{text:?} is not a type such as f16[256,16]"));
        let parts = text.trim().strip_suffix(']').and_then(|text| text.split_once('['));
        let (dtype, extents) = parts.ok_or_else(malformed)?;
        let shape: Result<Vec<usize>, _> =
            extents.trim().split_terminator(',').map(|extent| extent.trim().parse()).collect();
        let parsed = Self::new(dtype.trim().parse()?, shape.map_err(|_| malformed())?);
        parsed.validate()?;
        Ok(parsed)
    }
}

/// The index that an `axis` attribute means: a negative one counts from the end.
pub fn axis_index(axis: i64, rank: usize) -> Result<usize, OpError> {
    let signed = rank as i64;
    ensure!(
        (-signed..signed).contains(&axis),
        "there is no axis {axis} in a tensor of rank {rank}"
    );
    Ok(axis.rem_euclid(signed) as usize)
}

/// What NumPy's `start:stop` selects from an axis of this extent.
#[doc(hidden)]
pub fn slice_range(start: i64, stop: i64, extent: usize) -> Range<usize> {
    let extent = extent as i64;
    let clamp = |at: i64| (if at < 0 { at + extent } else { at }).clamp(0, extent) as usize;
    clamp(start)..clamp(stop).max(clamp(start))
}
