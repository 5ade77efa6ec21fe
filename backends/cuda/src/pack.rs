//! Packs weights, on the device, into the layout that shaders/cuda/include/packed.cuh draws.

use opdock_sdk::{DType, Node, Op, Packing, Tensor, TensorType};

use crate::driver::adapter::Caps;
use crate::driver::transfers::STAGING_BYTES;
use crate::launch::{Launch, Memory, Params, Span, View};

/// The layout's code in [`Tensor::layout`].
pub const TILES: u32 = 1;
pub const BAND_ROWS: usize = 16;
/// The values along K in a step of a tile.
pub const STEP: usize = 64;

/// The `Format` of packed.cuh.
#[derive(Clone, Copy)]
pub struct Format {
    /// The values of a row in one tile.
    pub len: usize,
    /// The size of a tile.
    pub bytes: usize,
    /// It multiplies as bf16.
    pub brain: bool,
}

impl Format {
    /// `dtype` is a 16-bit float or a block format.
    pub fn of(dtype: DType) -> Self {
        use DType::*;
        let (code_bits, header_words) = match dtype {
            Q1_0 => (1, 1),
            Q2_K => (2, 5),
            Q3_K => (3, 5),
            Q4_0 | IQ4_NL | MXFP4 => (4, 2),
            IQ4_XS => (4, 3),
            Q4_1 | Q4_K => (4, 4),
            Q5_0 => (5, 2),
            Q5_1 | Q5_K => (5, 4),
            Q6_K => (6, 5),
            Q8_0 => (8, 2),
            _ => (16, 0),
        };
        let len = dtype.block_len().max(2 * STEP);
        let bytes = BAND_ROWS * (len * code_bits / 8 + 4 * header_words);
        Self { len, bytes, brain: matches!(dtype, BF16 | MXFP4) }
    }

    pub fn band_bytes(self, k: usize) -> usize {
        k.div_ceil(self.len) * self.bytes
    }
}

/// Whether the device's tensor cores take weights of this dtype.
pub fn suits(dtype: DType, caps: &Caps) -> bool {
    caps.tensor_cores
        && dtype != DType::F32
        && !dtype.is_int()
        && (caps.architecture >= 80 || !Format::of(dtype).brain)
}

/// How many matrices there are, and their rows.
fn stack(weights: &TensorType) -> (usize, usize) {
    let (rows, outer) = weights.outer_shape().split_last().unwrap_or((&1, &[]));
    (outer.iter().product(), *rows)
}

pub fn packed_bytes(weights: &TensorType) -> usize {
    let (matrices, rows) = stack(weights);
    matrices * rows.div_ceil(BAND_ROWS) * Format::of(weights.dtype).band_bytes(weights.row_len())
}

/// Packs a matrix, or experts of whole bands, that only products and look-ups read. Rows much
/// shorter than a tile would be mostly padding.
pub fn choose(constant: &Tensor, consumers: &[Node], caps: &Caps) -> Option<Packing> {
    let multiplies = |node: &Node| match node.op() {
        Ok(Op::MulMat { w, x, precise }) => {
            let is_one_list = w.rank() == 2 && (x.rank() <= 3 || x.is_contiguous());
            is_one_list && !precise && x.storage != w.storage
        }
        Ok(Op::MulMatId { w, x, precise, .. }) => {
            w.shape[1].is_multiple_of(BAND_ROWS)
                && w.shape[0] <= crate::kernels::mul_mat::MOST_EXPERTS
                && !precise
                && x.storage != w.storage
        }
        _ => false,
    };
    let transposes = |node: &Node| {
        matches!(node.op(), Ok(Op::OutProd { a, b, precise: false })
            if [a.rank(), b.rank()] == [2; 2] && a.storage != b.storage)
    };
    let multiplies = |node: &Node| multiplies(node) || transposes(node);
    let looks_up =
        |node: &Node| matches!(node.op(), Ok(Op::GetRows { ids, .. }) if ids.rank() == 1);
    let packs = suits(constant.dtype, caps)
        && !constant.is_empty()
        && constant.row_len() >= STEP
        && BAND_ROWS * constant.dtype.row_bytes(constant.row_len()) <= STAGING_BYTES
        && consumers.iter().any(multiplies)
        && consumers.iter().all(|node| multiplies(node) || looks_up(node));
    packs.then(|| Packing { layout: TILES, bytes: packed_bytes(constant), row_granule: BAND_ROWS })
}

/// Packs `source`, whose axes are matrices, rows and blocks, into `target`.
pub fn launch(ty: &TensorType, source: View, target: Span) -> Launch {
    let tiles = packed_bytes(ty) / Format::of(ty.dtype).bytes;
    Launch::over("mul_mat/pack", 32 * tiles)
        .needs_cache()
        .dtype("W", ty.dtype)
        .view("w", source)
        .write("out", target)
        .size("tiles", tiles)
        .uint("m", stack(ty).1)
        .uint("k", ty.row_len())
}

/// Cuts `rows`, which start at a band, into pieces that can be staged, each with the launch that
/// packs it from scratch into `constant`.
pub fn pieces<'a>(
    constant: &'a Tensor,
    first_row: usize,
    rows: &'a [u8],
) -> impl Iterator<Item = (&'a [u8], Launch)> {
    let (dtype, k) = (constant.dtype, constant.row_len());
    let row_bytes = dtype.row_bytes(k);
    let bands_at_once = STAGING_BYTES / (BAND_ROWS * row_bytes);
    let bands = (first_row / BAND_ROWS..).step_by(bands_at_once);
    rows.chunks(bands_at_once * BAND_ROWS * row_bytes).zip(bands).map(move |(piece, band)| {
        let staged = Span { memory: Memory::Scratch, bytes: 0..piece.len() };
        let source = View::new(staged, dtype, &[0, row_bytes, dtype.block_bytes()]);
        let mut target = Span::from(constant);
        target.bytes.start += band * Format::of(dtype).band_bytes(k);
        (piece, launch(&TensorType::new(dtype, [piece.len() / row_bytes, k]), source, target))
    })
}
