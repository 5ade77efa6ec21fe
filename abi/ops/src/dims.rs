//! A list with one number for each axis.

use std::fmt;
use std::ops::{Deref, DerefMut};

use smallvec::SmallVec;

/// A shape or its strides. It derefs to a slice, and up to four axes need no allocation: a planner
/// copies several of these for each node.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
#[serde(from = "Vec<usize>", into = "Vec<usize>")]
pub struct Dims(SmallVec<[usize; 4]>);

impl Dims {
    /// `rank` zeros.
    #[inline]
    pub fn zeros(rank: usize) -> Self {
        Self(SmallVec::from_elem(0, rank))
    }

    /// Adds a last axis.
    pub fn push(&mut self, value: usize) {
        self.0.push(value);
    }

    /// Takes off the last axis.
    pub fn pop(&mut self) -> Option<usize> {
        self.0.pop()
    }

    /// Adds an axis before `axis`.
    pub fn insert(&mut self, axis: usize, value: usize) {
        self.0.insert(axis, value);
    }

    /// Takes out an axis.
    pub fn remove(&mut self, axis: usize) -> usize {
        self.0.remove(axis)
    }
}

impl Clone for Dims {
    #[inline]
    fn clone(&self) -> Self {
        Self::from(&self[..])
    }
}

impl Deref for Dims {
    type Target = [usize];

    #[inline]
    fn deref(&self) -> &[usize] {
        &self.0
    }
}

impl DerefMut for Dims {
    #[inline]
    fn deref_mut(&mut self) -> &mut [usize] {
        &mut self.0
    }
}

impl AsRef<[usize]> for Dims {
    fn as_ref(&self) -> &[usize] {
        self
    }
}

impl fmt::Debug for Dims {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self[..].fmt(f)
    }
}

impl From<&[usize]> for Dims {
    #[inline]
    fn from(values: &[usize]) -> Self {
        Self(SmallVec::from_slice(values))
    }
}

/// Converts from, and compares with, another kind of list.
macro_rules! like {
    ($([$($generics:tt)*] $list:ty),*) => {$(
        impl<$($generics)*> From<$list> for Dims {
            fn from(values: $list) -> Self {
                Self::from(&values[..])
            }
        }

        impl<$($generics)*> PartialEq<$list> for Dims {
            fn eq(&self, other: &$list) -> bool {
                self[..] == other[..]
            }
        }
    )*};
}

like!([] Vec<usize>, [const N: usize] [usize; N], [const N: usize] &[usize; N]);

impl PartialEq<[usize]> for Dims {
    fn eq(&self, other: &[usize]) -> bool {
        self[..] == *other
    }
}

impl PartialEq<&[usize]> for Dims {
    fn eq(&self, other: &&[usize]) -> bool {
        self[..] == **other
    }
}

impl From<Dims> for Vec<usize> {
    fn from(dims: Dims) -> Self {
        dims.to_vec()
    }
}

impl FromIterator<usize> for Dims {
    fn from_iter<I: IntoIterator<Item = usize>>(values: I) -> Self {
        Self(values.into_iter().collect())
    }
}

impl Extend<usize> for Dims {
    fn extend<I: IntoIterator<Item = usize>>(&mut self, values: I) {
        self.0.extend(values);
    }
}

impl<'a> IntoIterator for &'a Dims {
    type Item = &'a usize;
    type IntoIter = std::slice::Iter<'a, usize>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl IntoIterator for Dims {
    type Item = usize;
    type IntoIter = smallvec::IntoIter<[usize; 4]>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}
