//! A subgraph as pieces, each one ggml graph. Before a piece starts, the plugin fills the tables that
//! it is the first to read, and looks whether the run was cancelled.
//!
//! A piece ends where a node needs indices that it computes, and after a bounded amount of work. Its
//! graph is built again when a table's form changes: in decoding, once in 256 tokens.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use opdock_sdk::{
    BufferId, Buffers, Cancel, DeviceKind, Error, Group, Node, Op, Result, Subgraph, Usage,
};

use crate::adapter::Adapter;
use crate::buffer::Buffer;
use crate::builder::{Builder, Memory, TENSORS_PER_NODE};
use crate::device::Backend;
use crate::kernels;
use crate::library::Context;
use crate::library::api::RawGraph;
use crate::select::select;
use crate::tables::{Form, Table};

/// A table's place. Nodes that want the same table share one, such as all layers their mask.
pub struct Slot {
    pub table: Table,
    /// Bytes into [`Bound::tables`].
    pub offset: usize,
    /// That of its latest values.
    pub form: Form,
    /// Its first reader, who is named for a bad index.
    node: String,
}

/// The memory that an executable is bound to.
pub struct Bound {
    buffers: HashMap<BufferId, Arc<Buffer>>,
    /// The plugin's own, because the host reuses a node's scratch while earlier nodes run.
    tables: Option<Buffer>,
    pub slots: Vec<Slot>,
}

impl Bound {
    pub fn buffer(&self, id: BufferId) -> &Buffer {
        &self.buffers[&id]
    }

    pub fn tables(&self) -> &Buffer {
        self.tables.as_ref().expect("an executable with slots has their buffer")
    }

    /// The backend must be idle.
    fn fill(&mut self, index: usize) -> Result<()> {
        let Slot { table, offset, node, .. } = &self.slots[index];
        let mut spans = Vec::new();
        for source in table.sources() {
            let mut span = vec![0; source.byte_range().len()];
            self.buffer(source.buffer).read(source.offset, &mut span)?;
            spans.push(span);
        }
        let mut bytes = Vec::new();
        let form = table.fill(&spans, &mut bytes).ok_or_else(|| Error::bad_index(node))?;
        match table {
            Table::Weight(weight) => self.tables().write_weight(*offset, weight, &bytes)?,
            _ => self.tables().write(*offset, &bytes)?,
        }
        self.slots[index].form = form;
        Ok(())
    }
}

#[derive(Default)]
struct Piece {
    /// Each node, and the slots that it reads.
    groups: Vec<(Group, Vec<usize>)>,
    /// The slots that no earlier piece reads.
    fills: Range<usize>,
    built: Option<Built>,
}

/// A piece's graph for these forms of its tables.
struct Built {
    forms: Vec<Form>,
    /// `None` where there is nothing to do, which some backends assert against.
    graph: Option<RawGraph>,
    _context: Context<'static>,
}

impl Piece {
    fn forms<'a>(&'a self, bound: &'a Bound) -> impl Iterator<Item = &'a Form> {
        self.groups.iter().flat_map(|(_, slots)| slots).map(|&slot| &bound.slots[slot].form)
    }

    fn graph(&mut self, adapter: &Adapter, bound: &Bound) -> Result<Option<RawGraph>> {
        if let Some(built) = self.built.as_ref().filter(|built| self.forms(bound).eq(&built.forms))
        {
            return Ok(built.graph);
        }
        let tensors = self.groups.len() * TENSORS_PER_NODE;
        let (context, mut ops) = (Context::new(&adapter.ggml.api, tensors), Vec::new());
        for (group, slots) in &self.groups {
            let mut builder = Builder::new(adapter, &context, Memory::Bound { bound, slots });
            let node = &group.nodes[0];
            let sketch = kernels::build(&mut builder, node).and_then(|()| builder.finish());
            let sketch = sketch.map_err(|why| Error::unsupported(format_args!("{node}: {why}")))?;
            sketch.place(adapter, bound, group.scratch)?;
            ops.extend(sketch.ops);
        }
        let graph = (!ops.is_empty()).then(|| context.graph(tensors, ops.into_iter()));
        self.built =
            Some(Built { forms: self.forms(bound).cloned().collect(), graph, _context: context });
        Ok(graph)
    }
}

/// A compiled subgraph.
pub struct Executable {
    adapter: Arc<Adapter>,
    pieces: Vec<Piece>,
    bound: Bound,
}

