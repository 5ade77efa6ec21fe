//! Rules for the unary and binary families.

use super::*;

pub(crate) fn unary(x: &TensorType) -> Results {
    Input("x", x).float()?;
    Ok(vec![x.clone()])
}

pub(crate) fn binary(a: &TensorType, b: &TensorType) -> Results {
    let first = Input("the first input", a).float()?;
    let second = Input("the second input", b).float()?;
    let shape = broadcast(&a.shape, &b.shape)
        .ok_or_else(|| OpError::new(format!("{first} but {second}; they do not broadcast")))?;
    one(a.dtype, shape)
}

/// NumPy's rule.
pub(super) fn broadcast(a: &[usize], b: &[usize]) -> Option<Vec<usize>> {
    let rank = a.len().max(b.len());
    let extent = |(a, b)| if a == 1 { Some(b) } else { (b == 1 || a == b).then_some(a) };
    padded(a, rank).zip(padded(b, rank)).map(extent).collect()
}
