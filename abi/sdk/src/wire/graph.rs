//! Descriptors of tensors, nodes, subgraphs and fusions.

use opdock_abi::{self as abi, AttrKind, Slice, Str};
use opdock_ops::{Attr, DType, Dims, TensorType};

use super::{Bump, Code, Wire, copy_all, lend_all, unknown};
use crate::{BufferId, Error, Fusion, Group, Node, Result, Role, Scratch, Subgraph, Tensor};

/// A `usize` is a `u64` on every target that opdock builds for.
pub(super) fn lend_sizes(sizes: &[usize]) -> Slice<u64> {
    Slice { data: sizes.as_ptr().cast(), len: sizes.len() as u64 }
}

pub(super) fn copy_sizes(sizes: &[u64]) -> Dims {
    sizes.iter().map(|&size| size as usize).collect()
}

impl Wire for Tensor {
    type Raw = abi::Tensor;

    fn lend(&self, _: &Bump) -> abi::Tensor {
        abi::Tensor {
            dtype: abi::DType(self.dtype.code()),
            role: self.role.encode(),
            storage: self.storage,
            layout: self.layout,
            shape: lend_sizes(&self.shape),
            strides: lend_sizes(&self.strides),
            buffer: self.buffer,
            offset: self.offset as u64,
        }
    }

    unsafe fn copy(raw: &abi::Tensor) -> Result<Self> {
        let dtype = DType::from_code(raw.dtype.0).ok_or_else(|| unknown("dtype", raw.dtype.0))?;
        // SAFETY: the caller's promise.
        let (shape, strides) = unsafe { (raw.shape.get(), raw.strides.get()) };
        Ok(Self {
            ty: TensorType::new(dtype, copy_sizes(shape)),
            strides: copy_sizes(strides),
            role: Role::decode(raw.role),
            storage: raw.storage,
            layout: raw.layout,
            buffer: raw.buffer,
            offset: raw.offset as usize,
        })
    }
}

impl Wire for Option<Tensor> {
    type Raw = abi::Tensor;

    fn lend(&self, arena: &Bump) -> abi::Tensor {
        let absent = abi::Tensor {
            dtype: abi::DType::ABSENT,
            role: abi::Role::INTERMEDIATE,
            storage: 0,
            layout: 0,
            shape: Slice::new(&[]),
            strides: Slice::new(&[]),
            buffer: BufferId::NONE,
            offset: 0,
        };
        self.as_ref().map_or(absent, |tensor| tensor.lend(arena))
    }

    unsafe fn copy(raw: &abi::Tensor) -> Result<Self> {
        // SAFETY: the caller's promise.
        (raw.dtype != abi::DType::ABSENT).then(|| unsafe { Tensor::copy(raw) }).transpose()
    }
}

pub(super) fn lend_attr((name, value): (&str, &Attr)) -> abi::Attr {
    let blank = abi::Attr {
        name: Str::of(name),
        kind: AttrKind(u32::MAX),
        integer: 0,
        real: 0.0,
        text: Str::of(""),
        integers: Slice::new(&[]),
    };
    match value {
        Attr::Bool(flag) => abi::Attr { kind: AttrKind::BOOL, integer: (*flag).into(), ..blank },
        Attr::Int(integer) => abi::Attr { kind: AttrKind::INT, integer: *integer, ..blank },
        Attr::Float(real) => abi::Attr { kind: AttrKind::FLOAT, real: *real, ..blank },
        Attr::Text(text) => abi::Attr { kind: AttrKind::TEXT, text: Str::of(text), ..blank },
        Attr::Ints(list) => abi::Attr { kind: AttrKind::INTS, integers: Slice::new(list), ..blank },
        _ => blank,
    }
}

