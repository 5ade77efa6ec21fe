//! The small graph in which a rule is written.

use std::collections::HashMap;
use std::ops::{Deref, DerefMut};

use opdock_sdk::Node;

use crate::error::invalid;
use crate::{Array, Constant, DType, Data, Element, Graph, Op, Origin, Result, TensorType, Value};

/// A rule that needs a constant of more values than this does not apply.
const MAX_LITERAL: usize = 1 << 22;

/// The constants that rules have made, so that equal ones are loaded once.
#[derive(Default)]
pub struct Literals(HashMap<(TensorType, Vec<u8>), Constant>);

/// A graph whose inputs are those of the node being rewritten.
pub struct Sketch<'a> {
    graph: Graph,
    literals: &'a mut Literals,
}

impl<'a> Sketch<'a> {
    /// The sketch, and the node's op over its inputs.
    pub fn of(node: &Node, literals: &'a mut Literals) -> Result<(Self, Op<Value>)> {
        let mut graph = Graph::new();
        graph.set_scope(&node.name);
        let inputs = node.inputs.iter().map(|input| {
            input.as_ref().map(|input| graph.input("", input.dtype, input.shape.clone()))
        });
        let op = Op::parse(&node.op, inputs, &node.attrs)?;
        Ok((Self { graph, literals }, op))
    }

    pub fn into_graph(self) -> Graph {
        self.graph
    }

    /// Whether every input is f32 or an integer.
    pub fn is_all_f32(&self) -> bool {
        let mut inputs =
            self.values().filter(|&value| matches!(self.origin(value), Ok(Origin::Input)));
        inputs
            .all(|input| self.ty(input).is_ok_and(|ty| ty.dtype == DType::F32 || ty.dtype.is_int()))
    }

    pub fn shape(&self, value: Value) -> Result<Vec<usize>> {
        Ok(self.ty(value)?.shape.to_vec())
    }

    /// The extents of a value whose rank the op's declaration fixes.
    pub fn extents<const N: usize>(&self, value: Value) -> Result<[usize; N]> {
        let shape = self.shape(value)?;
        Ok(std::array::from_fn(|axis| shape[axis]))
    }

    pub fn view(&mut self, x: Value, shape: &[usize]) -> Result<Value> {
        self.reshape(x, shape.iter().map(|&extent| extent as i64).collect())
    }

    /// Swaps the last two axes.
    pub fn transpose(&mut self, x: Value) -> Result<Value> {
        let rank = self.ty(x)?.rank() as i64;
        self.permute(x, (0..rank - 2).chain([rank - 1, rank - 2]).collect())
    }

    /// A constant whose values come from their positions.
    pub fn table<T: Element>(
        &mut self,
        shape: &[usize],
        value: impl Fn(usize) -> T,
    ) -> Result<Value> {
        let ty = TensorType::new(T::DTYPE.unwrap_or(DType::F32), shape);
        if ty.len() > MAX_LITERAL {
            return Err(invalid!("a rule needs a constant {ty}"));
        }
        let mut array = Array::zeros(ty.clone())?;
        for (index, bytes) in array.as_bytes_mut().chunks_exact_mut(size_of::<T>()).enumerate() {
            bytes.copy_from_slice(bytemuck::bytes_of(&value(index)));
        }
        let constant =
            self.literals.0.entry((ty, array.as_bytes().to_vec())).or_insert_with(|| array.into());
        Ok(self.graph.constant("literal", &*constant))
    }

    pub fn number(&mut self, value: f32) -> Result<Value> {
        self.table(&[], |_| value)
    }

    /// The larger of `x` and a number.
    pub fn at_least(&mut self, x: Value, floor: f32) -> Result<Value> {
        let floor = self.number(floor)?;
        self.maximum(x, floor)
    }

    /// x·scale + bias.
    pub fn affine(&mut self, x: Value, scale: f32, bias: f32) -> Result<Value> {
        self.op(Op::Unary { f: crate::Unary::Scale { scale, bias }, x })
    }
}

impl Deref for Sketch<'_> {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        &self.graph
    }
}

impl DerefMut for Sketch<'_> {
    fn deref_mut(&mut self) -> &mut Graph {
        &mut self.graph
    }
}
