//! Strided and offset inputs: a tensor is stored inside a larger one, and read through views.

use std::fmt;

use opdock_ops::{Op, TensorType};

use crate::POISON;
use crate::oracle::{Array, movement};

/// Where a tensor's values lie in its storage. The rest of the storage is poison.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Layout {
    Dense,
    /// Dense, after this many values, so that it starts off the device's alignment.
    Shifted(usize),
    /// With `margins[axis]` more values at both ends of each axis, and the axes stored in `order`.
    Strided {
        margins: Vec<usize>,
        order: Vec<usize>,
    },
}

impl Layout {
    /// The storage that holds `x`.
    pub fn store(&self, x: Array) -> Array {
        match self {
            Self::Dense => x,
            Self::Shifted(shift) => {
                let bytes = [&vec![POISON; x.dtype.row_bytes(*shift)][..], &x.bytes].concat();
                Array { ty: TensorType::new(x.dtype, [shift + x.len()]), bytes }
            }
            Self::Strided { margins, order } => {
                let extents = x.shape.iter().zip(margins).map(|(len, margin)| len + 2 * margin);
                let padded = TensorType::new(x.dtype, Vec::from_iter(extents));
                movement::permute(&movement::pad(&x, margins, &padded, POISON), order)
            }
        }
    }

    /// The tensor of type `ty` inside `storage`. `add` adds a view to the graph.
    pub fn view<T, E>(
        &self,
        storage: T,
        ty: &TensorType,
        mut add: impl FnMut(Op<T>) -> Result<T, E>,
    ) -> Result<T, E> {
        let signed = |list: &[usize]| list.iter().map(|&n| n as i64).collect();
        match self {
            Self::Dense => Ok(storage),
            Self::Shifted(shift) => {
                let x =
                    add(Op::Slice { x: storage, axis: 0, start: *shift as i64, stop: i64::MAX })?;
                add(Op::Reshape { x, shape: signed(&ty.shape) })
            }
            Self::Strided { margins, order } => {
                let mut x =
                    add(Op::Permute { x: storage, axes: signed(&movement::inverse(order)) })?;
                for (axis, margin) in (0..).zip(signed(margins)).filter(|&(_, margin)| margin > 0) {
                    x = add(Op::Slice { x, axis, start: margin, stop: -margin })?;
                }
                Ok(x)
            }
        }
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dense => Ok(()),
            Self::Shifted(shift) => write!(f, " at offset {shift}"),
            Self::Strided { margins, order } => {
                write!(f, " with margins {margins:?}, stored in axis order {order:?}")
            }
        }
    }
}
