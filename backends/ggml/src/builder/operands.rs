//! The host's tensors as ggml's. A backend's `supports_op` says yes to many strides, offsets and
//! dtypes that its kernels then assert against. So an operand goes in as it is only in the layouts
//! that llama.cpp itself uses, and is otherwise copied first.

use std::ops::Range;

use opdock_sdk::{DType, Refusal, Tensor, TensorType};

use super::Builder;
use crate::library::{RawTensor, Shape, dense_strides};

/// GPUs load rows of floats in vectors of this many bytes.
const VECTOR: usize = 16;

const TOO_MANY_AXES: Refusal =
    Refusal::Other(std::borrow::Cow::Borrowed("ggml has only four axes"));

/// The shape with ones in front, or without them.
pub fn four(shape: &[usize]) -> Result<Shape, Refusal> {
    let (outer, inner) = shape.split_at(shape.len().saturating_sub(4));
    if outer.iter().any(|&extent| extent != 1) {
        return Err(TOO_MANY_AXES);
    }
    let mut padded = [1; 4];
    padded[4 - inner.len()..].copy_from_slice(inner);
    Ok(padded)
}

/// Makes four axes of any number. `unit` is an axis of one value; `merge` joins an axis with the
/// next, where they can be read as one. The last axis stays a row if it can.
pub fn fold<A: Copy>(
    axes: impl IntoIterator<Item = A>,
    unit: A,
    merge: impl Fn(A, A) -> Option<A>,
) -> Result<[A; 4], Refusal> {
    let mut axes = Vec::from_iter(axes);
    while axes.len() > 4 {
        let merged = |at: usize| Some((at, merge(axes[at], axes[at + 1])?));
        let (at, merged) = (0..axes.len() - 1).find_map(merged).ok_or(TOO_MANY_AXES)?;
        axes.splice(at..at + 2, [merged]);
    }
    let mut folded = [unit; 4];
    folded[4 - axes.len()..].copy_from_slice(&axes);
    Ok(folded)
}

/// Gives each axis of one step the stride that it would have in a dense tensor. ggml tells
/// transposed and permuted tensors by their strides alone.
pub(super) fn tidied(dtype: DType, shape: Shape, mut strides: Shape) -> Shape {
    let mut inner = dtype.block_bytes();
    for axis in (0..4).rev() {
        let steps = if axis == 3 { shape[3] / dtype.block_len() } else { shape[axis] };
        if steps == 1 {
            strides[axis] = inner;
        }
        inner = inner.max(strides[axis] * steps);
    }
    strides
}

/// A part of `x` along one axis.
pub fn sliced(x: &Tensor, axis: usize, range: Range<usize>) -> Tensor {
    let mut part = x.clone();
    let step = if axis + 1 == x.rank() { x.dtype.block_len() } else { 1 };
    part.offset += range.start / step * x.strides[axis];
    part.ty.shape[axis] = range.len();
    part
}

/// `x` with two axes exchanged.
pub fn permuted(x: &Tensor, a: usize, b: usize) -> Tensor {
    let mut x = x.clone();
    x.ty.shape.swap(a, b);
    x.strides.swap(a, b);
    x
}

