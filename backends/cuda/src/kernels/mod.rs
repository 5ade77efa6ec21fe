//! One module for each family of ops. Each turns a node's tensors into launches of the sources
//! of the same name.

pub mod convert;
pub mod elementwise;
pub mod flash_attn;
pub mod flash_attn_back;
pub mod formula;
pub mod images;
pub mod movement;
pub mod mul_mat;
pub mod recurrent;
pub mod rope;
pub mod routing;
pub mod rows;
pub mod sort;
pub mod training;
pub mod walk;

use opdock_sdk::Tensor;

use crate::launch::View;

/// The stride of the axis that is `back` before the last, or 0 where there is no step to take.
fn stride(tensor: &Tensor, back: usize) -> usize {
    match tensor.rank().checked_sub(back + 1) {
        Some(axis) if tensor.shape[axis] > 1 => tensor.strides[axis],
        _ => 0,
    }
}

/// A view along a row, for a source that finds the rows by a walk.
fn row_view(tensor: &Tensor) -> View {
    View::from(tensor).with_strides(&[stride(tensor, 0)])
}

/// A view of the last two axes.
fn matrix_view(tensor: &Tensor) -> View {
    View::from(tensor).with_strides(&[stride(tensor, 1), stride(tensor, 0)])
}
