//! Other ways to index a view's values: parts of it, and fewer or reordered axes.

use std::ops::Range;

use opdock_sdk::TensorType;

use super::{Address, View};

/// A row shorter than this costs more to start than a long strided one costs to gather.
const SHORT_ROW: usize = 8;

/// One axis of several views that have the same shape.
#[derive(Clone, Copy)]
struct Axis<const N: usize> {
    /// Values, or blocks along a block format's last axis.
    steps: usize,
    strides: [usize; N],
}

impl View {
    /// The part that `range` selects along `axis`. Blocks stay whole.
    pub fn slice(&self, axis: usize, range: Range<usize>) -> Self {
        let step = if axis + 1 == self.rank() { self.dtype.block_len() } else { 1 };
        assert!(range.end <= self.shape[axis] && (range.start | range.end).is_multiple_of(step));
        let address = Address(self.address.0.wrapping_add(range.start / step * self.strides[axis]));
        let mut ty = self.ty.clone();
        ty.shape[axis] = range.len();
        // SAFETY: some of the same values.
        unsafe { Self::new(address, ty, self.strides.clone()) }
    }

    /// Splits every axis in two: which tile, then the place in a tile of the shape `tile`.
    pub fn tiled(&self, tile: &[usize]) -> Self {
        assert!(tile.len() == self.rank() && !self.is_empty());
        let (mut shape, mut strides) = (Vec::new(), Vec::new());
        for (axis, &extent) in tile.iter().enumerate() {
            let count = self.shape[axis] / extent;
            shape.extend([count, extent]);
            strides.extend([self.steps(axis) / count * self.strides[axis], self.strides[axis]]);
        }
        // SAFETY: the tiles lie within the same values.
        unsafe { Self::new(self.address, TensorType::new(self.dtype, shape), strides.into()) }
    }

    /// Whether the values of a row lie further apart than the rows do.
    pub fn is_transposed(&self) -> bool {
        matches!(self.strides[..], [.., down, across] if 0 < down && down < across)
    }

    /// Rearranges views of one shape, all alike, for work that takes their values in any order.
    ///
    /// Axes merge where every view allows it, so that rows are long. Where a view's closest values
    /// are not along the last axis, their axis comes next to last, so that tiles reuse cache lines.
    pub fn coalesce<const N: usize>(views: [Self; N]) -> [Self; N] {
        assert!(views.iter().all(|view| view.shape == views[0].shape));
        let block_len = views.iter().map(|view| view.dtype.block_len()).max().unwrap_or(1);
        let mut axes = Self::merged_axes(&views, block_len);
        if block_len == 1 {
            reorder(&mut axes);
        }
        std::array::from_fn(|index| {
            let view = &views[index];
            let mut shape: Vec<usize> = axes.iter().map(|axis| axis.steps).collect();
            let mut strides: Vec<usize> = axes.iter().map(|axis| axis.strides[index]).collect();
            shape[axes.len() - 1] *= block_len;
            strides[axes.len() - 1] /= block_len / view.dtype.block_len();
            // SAFETY: the same values.
            unsafe { Self::new(view.address, TensorType::new(view.dtype, shape), strides.into()) }
        })
    }

    /// At least one axis. Along the last, a step is `block_len` values of every view.
    fn merged_axes<const N: usize>(views: &[Self; N], block_len: usize) -> Vec<Axis<N>> {
        let last_stride = |view: &Self| block_len / view.dtype.block_len() * view.block_stride();
        let steps = views[0].row_len() / block_len;
        let mut inner = Axis { steps, strides: views.each_ref().map(last_stride) };
        let mut axes = Vec::new();
        for (axis, &steps) in views[0].outer_shape().iter().enumerate().rev() {
            let strides = views.each_ref().map(|view| view.strides[axis]);
            if steps == 1 || strides == inner.strides.map(|stride| stride * inner.steps) {
                inner.steps *= steps;
            } else if inner.steps == 1 && (block_len == 1 || !axes.is_empty()) {
                inner = Axis { steps, strides };
            } else {
                axes.push(std::mem::replace(&mut inner, Axis { steps, strides }));
            }
        }
        axes.push(inner);
        axes.reverse();
        axes
    }
}

/// Moves a long axis last if the rows are short, and a transposed view's closest axis before it.
fn reorder<const N: usize>(axes: &mut [Axis<N>]) {
    let last = axes.len() - 1;
    if axes[last].steps < SHORT_ROW
        && let Some(long) = axes.iter().rposition(|axis| axis.steps >= 4 * SHORT_ROW)
    {
        axes.swap(long, last);
    }
    let closest_axis = |view: usize| {
        let stride = |axis: &usize| axes[*axis].strides[view];
        (0..last).filter(|axis| (1..stride(&last)).contains(&stride(axis))).min_by_key(stride)
    };
    if let Some(closest) = (0..N).find_map(closest_axis) {
        axes[closest..last].rotate_left(1);
    }
}
