//! Descriptors of own ops, their results' types and their decompositions.

use opdock_abi::{self as abi, Slice, Str, ext};
use opdock_ops::{DType, TensorType};

use super::graph::{copy_attr, copy_sizes, lend_attr, lend_sizes};
use super::{Bump, Wire, copy_all, lend_all, unknown};
use crate::{OpInfo, Result, Step};

impl Wire for OpInfo {
    type Raw = ext::OpInfo;

    fn lend(&self, arena: &Bump) -> ext::OpInfo {
        let inputs = (self.inputs.iter()).map(|(name, optional)| ext::InputInfo {
            name: Str::of(name),
            optional: (*optional).into(),
        });
        let attrs = self.attrs.iter().map(|(name, value, required)| ext::AttrInfo {
            value: lend_attr((name, value)),
            required: (*required).into(),
        });
        ext::OpInfo {
            name: Str::of(&self.name),
            meaning: Str::of(&self.meaning),
            inputs: Slice::new(arena.alloc_slice_fill_iter(inputs)),
            attrs: Slice::new(arena.alloc_slice_fill_iter(attrs)),
            examples: lend_all(&self.examples, arena),
        }
    }

    unsafe fn copy(raw: &ext::OpInfo) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            let input = |input: &ext::InputInfo| (input.name.text(), input.optional != 0);
            let attr = |attr: &ext::AttrInfo| {
                copy_attr(&attr.value).map(|(name, value)| (name, value, attr.required != 0))
            };
            Ok(Self {
                name: raw.name.text(),
                meaning: raw.meaning.text(),
                inputs: raw.inputs.get().iter().map(input).collect(),
                attrs: raw.attrs.get().iter().map(attr).collect::<Result<_>>()?,
                examples: copy_all(raw.examples)?,
            })
        }
    }
}

impl Wire for TensorType {
    type Raw = ext::TensorType;

    fn lend(&self, _: &Bump) -> ext::TensorType {
        ext::TensorType { dtype: abi::DType(self.dtype.code()), shape: lend_sizes(&self.shape) }
    }

    unsafe fn copy(raw: &ext::TensorType) -> Result<Self> {
        let dtype = DType::from_code(raw.dtype.0).ok_or_else(|| unknown("dtype", raw.dtype.0))?;
        // SAFETY: the caller's promise.
        Ok(Self::new(dtype, copy_sizes(unsafe { raw.shape.get() })))
    }
}

impl Wire for Step {
    type Raw = ext::Step;

    fn lend(&self, arena: &Bump) -> ext::Step {
        ext::Step {
            op: Str::of(&self.op),
            inputs: Slice::new(&self.inputs),
            attrs: Slice::new(arena.alloc_slice_fill_iter(self.attrs.iter().map(lend_attr))),
        }
    }

    unsafe fn copy(raw: &ext::Step) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            Ok(Self {
                op: raw.op.text(),
                inputs: raw.inputs.get().to_vec(),
                attrs: raw.attrs.get().iter().map(|attr| copy_attr(attr)).collect::<Result<_>>()?,
            })
        }
    }
}
