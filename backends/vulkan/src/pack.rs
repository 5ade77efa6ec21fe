//! Packs quantised weights, on the device, into the layout that shaders/vulkan/include/packed.glsl
//! draws.

use opdock_sdk::{DType, Node, Op, Packing, Result, Tensor};
use opdock_shaders as shaders;

use crate::dispatch::Dispatch;
use crate::driver::commands::Recorder;
use crate::driver::memory::Buffer;
use crate::driver::pipeline::Pipelines;
use crate::driver::queue::{Queue, STAGING_BYTES};
use crate::executable::launch_fields;

/// The layout's code in [`Tensor::layout`].
pub const BANDS: u32 = 1;
/// The rows that are interleaved.
pub const BAND_ROWS: usize = 16;
/// The values in a unit.
pub const UNIT: usize = 32;

/// The size of one band of `weights`.
pub fn band_bytes(weights: &Tensor) -> usize {
    let (code_bits, header_bytes) = match weights.dtype {
        DType::Q1_0 => (1, 2),
        DType::Q2_K => (2, 2),
        DType::Q3_K => (3, 2),
        DType::Q4_1 => (4, 4),
        DType::Q5_1 => (5, 4),
        DType::Q5_0 | DType::Q5_K => (5, 2),
        DType::Q6_K => (6, 2),
        DType::Q8_0 => (8, 2),
        _ => (4, 2),
    };
    let values = weights.row_len();
    let block_headers = if weights.dtype.block_len() == 256 { values / 256 * 4 } else { 0 };
    BAND_ROWS * (values / UNIT * (UNIT * code_bits / 8 + header_bytes) + block_headers)
}

pub fn packed_bytes(weights: &Tensor) -> usize {
    (weights.len() / weights.row_len()).div_ceil(BAND_ROWS) * band_bytes(weights)
}

/// Packs a matrix, or a stack of matrices of whole bands, that only products and look-ups read.
pub fn choose(constant: &Tensor, consumers: &[Node]) -> Option<Packing> {
    let stackable = match constant.shape[..] {
        [_, _] => true,
        [.., rows, _] => rows.is_multiple_of(BAND_ROWS),
        _ => false,
    };
    let multiplies = |node: &Node| {
        matches!(node.op(), Ok(Op::MulMat { .. } | Op::MulMatId { .. } | Op::OutProd { .. }))
    };
    let looks_up = |node: &Node| matches!(node.op(), Ok(Op::GetRows { ids, .. }) if constant.rank() == 2 && ids.rank() == 1);
    let packs = constant.dtype.is_block()
        && !constant.is_empty()
        && stackable
        && BAND_ROWS * constant.dtype.row_bytes(constant.row_len()) <= STAGING_BYTES
        && consumers.iter().any(multiplies)
        && consumers.iter().all(|node| multiplies(node) || looks_up(node));
    packs.then(|| Packing { layout: BANDS, bytes: packed_bytes(constant), row_granule: BAND_ROWS })
}

/// Stores `rows`, which start at a band, into `constant`.
pub fn pack(
    queue: &mut Queue,
    pipelines: &mut Pipelines,
    constant: &Tensor,
    buffer: &Buffer,
    first_row: usize,
    rows: &[u8],
) -> Result<()> {
    let (row_bytes, units) =
        (constant.dtype.row_bytes(constant.row_len()), constant.row_len() / UNIT);
    let bands_at_once = STAGING_BYTES / (BAND_ROWS * row_bytes);
    let start = Dispatch::new(&shaders::PACK, 0).constants([constant.dtype.code()]);
    pipelines.make([&start.program], || Ok(()))?;
    let pieces = rows.chunks(bands_at_once * BAND_ROWS * row_bytes);
    for (piece, band) in pieces.zip((first_row / BAND_ROWS..).step_by(bands_at_once)) {
        let count = piece.len() / row_bytes;
        let groups = (count.next_multiple_of(BAND_ROWS) * units).div_ceil(Dispatch::THREADS);
        let target = buffer.address() as usize + constant.offset + band * band_bytes(constant);
        let record = |recorder: &mut Recorder, staging: &Buffer| {
            let dispatch = start.clone().sizes([staging.address() as usize, target]).uints([
                count,
                units,
                row_bytes,
                band_bytes(constant),
            ]);
            let pushed = [launch_fields(0, 0, 0), dispatch.params].concat();
            recorder.dispatch(pipelines, &dispatch.program, &pushed, groups as u32);
        };
        // SAFETY: the shader reads `piece`, and writes the bands that the host reserved for it.
        unsafe { queue.stage(piece, record) }?;
    }
    Ok(())
}
