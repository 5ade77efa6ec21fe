//! The cooperative-matrix tiers of the tiled product. x is staged as f16 once, for all the
//! products that read it: see shaders/vulkan/mul_mat/halves.glsl.

use opdock_sdk::{DType, Refusal, Tensor};
use opdock_shaders as shaders;

use super::problem::{ExpertTiles, Problem, SPLIT_GRANULE, Side, Tiles};
use super::{Addend, Product, Prologue, tiled};
use crate::dispatch::{Dispatch, Kernel, Selection, Span, require};
use crate::driver::adapter::Caps;
use crate::kernels::columns::{Columns, Reduction};
use crate::kernels::operand::{Access, F16_VECTORS, Operand, dtype_code, stride};
use crate::pack;

/// A staged row is padded to a multiple of this many values, and as many again hold its scale.
const K_GRANULE: usize = 64;

/// Offsets within a tile of w have 32 bits.
const LARGEST_PITCH: usize = 1 << 24;

fn staged_pitch(k: usize) -> usize {
    2 * (k.next_multiple_of(K_GRANULE) + K_GRANULE)
}

/// The product's x, with its rows along K.
fn x_along_k(product: &Product) -> Tensor {
    let (mut x, last) = (product.x.clone(), product.x.rank() - 1);
    if product.outer {
        x.ty.shape.swap(last - 1, last);
        x.strides.swap(last - 1, last);
    }
    x
}

pub fn takes(product: &Product, caps: &Caps) -> bool {
    let (w, x) = (product.w, x_along_k(product));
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
        && can_stage
        && !(product.precise || x.is_empty())
        && u32::try_from(x.rows() * staged_pitch(x.row_len())).is_ok()
}

/// Appends the dispatches that stage the columns of `x`, and returns where they lie.
fn stage_columns(kernel: &mut Kernel, x: &Columns, caps: &Caps) -> Span {
    let (largest, pitch) = (kernel.scratch(4 * x.columns), staged_pitch(x.rows));
    let span = kernel.scratch(x.columns * pitch);
    x.reduce(kernel, Reduction::Largest, &largest, caps);
    let squares = x.rows.div_ceil(K_GRANULE) * x.columns.div_ceil(K_GRANULE);
    kernel.push(
        Dispatch::new(&shaders::MUL_MAT_STAGE_COLUMNS, squares)
            .constants([x.dtype.code()])
            .read(&x.span)
            .read(largest)
            .write(&span)
            .uints([x.pitch, x.rows, x.columns, pitch]),
    );
    span
}

/// Appends the dispatch that stages the rows of `x`, and returns where it lies.
fn stage_rows(
    kernel: &mut Kernel,
    prologue: Prologue,
    x: &Tensor,
    swaps_middles: bool,
    caps: &Caps,
) -> Result<Span, Refusal> {
    let (operand, k) = (Operand::new(x)?, x.row_len());
    let (gain, eps, glu) = match prologue {
        Prologue::None => (None, 0.0, None),
        Prologue::Norm { gain, eps } => (Some(gain), eps, None),
        Prologue::Glu { f, up } => (None, 0.0, Some((f, up))),
    };
    let pitch = staged_pitch(k);
    let span = kernel.scratch(x.rows() * pitch);
    let threads =
        k.div_ceil(16).next_power_of_two().clamp(Dispatch::THREADS, caps.max_threads.min(512));
    let kept = k.div_ceil(8 * threads).next_power_of_two().min(4);
    let mut dispatch = Dispatch::new(&shaders::MUL_MAT_STAGE_INPUT, x.rows())
        .threads(threads)
        .constants(operand.activation_constants())
        .constants([
            kept as u32,
            swaps_middles.into(),
            dtype_code(gain),
            glu.map_or(0, |(f, _)| f as u32),
        ])
        .read(x)
        .read_optional(gain.or(glu.map(|(_, up)| up)))
        .write(&span)
        .uints([k, operand.step(), pitch, x.rank() - 1, operand.form()])
        .float(eps);
    for (back, &extent) in x.shape.iter().rev().enumerate().skip(1) {
        dispatch = dispatch.size(stride(x, back)).size(extent);
    }
    kernel.push(dispatch);
    Ok(span)
}

/// Stages `x` by the way that it lies in memory.
fn stage(
    kernel: &mut Kernel,
    prologue: Prologue,
    x: &Tensor,
    swaps_middles: bool,
    caps: &Caps,
) -> Result<Side, Refusal> {
    let span = match (prologue, Columns::of_transposed(x, &x.strides, x.into())) {
        (Prologue::None, Some(columns)) if !swaps_middles => stage_columns(kernel, &columns, caps),
        _ => stage_rows(kernel, prologue, x, swaps_middles, caps)?,
    };
    let (mut pitches, mut next_pitch) = (Vec::new(), staged_pitch(x.row_len()));
    for &extent in x.outer_shape().iter().rev() {
        pitches.push(if extent > 1 { next_pitch } else { 0 });
        next_pitch *= extent;
    }
    let pitch = pitches.remove(0);
    Ok(Side { span, constants: F16_VECTORS, form: 0, pitch, step: 2, batch_pitches: pitches })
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
        let fits = !has_short_steps && tiling.shared_bytes(1) <= caps.shared_bytes;
        if fits { tiling } else { Self { step: pack::UNIT, ..tiling } }
    }

    fn shared_bytes(&self, stages: usize) -> usize {
        (self.tile.0 + self.tile.1) * (stages * self.step * 2 + 16 + 8) + 16
    }

    /// Appends a product on one of the shaders around steps.glsl.
    fn push(self, kernel: &mut Kernel, problem: &Problem, outer: bool, splits: usize, caps: &Caps) {
        let Self { tile: (m, n), own, step } = self;
        let doubles = !outer && !caps.coopmat2 && self.shared_bytes(2) <= caps.shared_bytes;
        // Skipping takes registers, which the largest tile does not have to spare.
        let skips_rows = problem.experts.is_some() && !caps.coopmat2 && n < Self::LARGE.tile.1;
        let steps = [step as u32, 1 + u32::from(doubles), outer.into(), skips_rows.into()];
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
    let x = stage(&mut kernel, prologue, &x_along_k(first), quantised && !outer, caps)?;

    let n = first.result_rows().div_ceil(matrices);
    let all_m = matrices * products.iter().map(Product::m).sum::<usize>();
    let splits = |(tile_m, tile_n): (usize, usize)| {
        RESIDENT_GROUPS * caps.cores / (all_m.div_ceil(tile_m) * n.div_ceil(tile_n))
    };
    let tiling = Tiling::new(products, n, caps);
    let experts = ExpertTiles::sort(&mut kernel, first, tiling.tile.1, caps);
    for product in products {
        let problem = Problem::new(product, x.clone(), experts.clone())?;
        if caps.coopmat2 && !outer && is_addressable(&problem) {
            push_workgroup_tiles(&mut kernel, &problem, splits(WORKGROUP_TILE));
        } else {
            tiling.push(&mut kernel, &problem, outer, splits(tiling.tile), caps);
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