impl Builder<'_> {
    fn is_aligned(&self, x: &Tensor) -> bool {
        self.adapter.is_host || x.offset.is_multiple_of(self.adapter.alignment)
    }

    /// A view with any strides, which only a copy can be trusted to read or write.
    fn strided(&mut self, x: &Tensor, shape: Shape, strides: Shape) -> Result<RawTensor, Refusal> {
        if x.layout != 0 {
            return Err(Refusal::because("only a product or get_rows reads a packed weight"));
        } else if x.dtype.is_block() && !self.is_aligned(x) {
            return Err(Refusal::Strides);
        } else if tidied(x.dtype, shape, strides) == dense_strides(x.dtype, shape) {
            return Ok(self.leaf(x, shape));
        }
        let span = x.byte_range().len() / x.dtype.block_bytes() * x.dtype.block_len();
        let span = self.leaf(x, [1, 1, 1, span]);
        Ok(self.view(span, shape, strides, 0))
    }

    /// Views of two tensors of one shape, whose axes are folded alike.
    fn pair(&mut self, [a, b]: [&Tensor; 2]) -> Result<[RawTensor; 2], Refusal> {
        let (shape, [a_strides, b_strides]) = fold_strides([a, b])?;
        Ok([self.strided(a, shape, a_strides)?, self.strided(b, shape, b_strides)?])
    }

    /// Copies, or converts, between two of the host's tensors of one shape.
    pub fn copy(&mut self, from: &Tensor, to: &Tensor) -> Result<(), Refusal> {
        let [from, to] = self.pair([from, to])?;
        self.cpy(from, to).map(drop)
    }

    /// A dense copy of `x` in scratch. It holds no blocks.
    fn copied(&mut self, x: &Tensor, dtype: DType, shape: Shape) -> Result<RawTensor, Refusal> {
        let (folded, [strides]) = fold_strides([x])?;
        let (from, to) = (self.strided(x, folded, strides)?, self.temporary(dtype, folded));
        let copy = self.cpy(from, to)?;
        Ok(self.reshape(copy, shape))
    }

    /// `x`, dense and aligned, in this shape.
    pub fn dense(&mut self, x: &Tensor, shape: Shape) -> Result<RawTensor, Refusal> {
        if x.is_contiguous() && self.is_aligned(x) {
            self.strided(x, shape, dense_strides(x.dtype, shape))
        } else if x.dtype.is_block() {
            Err(Refusal::Strides)
        } else {
            self.copied(x, x.dtype, shape)
        }
    }

    /// The same, for a tensor that is updated where it is.
    pub fn in_place(&mut self, x: &Tensor, shape: Shape) -> Result<RawTensor, Refusal> {
        if x.is_contiguous() && self.is_aligned(x) {
            self.dense(x, shape)
        } else {
            Err(Refusal::Strides)
        }
    }

    /// `x` as dense and aligned f32, in this shape.
    pub fn floats(&mut self, x: &Tensor, shape: Shape) -> Result<RawTensor, Refusal> {
        match x.dtype {
            DType::F32 => self.dense(x, shape),
            DType::F16 | DType::BF16 => self.copied(x, DType::F32, shape),
            dtype if dtype.is_int() => Err(Refusal::DType(dtype)),
            // Backends can look up more formats than they can copy.
            _ => {
                let rows = self.dense(x, [1, 1, x.rows(), x.row_len()])?;
                let all = self.literal_ids(0..x.rows());
                let decoded = self.get_rows(rows, all)?;
                Ok(self.reshape(decoded, shape))
            }
        }
    }

    /// The same, as one matrix of all its rows.
    pub fn matrix(&mut self, x: &Tensor) -> Result<RawTensor, Refusal> {
        self.floats(x, [1, 1, x.rows(), x.row_len()])
    }

    /// The same, in its own shape.
    pub fn shaped(&mut self, x: &Tensor) -> Result<RawTensor, Refusal> {
        self.floats(x, four(&x.shape)?)
    }

    /// `x` in its own shape, with gaps between rows if it has them, as a view of a cache does.
    pub fn rows(&mut self, x: &Tensor) -> Result<RawTensor, Refusal> {
        let shape = four(&x.shape)?;
        let mut strides = [0; 4];
        strides.iter_mut().rev().zip(x.strides.iter().rev()).for_each(|(to, from)| *to = *from);
        let has_whole_vectors = self.adapter.is_host
            || x.dtype.is_block()
            || strides[..3].iter().all(|stride| stride.is_multiple_of(VECTOR));
        if x.has_contiguous_rows() && self.is_aligned(x) && has_whole_vectors {
            return self.strided(x, shape, strides);
        }
        self.dense(x, shape)
    }

    /// The dense matrices of a product, or a table, in this shape.
    pub fn weight(&mut self, w: &Tensor, shape: Shape) -> Result<RawTensor, Refusal> {
        if !w.dtype.is_block() || self.adapter.own_size(&flattened(w)).is_none() {
            return self.dense(w, shape);
        } else if !w.is_contiguous() {
            return Err(Refusal::Strides);
        }
        let weight = self.own_weight(w)?;
        Ok(self.reshape(weight, shape))
    }
}

fn flattened(w: &Tensor) -> TensorType {
    TensorType::new(w.dtype, [w.rows(), w.row_len()])
}

/// One shape of four axes for tensors of one shape, and the strides of each in it.
fn fold_strides<const N: usize>(tensors: [&Tensor; N]) -> Result<(Shape, [Shape; N]), Refusal> {
    let shape = &tensors[0].shape;
    // A step along the last axis of blocks is no step of one value, so that axis joins no other.
    let has_blocks = tensors.iter().any(|tensor| tensor.dtype.is_block());
    let axis = |axis: usize| {
        (
            shape[axis],
            tensors.map(|tensor| tensor.strides[axis]),
            has_blocks && axis + 1 == shape.len(),
        )
    };
    let axes =
        fold((0..shape.len()).map(axis), (1, [0; N], false), |outer, inner| match (outer, inner) {
            ((1, ..), _) => Some(inner),
            (_, (1, ..)) => Some(outer),
            ((extent, strides, _), (len, steps, false))
                if strides == steps.map(|step| step * len) =>
            {
                Some((extent * len, steps, false))
            }
            _ => None,
        });
    let axes =
        axes.map_err(|why| if tensors[0].is_contiguous() { why } else { Refusal::Strides })?;
    Ok((axes.map(|axis| axis.0), std::array::from_fn(|tensor| axes.map(|axis| axis.1[tensor]))))
}
