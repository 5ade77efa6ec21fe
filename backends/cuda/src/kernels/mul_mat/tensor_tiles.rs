//! Many rows of x on the tensor cores: the host's side of shaders/cuda/mul_mat/tensor_tiles.cu. x is
//! staged once, for all the products that read it.

use opdock_sdk::Tensor;

use super::operands::{ColumnScales, Staged, packed};
use super::{Norm, Product, sum_splits, summing};
use crate::driver::adapter::Caps;
use crate::launch::{Kernel, Launch, Params, Selection, Span, require};
use crate::pack::{self, BAND_ROWS, Format, STEP};

/// sort_experts.cu has two words of shared memory for each.
pub const MOST_EXPERTS: usize = 4096;
const WARPS: usize = 8;
/// Weights that are not packed yet are worth it from this many rows of x on.
const WORTH_PACKING: usize = 16;

pub fn takes(product: &Product, caps: &Caps) -> bool {
    let Product { w, ids, precise, .. } = product;
    let pays = || product.result_rows() >= WORTH_PACKING && product.k() >= STEP && !w.is_empty();
    product.is_unbatched()
        && !precise
        && (ids.is_none() || w.shape[0] <= MOST_EXPERTS)
        && (w.layout != 0 || pack::suits(w.dtype, caps) && pays())
}

#[derive(Clone, Copy)]
struct Tiling {
    /// For each warp.
    bands: usize,
    n: usize,
    splits: usize,
}

impl Tiling {
    fn m_tiles(&self, product: &Product) -> usize {
        let bands = if product.epilogue.glu.is_some() { 1 } else { self.bands };
        product.m().div_ceil(WARPS * bands * BAND_ROWS)
    }

    /// About how many clocks the products take, in whole waves of blocks.
    fn clocks(&self, products: &[Product], caps: &Caps) -> usize {
        let (first, Self { bands, n, splits }) = (&products[0], *self);
        let (format, rows) = (Format::of(first.tile_dtype()), first.result_rows());
        let n_tiles = if first.ids.is_some() {
            first.w.shape[0].min(rows).max(rows / n)
        } else {
            rows.div_ceil(n)
        };
        let blocks =
            splits * n_tiles * products.iter().map(|product| self.m_tiles(product)).sum::<usize>();
        // A step is bound by the tensor cores, by decoding, or by the second-level cache.
        let bytes = 2 * STEP * n + WARPS * bands * format.bytes * STEP / format.len;
        let step = (4 * bands * n).max(bands * 350).max(bytes / 32) + 40;
        let block = first.k().div_ceil(STEP * splits) * step + 4000 + 16 * bands * n;
        blocks.div_ceil(caps.cores) * block + summing(products, splits, caps)
    }

    fn best(products: &[Product], caps: &Caps) -> Self {
        let first = &products[0];
        let has_glu = products.iter().any(|product| product.epilogue.glu.is_some());
        let widths = match first.ids {
            // Experts are chosen unevenly, so their tiles have room for twice the mean.
            Some(ids) => [(2 * ids.len() / first.w.shape[0]).next_power_of_two().clamp(16, 128); 4],
            None => [16, 32, 64, 128],
        };
        let most_splits =
            if has_glu || first.ids.is_some() { 1 } else { (first.k() / 512).clamp(1, 16) };
        let tilings = (1 + usize::from(has_glu)..=2).flat_map(|bands| {
            widths
                .into_iter()
                .flat_map(move |n| (1..=most_splits).map(move |splits| Self { bands, n, splits }))
        });
        tilings.min_by_key(|tiling| tiling.clocks(products, caps)).expect("there is a tiling")
    }
}

/// About how many clocks the products take, once their sides are staged.
pub fn clocks(products: &[Product], caps: &Caps) -> usize {
    Tiling::best(products, caps).clocks(products, caps)
}

/// What sort_experts.cu writes.
struct Sorted {
    places: Span,
    choices: Span,
    tiles: Span,
    tile_count: usize,
}

fn sort(
    kernel: &mut Kernel,
    product: &Product,
    ids: &Tensor,
    rows: usize,
    tile_n: usize,
) -> Sorted {
    let experts = product.w.shape[0];
    let tile_count = ids.len() / tile_n + experts.min(ids.len());
    let [places, choices, tiles] =
        [4 * ids.len(), 4 * rows, 16 * tile_count].map(|bytes| kernel.scratch(bytes));
    kernel.push(
        Launch::new("mul_mat/sort_experts", 1, 1024)
            .shared(8 * experts)
            .constant("TILE_N", tile_n)
            .blames(product.node)
            .view("ids", ids)
            .write("places", &places)
            .write("choices", &choices)
            .write("tiles", &tiles)
            .uint("count", ids.len())
            .uint("used", ids.row_len())
            .uint("experts", experts)
            .uint("tile_count", tile_count),
    );
    Sorted { places, choices, tiles, tile_count }
}