impl Executable {
    pub(crate) fn compile(
        adapter: &Arc<Adapter>,
        subgraph: &Subgraph,
        buffers: &Buffers<Arc<Buffer>>,
        cancel: Cancel,
    ) -> Result<Self> {
        let mut cutter = Cutter::default();
        let mut used = HashMap::new();
        for group in &subgraph.groups {
            cancel.check()?;
            cutter.add(adapter, group)?;
            let ids =
                group.nodes[0].tensors().map(|tensor| tensor.buffer).chain([group.scratch.buffer]);
            used.extend(ids.filter_map(|id| Some((id, buffers.get(id)?.clone()))));
        }
        let Cutter { pieces, slots, table_bytes, .. } = cutter;
        let tables = (table_bytes > 0).then(|| Buffer::allocate(adapter, table_bytes, Usage::Work));
        let mut bound = Bound { buffers: used, tables: tables.transpose()?, slots };
        for slot in 0..bound.slots.len() {
            if matches!(bound.slots[slot].table, Table::Literal(..)) {
                bound.fill(slot)?;
            }
        }
        Ok(Self { adapter: adapter.clone(), pieces, bound })
    }

    pub(crate) fn run(&mut self, backend: &mut Backend, cancel: Cancel) -> Result<()> {
        for piece in &mut self.pieces {
            backend.finish();
            cancel.check()?;
            for slot in piece.fills.clone() {
                if !matches!(self.bound.slots[slot].table, Table::Literal(..)) {
                    self.bound.fill(slot)?;
                }
            }
            let Some(graph) = piece.graph(&self.adapter, &self.bound)? else { continue };
            // SAFETY: the graph is replaced only while the backend is idle, as it is when the device
            // drops an executable.
            unsafe { backend.start(graph) }?;
        }
        Ok(())
    }
}

/// Cuts nodes into pieces, and gives their tables slots.
#[derive(Default)]
struct Cutter {
    pieces: Vec<Piece>,
    slots: Vec<Slot>,
    table_bytes: usize,
    /// The slots whose sources no node has written since.
    current: Vec<usize>,
    /// The storages that the last piece writes, and its work.
    written: HashSet<u32>,
    work: usize,
}

impl Cutter {
    fn add(&mut self, adapter: &Adapter, group: &Group) -> Result<()> {
        let node = &group.nodes[0];
        let tables = select(adapter, node)?.tables;
        let waits = tables
            .iter()
            .flat_map(Table::sources)
            .any(|source| self.written.contains(&source.storage));
        if waits || self.pieces.is_empty() || self.work > most_work(adapter.kind) {
            self.pieces
                .push(Piece { fills: self.slots.len()..self.slots.len(), ..Piece::default() });
            self.written.clear();
            self.work = 0;
        }
        let slots = tables.into_iter().map(|table| self.slot(adapter, table, node)).collect();
        let piece = self.pieces.last_mut().expect("there is one now");
        piece.groups.push((group.clone(), slots));
        piece.fills.end = self.slots.len();
        self.work += work(node);
        for output in &node.outputs {
            self.written.insert(output.storage);
            let is_stale =
                |slot: &Slot| slot.table.sources().any(|source| source.storage == output.storage);
            self.current.retain(|&slot| !is_stale(&self.slots[slot]));
        }
        Ok(())
    }

    fn slot(&mut self, adapter: &Adapter, table: Table, node: &Node) -> usize {
        if let Some(&slot) = self.current.iter().find(|&&slot| self.slots[slot].table == table) {
            return slot;
        }
        let form = table.widest(false);
        let (ty, offset) = (table.ty(&form), self.table_bytes);
        let bytes = adapter.own_size(&ty).unwrap_or(ty.bytes());
        self.table_bytes += bytes.next_multiple_of(adapter.alignment);
        self.current.push(self.slots.len());
        self.slots.push(Slot { table, offset, form, node: node.to_string() });
        self.slots.len() - 1
    }
}

/// Roughly the node's multiplications. Reading or writing a value counts as a few.
fn work(node: &Node) -> usize {
    let terms = match node.op() {
        Ok(Op::MulMat { w, .. } | Op::MulMatId { w, .. }) => w.row_len(),
        Ok(Op::OutProd { a, .. }) => a.shape[a.rank() - 2],
        Ok(Op::Conv2d { w, .. }) => w.len() / w.shape[0],
        Ok(Op::FlashAttn { k, .. }) => k.shape[1],
        Ok(Op::GatedDeltaNet { q, .. }) => 4 * q.row_len(),
        _ => 8,
    };
    node.output().len() * terms
}

/// The work of a piece: a fraction of a second, and far more than waiting for it costs.
fn most_work(kind: DeviceKind) -> usize {
    match kind {
        DeviceKind::Cpu | DeviceKind::Software => 1 << 30,
        DeviceKind::DiscreteGpu => 1 << 37,
        _ => 1 << 34,
    }
}
