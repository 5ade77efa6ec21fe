//! Fits tensors of any rank, strides and size to the four axes and 32-bit steps of walk.glsl.
//!
//! Axes that are dense in every operand merge. What is still too much for one dispatch is cut into
//! boxes, so the common small case pays for nothing.

use std::array;
use std::ops::Range;

use opdock_sdk::{DType, Tensor, TensorType};
use opdock_shaders::Shader;

use crate::dispatch::{Dispatch, Span};

const AXES: usize = 4;
/// The most steps in a box. Tiles may pad it to four times that.
const MOST_STEPS: usize = 1 << 29;
const TILE: usize = 16;
/// The widest load or store, in bytes.
pub const WIDEST: usize = 16;

/// The specialisation constant for the dtype of an optional input.
pub fn code_of(tensor: Option<&Tensor>) -> u32 {
    tensor.map_or(u32::MAX, |tensor| tensor.dtype.code())
}

/// Memory, and the bytes that a step along each axis of a walk moves through it.
#[derive(Clone)]
pub struct Operand {
    pub span: Option<Span>,
    pub strides: Vec<usize>,
}

impl Operand {
    pub fn new(span: impl Into<Span>, strides: impl Into<Vec<usize>>) -> Self {
        Self { span: Some(span.into()), strides: strides.into() }
    }

    /// Values of `dtype` in row-major order.
    pub fn dense(span: impl Into<Span>, dtype: DType, shape: &[usize]) -> Self {
        Self::new(span, TensorType::new(dtype, shape).dense_strides())
    }

    pub fn absent(rank: usize) -> Self {
        Self { span: None, strides: vec![0; rank] }
    }

    /// An optional input that broadcasts to `shape`.
    pub fn broadcast(tensor: Option<&Tensor>, shape: &[usize]) -> Self {
        tensor.map_or(Self::absent(shape.len()), |t| Self::new(t, t.broadcast_strides(shape)))
    }

    fn start(&self) -> usize {
        self.span.as_ref().map_or(0, |span| span.bytes.start)
    }

    /// Whether its rows, of `len` values each, are whole quads that load in one piece.
    pub fn has_aligned_quads(&self, dtype: DType, len: usize) -> bool {
        let Some((&stride, outer)) = self.strides.split_last() else { return false };
        let size = dtype.block_bytes();
        len.is_multiple_of(4)
            && stride == size
            && outer.iter().chain([&self.start()]).all(|bytes| bytes.is_multiple_of(4 * size))
    }
}

impl From<&Tensor> for Operand {
    fn from(tensor: &Tensor) -> Self {
        Self::new(tensor, &tensor.strides[..])
    }
}

#[derive(Clone, Copy)]
struct Axis<const N: usize> {
    extent: usize,
    strides: [usize; N],
}

/// The steps of a kernel through `N` operands, the last of which it writes.
#[derive(Clone)]
pub struct Walk<const N: usize> {
    spans: [Option<Span>; N],
    /// The fastest first.
    axes: Vec<Axis<N>>,
    /// The first axis counts the parts of a row, and stays as it is.
    over_rows: bool,
}

impl<const N: usize> Walk<N> {
    /// A step for each point of `shape`.
    pub fn new(shape: &[usize], operands: [Operand; N]) -> Self {
        let mut axes: Vec<Axis<N>> = Vec::new();
        for (axis, &extent) in shape.iter().enumerate().rev().filter(|(_, extent)| **extent != 1) {
            let strides = operands.each_ref().map(|operand| operand.strides[axis]);
            match axes.last_mut() {
                Some(inner) if inner.strides.map(|stride| stride * inner.extent) == strides => {
                    inner.extent *= extent;
                }
                _ => axes.push(Axis { extent, strides }),
            }
        }
        Self { spans: operands.map(|operand| operand.span), axes, over_rows: false }
    }

    /// `parts` steps for each row. The operands have one axis more than `outer_shape`.
    pub fn over_rows(outer_shape: &[usize], parts: usize, operands: [Operand; N]) -> Self {
        let strides = operands.each_ref().map(|operand| operand.strides[outer_shape.len()]);
        let mut walk = Self::new(outer_shape, operands);
        walk.axes.insert(0, Axis { extent: parts, strides });
        Self { over_rows: true, ..walk }
    }

    /// Each operand's stride along the fastest axis.
    pub fn first_strides(&self) -> [usize; N] {
        self.axes.first().map_or([0; N], |axis| axis.strides)
    }