/// The launch of one product, without its operands.
fn multiply(product: &Product, tiling: Tiling, n_tiles: usize, caps: &Caps) -> Launch {
    let (format, m_tiles) = (Format::of(product.tile_dtype()), tiling.m_tiles(product));
    let band_tiles = product.k().div_ceil(format.len);
    let split_tiles = band_tiles.div_ceil(tiling.splits);
    let (w_stages, x_stages) = if caps.wgmma { (4 / tiling.bands, 5) } else { (0, 3) };
    // The stages are aligned inside this, and their barriers follow.
    let shared = 1024
        + x_stages * (2 * STEP * tiling.n + 16)
        + w_stages * (WARPS * tiling.bands * format.bytes + 16);
    let threads = 32 * WARPS + if caps.wgmma { 128 } else { 0 };
    Launch::new("mul_mat/tensor_tiles", m_tiles * n_tiles, threads)
        .times(band_tiles.div_ceil(split_tiles))
        .shared(shared)
        .constant("BOUNDS", format_args!("{threads}, 1"))
        .dtype("W", product.tile_dtype())
        .constant("WGMMA", caps.wgmma)
        .constant("BANDS", tiling.bands)
        .constant("TILE_N", tiling.n)
        .constant("W_STAGES", w_stages)
        .constant("X_STAGES", x_stages)
        .constant("GLU", product.epilogue.glu_code())
        .uint("m", product.m())
        .uint("n", product.result_rows())
        .uint("k", product.k())
        .uint("m_tiles", m_tiles)
        .uint("n_tiles", n_tiles)
        .uint("split_tiles", split_tiles)
        // The larger side should come from memory only once.
        .uint("shares_x", product.ids.is_some() || product.result_rows() > product.m())
        // The tensor cores do far more of these in a clock than the other units.
        .operations(product.out.len().saturating_mul(product.k()) / 16)
}

pub fn select(norm: Option<Norm>, products: &[Product], caps: &Caps) -> Selection {
    let first = &products[0];
    let (brain, count) = (Format::of(first.w.dtype).brain, first.result_rows());
    let experts = |product: &Product| product.ids.map(|_| product.w.shape[0]);
    require(products.iter().all(|other| {
        (Format::of(other.w.dtype).brain, experts(other)) == (brain, experts(first))
    }))?;
    let (mut kernel, tiling) = (Kernel::default(), Tiling::best(products, caps));
    let scales = ColumnScales::find(&mut kernel, first, caps);
    let weights = Vec::from_iter(products.iter().map(|product| {
        (
            packed(&mut kernel, product, product.w, scales.w.as_ref()),
            product.epilogue.glu.map(|(_, up)| packed(&mut kernel, product, up, None)),
        )
    }));

    // Each expert's rows start at a multiple of 8.
    let rows = (count + 7 * experts(first).unwrap_or(0)).next_multiple_of(8);
    let sorted = first.ids.map(|ids| sort(&mut kernel, first, ids, rows, tiling.n));
    let padded_k = products
        .iter()
        .map(|product| first.k().next_multiple_of(Format::of(product.tile_dtype()).len));
    let padded_k = padded_k.max().unwrap_or(0);
    let x = Staged::reserve(&mut kernel, rows, padded_k, scales.x);
    x.fill(&mut kernel, first, norm, sorted.as_ref().map(|sorted| &sorted.places));

    let n_tiles = sorted.as_ref().map_or(count.div_ceil(tiling.n), |sorted| sorted.tile_count);
    let mut sums = Vec::new();
    for (product, (w, up)) in products.iter().zip(weights) {
        let launch = multiply(product, tiling, n_tiles, caps);
        let (splits, mut addend, mut out) =
            (launch.grid.blocks[1], product.epilogue.addend.clone(), product.out.into());
        if splits > 1 {
            out = kernel.scratch(splits * product.out.bytes());
            sums.push(sum_splits(
                Span::clone(&out),
                splits,
                std::mem::take(&mut addend),
                product.m(),
                product.out,
            ));
        }
        kernel.push(
            launch
                .read("w", w)
                .constant("W_IS_SCALED", scales.w.is_some())
                .read_optional("w_scales", scales.w.as_ref())
                .read_optional("up", up)
                .read("x", &x.values)
                .read("scales", &x.scales)
                .read_optional("tiles", sorted.as_ref().map(|sorted| &sorted.tiles))
                .read_optional("choices", sorted.as_ref().map(|sorted| &sorted.choices))
                .view("addend", addend)
                .write("out", out)
                .uint("staged_rows", rows),
        );
    }
    kernel.launches.extend(sums);
    Ok(kernel)
}
