//! Matrix products. ggml's batches broadcast by division, as ours do.

use opdock_sdk::{DType, Refusal, Tensor};

use super::movement::tile;
use crate::builder::{Builder, Made, fold, four, permuted};
use crate::library::{RawTensor, Shape};
use crate::tables::Table;

/// `w·x` for dense operands; `x` is f32.
pub fn product(b: &mut Builder, w: RawTensor, x: RawTensor) -> Result<RawTensor, Refusal> {
    b.reduce_precision_off_cpu();
    let result = b.mul_mat(w, x)?;
    b.accumulate_in_f32(Made::MulMat(result));
    Ok(result)
}

/// The shapes of a product's operands, with two batch axes each.
fn batched(w: &Tensor, x: &Tensor) -> Result<[Shape; 2], Refusal> {
    let rank = w.rank().max(x.rank());
    let extent =
        |t: &Tensor, axis: usize| (axis + t.rank()).checked_sub(rank).map_or(1, |at| t.shape[at]);
    let axis = |axis| (extent(w, axis), extent(x, axis), axis + 2 < rank);
    // Two batch axes divide as one where the outer is not shared, or the inner is one matrix.
    let axes = fold(
        (0..rank).map(axis),
        (1, 1, true),
        |(ours, theirs, _), (inner, batches, is_batch)| {
            (is_batch && (ours == theirs || inner == 1)).then_some((
                ours * inner,
                theirs * batches,
                true,
            ))
        },
    )?;
    Ok([axes.map(|axis| axis.0), axes.map(|axis| axis.1)])
}

/// ggml rounds the other side to suit any weight but f32. The host can widen the weight first.
fn allow(w: &Tensor, precise: bool) -> Result<(), Refusal> {
    if precise && w.dtype != DType::F32 {
        return Err(Refusal::because(format!("ggml has no precise product of {}", w.dtype)));
    }
    Ok(())
}

pub fn mul_mat(
    b: &mut Builder,
    w: &Tensor,
    x: &Tensor,
    precise: bool,
) -> Result<RawTensor, Refusal> {
    allow(w, precise)?;
    let [w_shape, x_shape] = batched(w, x)?;
    let (w, x) = (b.weight(w, w_shape)?, b.floats(x, x_shape)?);
    product(b, w, x)
}

/// As a product of transposes, since few backends have ggml's own `out_prod`.
pub fn out_prod(b: &mut Builder, left: &Tensor, right: &Tensor) -> Result<RawTensor, Refusal> {
    let [left_shape, right_shape] = batched(left, right)?;
    let mut transposed = |x: &Tensor, [outer, inner, terms, len]: Shape| {
        if x.dtype.is_block() {
            let floats = b.floats(x, [outer, inner, terms, len])?;
            return b.transpose(floats);
        }
        b.floats(&permuted(x, x.rank() - 2, x.rank() - 1), [outer, inner, len, terms])
    };
    let (w, x) = (transposed(left, left_shape)?, transposed(right, right_shape)?);
    product(b, w, x)
}

pub fn mul_mat_id(
    b: &mut Builder,
    w: &Tensor,
    x: &Tensor,
    ids: &Tensor,
    precise: bool,
) -> Result<RawTensor, Refusal> {
    allow(w, precise)?;
    b.reduce_precision_off_cpu();
    let experts = Table::Experts { ids: ids.clone(), count: w.shape[0] };
    let (mut tokens, mut used, len) = (ids.rows(), ids.row_len(), x.row_len());
    let (w, mut x) = (b.weight(w, four(&w.shape)?)?, b.shaped(x)?);
    // GPUs count on a token naming each expert once. Where one does not, each pick becomes a token.
    if b.form(&experts).irregular {
        let each = tile(b, x, [1, tokens, used, len])?;
        (tokens, used) = (tokens * used, 1);
        x = b.reshape(each, [1, tokens, 1, len]);
    }
    let ids = b.table(&experts, [1, 1, tokens, used]);
    let result = b.mul_mat_id(w, x, ids)?;
    b.accumulate_in_f32(Made::MulMatId(result));
    Ok(result)
}

pub fn add_id(
    b: &mut Builder,
    x: &Tensor,
    bias: &Tensor,
    ids: &Tensor,
) -> Result<RawTensor, Refusal> {
    let ids = b.ids(ids, bias.rows(), [1, 1, 1, ids.len()]);
    let (x, bias) = (b.matrix(x)?, b.dense(bias, four(&bias.shape)?)?);
    let rows = b.get_rows(bias, ids)?;
    b.add(x, rows)
}
