//! The graph while its backward pass is written: which values want a gradient, the gradients so
//! far, and the forward values that are computed again.

use std::ops::{Deref, DerefMut, Range};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Constant, DType, Graph, Op, Origin, Result, TensorType, Unary, Value};

pub struct Tape<'a> {
    graph: &'a mut Graph,
    /// The values that depend on one whose gradient is asked for.
    active: FxHashSet<Value>,
    gradients: FxHashMap<Value, Value>,
    /// The values that are not kept, each with its second version once there is one.
    recomputed: FxHashMap<Value, Option<Value>>,
    casts: FxHashMap<(Value, DType), Value>,
}

impl<'a> Tape<'a> {
    pub fn new(graph: &'a mut Graph, of: &[Value], recomputed: &[Value]) -> Result<Self> {
        let (gradients, casts, mut again): (_, _, FxHashMap<_, _>) = Default::default();
        for &value in recomputed {
            // An update of state cannot happen twice.
            if let Origin::Node(node) = *graph.origin(value)?
                && graph.nodes()[node].schema.updates.is_empty()
            {
                again.extend(graph.nodes()[node].outputs.iter().map(|&result| (result, None)));
            }
        }
        let active = of.iter().copied().collect();
        let mut tape = Self { graph, active, gradients, recomputed: again, casts };
        tape.activate(0..tape.nodes().len());
        Ok(tape)
    }

    fn activate(&mut self, nodes: Range<usize>) {
        for node in &self.graph.nodes()[nodes] {
            if node.inputs.iter().flatten().any(|input| self.active.contains(input)) {
                self.active.extend(&node.outputs);
            }
        }
    }

    /// Takes these nodes as forward ones. They stand in for the producer of `result`, and read what
    /// it reads; so if any of that is recomputed, they are too.
    pub fn adopt(&mut self, nodes: Range<usize>, result: Value) {
        self.activate(nodes.clone());
        let is_dropped = self.recomputed.contains_key(&result);
        for node in &self.graph.nodes()[nodes] {
            if is_dropped || node.inputs.iter().flatten().any(|x| self.recomputed.contains_key(x)) {
                self.recomputed.extend(node.outputs.iter().map(|&result| (result, None)));
            }
        }
    }

    pub fn is_active(&self, value: Value) -> bool {
        self.active.contains(&value)
    }

    pub fn gradient(&self, value: Value) -> Option<Value> {
        self.gradients.get(&value).copied()
    }

    /// If the value wants a gradient, adds to it the f32 term that `build` makes.
    pub fn give(
        &mut self,
        value: Value,
        build: impl FnOnce(&mut Self) -> Result<Value>,
    ) -> Result<()> {
        if self.is_active(value) {
            let term = build(self)?;
            let term = self.shaped_like(term, value)?;
            let sum = self.gradient(value).map_or(Ok(term), |earlier| self.add(term, earlier))?;
            self.gradients.insert(value, sum);
        }
        Ok(())
    }

    /// [`Self::give`], for a value that was broadcast to the term's shape.
    pub fn give_summed(
        &mut self,
        value: Value,
        build: impl FnOnce(&mut Self) -> Result<Value>,
    ) -> Result<()> {
        self.give(value, |tape| {
            let (term, shape) = (build(tape)?, tape.shape(value)?);
            let is_whole = tape.ty(term)?.len() == tape.ty(value)?.len();
            if is_whole { Ok(term) } else { tape.repeat_back(term, shape) }
        })
    }

    /// A forward value, as the backward pass reads it.
    pub fn forward(&mut self, value: Value) -> Result<Value> {
        let known =
            |tape: &Self, value| tape.recomputed.get(&value).copied().unwrap_or(Some(value));
        let mut missing = vec![value];
        while let Some(&last) = missing.last() {
            let (None, &Origin::Node(index)) = (known(self, last), self.origin(last)?) else {
                missing.pop();
                continue;
            };
            let node = self.nodes()[index].clone();
            let (inputs, waiting) = (node.inputs.iter(), missing.len());
            missing.extend(inputs.clone().flatten().rev().filter(|&&x| known(self, x).is_none()));
            if missing.len() == waiting {
                let inputs = Vec::from_iter(inputs.map(|&input| known(self, input?)));
                let results = self.graph.repeat_node(index, inputs);
                self.recomputed.extend(node.outputs.into_iter().zip(results.into_iter().map(Some)));
            }
        }
        Ok(known(self, value).unwrap_or(value))
    }

