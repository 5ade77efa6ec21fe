//! Constants in the [panel](super::panel) layout: choosing it, filling it, and `get_rows` from it.

use opdock_sdk::{DType, Node, Op, Packing, Refusal, Tensor, TensorType};

use super::panel::{is_packable, pack_panel, unpack_row};
use super::weights::Panels;
use crate::grid::Grid;
use crate::kernels::Kernel;
use crate::pool::{BadIndex, Tasks};
use crate::program::Program;
use crate::scratch::Scratch;
use crate::simd::{LANES, Simd};
use crate::view::{Address, MAX_BLOCK, Row, View};

/// The code of the one private layout.
const PANEL_LAYOUT: u32 = 1;

/// The bytes `[batch, panel, 16 rows]` of a packed `[…,M,K]`.
fn packed_type(tensor: &TensorType) -> TensorType {
    let rows = tensor.shape[tensor.rank() - 2];
    let panel_words = LANES * tensor.dtype.row_bytes(tensor.row_len()) / 4;
    TensorType::new(DType::I32, [tensor.rows() / rows, rows.div_ceil(LANES), panel_words])
}

/// # Safety
/// As for [`View::new`], of the packed bytes.
unsafe fn panels_at(address: Address, tensor: &Tensor) -> Panels {
    let ty = packed_type(tensor);
    let strides = ty.dense_strides();
    // SAFETY: the caller's promise.
    let view = unsafe { View::new(address, ty, strides) };
    Panels { bytes: Grid::dense(&view), per_batch: view.shape[1] }
}

/// The panels of a packed tensor.
pub fn panels(tensor: &Tensor, program: &Program) -> Panels {
    // SAFETY: the host gave the constant the bytes that `choose` asked for.
    unsafe { panels_at(program.address(tensor), tensor) }
}

/// Whether every packed input of `node` is one that its kernel can read.
pub fn reads_packed(node: &Node, is_packed: impl Fn(&Tensor) -> bool) -> bool {
    let mut packed = node.inputs.iter().map(|input| input.as_ref().is_some_and(&is_packed));
    let first_may = match node.op() {
        Ok(Op::MulMat { w, precise, .. } | Op::MulMatId { w, precise, .. }) => {
            !(precise && w.dtype.is_block())
        }
        Ok(Op::GetRows { table, .. }) => table.rank() == 2,
        _ => false,
    };
    (packed.next() != Some(true) || first_may) && !packed.any(|packed| packed)
}

/// Packs a matrix that some product reads, unless padding its last panel would double its size.
pub fn choose(constant: &Tensor, consumers: &[Node]) -> Option<Packing> {
    let &[.., rows, _] = &constant.shape[..] else { return None };
    let is_worthwhile = rows > LANES / 2
        && !constant.is_empty()
        && consumers.iter().any(|node| node.op != "get_rows");
    let is_readable =
        consumers.iter().all(|node| reads_packed(node, |input| input.storage == constant.storage));
    (is_packable(constant.dtype) && is_worthwhile && is_readable).then(|| Packing {
        layout: PANEL_LAYOUT,
        bytes: packed_type(constant).bytes(),
        // Each call must bring whole panels, which start afresh in each batch.
        row_granule: if rows % LANES == 0 || rows == constant.rows() { LANES } else { rows },
    })
}

/// The step that stores some whole panels of a constant.
pub struct Pack {
    panels: Panels,
    dtype: DType,
    rows_per_batch: usize,
    /// The plain rows.
    source: Grid<u8>,
    first_row: usize,
}

impl Pack {
    /// # Safety
    /// `address` has the bytes that [`choose`] asked for. It and `rows` outlive the step's run.
    pub unsafe fn new(constant: &Tensor, address: Address, first_row: usize, rows: &[u8]) -> Self {
        let (dtype, row_len) = (constant.dtype, constant.row_len());
        let ty = TensorType::new(dtype, [rows.len() / dtype.row_bytes(row_len), row_len]);
        let strides = ty.dense_strides();
        // SAFETY: the caller's promise. The source is only read, and only as bytes.
        let (panels, source) = unsafe {
            (
                panels_at(address, constant),
                View::new(Address(rows.as_ptr().cast_mut()), ty, strides),
            )
        };
        Self {
            panels,
            dtype,
            rows_per_batch: constant.shape[constant.rank() - 2],
            source: Grid::dense(&source),
            first_row,
        }
    }

    /// The panel that holds a row.
    fn panel(&self, row: usize) -> usize {
        row / self.rows_per_batch * self.panels.per_batch + row % self.rows_per_batch / LANES
    }
}

// SAFETY: a task writes one panel.
unsafe impl Kernel for Pack {
    fn tasks(&self) -> usize {
        self.source
            .rows
            .checked_sub(1)
            .map_or(0, |last| self.panel(self.first_row + last) + 1 - self.panel(self.first_row))
    }

    fn run<S: Simd>(&self, s: S, tasks: &mut Tasks, _: Scratch) -> Result<(), BadIndex> {
        let Panels { bytes, per_batch } = &self.panels;
        for panel in tasks.map(|task| self.panel(self.first_row) + task) {
            let (batch, start) = (panel / per_batch, panel % per_batch * LANES);
            let mut rows: [&[u8]; LANES] = [&[]; LANES];
            for (slot, row) in rows.iter_mut().zip(start..self.rows_per_batch) {
                *slot = self
                    .source
                    .part(batch * self.rows_per_batch + row - self.first_row, 0..self.source.len);
            }
            // SAFETY: the panel is this task's.
            pack_panel(s, self.dtype, &rows, unsafe { bytes.part_mut(panel, 0..bytes.len) });
        }
        Ok(())
    }
}

/// Selects `get_rows` from a packed table, such as an embedding that is also the output matrix.
pub fn get_rows(
    table: &Tensor,
    ids: &Tensor,
    out: &Tensor,
    program: &mut Program,
) -> Result<(), Refusal> {
    let (panels, ids, out) = (panels(table, program), program.view(ids), program.view(out));
    program.push(GetRows { panels, dtype: table.dtype, table_rows: table.rows(), ids, out });
    Ok(())
}

struct GetRows {
    panels: Panels,
    dtype: DType,
    table_rows: usize,
    ids: View,
    out: View,
}

impl GetRows {
    #[inline(never)]
    fn copy<S: Simd>(&self, s: S, task: usize) -> Result<(), BadIndex> {
        let per_row = self.ids.row_len();
        let row = self.ids.row(task / per_row).index(task % per_row, self.table_rows)?;
        let panel = self.panels.bytes.part(row / LANES, 0..self.panels.bytes.len);
        // SAFETY: the row is this task's.
        let out: &mut [f32] =
            unsafe { self.out.row(task).as_mut_slice() }.expect("results are dense");
        let mut words = [0u32; MAX_BLOCK];
        for (piece, out) in
            panel.chunks(LANES * self.dtype.row_bytes(MAX_BLOCK)).zip(out.chunks_mut(MAX_BLOCK))
        {
            let bytes = &mut bytemuck::cast_slice_mut(&mut words)[..piece.len() / LANES];
            unpack_row(self.dtype, piece, row % LANES, bytes);
            Row::convert(s, self.dtype, bytes, out);
        }
        Ok(())
    }
}

// SAFETY: a task writes one row of the result.
unsafe impl Kernel for GetRows {
    fn tasks(&self) -> usize {
        self.ids.len()
    }

    fn run<S: Simd>(&self, s: S, tasks: &mut Tasks, _: Scratch) -> Result<(), BadIndex> {
        tasks.try_for_each(|task| self.copy(s, task))
    }
}