/// # Safety
/// Every pointer in `raw` is null or valid.
pub(super) unsafe fn copy_attr(raw: &abi::Attr) -> Result<(String, Attr)> {
    // SAFETY: the caller's promise.
    unsafe {
        let value = match raw.kind {
            AttrKind::BOOL => Attr::Bool(raw.integer != 0),
            AttrKind::INT => Attr::Int(raw.integer),
            AttrKind::FLOAT => Attr::Float(raw.real),
            AttrKind::TEXT => Attr::Text(raw.text.text()),
            AttrKind::INTS => Attr::Ints(raw.integers.get().to_vec()),
            AttrKind(code) => return Err(unknown("attribute", code)),
        };
        Ok((raw.name.text(), value))
    }
}

impl Wire for Node {
    type Raw = abi::Node;

    fn lend(&self, arena: &Bump) -> abi::Node {
        abi::Node {
            op: Str::of(&self.op),
            name: Str::of(&self.name),
            inputs: lend_all(&self.inputs, arena),
            outputs: lend_all(&self.outputs, arena),
            attrs: Slice::new(arena.alloc_slice_fill_iter(self.attrs.iter().map(lend_attr))),
        }
    }

    unsafe fn copy(raw: &abi::Node) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            Ok(Self {
                op: raw.op.text(),
                name: raw.name.text(),
                inputs: copy_all(raw.inputs)?,
                outputs: copy_all(raw.outputs)?,
                attrs: raw.attrs.get().iter().map(|attr| copy_attr(attr)).collect::<Result<_>>()?,
            })
        }
    }
}

impl Wire for Subgraph {
    type Raw = abi::Subgraph;

    fn lend(&self, arena: &Bump) -> abi::Subgraph {
        let nodes: Vec<_> = self.nodes().map(|node| node.lend(arena)).collect();
        let groups = self.groups.iter().map(|group| abi::Group {
            nodes: group.nodes.len() as u32,
            tag: group.tag,
            scratch_buffer: group.scratch.buffer,
            scratch_offset: group.scratch.offset as u64,
            scratch_size: group.scratch.size as u64,
        });
        abi::Subgraph {
            nodes: Slice::new(arena.alloc_slice_fill_iter(nodes)),
            groups: Slice::new(arena.alloc_slice_fill_iter(groups)),
        }
    }

    unsafe fn copy(raw: &abi::Subgraph) -> Result<Self> {
        // SAFETY: the caller's promise.
        let (nodes, groups) = unsafe { (copy_all::<Node>(raw.nodes)?, raw.groups.get()) };
        if groups.iter().map(|group| group.nodes as usize).sum::<usize>() != nodes.len() {
            return Err(Error::invalid("the groups do not partition the nodes"));
        }
        let mut nodes = nodes.into_iter();
        let groups = groups.iter().map(|group| Group {
            nodes: nodes.by_ref().take(group.nodes as usize).collect(),
            tag: group.tag,
            scratch: Scratch {
                buffer: group.scratch_buffer,
                offset: group.scratch_offset as usize,
                size: group.scratch_size as usize,
            },
        });
        Ok(Self { groups: groups.collect() })
    }
}

impl Wire for Fusion {
    type Raw = abi::ext::Fusion;

    fn lend(&self, arena: &Bump) -> abi::ext::Fusion {
        let nodes = self.nodes.iter().map(|&node| node as u32);
        abi::ext::Fusion {
            nodes: Slice::new(arena.alloc_slice_fill_iter(nodes)),
            tag: self.tag,
            label: Str::of(&self.label),
            scratch: self.scratch as u64,
            elided: Slice::new(&self.elided),
            padding: self.padding as u64,
        }
    }

    unsafe fn copy(raw: &abi::ext::Fusion) -> Result<Self> {
        // SAFETY: the caller's promise.
        let (nodes, label, elided) =
            unsafe { (raw.nodes.get(), raw.label.text(), raw.elided.get()) };
        Ok(Self {
            nodes: nodes.iter().map(|&node| node as usize).collect(),
            tag: raw.tag,
            label,
            scratch: raw.scratch as usize,
            elided: elided.to_vec(),
            padding: raw.padding as usize,
        })
    }
}
