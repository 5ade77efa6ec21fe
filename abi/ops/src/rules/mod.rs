//! Shape rules: each validates an op's inputs and gives the types of its results.

mod attention;
mod elementwise;
mod images;
mod movement;
mod products;
mod rows;
mod training;
mod views;

pub(crate) use {
    attention::*, elementwise::*, images::*, movement::*, products::*, rows::*, training::*,
    views::*,
};

use crate::error::ensure;
use crate::{DType, OpError, TensorType};

type Checked<T = ()> = Result<T, OpError>;
type Results = Checked<Vec<TensorType>>;

fn one(dtype: DType, shape: impl Into<crate::Dims>) -> Results {
    Ok(vec![TensorType::new(dtype, shape)])
}

/// An input, with the name that errors give it.
#[derive(Clone, Copy)]
struct Input<'a>(&'static str, &'a TensorType);

impl std::fmt::Display for Input<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} is {:?}", self.0, self.1.shape)
    }
}

impl Input<'_> {
    fn dtype(self, accepted: bool, expected: &str) -> Checked<Self> {
        ensure!(accepted, "{} is {}, but must be {expected}", self.0, self.1.dtype);
        Ok(self)
    }

    fn float(self) -> Checked<Self> {
        self.dtype(self.1.dtype.is_float(), "f32, f16 or bf16")
    }

    fn f32(self) -> Checked<Self> {
        self.dtype(self.1.dtype == DType::F32, "f32")
    }

    fn float_or_block(self) -> Checked<Self> {
        self.dtype(!self.1.dtype.is_int(), "a float or a block format")
    }

    fn int(self) -> Checked<Self> {
        self.dtype(self.1.dtype.is_int(), "i32 or i64")
    }

    /// The extents, of which there must be `N`; `form` names them.
    fn extents<const N: usize>(self, form: &str) -> Checked<[usize; N]> {
        let extents = self.1.shape[..].try_into();
        extents.map_err(|_| OpError::new(format!("{self}, but must be {form}")))
    }

    /// Requires the shape that the other inputs imply.
    fn shaped(self, form: &str, shape: &[usize]) -> Checked {
        ensure!(self.1.shape == shape, "{self}, but must be {form} = {shape:?}");
        Ok(())
    }
}

/// `shape` with ones in front, up to `rank` axes.
fn padded(shape: &[usize], rank: usize) -> impl Iterator<Item = usize> {
    std::iter::repeat_n(1, rank.saturating_sub(shape.len())).chain(shape.iter().copied())
}

/// Whether `whole` is some number of `part`s.
fn tiles(part: usize, whole: usize) -> bool {
    whole.is_multiple_of(part)
}
