//! Rules for the ops that work on each row as a whole.

use super::*;

fn has_rows(x: &TensorType) -> Checked {
    Input("x", x).float()?;
    ensure!(x.rank() > 0, "x has rank 0, so it has no rows; reshape it to [1]");
    Ok(())
}

fn indexable(x: &TensorType) -> Checked {
    has_rows(x)?;
    ensure!(i32::try_from(x.row_len()).is_ok(), "{}; its indices overflow an i32", Input("x", x));
    Ok(())
}

pub(crate) fn filled_rows(x: &TensorType) -> Checked {
    ensure!(x.row_len() > 0, "{}; an empty row has no largest value", Input("x", x));
    Ok(())
}

pub(crate) fn map_rows(x: &TensorType) -> Results {
    has_rows(x)?;
    Ok(vec![x.clone()])
}

pub(crate) fn reduce_rows(x: &TensorType) -> Results {
    has_rows(x)?;
    one(DType::F32, [x.outer_shape(), &[1]].concat())
}

pub(crate) fn sum(x: &TensorType) -> Results {
    Input("x", x).float()?;
    one(DType::F32, [1])
}

pub(crate) fn argmax(x: &TensorType) -> Results {
    indexable(x)?;
    filled_rows(x)?;
    one(DType::I32, x.outer_shape())
}

pub(crate) fn top_k(x: &TensorType, k: usize) -> Results {
    indexable(x)?;
    ensure!(k <= x.row_len(), "k is {k}, but a row holds {} values", x.row_len());
    one(DType::I32, [x.outer_shape(), &[k]].concat())
}

pub(crate) fn norm(x: &TensorType, eps: f32) -> Results {
    ensure!(eps >= 0.0, "eps is {eps}, but may not be negative");
    map_rows(x)
}

pub(crate) fn group_norm(x: &TensorType, groups: usize, eps: f32) -> Results {
    let [_, channels, _, _] = Input("x", x).extents("[N,C,H,W]")?;
    ensure!(
        groups > 0 && tiles(groups, channels),
        "{groups} groups do not divide {channels} channels"
    );
    norm(x, eps)
}

pub(crate) fn soft_max(x: &TensorType, mask: Option<&TensorType>) -> Results {
    if let Some(mask) = mask {
        let input = Input("mask", mask).float()?;
        ensure!(
            broadcast(&x.shape, &mask.shape).is_some_and(|shape| x.shape == shape),
            "{input} but {}; the mask must broadcast to x",
            Input("x", x)
        );
    }
    map_rows(x)
}
