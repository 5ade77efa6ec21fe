//! Packed weights and a few rows of x: the host's side of shaders/cuda/mul_mat/matvec.cu.

use opdock_sdk::Refusal;

use super::{Norm, Product};
use crate::driver::adapter::Caps;
use crate::launch::{Fields, Launch, Params, Selection, View, require};
use crate::pack::{BAND_ROWS, Format};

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
    /// How many such blocks fill a core.
    per_core: usize,
}

impl Room {
    /// Where kernels overlap, two small blocks on a core let the next kernel in as each ends. Floats
    /// and several rows of x are faster with a whole core.
    fn find(product: &Product, tile_bytes: usize, strips: usize, caps: &Caps) -> Option<Self> {
        let (columns, chunks) = (columns(product), product.k().div_ceil(CHUNK));
        let room = |(warps, stages): (usize, usize), per_core| {
            let ring_bytes = warps * stages * tile_bytes;
            // x with its scales and squares, the partial sums, and the sums of x's groups.
            let each = chunks * (2 * CHUNK + 8) + 16 + (strips + warps) * 4 * BAND_ROWS;
            let rest = columns * each + if columns == 1 { 64 * chunks } else { 0 };
            Self { warps, stages, ring_bytes, all_bytes: ring_bytes + rest, per_core }
        };
        let halves = [(8, 4), (8, 3), (8, 2)].map(|shape| room(shape, 2));
        let wholes =
            [(16, 3), (16, 2), (12, 2), (8, 4), (8, 3), (8, 2), (4, 2)].map(|shape| room(shape, 1));
        let shares = caps.overlap && columns == 1 && product.w.dtype.is_block();
        let half = halves.into_iter().find(|room| room.all_bytes <= caps.half_shared_bytes());
        half.filter(|_| shares)
            .or(wholes.into_iter().find(|room| room.all_bytes <= caps.shared_bytes))
    }
}

pub fn takes(product: &Product, caps: &Caps) -> bool {
    // Each choice of an expert reads its matrix anew, which pays while few are chosen twice.
    let few = match product.ids {
        Some(ids) => ids.len() <= product.w.shape[0].clamp(MOST_COLUMNS, 64),
        None => !product.outer && product.x.rank() == 2 && columns(product) <= MOST_COLUMNS,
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

    // One wave of blocks, so that each stages x once and all end together.
    let (choices, columns) = (first.ids.map_or(1, |ids| ids.len()), columns(first));
    let matrices = 1 + usize::from(products.iter().any(|product| product.epilogue.glu.is_some()));
    let blocks_of = |product: &Product, bands: usize| product.m().div_ceil(BAND_ROWS * bands);
    let blocks = |bands| products.iter().map(|product| blocks_of(product, bands)).sum::<usize>();
    let most_bands = MOST_SUMS / columns / matrices;
    let tile_bytes = format.bytes.max(other_format.bytes);
    let room = Room::find(first, tile_bytes, matrices, caps);
    // Experts leave half of each core to the next kernel, whose ids are known by then.
    let per_core = room.filter(|_| first.ids.is_none()).map_or(1, |room| room.per_core);
    let bands = (1..most_bands)
        .find(|&bands| choices * blocks(bands) <= caps.cores * per_core)
        .unwrap_or(most_bands);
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
    // The chunks of x that a warp has on their way at once. Gains take as many registers again.
    let chunks = (columns * first.k().div_ceil(CHUNK)).div_ceil(room.warps);
    let batch = chunks.next_power_of_two().min(if norm.is_some() { 4 } else { 8 });
    Ok(first
        .with_input(launch, norm)
        .times(choices)
        .shared(room.all_bytes)
        .constant("BOUNDS", format_args!("{}, {}", 32 * room.warps, room.per_core))
        .dtype("W", dtypes[0])
        .dtype("OTHER_W", dtypes[dtypes.len() - 1])
        .constant("STAGES", room.stages)
        .constant("BATCH", batch)
        .constant("NORMALISES", norm.is_some())
        .constant("ONE_ROW", columns == 1)
        .constant("STORES_HEADS", stores_heads)
        .uint("columns", columns)
        .uint("ring_bytes", room.ring_bytes)
        .uint("part_count", parts.len())
        .uint("expert_count", first.w.shape[0])
        .early_view("experts", first.ids)
        .array("parts", MOST_PRODUCTS, parts)
        .into())
}
