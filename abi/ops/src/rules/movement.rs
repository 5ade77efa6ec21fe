//! Rules for the ops that copy, convert and create values.

use super::*;
use crate::axis_index;

fn convertible(from: DType, to: DType) -> Checked {
    if to.is_block() && from != to {
        ensure!(
            to.is_encodable(),
            "{to} can only be read; the formats that can be written are q4_0, q4_1, q5_0, q5_1, q8_0 and q1_0"
        );
    }
    ensure!(
        from == to || from.is_float() || to.is_float() || (from.is_int() && to.is_int()),
        "there is no conversion from {from} to {to}; cast to f32 first"
    );
    Ok(())
}

pub(crate) fn cast(x: &TensorType, dtype: DType) -> Results {
    convertible(x.dtype, dtype)?;
    one(dtype, x.shape.clone())
}

pub(crate) fn concat(a: &TensorType, b: &TensorType, axis: i64) -> Results {
    ensure!(a.dtype == b.dtype, "a is {} but b is {}; their dtypes must match", a.dtype, b.dtype);
    let axis = axis_index(axis, a.rank())?;
    ensure!(
        a.rank() == b.rank() && (0..a.rank()).all(|i| i == axis || a.shape[i] == b.shape[i]),
        "{} but {}; they may differ only in axis {axis}",
        Input("a", a),
        Input("b", b)
    );
    let mut shape = a.shape.clone();
    shape[axis] += b.shape[axis];
    one(a.dtype, shape)
}

pub(crate) fn repeat(x: &TensorType, shape: Vec<usize>) -> Results {
    ensure!(
        shape.len() >= x.rank()
            && padded(&x.shape, shape.len()).zip(&shape).all(|(part, &whole)| tiles(part, whole)),
        "{}, which does not tile {shape:?}",
        Input("x", x)
    );
    one(x.dtype, shape)
}

pub(crate) fn pad(x: &TensorType, before: &[usize], after: &[usize]) -> Results {
    let input = Input("x", x).dtype(!x.dtype.is_block(), "a float or an integer")?;
    ensure!(
        before.len() == x.rank() && after.len() == x.rank(),
        "{input}, so before and after need {} counts each",
        x.rank()
    );
    let extent =
        |axis: usize| x.shape[axis].saturating_add(before[axis]).saturating_add(after[axis]);
    one(x.dtype, (0..x.rank()).map(extent).collect::<Vec<_>>())
}

pub(crate) fn fill(shape: Vec<usize>, dtype: DType) -> Results {
    ensure!(!dtype.is_block(), "dtype is {dtype}, but must be a float or an integer");
    one(dtype, shape)
}

pub(crate) fn arange(start: f64, stop: f64, step: f64) -> Results {
    ensure!(
        [start, stop, step].iter().all(|x| x.is_finite()) && step != 0.0,
        "start, stop and step must be finite, and step may not be 0"
    );
    one(DType::F32, [((stop - start) / step).ceil() as usize])
}

pub(crate) fn get_rows(table: &TensorType, ids: &TensorType) -> Results {
    let (rows, picks) = (Input("table", table).float_or_block()?, Input("ids", ids).int()?);
    let [batch @ .., _, columns] = &table.shape[..] else {
        return Err(OpError::new(format!("{rows}, but must be […,R,C]")));
    };
    ensure!(
        ids.rank() > 0 && ids.outer_shape() == batch,
        "{rows} but {picks}; for a table […,R,C] the ids must be […,N]"
    );
    one(DType::F32, [&ids.shape[..], &[*columns]].concat())
}

pub(crate) fn set_rows(dst: &TensorType, src: &TensorType, ids: &TensorType) -> Results {
    let [_, columns] = Input("dst", dst).float_or_block()?.extents("[R,C]")?;
    let [count] = Input("ids", ids).int()?.extents("[N]")?;
    Input("src", src).float()?.shaped("[N,C]", &[count, columns])?;
    convertible(src.dtype, dst.dtype)?;
    Ok(vec![dst.clone()])
}
