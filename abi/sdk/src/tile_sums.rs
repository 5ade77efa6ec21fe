//! `repeat_back` as sums of rows, which every plugin has a kernel for.

use crate::{DType, Tensor, TensorType};

/// Values to be summed along their last axis, into dense f32.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(hidden)]
pub struct RowSums {
    /// Its rank may be twice that of a tensor.
    pub ty: TensorType,
    /// In bytes.
    pub strides: Vec<usize>,
}

impl Tensor {
    /// The passes that add up its tiles of this shape, which is not empty. The first reads this
    /// tensor, and each other the result of the one before. There is at least one.
    #[doc(hidden)]
    pub fn tile_sums(&self, tile: &[usize]) -> Vec<RowSums> {
        let tile = [&vec![1; self.rank() - tile.len()], tile].concat();
        // Each axis becomes two, as (extent, stride): where in the tile, and which tile.
        let (mut kept, mut summed) = (Vec::new(), Vec::new());
        for ((&own, &whole), &stride) in tile.iter().zip(&self.shape).zip(&self.strides) {
            kept.push((own, stride));
            summed.extend((whole != own).then_some((whole / own, own * stride)));
        }
        summed.sort_unstable_by_key(|&(_, stride)| stride);
        summed.dedup_by(|outer, inner| {
            let merges = outer.1 == inner.0 * inner.1;
            inner.0 *= if merges { outer.0 } else { 1 };
            merges
        });
        if summed.is_empty() {
            summed.push((1, 0));
        }
        let axes = kept.iter().chain(summed.iter().rev()).copied();
        let (shape, strides): (Vec<_>, Vec<_>) = axes.unzip();
        let later = (kept.len() + 1..shape.len()).rev().map(|rank| {
            let ty = TensorType::new(DType::F32, &shape[..rank]);
            RowSums { strides: ty.dense_strides().into(), ty }
        });
        let first = RowSums { ty: TensorType::new(self.dtype, &shape[..]), strides };
        [first].into_iter().chain(later).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shapes(whole: &[usize], tile: &[usize]) -> Vec<Vec<usize>> {
        let passes = Tensor::dense(TensorType::new(DType::F16, whole), 0).tile_sums(tile);
        passes.iter().map(|pass| pass.ty.shape.to_vec()).collect()
    }

    #[test]
    fn neighbouring_axes_take_one_pass_and_others_one_each() {
        assert_eq!(shapes(&[2, 3, 5], &[5]), [[1, 1, 5, 6]]);
        assert_eq!(shapes(&[2, 3, 10], &[3, 5]), [vec![1, 3, 5, 2, 2], vec![1, 3, 5, 2]]);
        assert_eq!(shapes(&[4], &[4]), [[4, 1]]);
    }
}