    /// [`Self::forward`], in this dtype.
    pub fn forward_as(&mut self, value: Value, dtype: DType) -> Result<Value> {
        let value = self.forward(value)?;
        if let Some(&cast) = self.casts.get(&(value, dtype)) {
            return Ok(cast);
        }
        let cast = self.converted(value, dtype)?;
        self.casts.insert((value, dtype), cast);
        Ok(cast)
    }

    /// [`Self::forward`], in f32.
    pub fn wide(&mut self, value: Value) -> Result<Value> {
        self.forward_as(value, DType::F32)
    }

    /// [`Self::forward`], in f32 if it is in a block format.
    pub fn decoded(&mut self, value: Value) -> Result<Value> {
        if self.ty(value)?.dtype.is_block() { self.wide(value) } else { self.forward(value) }
    }

    pub fn converted(&mut self, x: Value, dtype: DType) -> Result<Value> {
        if self.ty(x)?.dtype == dtype { Ok(x) } else { self.cast(x, dtype) }
    }

    pub fn shape(&self, value: Value) -> Result<Vec<usize>> {
        Ok(self.ty(value)?.shape.to_vec())
    }

    /// The extents of a value whose rank the op's declaration fixes.
    pub fn extents<const N: usize>(&self, value: Value) -> Result<[usize; N]> {
        let shape = &self.ty(value)?.shape;
        Ok(std::array::from_fn(|axis| shape[axis]))
    }

    pub fn view(&mut self, x: Value, shape: &[usize]) -> Result<Value> {
        if self.ty(x)?.shape == shape {
            return Ok(x);
        }
        self.reshape(x, shape.iter().map(|&extent| extent as i64).collect())
    }

    pub fn shaped_like(&mut self, x: Value, model: Value) -> Result<Value> {
        self.view(x, &self.shape(model)?)
    }

    /// All the rows of x, as one matrix.
    pub fn as_matrix(&mut self, x: Value) -> Result<Value> {
        let ty = self.ty(x)?;
        self.view(x, &[ty.outer_shape().iter().product(), ty.row_len()])
    }

    /// Swaps the last two axes.
    pub fn transpose(&mut self, x: Value) -> Result<Value> {
        let rank = self.ty(x)?.rank() as i64;
        self.permute(x, (0..rank - 2).chain([rank - 1, rank - 2]).collect())
    }

    pub fn part(&mut self, x: Value, axis: usize, range: Range<usize>) -> Result<Value> {
        self.slice(x, axis as i64, range.start as i64, range.end as i64)
    }

    /// x·scale + bias.
    pub fn affine(&mut self, x: Value, scale: f32, bias: f32) -> Result<Value> {
        self.op(Op::Unary { f: Unary::Scale { scale, bias }, x })
    }

    /// 1 where a > b, else 0.
    pub fn greater(&mut self, a: Value, b: Value) -> Result<Value> {
        self.sub(a, b).and_then(|difference| self.step(difference))
    }

    /// The dot products of the rows of a and b: `[…,1]`.
    pub fn dots(&mut self, a: Value, b: Value) -> Result<Value> {
        self.mul(a, b).and_then(|products| self.sum_rows(products))
    }

    pub fn zeros_like(&mut self, model: Value) -> Result<Value> {
        let shape = self.shape(model)?;
        self.fill(shape, 0.0, DType::F32)
    }

    /// A constant matrix whose values come from their rows and columns. It takes memory only once a
    /// plan has found room for it.
    pub fn table(
        &mut self,
        [rows, columns]: [usize; 2],
        value: impl Fn(usize, usize) -> f32 + Send + Sync + 'static,
    ) -> Result<Value> {
        let fill = move |bytes: &mut [u8]| {
            for (at, bytes) in bytes.as_chunks_mut().0.iter_mut().enumerate() {
                *bytes = value(at / columns, at % columns).to_ne_bytes();
            }
        };
        let table = Constant::computed(TensorType::new(DType::F32, [rows, columns]), fill)?;
        Ok(self.constant("table", table))
    }

    /// The rows `ids` of a matrix, with zeros for an id of −1.
    pub fn rows_or_zeros(&mut self, matrix: Value, ids: Value) -> Result<Value> {
        let padded = self.pad(matrix, vec![1, 0], vec![0, 0])?;
        let shifted = self.cast(ids, DType::F32).and_then(|ids| self.affine(ids, 1.0, 1.0))?;
        let shifted = self.cast(shifted, DType::I32)?;
        self.get_rows(padded, shifted)
    }
}

impl Drop for Tape<'_> {
    fn drop(&mut self) {
        self.graph.set_scope("");
    }
}

impl Deref for Tape<'_> {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        self.graph
    }
}

impl DerefMut for Tape<'_> {
    fn deref_mut(&mut self) -> &mut Graph {
        self.graph
    }
}