    /// A walk whose steps each take `width` of this one's, if the operands are dense in values of
    /// these sizes, and aligned. A size of 0 stands for an operand that does not move.
    pub fn widened(&self, width: usize, sizes: [usize; N]) -> Option<Self> {
        let (first, outer) = self.axes.split_first()?;
        let is_aligned = |operand: usize| {
            let start = self.spans[operand].iter().map(|span| span.bytes.start);
            let mut offsets = outer.iter().map(|axis| axis.strides[operand]).chain(start);
            offsets.all(|bytes| bytes.is_multiple_of((width * sizes[operand]).max(1)))
        };
        if !first.extent.is_multiple_of(width) || first.strides != sizes || !(0..N).all(is_aligned)
        {
            return None;
        }
        let mut walk = self.clone();
        walk.axes[0] = Axis { extent: first.extent / width, strides: sizes.map(|s| s * width) };
        walk.axes.retain(|axis| axis.extent != 1);
        Some(walk)
    }

    /// Walks that cover this one, each with its width: [`widened`](Self::widened) as far as that
    /// goes. A long, single axis that is no multiple of `width` leaves a tail of single steps.
    pub fn by_widths(self, width: usize, sizes: [usize; N]) -> Vec<(Self, usize)> {
        const WORTH_A_TAIL: usize = 1 << 12;
        if let Some(wide) = self.widened(width, sizes) {
            return vec![(wide, width)];
        }
        if let [Axis { extent: extent @ WORTH_A_TAIL.., .. }] = self.axes[..] {
            let cut = extent - extent % width;
            if let Some(body) = self.narrowed(0, 0..cut).widened(width, sizes) {
                return vec![(body, width), (self.narrowed(0, cut..extent), 1)];
            }
        }
        vec![(self, 1)]
    }

    fn narrowed(&self, axis: usize, steps: Range<usize>) -> Self {
        let mut walk = self.clone();
        let Axis { extent, strides } = self.axes[axis];
        for (span, stride) in walk.spans.iter_mut().zip(strides) {
            if let Some(Span { bytes, .. }) = span.as_mut().filter(|span| !span.bytes.is_empty()) {
                *bytes =
                    bytes.start + steps.start * stride..bytes.end - (extent - steps.end) * stride;
            }
        }
        walk.axes[axis].extent = steps.len();
        walk
    }

    /// An axis along which some operand is dense, where it is not along the first.
    fn transposed_axis(&self) -> Option<usize> {
        let is_long = |axis: &Axis<N>| axis.extent >= TILE / 2;
        let first = self.axes.first().filter(|first| !self.over_rows && is_long(first))?;
        let is_denser =
            |(&here, there): (&usize, usize)| (1..=8).contains(&here) && there > 4 * here;
        let tiles = |axis| is_long(axis) && axis.strides.iter().zip(first.strides).any(is_denser);
        self.axes.iter().position(tiles)
    }

    /// The boxes that cover the walk, each small enough for one dispatch.
    pub fn boxes(mut self) -> Vec<Piece<N>> {
        if self.axes.iter().any(|axis| axis.extent == 0) {
            return Vec::new();
        }
        let tiled = self.transposed_axis().map(|axis| self.axes.swap(1, axis)).is_some();
        // The shader takes the fastest axis, or a tile's two, and the longest of the others.
        let fixed = 1 + usize::from(tiled);
        let mut inside: Vec<usize> = (0..self.axes.len()).collect();
        inside.retain(|&axis| {
            let is_near = |&stride| u32::try_from(stride).is_ok();
            (axis == 0 && self.over_rows) || self.axes[axis].strides.iter().all(is_near)
        });
        let tiled = tiled && inside.starts_with(&[0, 1]);
        inside.sort_by_key(|&axis| (axis >= fixed, std::cmp::Reverse(self.axes[axis].extent)));
        inside.truncate(AXES);
        inside.sort_unstable();

        let (mut walks, mut steps) = (vec![self.clone()], 1);
        for (axis, &Axis { extent, .. }) in self.axes.iter().enumerate() {
            let most = match inside.contains(&axis) {
                true if axis == 0 && self.over_rows => extent,
                true => (MOST_STEPS / steps).clamp(1, extent),
                false => 1,
            };
            steps *= most;
            if most < extent {
                let cuts = || (0..extent).step_by(most).map(|at| at..extent.min(at + most));
                let cut = |walk: Self| cuts().map(move |steps| walk.narrowed(axis, steps));
                walks = walks.into_iter().flat_map(cut).collect();
            }
        }
        let unused = Axis { extent: 1, strides: [0; N] };
        let boxed = |walk: Self| {
            let axes = array::from_fn(|i| inside.get(i).map_or(unused, |&axis| walk.axes[axis]));
            Piece { spans: walk.spans, axes, tiled: tiled && axes[1].extent >= TILE / 2 }
        };
        walks.into_iter().map(boxed).collect()
    }
}

