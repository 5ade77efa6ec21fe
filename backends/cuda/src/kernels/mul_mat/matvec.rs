//! Packed weights and a few rows of x: the host's side of shaders/cuda/mul_mat/matvec.cu.

use opdock_sdk::Refusal;

use super::{Norm, Product};
use crate::driver::adapter::Caps;
use crate::launch::{Fields, Launch, Params, Selection, View, require};
use crate::pack::{BAND_ROWS, Format};
use crate::settings::knob;

/// The narrow side of `mma`.
const MOST_COLUMNS: usize = 8;
const MOST_PRODUCTS: usize = 3;
/// Bounds a block's strips times its rows of x, and so its partial sums.
const MOST_SUMS: usize = 128;
/// The values of x that share a scale.
const CHUNK: usize = 256;

/// The rows of x that one block multiplies.
fn columns(product: &Product) -> usize {
    if product.ids.is_some() { 1 } else { product.result_rows() }
}

/// A block's shared memory.
#[derive(Clone, Copy)]
struct Room {
    warps: usize,
    stages: usize,
    ring_bytes: usize,
    all_bytes: usize,
}

impl Room {
    /// Where kernels overlap, a block should leave half of its core to the next one's.
    fn find(product: &Product, tile_bytes: usize, strips: usize, caps: &Caps) -> Option<Self> {
        let (columns, chunks) = (columns(product), product.k().div_ceil(CHUNK));
        let room = |(warps, stages): (usize, usize)| {
            let ring_bytes = warps * stages * tile_bytes;
            // x with its scales, then the partial sums and the squares, then the sums of x's groups.
            let each = chunks * (2 * CHUNK + 4) + 16 + (strips + warps + 1) * 4 * BAND_ROWS;
            let rest = columns * each + if columns == 1 { 64 * chunks } else { 0 };
            Self { warps, stages, ring_bytes, all_bytes: ring_bytes + rest }
        };
        let shapes = [(16, 3), (16, 2), (12, 2), (8, 4), (8, 3), (8, 2), (4, 2)].map(room);
        let within = |bytes, least_warps| {
            shapes.into_iter().find(|room| {
                room.all_bytes <= bytes
                    && room.warps >= least_warps
                    && room.warps <= knob("T_WARPS", 16)
                    && room.stages <= knob("T_STAGES", 4)
            })
        };
        within(caps.half_shared_bytes(), 8)
            .filter(|_| caps.overlap && knob("T_HALF", 1) == 1)
            .or(within(caps.shared_bytes, 4))
    }
}

pub fn takes(product: &Product, caps: &Caps) -> bool {
    // Each choice of an expert reads its matrix anew, which pays while few are chosen twice.
    let few = match product.ids {
        Some(ids) => ids.len() <= product.w.shape[0].clamp(MOST_COLUMNS, 64),
        None => product.x.rank() == 2 && columns(product) <= MOST_COLUMNS,
    };
    let tile_bytes = Format::of(product.w.dtype).bytes;
    few && Room::find(product, tile_bytes, 2, caps).is_some()
}

/// One product's `Part`. `blame` counts among the launch's nodes.
fn part(product: &Product, first_block: usize, block_bands: usize, blame: usize) -> Fields {
    let Product { w, epilogue, out, .. } = product;
    let size = out.dtype.block_bytes();
    Fields::default()
        .uint("first_block", first_block)
        .uint("block_bands", block_bands)
        .uint("m", product.m())
        .uint("glu", epilogue.glu_code())
        .read_optional("up", epilogue.glu.map(|(_, up)| up))
        .view("w", *w)
        .written_view("out", View::from(*out).with_strides(&[size * product.m(), size]))
        .view("addend", epilogue.addend.clone())
        .view("rows", epilogue.scatter.map(|(_, ids)| ids))
        .size("row_count", out.rows())
        .uint("blame", blame)
        .nested("rope", epilogue.rope.fields())
}

pub fn select(norm: Option<Norm>, products: &[Product], caps: &Caps) -> Selection {
    let first = &products[0];
    let mut dtypes = Vec::from_iter(products.iter().map(|product| product.w.dtype));
    dtypes.sort_unstable();
    dtypes.dedup();
    let [format, other_format] = [dtypes[0], dtypes[dtypes.len() - 1]].map(Format::of);
    let stores_heads = products.iter().any(|product| product.epilogue.stores_heads());
    require(products.len() <= MOST_PRODUCTS && dtypes.len() <= 2)?;
    require(
        first.ids.is_none()
            || !stores_heads && products.iter().all(|p| p.w.shape[0] == first.w.shape[0]),
    )?;

    // One block for each core, so that each stages x once and all end together.
    let (choices, columns) = (first.ids.map_or(1, |ids| ids.len()), columns(first));
    let matrices = 1 + usize::from(products.iter().any(|product| product.epilogue.glu.is_some()));
    let blocks_of = |product: &Product, bands: usize| product.m().div_ceil(BAND_ROWS * bands);
    let blocks = |bands| products.iter().map(|product| blocks_of(product, bands)).sum::<usize>();
    let most_bands = MOST_SUMS / columns / matrices;
    let bytes = choices * matrices * blocks(1) * first.k().div_ceil(format.len) * format.bytes;
    let each = if bytes >= knob("T_BIG", 0) << 20 { knob("T_BLOCKS", 1) } else { 1 };
    let bands = (1..most_bands)
        .find(|&bands| choices * blocks(bands) <= caps.cores * each)
        .unwrap_or(most_bands);
    let tile_bytes = format.bytes.max(other_format.bytes);
    let with_room = |bands| Some((bands, Room::find(first, tile_bytes, matrices * bands, caps)?));
    let (bands, room) = (1..=bands).rev().find_map(with_room).ok_or(Refusal::NoKernel)?;

    let mut launch =
        Launch::new("mul_mat/matvec", blocks(bands), 32 * room.warps).blames(first.node);
    let (mut parts, mut first_block) = (Vec::new(), 0);
    for product in products {
        parts.push(part(product, first_block, bands, launch.blamed.len()));
        launch = launch.blames(product.epilogue.scatter.map_or(product.node, |(node, _)| node));
        first_block += blocks_of(product, bands);
    }
    Ok(first
        .with_input(launch, norm)
        .times(choices)
        .shared(room.all_bytes)
        .constant("BOUNDS", format_args!("{}, 2", 32 * room.warps))
        .dtype("W", dtypes[0])
        .dtype("OTHER_W", dtypes[dtypes.len() - 1])
        .constant("STAGES", room.stages)
        .constant("BATCH", first.k().div_ceil(CHUNK * room.warps).next_power_of_two().min(4))
        .constant("NORMALISES", norm.is_some())
        .constant("ONE_ROW", columns == 1)
        .constant("STORES_HEADS", stores_heads)
        .uint("columns", columns)
        .uint("ring_bytes", room.ring_bytes)
        .uint("tiles_ahead", knob("T_AHEAD", 0))
        .uint("part_count", parts.len())
        .uint("expert_count", first.w.shape[0])
        .view("experts", first.ids)
        .array("parts", MOST_PRODUCTS, parts)
        .into())
}
