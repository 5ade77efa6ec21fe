//! A product's activations: normalised if that was fused, and encoded once for all who share them.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use half::bf16;
use opdock_sdk::DType;

use super::float::interleave;
use super::quantize::{BLOCK, quantize};
use super::weights::Encoding;
use crate::grid::Grid;
use crate::kernels::Kernel;
use crate::pool::{BadIndex, Tasks};
use crate::scratch::{Line, Scratch};
use crate::simd::{Floats, LANES, Simd, addresses, prefetch_range};
use crate::view::{Row, View};

/// Values that are encoded at a time: a block for each lane.
const PIECE: usize = LANES * BLOCK;

/// The bytes of a row that are asked for ahead. Another core often wrote them last.
const PREFETCHED: usize = 4096;

/// An `rms_norm`, and the multiplication by its gain.
#[derive(Clone)]
pub struct Norm {
    pub eps: f32,
    /// One row.
    pub gain: View,
}

/// Working memory for [`Input::encode`].
pub type Buffers = [[f32; PIECE]; 3];

/// The rows that the weights multiply.
#[derive(Clone)]
pub struct Input {
    pub x: View,
    pub norm: Option<Norm>,
}

impl Input {
    /// Whether the rows are already as `encoding` wants them.
    pub fn is_encoded(&self, encoding: Encoding) -> bool {
        encoding == Encoding::Floats
            && self.norm.is_none()
            && self.x.dtype == DType::F32
            && Grid::<f32>::of(&self.x).is_some()
    }

    /// Encodes one row into `out`.
    pub fn encode<S: Simd>(
        &self,
        s: S,
        row: usize,
        encoding: Encoding,
        out: &mut [f32],
        buffers: &mut Buffers,
    ) {
        let (row, len) = (self.x.row(row), self.x.row_len());
        s.vectorize(
            #[inline(always)]
            || {
                let [buffer, gains, normed] = buffers;
                let mut factor = s.zero();
                if let Some(norm) = &self.norm {
                    factor = s.splat((mean_square(s, row, len, buffer) + norm.eps).sqrt().recip());
                }
                for (index, out) in out.chunks_mut(encoding.words(PIECE)).enumerate() {
                    let (start, count) = (index * PIECE, PIECE.min(len - index * PIECE));
                    let mut values = row.floats(s, start, &mut buffer[..count]);
                    if let Some(norm) = &self.norm {
                        let gains = norm.gain.row(0).floats(s, start, &mut gains[..count]);
                        for at in (0..count).step_by(LANES) {
                            s.store(
                                s.load(&values[at..]) * factor * s.load(&gains[at..]),
                                &mut normed[at..],
                            );
                        }
                        values = &normed[..count];
                    }
                    match encoding {
                        Encoding::Floats => out.copy_from_slice(values),
                        Encoding::Pairs => {
                            let (out, padding) = cast_slice_mut(out).split_at_mut(count);
                            for (values, out) in values.chunks(LANES).zip(out.chunks_mut(LANES)) {
                                s.store(s.load(values), out);
                            }
                            padding.fill(bf16::ZERO);
                        }
                        Encoding::Bytes(rounding) => {
                            quantize(s, rounding, values, cast_slice_mut(out))
                        }
                    }
                }
            },
        );
    }
}

#[inline(always)]
fn mean_square<S: Simd>(s: S, row: Row, len: usize, buffer: &mut [f32; PIECE]) -> f32 {
    let mut total = 0.0;
    for start in (0..len).step_by(PIECE) {
        let mut sums = [s.zero(); 2];
        for values in row.floats(s, start, &mut buffer[..PIECE.min(len - start)]).chunks(LANES) {
            let values = s.load(values);
            sums = [sums[1], values.mul_add(values, sums[0])];
        }
        total += f64::from((sums[0] + sums[1]).sum());
    }
    (total / len as f64) as f32
}

/// The step that encodes an input for all threads.
pub struct Encode {
    input: Input,
    /// Each is `[rows, words]`.
    outputs: Vec<(Encoding, View)>,
    rows_per_task: usize,
    /// The input with its last two axes exchanged, where reading that way is contiguous.
    columns: Option<View>,
}

impl Encode {
    pub fn new(input: Input, outputs: Vec<(Encoding, View)>) -> Self {
        let x = &input.x;
        let only_floats = matches!(outputs[..], [(Encoding::Floats, _)]) && input.norm.is_none();
        let columns =
            (only_floats && !x.has_dense_rows()).then(|| x.swap_axes(x.rank() - 2, x.rank() - 1));
        let columns =
            columns.filter(|columns| columns.has_dense_rows() && columns.row_len() >= LANES);
        let rows_per_task =
            if columns.is_some() { LANES } else { (8192 / x.row_len().max(1)).max(1) };
        Self { input, outputs, rows_per_task, columns }
    }

    /// Copies sixteen rows of one batch by reading their columns, sixteen at a time.
    fn transpose<S: Simd>(&self, s: S, columns: &View, rows: Range<usize>) {
        let (len, per_batch) = (self.input.x.row_len(), columns.row_len());
        let (first_column, first_row) = (rows.start / per_batch * len, rows.start % per_batch);
        let (mut buffers, mut square) = ([[0.0; LANES]; LANES], [Line::default(); LANES]);
        for start in (0..len).step_by(LANES) {
            let mut sources: [&[f32]; LANES] = [&[]; LANES];
            for ((source, buffer), k) in sources.iter_mut().zip(&mut buffers).zip(start..len) {
                *source = columns.row(first_column + k).floats(s, first_row, buffer);
            }
            interleave(s, &sources, &mut square);
            for (row, line) in rows.clone().zip(&square) {
                self.outputs[0].1.row(row).write(s, start, &line.0[..LANES.min(len - start)]);
            }
        }
    }
}

// SAFETY: a task writes its own rows of the outputs, and reads only the input.
unsafe impl Kernel for Encode {
    const MULTIPLIES_BYTES: bool = true;

    fn tasks(&self) -> usize {
        self.input.x.rows().div_ceil(self.rows_per_task)
    }

    fn scratch(&self) -> usize {
        Scratch::bytes::<Buffers>(1)
    }

    fn run<S: Simd>(&self, s: S, tasks: &mut Tasks, mut scratch: Scratch) -> Result<(), BadIndex> {
        let buffers = &mut scratch.take(1)[0];
        let (count, len) = (self.input.x.rows(), self.input.x.row_len());
        for task in tasks {
            let rows = task * self.rows_per_task..count.min((task + 1) * self.rows_per_task);
            if let Some(columns) = &self.columns
                && rows.start % columns.row_len() + LANES <= columns.row_len()
            {
                self.transpose(s, columns, rows);
                continue;
            }
            for row in rows {
                if row + 2 < count
                    && let Some(bytes) = self.input.x.row(row + 2).as_slice::<u8>()
                {
                    prefetch_range(addresses(&bytes[..bytes.len().min(PREFETCHED)]));
                }
                for (encoding, output) in &self.outputs {
                    // SAFETY: the row is this task's.
                    let out =
                        unsafe { output.row(row).as_mut_slice() }.expect("temporaries are dense");
                    self.input.encode(s, row, *encoding, &mut out[..encoding.words(len)], buffers);
                }
            }
        }
        Ok(())
    }
}
