//! Constants in the [panel](super::panel) layout: choosing it, filling it, and `get_rows` from it.

use opdock_sdk::{DType, Node, Op, Packing, Refusal, Tensor, TensorType};

use super::panel::{is_packable, pack_row, unpack_row};
use super::weights::Panels;
use crate::grid::Grid;
use crate::kernels::Kernel;
use crate::pool::{BadIndex, Step, Tasks};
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
        row_granule: 1,
    })
}

/// The step that stores `rows`, from `first_row` on, into a constant at `address`.
///
/// # Safety
/// `address` has the bytes that [`choose`] asked for. It and `rows` outlive the step's run.
pub unsafe fn pack(constant: &Tensor, address: Address, first_row: usize, rows: &[u8]) -> Step {
    // SAFETY: the caller's promise.
    let Panels { bytes: panels, per_batch: per_matrix } = unsafe { panels_at(address, constant) };
    let (dtype, per_batch) = (constant.dtype, constant.shape[constant.rank() - 2]);
    let row_bytes = dtype.row_bytes(constant.row_len());
    let (source, end) = (Address(rows.as_ptr().cast_mut()), first_row + rows.len() / row_bytes);

    let panel_of = move |row: usize| row / per_batch * per_matrix + row % per_batch / LANES;
    let first_panel = panel_of(first_row);
    let body = move |tasks: &mut Tasks, _: Scratch| {
        let source = &source;
        for panel in tasks.map(|task| first_panel + task) {
            let (batch_start, start) = (panel / per_matrix * per_batch, panel % per_matrix * LANES);
            let rows = first_row.max(batch_start + start)
                ..end.min(batch_start + per_batch.min(start + LANES));
            // SAFETY: each task has one panel.
            let out = unsafe { panels.part_mut(panel, 0..panels.len) };
            for row in rows {
                // SAFETY: the row is one of those given, which outlive the run.
                let bytes = unsafe {
                    std::slice::from_raw_parts(
                        source.0.add((row - first_row) * row_bytes),
                        row_bytes,
                    )
                };
                pack_row(dtype, bytes, row - batch_start - start, out);
            }
        }
        Ok(())
    };
    let tasks = if end > first_row { panel_of(end - 1) + 1 - first_panel } else { 0 };
    Step::new(tasks, Box::new(body))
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
