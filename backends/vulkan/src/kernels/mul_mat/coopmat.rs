//! The cooperative-matrix tiers of the tiled product. x is staged as f16 once, for all the
//! products that read it.

use opdock_sdk::{DType, Tensor};
use opdock_shaders as shaders;

use super::problem::{ExpertTiles, Problem, SPLIT_GRANULE, Tiles};
use super::staging::{K_GRANULE, stage, staged_pitch};
use super::{Addend, Product, Prologue, tiled};
use crate::dispatch::{Kernel, Selection, require};
use crate::driver::adapter::Caps;
use crate::kernels::operand::{Access, F16_VECTORS, Operand, stride};
use crate::pack;

/// Offsets within a tile of w have 32 bits.
const LARGEST_PITCH: usize = 1 << 24;

/// A side of the product, with its rows along K.
fn along_k(product: &Product, side: &Tensor) -> Tensor {
    let (mut side, last) = (side.clone(), side.rank() - 1);
    if product.outer {
        side.ty.shape.swap(last - 1, last);
        side.strides.swap(last - 1, last);
    }
    side
}

pub fn takes(product: &Product, caps: &Caps) -> bool {
    let (w, x) = (product.w, along_k(product, &product.x));
    let has_vectors =
        || Operand::new(w).is_ok_and(|w| w.access == Access::Vectors && w.pitch() < LARGEST_PITCH);
    let can_stage = match (w.dtype, product.outer) {
        (DType::F32, _) => false,
        (_, true) => !tiled::is_narrow(product) && stride(w, 1) < LARGEST_PITCH,
        (dtype, false) => {
            (dtype.is_block() || has_vectors()) && x.row_len().is_multiple_of(pack::UNIT)
        }
    };
    caps.coopmat.is_some()
        && Tiling::all_fit(caps)
        && can_stage
        && !(product.precise || x.is_empty())
        && u32::try_from(x.rows() * staged_pitch(x.row_len())).is_ok()
}

/// Whether w is staged like x. Turning bf16 into f16 in every tile takes a third of a product's time,
/// which is more than a pass over w once several tiles share it. Scratch must stay modest.
fn stages_w(product: &Product, caps: &Caps) -> bool {
    const SHARING_ROWS: usize = 4 * Tiling::LARGE.tile.1;
    const LARGEST_COPY: usize = 64 << 20;
    let pitch = staged_pitch(product.k());
    product.w.dtype == DType::BF16
        && product.ids.is_none()
        && !caps.coopmat2
        && product.n() > SHARING_ROWS
        && pitch < LARGEST_PITCH
        && along_k(product, product.w).rows() * pitch <= LARGEST_COPY
}

/// How the rows of w reach the tiles.
#[derive(Clone, Copy, PartialEq)]
enum Route {
    AlongK,
    AcrossK,
    Staged,
}

/// The tile, and each subgroup's share of it, as (m, n).
#[derive(Clone, Copy)]
struct Tiling {
    tile: (usize, usize),
    own: (usize, usize),
    step: usize,
}

/// How many workgroups a core holds. Two let one multiply while the other decodes.
const RESIDENT_GROUPS: usize = 2;

impl Tiling {
    const LARGE: Self = Self { tile: (128, 128), own: (64, 64), step: K_GRANULE };
    const MEDIUM: Self = Self { tile: (128, 64), own: (32, 64), step: K_GRANULE };
    const SMALL: Self = Self { tile: (128, 32), own: (32, 32), step: K_GRANULE };
    const SOFTWARE: Self = Self { tile: (64, 32), own: (32, 16), step: K_GRANULE };

    /// Whether the device holds the largest, with short steps. Each has four subgroups, and a
    /// subgroup stores as few as 64 quads at a time, at least one for each thread.
    fn all_fit(caps: &Caps) -> bool {
        Self { step: pack::UNIT, ..Self::LARGE }.shared_bytes(1) <= caps.shared_bytes
            && 4 * caps.subgroup_size <= caps.max_threads
            && caps.subgroup_size <= 64
    }

    /// `n` is the rows of x that share a matrix.
    ///
    /// Reading shared memory bounds the speed, so each subgroup takes as much as its registers
    /// hold. A result with too few such tiles is better split along K than cut smaller. Weights
    /// that are slow to fetch anyway get one tiling, and so need few pipelines.
    fn new(products: &[Product], n: usize, caps: &Caps) -> Self {
        let first = &products[0];
        let has_short_steps = !first.outer && !first.k().is_multiple_of(K_GRANULE);
        let is_unpacked = |product: &Product| product.w.dtype.is_block() && product.w.layout == 0;
        let tiling = match n {
            _ if caps.software => Self::SOFTWARE,
            _ if caps.coopmat2 || has_short_steps || products.iter().any(is_unpacked) => {
                Self::MEDIUM
            }
            ..=32 if first.ids.is_none() => Self::SMALL,
            ..=64 => Self::MEDIUM,
            _ => Self::LARGE,
        };
        // The largest tile has too few registers left to turn a whole step of bf16 into f16.
        let is_cramped = first.w.dtype == DType::BF16
            && first.ids.is_none()
            && !stages_w(first, caps)
            && (caps.software || tiling.tile == Self::LARGE.tile);
        let fits = !has_short_steps && !is_cramped && tiling.shared_bytes(1) <= caps.shared_bytes;
        if fits { tiling } else { Self { step: pack::UNIT, ..tiling } }
    }

