//! Says one node in ggml's ops. Kernels use it twice: with no memory, to learn whether the backend
//! takes the node and what it needs; then over an executable's buffers.
//!
//! Each node gets tensors of its own for its operands. ggml therefore sees no edges between nodes,
//! and fuses none: the host's reuse of memory allows only the fusions that it was told of.

mod constructors;
mod operands;

use opdock_sdk::{BufferId, DType, DeviceKind, Error, Precision, Refusal, Result, Scratch, Tensor};

pub use self::constructors::{Constructors, Made};
pub use self::operands::{fold, four, permuted, sliced};
use crate::adapter::Adapter;
use crate::executable::Bound;
use crate::library::api;
use crate::library::{Context, RawTensor, Shape, dense_strides, text};
use crate::tables::{Form, Table};

/// More tensors than any kernel makes.
pub const TENSORS_PER_NODE: usize = 96;

/// What a builder's tensors will live in.
#[derive(Clone, Copy)]
pub enum Memory<'a> {
    /// Nothing. Each table has its widest form.
    None { irregular: bool },
    /// An executable's buffers; the node's tables are in these slots.
    Bound { bound: &'a Bound, slots: &'a [usize] },
}

/// Where a tensor's values are.
enum Home {
    /// In one of the host's tensors: its buffer, offset and bytes.
    Host(BufferId, usize, usize),
    /// So far into the executable's tables.
    Table(usize),
    Scratch,
    /// In the tensor that it is a view of.
    View,
}

pub struct Builder<'a> {
    pub adapter: &'a Adapter,
    context: &'a Context<'static>,
    memory: Memory<'a>,
    sketch: Sketch,
}

/// A node's ops, before they have memory.
pub struct Sketch {
    /// In running order.
    pub ops: Vec<RawTensor>,
    pub tables: Vec<Table>,
    pub precision: Precision,
    pub scratch: usize,
    /// A view comes after its source.
    homes: Vec<(RawTensor, Home)>,
}

impl<'a> Builder<'a> {
    pub fn new(adapter: &'a Adapter, context: &'a Context<'static>, memory: Memory<'a>) -> Self {
        let (ops, tables, homes) = Default::default();
        let sketch = Sketch { ops, tables, precision: Precision::Full, scratch: 0, homes };
        Self { adapter, context, memory, sketch }
    }

    /// Refuses the node unless the backend supports each of its ops.
    pub fn finish(mut self) -> Result<Sketch, Refusal> {
        let adapter = self.adapter;
        if let Some(&op) = self.sketch.ops.iter().find(|&&op| !adapter.supports(op)) {
            // SAFETY: the tensor is alive, and the name is static.
            let name = unsafe { text((adapter.ggml.api.op_desc)(op)) };
            return Err(Refusal::because(format!("{} does not support this {name}", adapter.name)));
        }
        let scratch = self.sketch.homes.iter().filter(|(_, home)| matches!(home, Home::Scratch));
        self.sketch.scratch = scratch.map(|&(tensor, _)| scratch_size(adapter, tensor)).sum();
        Ok(self.sketch)
    }

    pub fn is_cpu(&self) -> bool {
        self.adapter.kind == DeviceKind::Cpu
    }

    /// Claims only reduced precision for the node.
    pub fn reduce_precision(&mut self) {
        self.sketch.precision = Precision::Reduced;
    }

    /// The same, except on ggml's CPU. Its other backends use approximate functions, and may compute
    /// in 16 bits.
    pub fn reduce_precision_off_cpu(&mut self) {
        if !self.is_cpu() {
            self.reduce_precision();
        }
    }

    fn add_tensor(&mut self, tensor: RawTensor, home: Home) -> RawTensor {
        self.sketch.homes.push((tensor, home));
        tensor
    }

    fn add_op(&mut self, op: RawTensor) -> RawTensor {
        self.sketch.ops.push(op);
        self.add_tensor(op, if op.is_view() { Home::View } else { Home::Scratch })
    }

    /// A dense tensor in scratch, with no values yet.
    pub fn temporary(&mut self, dtype: DType, shape: Shape) -> RawTensor {
        self.add_tensor(self.context.tensor(dtype, shape), Home::Scratch)
    }

    /// A tensor with no memory, for an op that takes only its shape.
    pub fn pattern(&mut self, shape: Shape) -> RawTensor {
        self.context.tensor(DType::F32, shape)
    }

    pub fn view(&mut self, x: RawTensor, shape: Shape, strides: Shape, offset: usize) -> RawTensor {
        let strides = operands::tidied(x.dtype(), shape, strides);
        self.add_tensor(self.context.view(x, shape, strides, offset), Home::View)
    }

    /// `x` is dense.
    pub fn reshape(&mut self, x: RawTensor, shape: Shape) -> RawTensor {
        assert_eq!(
            x.shape().iter().product::<usize>(),
            shape.iter().product(),
            "a reshape's sizes"
        );
        if x.shape() == shape { x } else { self.view(x, shape, dense_strides(x.dtype(), shape), 0) }
    }

