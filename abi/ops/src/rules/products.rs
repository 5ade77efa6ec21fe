//! Rules for matrix products, and for the experts' biases.

use super::*;

/// The batch axes, and the two extents of each matrix.
fn matrices<'a>(input: Input<'a>) -> Checked<(&'a [usize], usize, usize)> {
    match &input.1.shape[..] {
        [batch @ .., rows, columns] => Ok((batch, *rows, *columns)),
        _ => Err(OpError::new(format!("{input}, but must have at least two axes"))),
    }
}

/// The result of a product whose batches broadcast by division.
fn batched(first: Input, second: Input, matrix: [usize; 2]) -> Results {
    let (a, b) = (matrices(first)?.0, matrices(second)?.0);
    let rank = a.len().max(b.len());
    ensure!(
        padded(a, rank).zip(padded(b, rank)).all(|(a, b)| tiles(a, b)),
        "{first} but {second}; each batch extent of {} must be a multiple of {}'s",
        second.0,
        first.0
    );
    one(DType::F32, padded(b, rank).chain(matrix).collect::<Vec<_>>())
}

pub(crate) fn mul_mat(w: &TensorType, x: &TensorType) -> Results {
    let (w, x) = (Input("w", w).float_or_block()?, Input("x", x).float()?);
    let ((_, m, k), (_, n, x_k)) = (matrices(w)?, matrices(x)?);
    ensure!(k == x_k, "{w} but {x}; their last axes must match");
    batched(w, x, [n, m])
}

pub(crate) fn out_prod(a: &TensorType, b: &TensorType) -> Results {
    let (a, b) = (Input("a", a).float_or_block()?, Input("b", b).float()?);
    let ((_, k, m), (_, b_k, n)) = (matrices(a)?, matrices(b)?);
    ensure!(k == b_k, "{a} but {b}; their last axes but one must match");
    batched(a, b, [n, m])
}

pub(crate) fn mul_mat_id(w: &TensorType, x: &TensorType, ids: &TensorType) -> Results {
    let [_, m, k] = Input("w", w).float_or_block()?.extents("[E,M,K]")?;
    let [tokens, used] = Input("ids", ids).int()?.extents("[T,U]")?;
    let rows = if x.shape.get(1) == Some(&1) { 1 } else { used };
    Input("x", x).float()?.shaped("[T,U or 1,K]", &[tokens, rows, k])?;
    one(DType::F32, [tokens, used, m])
}

pub(crate) fn add_id(x: &TensorType, bias: &TensorType, ids: &TensorType) -> Results {
    let [tokens, used, m] = Input("x", x).float()?.extents("[T,U,M]")?;
    let [experts, _] = Input("bias", bias).float()?.extents("[E,M]")?;
    Input("bias", bias).shaped("[E,M]", &[experts, m])?;
    Input("ids", ids).int()?.shaped("[T,U]", &[tokens, used])?;
    Ok(vec![x.clone()])
}
