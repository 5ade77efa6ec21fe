//! Reductions down the columns of a matrix: the host's side of shaders/vulkan/columns.comp.

use opdock_sdk::{DType, TensorType};
use opdock_shaders as shaders;

use super::walk::Operand;
use crate::dispatch::{Dispatch, Kernel, Span};
use crate::driver::adapter::Caps;

/// The threads that read one row together, a quad each.
const LANES: usize = 16;
/// The rows of a part: enough for every load that the threads start at once, and few enough for
/// lavapipe's loops.
const LEAST_PART: usize = 64;
const LARGEST_PART: usize = 1 << 14;

#[derive(Clone, Copy)]
pub enum Reduction<'a> {
    Sum,
    /// With the same column of a matrix that lies alike.
    Dot(&'a Span),
    /// The largest magnitude, or a NaN.
    Largest,
}

/// A matrix of floats whose rows are dense, aligned quads.
#[derive(Clone)]
pub struct Columns {
    pub span: Span,
    pub dtype: DType,
    pub rows: usize,
    pub columns: usize,
    /// The bytes between rows.
    pub pitch: usize,
}

impl Columns {
    /// The matrix whose columns are the rows of this tensor, if it lies so.
    pub fn of_transposed(ty: &TensorType, strides: &[usize], span: Span) -> Option<Self> {
        let (&rows, outer) = ty.shape.split_last()?;
        let mut long_axes = (0..outer.len()).filter(|&axis| outer[axis] != 1);
        let (Some(axis), None) = (long_axes.next(), long_axes.next()) else { return None };
        let (dtype, columns, pitch) = (ty.dtype, outer[axis], strides[outer.len()]);
        let has_quads =
            Operand::new(&span, [pitch, strides[axis]]).has_aligned_quads(dtype, columns);
        let fits = u32::try_from(pitch).is_ok() && rows < 1 << 31;
        (has_quads && fits && !ty.is_empty()).then_some(Self { span, dtype, rows, columns, pitch })
    }

    /// Appends the dispatches that leave an f32 for each column in `out`.
    pub fn reduce(&self, kernel: &mut Kernel, reduction: Reduction, out: &Span, caps: &Caps) {
        let Self { ref span, dtype, rows, columns, pitch } = *self;
        let across = columns.div_ceil(4 * LANES);
        let to_fill = if rows <= 4 * LEAST_PART { 1 } else { (8 * caps.cores).div_ceil(across) };
        let part_rows = rows.div_ceil(to_fill).next_multiple_of(LEAST_PART).min(LARGEST_PART);
        let parts = rows.div_ceil(part_rows);
        let results = if parts == 1 { out.clone() } else { kernel.scratch(4 * parts * columns) };
        let (kind, other, of_parts) = match reduction {
            Reduction::Sum => (0, None, Reduction::Sum),
            Reduction::Dot(other) => (1, Some(other), Reduction::Sum),
            Reduction::Largest => (2, None, Reduction::Largest),
        };
        kernel.push(
            Dispatch::new(&shaders::COLUMNS, parts * across)
                .constants([dtype.code(), kind, LANES as u32])
                .read(span)
                .read_optional(other)
                .write(&results)
                .uints([pitch, rows, columns / 4, part_rows]),
        );
        if parts > 1 {
            Self { span: results, dtype: DType::F32, rows: parts, columns, pitch: 4 * columns }
                .reduce(kernel, of_parts, out, caps);
        }
    }
}
