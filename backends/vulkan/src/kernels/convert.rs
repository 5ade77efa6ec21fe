//! The ops that change a dtype: `cast`, and `get_rows` and `set_rows`, which choose rows as well.

use opdock_sdk::Tensor;
use opdock_shaders as shaders;

use super::movement;
use super::walk::{Operand, Walk, code_of};
use crate::dispatch::{Kernel, Selection};

/// Which side's rows the ids choose.
#[derive(Clone, Copy)]
enum Rows<'a> {
    InOrder,
    Gathered(&'a Tensor),
    Scattered(&'a Tensor),
}

pub fn cast(x: &Tensor, out: &Tensor) -> Selection {
    if x.dtype == out.dtype {
        return movement::cont(x, out);
    }
    Ok(transfer(x, Rows::InOrder, out))
}

pub fn get_rows(table: &Tensor, ids: &Tensor, out: &Tensor) -> Selection {
    Ok(transfer(table, Rows::Gathered(ids), out))
}

pub fn set_rows(src: &Tensor, ids: &Tensor, out: &Tensor) -> Selection {
    Ok(transfer(src, Rows::Scattered(ids), out))
}

fn transfer(source: &Tensor, rows: Rows, target: &Tensor) -> Kernel {
    let mut operands = [source.into(), Operand::absent(source.rank()), target.into()];
    let (ids, walked, indexed) = match rows {
        Rows::InOrder => (None, source, None),
        Rows::Gathered(ids) => (Some(ids), target, Some((0, source))),
        Rows::Scattered(ids) => (Some(ids), source, Some((2, target))),
    };
    // The walk does not move along the rows of the indexed side; the shader adds them.
    let (mut row_count, mut row_bytes) = (0, 0);
    if let (Some(ids), Some((side, table))) = (ids, indexed) {
        let axis = table.rank() - 2;
        row_count = table.shape[axis];
        row_bytes = std::mem::take(&mut operands[side].strides[axis]);
        operands[1] = Operand::new(ids, [&ids.strides[..], &[0]].concat());
    }

    let (from, to, len) = (source.dtype, target.dtype, walked.row_len());
    let over_rows = |parts, operands| Walk::over_rows(walked.outer_shape(), parts, operands);
    let (shader, walks) = if from.is_block() {
        (&shaders::CONVERT_DECODE, vec![(over_rows(len / 4, operands), 4)])
    } else if to.is_block() {
        let aligned = operands[0].has_aligned_quads(from, len);
        (
            &shaders::CONVERT_ENCODE,
            vec![(over_rows(len / to.block_len(), operands), aligned.into())],
        )
    } else {
        let walk = Walk::new(&walked.shape, operands);
        let sizes = [from.block_bytes(), 0, to.block_bytes()];
        let rows_align = indexed.is_none_or(|(side, _)| row_bytes.is_multiple_of(4 * sizes[side]));
        let wide = from.is_float() && to.is_float() && rows_align;
        (&shaders::CONVERT_VALUES, if wide { walk.by_widths(4, sizes) } else { vec![(walk, 1)] })
    };

    let scatters = matches!(rows, Rows::Scattered(_));
    let mut kernel = Kernel::default();
    for (walk, variant) in walks {
        let constants = [from.code(), to.code(), code_of(ids), scatters.into(), variant as u32];
        for part in walk.boxes() {
            kernel.push(part.dispatch(shader).constants(constants).sizes([row_count, row_bytes]));
        }
    }
    kernel
}