/// A part of a [`Walk`] that has four axes.
pub struct Piece<const N: usize> {
    spans: [Option<Span>; N],
    axes: [Axis<N>; AXES],
    tiled: bool,
}

impl<const N: usize> Piece<N> {
    /// Whether all its steps are along the first axis.
    pub fn is_flat(&self) -> bool {
        self.axes[1..].iter().all(|axis| axis.extent == 1)
    }

    /// A thread for each step. The first parameters are a `View` for each operand, and a `Walk`.
    pub fn dispatch(&self, shader: &'static Shader) -> Dispatch {
        self.dispatch_teams(shader, 1)
    }

    /// As [`dispatch`](Self::dispatch), with `team` threads, a power of two, for each step.
    pub fn dispatch_teams(&self, shader: &'static Shader, team: usize) -> Dispatch {
        let extents = self.axes.map(|axis| axis.extent);
        let tile = if self.tiled { [TILE, TILE, 1, 1] } else { [1; AXES] };
        let steps: usize = extents.iter().zip(tile).map(|(e, t)| e.next_multiple_of(t)).product();
        let threads = team.max(Dispatch::THREADS);
        let mut dispatch = Dispatch::new(shader, steps.div_ceil(threads / team)).threads(threads);
        for (operand, span) in self.spans.iter().enumerate() {
            dispatch = if operand + 1 == N {
                dispatch.write_optional(span.as_ref())
            } else {
                dispatch.read_optional(span.as_ref())
            };
            dispatch = dispatch.uints(self.axes.map(|axis| axis.strides[operand]));
        }
        dispatch.uints(extents).uint(self.tiled.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dispatch::Memory;

    fn operand(shape: &[usize], strides: &[usize]) -> Operand {
        let bytes = 0..TensorType::new(DType::F16, shape).span(strides);
        Operand::new(Span { memory: Memory::Scratch, bytes }, strides)
    }

    /// The offset of every step, in order of offset.
    fn visited(walk: Walk<1>) -> Vec<usize> {
        let offsets_in = |part: Piece<1>| {
            let span = part.spans[0].clone().unwrap().bytes;
            let offsets = part.axes.iter().fold(vec![span.start], |offsets, axis| {
                let along = |at| (0..axis.extent).map(move |step| at + step * axis.strides[0]);
                offsets.into_iter().flat_map(along).collect()
            });
            assert_eq!(offsets.iter().max(), Some(&(span.end - 2)));
            offsets
        };
        let mut offsets: Vec<_> = walk.boxes().into_iter().flat_map(offsets_in).collect();
        offsets.sort_unstable();
        offsets
    }

    #[test]
    fn eight_axes_that_do_not_merge_are_each_visited_once() {
        let (shape, strides) = ([2; 8], array::from_fn::<_, 8, _>(|axis| 2 << axis));
        let walk = Walk::new(&shape, [operand(&shape, &strides)]);
        assert_eq!(visited(walk), (0..512).step_by(2).collect::<Vec<_>>());
    }

    #[test]
    fn a_stride_past_32_bits_is_walked_by_the_host() {
        let walk = Walk::new(&[2, 2], [operand(&[2, 2], &[1 << 33, 2])]);
        assert!(walk.clone().boxes().iter().all(|part| part.axes[1].extent == 1));
        assert_eq!(visited(walk), [0, 2, 1 << 33, (1 << 33) + 2]);
    }

    #[test]
    fn a_huge_dense_tensor_is_cut_into_adjoining_boxes() {
        let shape = [5, 1 << 30];
        let boxes = Walk::new(&shape, [operand(&shape, &[2 << 30, 2])]).boxes();
        let spans: Vec<_> = boxes.iter().map(|part| part.spans[0].clone().unwrap().bytes).collect();
        assert_eq!(spans, (0..10).map(|i| i << 30..(i + 1) << 30).collect::<Vec<_>>());
    }
}
