//! `out_prod` on the tensor cores. Its first input is transposed into tiles of 16-bit floats, so a
//! large one is taken in pieces along K, each of which adds to the result.

use std::ops::Range;

use opdock_sdk::Tensor;

use super::{Epilogue, Product, tensor_tiles};
use crate::driver::adapter::Caps;
use crate::launch::{Kernel, Selection, View};
use crate::pack::{BAND_ROWS, Format, STEP};

/// The most scratch for a piece's tiles, unless it is a single tile long.
const MOST_BYTES: usize = 128 << 20;

/// Some rows of a matrix. If it is packed, they start at a band.
fn rows_of(matrix: &Tensor, rows: Range<usize>) -> Tensor {
    let mut part = matrix.clone();
    part.offset += match matrix.layout {
        0 => rows.start * matrix.strides[0],
        _ => rows.start / BAND_ROWS * Format::of(matrix.dtype).band_bytes(matrix.row_len()),
    };
    part.ty.shape[0] = rows.len();
    part
}

pub fn select(product: &Product, caps: &Caps) -> Selection {
    let (m, k) = (product.m(), product.k());
    let pieces = (2 * m).saturating_mul(k).div_ceil(MOST_BYTES);
    let piece_len = k.div_ceil(pieces).next_multiple_of(2 * STEP);
    let (mut kernel, mut addend) = (Kernel::default(), product.epilogue.addend.clone());
    for start in (0..k).step_by(piece_len) {
        let [w, x] =
            [product.w, &product.x].map(|side| rows_of(side, start..k.min(start + piece_len)));
        let epilogue = Epilogue { addend, ..Epilogue::default() };
        let piece =
            tensor_tiles::select(None, &[Product { w: &w, x, epilogue, ..*product }], caps)?;
        kernel.scratch_bytes = kernel.scratch_bytes.max(piece.scratch_bytes);
        kernel.launches.extend(piece.launches);
        addend = View::from(product.out).with_strides(&[4 * m, 0, 4]);
    }
    Ok(kernel)
}
