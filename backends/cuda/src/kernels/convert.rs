//! The ops that change a dtype: `cast`, and `get_rows` and `set_rows`, which choose rows as well.

use opdock_sdk::Tensor;

use super::walk::{Walk, has_aligned_runs};
use super::{movement, row_view};
use crate::launch::{Launch, Params, Selection};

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
    transfer(x, Rows::InOrder, out)
}

pub fn get_rows(table: &Tensor, ids: &Tensor, out: &Tensor) -> Selection {
    transfer(table, Rows::Gathered(ids), out)
}

pub fn set_rows(src: &Tensor, ids: &Tensor, out: &Tensor) -> Selection {
    transfer(src, Rows::Scattered(ids), out)
}

fn transfer(source: &Tensor, rows: Rows, target: &Tensor) -> Selection {
    let (ids, walked, indexed) = match rows {
        Rows::InOrder => (None, source, None),
        Rows::Gathered(ids) => (Some(ids), target, Some((0, source))),
        Rows::Scattered(ids) => (Some(ids), source, Some((1, target))),
    };
    // The walk does not move along the rows of the indexed side; the source adds them.
    let mut strides = [source, target].map(|tensor| tensor.strides.clone());
    let (row_count, row_bytes) = indexed.map_or((0, 0), |(side, table)| {
        let axis = table.rank() - 2;
        (table.shape[axis], std::mem::take(&mut strides[side][axis]))
    });
    let id_strides = ids.map_or(&[][..], |ids| &ids.strides);
    let walk = Walk::new(walked.outer_shape(), [&strides[0], id_strides, &strides[1]]);

    let vectors = has_aligned_runs(source) && has_aligned_runs(target);
    let parts = walked.row_len() / if vectors { 8 } else { target.dtype.block_len() };
    // Only a block format or the wide path is worth a kernel of its own.
    let dtype =
        |launch: Launch, name, tensor: &Tensor, field| match vectors || tensor.dtype.is_block() {
            true => launch.dtype(name, tensor.dtype),
            false => launch.constant(name, format_args!("p.{field}.dtype")),
        };
    let launch = Launch::over("convert", walk.steps() * parts);
    Ok(dtype(dtype(launch, "FROM", source, "source"), "TO", target, "out")
        .needs_cache()
        .constant("VECTORS", vectors)
        .constant("ENCODES", target.dtype.is_block())
        .constant("DECODES", source.dtype.is_block())
        .view("source", row_view(source))
        .view("ids", ids)
        .written_view("out", row_view(target))
        .size("parts", parts)
        .size("row_count", row_count)
        .size("row_bytes", row_bytes)
        .uint("scatters", matches!(rows, Rows::Scattered(_)))
        .nested("walk", walk.fields())
        .into())
}
