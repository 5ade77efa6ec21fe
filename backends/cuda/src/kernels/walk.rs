//! Steps through tensors of any rank and strides: the host's side of `locate` in common.cuh.

use opdock_sdk::Tensor;
use opdock_sdk::ops::MAX_RANK;

use crate::launch::{Fields, Params};

/// `repeat` makes two axes of each, and a copy adds one for the bytes of a block.
const MOST_AXES: usize = 2 * MAX_RANK + 1;
/// The widest load or store, in bytes.
pub const WIDEST: usize = 16;

/// Whether the tensor's rows are whole runs of eight floats, each at a multiple of 16 bytes.
pub fn has_aligned_runs(tensor: &Tensor) -> bool {
    let strides = tensor.broadcast_strides(&tensor.shape);
    let outer = &strides[..tensor.rank().saturating_sub(1)];
    tensor.dtype.is_float()
        && tensor.has_contiguous_rows()
        && tensor.row_len().is_multiple_of(8)
        && outer.iter().chain([&tensor.offset]).all(|bytes| bytes.is_multiple_of(WIDEST))
}

#[derive(Clone, Copy)]
struct Axis<const N: usize> {
    extent: usize,
    strides: [usize; N],
}

/// The steps of a kernel through `N` operands. Axes that are dense in all of them merge.
#[derive(Clone)]
pub struct Walk<const N: usize> {
    /// The fastest first; never none.
    axes: Vec<Axis<N>>,
}

impl<const N: usize> Walk<N> {
    /// A step for each point of `shape`. An operand does not move along axes past its strides.
    pub fn new(shape: &[usize], strides: [&[usize]; N]) -> Self {
        let mut axes: Vec<Axis<N>> = Vec::new();
        for (axis, &extent) in shape.iter().enumerate().rev().filter(|(_, extent)| **extent != 1) {
            let strides = strides.map(|strides| strides.get(axis).copied().unwrap_or(0));
            match axes.last_mut() {
                Some(inner) if inner.strides.map(|stride| stride * inner.extent) == strides => {
                    inner.extent *= extent;
                }
                _ => axes.push(Axis { extent, strides }),
            }
        }
        if axes.is_empty() {
            axes.push(Axis { extent: 1, strides: [0; N] });
        }
        Self { axes }
    }

    pub fn steps(&self) -> usize {
        self.axes.iter().map(|axis| axis.extent).product()
    }

    pub fn has_one_axis(&self) -> bool {
        self.axes.len() == 1
    }

    /// Each operand's stride along the fastest axis.
    pub fn first_strides(&self) -> [usize; N] {
        self.axes[0].strides
    }

    /// A walk whose steps each take `width` of this one's, if the operands are dense in values of
    /// these `sizes`, and aligned from these `offsets` on. A size of 0 is an operand that stays put.
    pub fn widened(&self, width: usize, sizes: [usize; N], offsets: [usize; N]) -> Option<Self> {
        let (first, outer) = self.axes.split_first()?;
        let is_aligned = |operand: usize| {
            let mut bytes =
                outer.iter().map(|axis| axis.strides[operand]).chain([offsets[operand]]);
            bytes.all(|bytes| bytes.is_multiple_of((width * sizes[operand]).clamp(1, WIDEST)))
        };
        let fits =
            first.extent.is_multiple_of(width) && first.strides == sizes && (0..N).all(is_aligned);
        let first = Axis { extent: first.extent / width, strides: sizes.map(|size| size * width) };
        fits.then(|| Self { axes: [&[first], outer].concat() })
    }

    pub fn fields(&self) -> Fields {
        let axis = |axis: &Axis<N>| {
            Fields::default().size("extent", axis.extent).sizes("strides", &axis.strides)
        };
        Fields::default().size("steps", self.steps()).uint("rank", self.axes.len()).array(
            "axes",
            MOST_AXES,
            self.axes.iter().map(axis).collect(),
        )
    }
}