    fn shared_bytes(&self, stages: usize) -> usize {
        (self.tile.0 + self.tile.1) * (stages * self.step * 2 + 16 + 8) + 16
    }

    /// Appends a product on one of the shaders around steps.glsl.
    fn push(
        self,
        kernel: &mut Kernel,
        problem: &Problem,
        route: Route,
        splits: usize,
        caps: &Caps,
    ) {
        let Self { tile: (m, n), own, step } = self;
        let across = route == Route::AcrossK;
        let doubles = !across && !caps.coopmat2 && self.shared_bytes(2) <= caps.shared_bytes;
        // Skipping takes registers, which the largest tile does not have to spare.
        let skips_rows = problem.experts.is_some() && !caps.coopmat2 && n < Self::LARGE.tile.1;
        let steps = [
            step as u32,
            1 + u32::from(doubles),
            across.into(),
            skips_rows.into(),
            (route == Route::Staged).into(),
        ];
        let matrix = caps.coopmat.filter(|_| !caps.coopmat2);
        let shader =
            matrix.map_or(&shaders::MUL_MAT_COOPMAT2_STAGED, |_| &shaders::MUL_MAT_COOPMAT);
        problem.push(kernel, Tiles::new(shader, (m, n), splits), |dispatch| match matrix {
            Some(matrix) => dispatch
                .threads(m / own.0 * n / own.1 * caps.subgroup_size)
                .constants(steps)
                .constants([own.0, own.1].into_iter().chain(matrix).map(|size| size as u32)),
            None => dispatch.constants(steps),
        });
    }
}

/// The kernel of products that share their x.
pub fn select(prologue: Prologue, products: &[Product], caps: &Caps) -> Selection {
    let first = &products[0];
    let (quantised, matrices, outer) = (first.w.dtype.is_block(), first.matrices(), first.outer);
    require(!outer || matches!(prologue, Prologue::None))?;
    require(products.iter().all(|other| {
        (other.w.dtype.is_block(), &other.x, other.ids, other.matrices(), other.outer)
            == (quantised, &first.x, first.ids, matrices, outer)
    }))?;
    let mut kernel = Kernel::default();
    let x = stage(&mut kernel, prologue, &along_k(first, &first.x), quantised && !outer, caps)?;

    let n = first.result_rows().div_ceil(matrices);
    let all_m = matrices * products.iter().map(Product::m).sum::<usize>();
    let splits = |(tile_m, tile_n): (usize, usize)| {
        RESIDENT_GROUPS * caps.cores / (all_m.div_ceil(tile_m) * n.div_ceil(tile_n))
    };
    let tiling = Tiling::new(products, n, caps);
    let experts = ExpertTiles::sort(&mut kernel, first, tiling.tile.1, caps);
    for product in products {
        let mut problem = Problem::new(product, x.clone(), experts.clone())?;
        let route = if stages_w(product, caps) {
            let w = along_k(product, product.w);
            problem.w = stage(&mut kernel, Prologue::None, &w, false, caps)?;
            Route::Staged
        } else if outer {
            Route::AcrossK
        } else {
            Route::AlongK
        };
        if caps.coopmat2 && !outer && is_addressable(&problem) {
            push_workgroup_tiles(&mut kernel, &problem, splits(WORKGROUP_TILE));
        } else {
            tiling.push(&mut kernel, &problem, route, splits(tiling.tile), caps);
        }
    }
    Ok(kernel)
}

/// Whether tensor addressing can load and store its tiles whole.
fn is_addressable(problem: &Problem) -> bool {
    let is_like_result =
        |addend: Addend| addend.pitch == problem.m && addend.tensor.offset.is_multiple_of(16);
    problem.w.constants == F16_VECTORS
        && problem.experts.is_none()
        && problem.m.is_multiple_of(8)
        && problem.addend.is_none_or(is_like_result)
}

const WORKGROUP_TILE: (usize, usize) = (128, 128);

/// Appends a product with f16 weights on `VK_NV_cooperative_matrix2`.
fn push_workgroup_tiles(kernel: &mut Kernel, problem: &Problem, splits: usize) {
    let ((m, n), step) = (WORKGROUP_TILE, K_GRANULE);
    let whole = problem.m.is_multiple_of(m)
        && problem.n.is_multiple_of(n)
        && problem.k.is_multiple_of(SPLIT_GRANULE);
    let (clamps, unroll) = if whole { (false, SPLIT_GRANULE / step) } else { (true, 1) };
    let tiles = Tiles::new(&shaders::MUL_MAT_COOPMAT2, (m, n), splits);
    problem.push(kernel, tiles, |dispatch| {
        dispatch.constants([step as u32, clamps.into(), unroll as u32])
    });
}
