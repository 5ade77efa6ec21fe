//! The plain tier of the tiled product, in f32 arithmetic, for any dtypes and strides.

use opdock_sdk::{Refusal, Tensor};
use opdock_shaders as shaders;

use super::problem::{ExpertTiles, Problem, Side, Tiles};
use super::{Product, as_rows};
use crate::dispatch::{Dispatch, Kernel, Selection};
use crate::driver::adapter::Caps;
use crate::kernels::operand::{Access, stride};
use crate::pack::UNIT;

/// The shared memory for each row of w or x in a tile.
const STAGED_ROW_BYTES: usize = 144;

/// A result with an extent of at most this gets tiles that are as thin.
const THIN: usize = 16;

/// What the index along an operand's stored rows is.
#[derive(Clone, Copy)]
enum Order {
    AlongK,
    AcrossK,
    Patches,
}

/// A workgroup's tile, and each thread's share of it, as (m, n).
#[derive(Clone, Copy)]
struct Tiling {
    tile: (usize, usize),
    own: (usize, usize),
}

impl Tiling {
    const LARGE: Self = Self { tile: (128, 64), own: (8, 8) };
    const SMALL: Self = Self { tile: (64, 32), own: (4, 4) };
    /// For the products of a low-rank adapter.
    const THIN_W: Self = Self { tile: (THIN, 32), own: (2, 2) };
    const THIN_X: Self = Self { tile: (64, THIN), own: (4, 2) };

    /// Larger tiles read less, if there are enough of them to fill the device.
    fn new(m: usize, n: usize, batches: usize, caps: &Caps) -> Self {
        let (tile_m, tile_n) = Self::LARGE.tile;
        let fills =
            m >= tile_m && n >= tile_n && (m / tile_m) * (n / tile_n) * batches >= caps.cores;
        if fills && (tile_m + tile_n) * STAGED_ROW_BYTES <= caps.shared_bytes {
            Self::LARGE
        } else if m <= THIN {
            Self::THIN_W
        } else if n <= THIN {
            Self::THIN_X
        } else {
            Self::SMALL
        }
    }

    fn push(
        self,
        kernel: &mut Kernel,
        problem: &Problem,
        orders: [Order; 2],
        caps: &Caps,
        more: impl FnOnce(Dispatch) -> Dispatch,
    ) {
        let Self { tile: (m, n), own } = self;
        let count = problem.m.div_ceil(m) * problem.n.div_ceil(n) * problem.batches();
        let splits = if caps.software { 1 } else { 4 * caps.cores / count };
        let mut tiles = Tiles::new(&shaders::MUL_MAT_TILED, (m, n), splits);
        // Thin tiles wait for memory at every step, and their partial sums are small.
        if m.min(n) <= THIN {
            tiles.splits *= 2;
            tiles.granule = UNIT;
        }
        problem.push(kernel, tiles, |dispatch| {
            more(dispatch)
                .threads(m / own.0 * n / own.1)
                .constants(orders.map(|order| order as u32))
                .constants([own.0 as u32, own.1 as u32])
        });
    }
}

/// An `out_prod` with at most this many rows in its result, or terms in each sum, needs no tiles.
const NARROW: usize = 4;

pub(super) fn is_narrow(product: &Product) -> bool {
    product.outer && product.w.dtype.is_float() && product.n().min(product.k()) <= NARROW
}

pub(super) fn select(product: &Product, caps: &Caps) -> Selection {
    let (mut kernel, m, x) = (Kernel::default(), product.m(), Side::of(&product.x)?);
    if is_narrow(product) {
        let tile_m = Dispatch::THREADS;
        let splits = 8 * caps.cores / (product.result_rows() * m.div_ceil(tile_m));
        let tiles = Tiles::new(&shaders::MUL_MAT_NARROW, (tile_m, 1), splits);
        Problem::new(product, x, None)?
            .push(&mut kernel, tiles, |dispatch| dispatch.constants([product.x.dtype.code()]));
        return Ok(kernel);
    }
    let tiling =
        Tiling::new(m, product.result_rows() / product.matrices(), product.matrices(), caps);
    let experts = ExpertTiles::sort(&mut kernel, product, tiling.tile.1, caps);
    let order = if product.outer { Order::AcrossK } else { Order::AlongK };
    tiling.push(&mut kernel, &Problem::new(product, x, experts)?, [order; 2], caps, |dispatch| {
        dispatch
    });
    Ok(kernel)
}

/// A product of each image's patches, which are never stored, with the filters. `geometry` is the
/// stride, the padding and the dilation.
pub fn conv_2d(
    filters: &Tensor,
    images: &Tensor,
    geometry: [[usize; 2]; 3],
    out: &Tensor,
    caps: &Caps,
) -> Selection {
    if !filters.is_contiguous() {
        return Err(Refusal::Strides);
    }
    let flat = as_rows(filters, filters.shape[0], filters.shape[1..].iter().product());
    let (mut kernel, x) = (Kernel::default(), Side::of(&flat)?);
    let constants = [images.dtype.code(), Access::Strided as u32];
    let problem = Problem {
        w: Side {
            span: images.into(),
            constants,
            form: 0,
            pitch: 0,
            step: 0,
            batch_pitches: vec![stride(images, 3)],
        },
        x,
        m: out.shape[2] * out.shape[3],
        n: flat.shape[0],
        k: flat.shape[1],
        batch_axes: vec![(out.shape[0], 1)],
        experts: None,
        addend: None,
        out,
    };
    let tiling = Tiling::new(problem.m, problem.n, out.shape[0], caps);
    tiling.push(&mut kernel, &problem, [Order::Patches, Order::AlongK], caps, |dispatch| {
        dispatch
            .uints([images.shape[2], images.shape[3], filters.shape[2], filters.shape[3]])
            .uints(geometry.concat())
            .uints([stride(images, 2), stride(images, 1), stride(images, 0), out.shape[3]])
    });
    Ok(kernel)
}
