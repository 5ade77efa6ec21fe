//! Writing a case: its tensors and nodes, and random shapes and layouts for them.

use std::ops::RangeInclusive;

use fastrand::Rng;
use opdock_ops::{Attrs, DType, Op, TensorType};

use super::{FLOATS, INTEGERS};
use crate::case::{Case, Id, Leaf, Node, Role};
use crate::layout::Layout;
use crate::values::{Values, within};

/// A case being written. Its methods panic on an invalid graph, which is a fault of the kit.
pub(super) struct Draft {
    pub rng: Rng,
    case: Case,
}

impl Draft {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self { case: Case { seed: rng.u64(..), ..Case::default() }, rng }
    }

    /// Every result that no node reads becomes an output.
    pub fn finish(mut self) -> Case {
        if let Some(own) = &self.case.own {
            return Case { outputs: own.results.clone(), ..self.case };
        }
        let nodes = &self.case.nodes;
        let is_read = |id: &Id| nodes.iter().any(|node| node.inputs.contains(&Some(*id)));
        let results = nodes.iter().flat_map(|node| node.results.iter().copied());
        self.case.outputs.extend(results.filter(|id| !is_read(id)));
        self.case.outputs.sort_unstable();
        self.case.outputs.dedup();
        self.case
    }

    /// Makes an intermediate an output too.
    pub fn read(&mut self, id: Id) -> Id {
        self.case.outputs.push(id);
        id
    }

    /// Makes each intermediate so far an output, with this probability.
    pub fn read_intermediates(&mut self, share: f64) {
        let results = self.case.nodes.iter().flat_map(|node| node.results.iter().copied());
        self.case.outputs.extend(results.filter(|_| self.rng.f64() < share));
    }

    /// Has the device run this one node, in place of all those so far.
    pub fn stand_in(&mut self, own: Node) {
        self.case.own = Some(own);
    }

    /// A tensor that is no leaf, and that no node so far computes.
    pub fn tensor(&mut self, ty: TensorType) -> Id {
        self.case.types.push(ty);
        self.case.types.len() - 1
    }

    /// Demands that the results be exact.
    pub fn exactly(&mut self) {
        self.case.exact = true;
    }

    pub fn ty(&self, id: Id) -> &TensorType {
        &self.case.types[id]
    }

    pub fn op(&mut self, op: Op<Id>) -> Id {
        let inputs = op.inputs().into_iter().map(|input| input.copied()).collect();
        let mut node =
            Node { op: op.schema().name, inputs, attrs: op.attrs(), results: Vec::new() };
        let types = node.bind(|id| self.ty(id)).infer();
        let types =
            types.unwrap_or_else(|error| panic!("{}; then {}: {error}", self.case, node.op));
        let first = self.case.types.len();
        self.case.types.extend(types);
        node.results.extend(first..self.case.types.len());
        self.case.nodes.push(node);
        first
    }

    /// Adds an op that has no attributes.
    pub fn call<const N: usize>(&mut self, op: &str, inputs: [Id; N]) -> Id {
        self.op(Op::parse(op, inputs.map(Some), &Attrs::new()).expect("the op needs no attribute"))
    }

    pub fn reshape(&mut self, x: Id, shape: &[usize]) -> Id {
        self.op(Op::Reshape { x, shape: shape.iter().map(|&extent| extent as i64).collect() })
    }

    /// Swaps the first two of three axes.
    pub fn swap_outer(&mut self, x: Id) -> Id {
        self.op(Op::Permute { x, axes: vec![1, 0, 2] })
    }

    pub fn leaf(&mut self, role: Role, ty: TensorType, values: Values, layout: Layout) -> Id {
        let id = self.tensor(ty);
        self.case.leaves.push(Leaf { id, role, values, layout });
        id
    }

    /// A dense tensor in the given role.
    pub fn dense(&mut self, role: Role, dtype: DType, shape: &[usize], values: Values) -> Id {
        self.leaf(role, TensorType::new(dtype, shape), values, Layout::Dense)
    }

    /// A dense f32 input in ±1.
    pub fn activations(&mut self, shape: &[usize]) -> Id {
        self.dense(Role::Input, DType::F32, shape, within(1.0))
    }

    /// An input that is dense half the time, and otherwise a view.
    pub fn input(&mut self, dtype: DType, shape: &[usize], values: Values) -> Id {
        let ty = TensorType::new(dtype, shape);
        let layout = self.layout(&ty);
        self.leaf(Role::Input, ty, values, layout)
    }

    /// The same, of some float dtype.
    pub fn floats(&mut self, shape: &[usize], values: Values) -> Id {
        let dtype = self.float();
        self.input(dtype, shape, values)
    }

    /// The same, of some integer dtype.
    pub fn indices(&mut self, shape: &[usize], values: Values) -> Id {
        let dtype = self.pick(&INTEGERS);
        self.input(dtype, shape, values)
    }

    /// A dense constant, which plugins may pack, or else any input.
    pub fn weights(&mut self, dtype: DType, shape: &[usize], values: Values) -> Id {
        match self.rng.bool() {
            true => self.dense(Role::Constant, dtype, shape, values),
            false => self.input(dtype, shape, values),
        }
    }

    /// State, or else an input, which must be copied before it is updated.
    pub fn updated(&mut self, dtype: DType, shape: &[usize], values: Values) -> Id {
        match self.one_in(3) {
            true => self.input(dtype, shape, values),
            false => self.dense(Role::State, dtype, shape, values),
        }
    }

    /// Random ids below `count`.
    pub fn ids(&mut self, shape: &[usize], count: usize) -> Id {
        let ids = Values::indices((0..shape.iter().product()).map(|_| self.rng.usize(..count)));
        self.indices(shape, ids)
    }

    /// The `valid` ids with one replaced by an id that is neither −1 nor below `count`.
    pub fn bad_ids(&mut self, shape: &[usize], mut valid: Vec<f64>, count: usize) -> Id {
        let dtype = self.pick(&INTEGERS);
        // Cut to 32 bits, the last of these would be in range.
        let far = if dtype == DType::I64 { 2f64.powi(32) } else { i32::MIN.into() };
        let at = self.rng.usize(..valid.len());
        valid[at] = self.pick(&[count as f64, count as f64 + 7.0, -2.0, i32::MAX.into(), far]);
        self.input(dtype, shape, Values::List(valid))
    }

    /// `len` different numbers below `count`, in any order.
    pub fn distinct(&mut self, len: usize, count: usize) -> Vec<f64> {
        let mut all: Vec<_> = (0..count).map(|i| i as f64).collect();
        self.rng.shuffle(&mut all);
        all[..len].to_vec()
    }

    fn layout(&mut self, ty: &TensorType) -> Layout {
        let (rank, block) = (ty.rank(), ty.dtype.block_len());
        let kind = self.rng.usize(..10);
        match kind {
            0..5 => return Layout::Dense,
            _ if kind == 5 || rank == 0 => return Layout::Shifted(block * self.size(1..=7)),
            _ => {}
        }
        let (mut margins, mut order) = (vec![0; rank], Vec::from_iter(0..rank));
        if kind != 9 {
            margins[self.rng.usize(..rank)] = 1;
            margins[rank - 1] = block * self.size(0..=3);
        }
        // Rows stay contiguous for kinds 6 and 7.
        let movable = if kind < 8 || block > 1 { rank - 1 } else { rank };
        self.rng.shuffle(&mut order[..movable]);
        Layout::Strided { margins, order }
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())].clone()
    }

    pub fn one_in(&mut self, n: usize) -> bool {
        self.rng.usize(..n) == 0
    }

    /// What `make` makes, half the time.
    pub fn maybe<T>(&mut self, make: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.rng.bool().then(|| make(self))
    }

    pub fn size(&mut self, range: RangeInclusive<usize>) -> usize {
        self.rng.usize(range)
    }

    /// A float dtype; f32 half the time.
    pub fn float(&mut self) -> DType {
        if self.one_in(4) { DType::F32 } else { self.pick(&FLOATS) }
    }

    /// From 1 to `most`: as likely small as large, and often at or beside a power of two, where
    /// vectors and tiles end.
    pub fn extent(&mut self, most: usize) -> usize {
        let power = 1 << self.rng.u32(..=most.max(1).ilog2());
        let extent = match self.rng.usize(..6) {
            0 | 1 => power,
            2 => power + 1,
            3 => power - 1,
            _ => self.rng.usize(power..2 * power),
        };
        extent.clamp(1, most.max(1))
    }

    /// The same, but now and then 0.
    pub fn extent_or_empty(&mut self, most: usize) -> usize {
        if self.one_in(40) { 0 } else { self.extent(most) }
    }

    /// A row of whole blocks, up to `most` values or two blocks.
    pub fn row(&mut self, dtype: DType, most: usize) -> usize {
        dtype.block_len() * self.extent((most / dtype.block_len()).max(2))
    }

    /// Up to `rank` outer axes that hold at most `most` rows, or now and then none.
    pub fn outer(&mut self, rank: usize, mut most: usize) -> Vec<usize> {
        let mut shape = Vec::new();
        for _ in 0..self.size(0..=rank) {
            let extent = self.extent_or_empty(most.min(40));
            most /= extent.max(1);
            shape.insert(0, extent);
        }
        shape
    }

    /// A shape of about `most` values or fewer, with rows of whole blocks. Its rank is 1 to 4, or
    /// now and then up to 8.
    pub fn shape(&mut self, dtype: DType, most: usize) -> Vec<usize> {
        let row = if self.one_in(60) { 0 } else { self.row(dtype, most / 2) };
        let rank = if self.one_in(12) { 7 } else { 3 };
        [self.outer(rank, (most / row.max(1)).max(4)), vec![row]].concat()
    }

    /// The same, or now and then rank 0.
    pub fn shape_or_scalar(&mut self, dtype: DType, most: usize) -> Vec<usize> {
        if self.one_in(40) && !dtype.is_block() { Vec::new() } else { self.shape(dtype, most) }
    }

    /// A shape that broadcasts to `shape` as in NumPy.
    pub fn broadcastable(&mut self, shape: &[usize]) -> Vec<usize> {
        let dropped = if self.one_in(3) { self.size(0..=shape.len()) } else { 0 };
        shape[dropped..].iter().map(|&extent| if self.one_in(3) { 1 } else { extent }).collect()
    }
}