    /// A dense copy of `x` with its last two axes exchanged.
    pub fn transpose(&mut self, x: RawTensor) -> Result<RawTensor, Refusal> {
        let exchanged = |[a, b, c, d]: Shape| [a, b, d, c];
        let view = self.view(x, exchanged(x.shape()), exchanged(x.strides()), 0);
        self.cont(view)
    }

    /// What the table's latest values mean for the graph.
    pub fn form(&mut self, table: &Table) -> Form {
        self.slot(table).0
    }

    /// The table's form and its offset. It is checked in each run, whether or not an op reads it.
    fn slot(&mut self, table: &Table) -> (Form, usize) {
        self.sketch.tables.push(table.clone());
        match self.memory {
            Memory::None { irregular } => (table.widest(irregular), 0),
            Memory::Bound { bound, slots } => {
                let mut slots = slots.iter().map(|&slot| &bound.slots[slot]);
                let slot = slots.find(|slot| slot.table == *table).expect("`select` listed it");
                (slot.form.clone(), slot.offset)
            }
        }
    }

    /// The table's values, in this shape.
    pub fn table(&mut self, table: &Table, shape: Shape) -> RawTensor {
        let (form, offset) = self.slot(table);
        let ty = table.ty(&form);
        assert_eq!(ty.len(), shape.iter().product(), "a table's size");
        self.add_tensor(self.context.tensor(ty.dtype, shape), Home::Table(offset))
    }

    /// Ids below `count`, in this shape.
    pub fn ids(&mut self, ids: &Tensor, count: usize, shape: Shape) -> RawTensor {
        self.table(&Table::Ids { ids: ids.clone(), bounds: 0..count as i64 }, shape)
    }

    /// One f32.
    pub fn literal(&mut self, value: f32) -> RawTensor {
        self.table(&Table::Literal(DType::F32, value.to_le_bytes().to_vec()), [1; 4])
    }

    /// A row of ids that never change.
    pub fn literal_ids(&mut self, ids: impl Iterator<Item = usize>) -> RawTensor {
        let bytes: Vec<_> = ids.flat_map(|id| (id as i32).to_le_bytes()).collect();
        let shape = [1, 1, 1, bytes.len() / 4];
        self.table(&Table::Literal(DType::I32, bytes), shape)
    }

    /// A dense weight in the backend's own form: packed by the host, or else again in each run.
    fn own_weight(&mut self, weight: &Tensor) -> Result<RawTensor, Refusal> {
        let offset = (weight.layout == 0).then(|| self.slot(&Table::Weight(weight.clone())).1);
        let Memory::Bound { bound, .. } = self.memory else {
            return Ok(self.context.tensor(weight.dtype, four(&weight.shape)?));
        };
        let kept = match offset {
            Some(offset) => bound.tables().weight(offset, weight),
            None => bound.buffer(weight.buffer).weight(weight.offset, weight),
        };
        kept.map_err(|error| Refusal::because(error.message))
    }

    /// Makes the dense `x` the node's result, converting it if need be.
    pub fn store(&mut self, x: RawTensor, output: &Tensor) -> Result<(), Refusal> {
        assert_eq!(x.shape().iter().product::<usize>(), output.len(), "a result's size");
        let fits = x.dtype() == output.dtype
            && self.sketch.ops.contains(&x)
            && self.adapter.allocation_size(x) == output.bytes();
        let mut homes = self.sketch.homes.iter_mut();
        match homes.find(|(tensor, home)| fits && *tensor == x && matches!(home, Home::Scratch)) {
            Some((_, home)) => *home = Home::Host(output.buffer, output.offset, output.bytes()),
            None => {
                let to = self.leaf(output, x.shape());
                self.cpy(x, to)?;
            }
        }
        Ok(())
    }

    /// A dense tensor over the start of one of the host's.
    fn leaf(&mut self, x: &Tensor, shape: Shape) -> RawTensor {
        let bytes = x.dtype.row_bytes(shape.iter().product());
        self.add_tensor(self.context.tensor(x.dtype, shape), Home::Host(x.buffer, x.offset, bytes))
    }
}

fn scratch_size(adapter: &Adapter, tensor: RawTensor) -> usize {
    adapter.allocation_size(tensor).next_multiple_of(adapter.alignment)
}

impl Sketch {
    /// Gives every tensor its memory.
    pub fn place(&self, adapter: &Adapter, bound: &Bound, scratch: Scratch) -> Result<()> {
        if self.scratch > scratch.size {
            return Err(Error::internal("ggml wants more working memory for less work"));
        }
        let mut free = scratch.offset;
        for &(tensor, ref home) in &self.homes {
            match *home {
                Home::Host(id, offset, bytes) => {
                    bound.buffer(id).place_exactly(tensor, offset, bytes)?
                }
                Home::Table(offset) => bound.tables().place(tensor, offset)?,
                Home::Scratch => {
                    bound.buffer(scratch.buffer).place(tensor, free)?;
                    free += scratch_size(adapter, tensor);
                }
                Home::View => {
                    // SAFETY: the view is new, and its source has been placed.
                    let status = unsafe { (adapter.ggml.api.backend_view_init)(tensor) };
                    api::check(status, "place a view")?;
                }
            }
        }
        Ok(())
    }
}
