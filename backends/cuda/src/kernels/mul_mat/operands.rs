//! Brings the two sides of a product into the layouts that tensor_tiles.cu reads.

use opdock_sdk::{DType, Tensor, TensorType};

use super::{Norm, Product};
use crate::driver::adapter::Caps;
use crate::kernels::walk::has_aligned_runs;
use crate::kernels::{matrix_view, stride};
use crate::launch::{Kernel, Launch, Memory, Params, Span, View};
use crate::pack::{self, BAND_ROWS, Format, STEP};

/// Finds the scale of each column of a matrix.
fn column_scales(kernel: &mut Kernel, matrix: &Tensor, caps: &Caps) -> Span {
    let (rows, columns) = (matrix.shape[0], matrix.shape[1]);
    let strips = columns.div_ceil(64);
    let shares = (4 * caps.cores).div_ceil(strips).min(rows.div_ceil(128)).min(32);
    let scales = kernel.scratch(4 * columns.next_multiple_of(2));
    let partials = kernel.scratch(4 * 64 * strips * shares);
    kernel.push(
        Launch::new("mul_mat/column_scales", strips, 256)
            .times(shares)
            .needs_cache()
            .constant("BOUNDS", 256)
            .constant("VECTORS", has_aligned_runs(matrix))
            .dtype("X", matrix.dtype)
            .view("x", matrix)
            .write("scales", &scales)
            .write("partials", partials)
            .write("counters", Span { memory: Memory::Counters, bytes: 0..4 * strips })
            .uint("rows", rows)
            .uint("columns", columns),
    );
    scales
}

/// The scales that must be known before a product's sides are rewritten.
pub struct ColumnScales {
    pub w: Option<Span>,
    pub x: Option<Span>,
}

impl ColumnScales {
    pub fn find(kernel: &mut Kernel, product: &Product, caps: &Caps) -> Self {
        let scales_x = product.x_lies_in_columns() && product.tile_dtype() == DType::F16;
        Self {
            w: product.rescales_w().then(|| column_scales(kernel, product.w, caps)),
            x: scales_x.then(|| column_scales(kernel, &product.x, caps)),
        }
    }
}

/// The launch of pack_floats.cu, less its result.
fn pack_floats(w: &Tensor, transposes: bool, scales: Option<&Span>) -> Launch {
    let (is_packed, tile_len) = (w.layout != 0, Format::of(w.dtype).len);
    let words = !is_packed
        && w.dtype.is_float()
        && w.has_contiguous_rows()
        && [w.offset, stride(w, 1), 2 * w.row_len()].iter().all(|bytes| bytes.is_multiple_of(4));
    // Rows that become columns are filled up to whole tiles.
    let rows = w.shape[0].next_multiple_of(if transposes { 2 * STEP } else { BAND_ROWS });
    let (bands, band_tiles) = (rows / BAND_ROWS, w.row_len().div_ceil(tile_len));
    Launch::over("mul_mat/pack_floats", 32 * bands * band_tiles)
        .needs_cache()
        .dtype("W", w.dtype)
        .constant("PACKED", is_packed)
        .constant("WORDS", words)
        .constant("TRANSPOSES", transposes)
        .constant("RESCALES", scales.is_some())
        .view("w", matrix_view(w))
        .read_optional("scales", scales)
        .uint("rows", w.shape[0])
        .uint("columns", w.row_len())
        .uint("bands", bands)
        .uint("band_tiles", band_tiles)
}

/// Where `w`, the product's matrix or that of its `up`, lies once it is packed.
pub fn packed(kernel: &mut Kernel, product: &Product, w: &Tensor, scales: Option<&Span>) -> Span {
    if w.layout != 0 && !product.outer {
        return w.into();
    }
    if w.rank() == 2 && product.tile_dtype().is_float() {
        let ty = TensorType::new(product.tile_dtype(), [product.m(), product.k()]);
        let target = kernel.scratch(pack::packed_bytes(&ty));
        kernel.push(pack_floats(w, product.outer, scales).write("out", &target));
        return target;
    }
    let target = kernel.scratch(pack::packed_bytes(w));
    let source = View::from(w).with_strides(&[2, 1, 0].map(|back| stride(w, back)));
    kernel.push(pack::launch(w, source, target.clone()));
    target
}

/// x as stage_input.cu draws it.
pub struct Staged {
    pub values: Span,
    pub scales: Span,
    pub rows: usize,
    padded_k: usize,
}

impl Staged {
    pub fn reserve(
        kernel: &mut Kernel,
        rows: usize,
        padded_k: usize,
        scales: Option<Span>,
    ) -> Self {
        let values = kernel.scratch(2 * rows * padded_k);
        let scales = scales.unwrap_or_else(|| kernel.scratch(4 * rows));
        Self { values, scales, rows, padded_k }
    }

    fn written_by(&self, launch: Launch) -> Launch {
        launch.write("out", &self.values).write("scales", &self.scales).uint("rows", self.rows)
    }

    /// Writes the product's x. `places` are those of its rows, where experts have sorted them.
    pub fn fill(
        &self,
        kernel: &mut Kernel,
        product: &Product,
        norm: Option<Norm>,
        places: Option<&Span>,
    ) {
        let (x, brain) = (&product.x, Format::of(product.tile_dtype()).brain);
        if product.x_lies_in_columns() {
            return kernel.push(self.written_by(self.turning(x, brain)));
        }
        let threads = self.padded_k.div_ceil(32).next_power_of_two().clamp(32, 512);
        let launch = Launch::new("mul_mat/stage_input", product.result_rows(), threads);
        kernel.push(
            self.written_by(product.with_input(launch, norm))
                .constant("BOUNDS", 512)
                .constant("KEPT", 4)
                .read_optional("places", places)
                .uint("padded_k", self.padded_k)
                .uint("brain", brain),
        );
    }

    fn turning(&self, x: &Tensor, brain: bool) -> Launch {
        let (k, n) = (x.shape[0], x.shape[1]);
        Launch::new("mul_mat/stage_columns", n.div_ceil(128) * (self.padded_k / STEP), 256)
            .needs_cache()
            .constant("BOUNDS", 256)
            .constant("VECTORS", x.dtype == DType::F32 && has_aligned_runs(x))
            .constant("AS_BF16", brain)
            .view("x", x)
            .uint("k", k)
            .uint("n", n)
    }
}
