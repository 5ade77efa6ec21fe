//! The cooperative-matrix tiers of the tiled product. x is staged as f16 once, for all the
//! products that read it: see shaders/vulkan/mul_mat/halves.glsl.

use opdock_sdk::{DType, Refusal, Tensor};
use opdock_shaders as shaders;

use super::problem::{ExpertTiles, Problem, SPLIT_GRANULE, Side, Tiles};
use super::{Product, Prologue};
use crate::dispatch::{Dispatch, Kernel, Selection, require};
use crate::driver::adapter::Caps;
use crate::kernels::operand::{Access, Operand, dtype_code, stride};
use crate::pack;

/// A staged row is padded to a multiple of this many values, and as many again hold its scale.
const K_GRANULE: usize = 64;
const HALVES: [u32; 2] = [DType::F16.code(), Access::Vectors as u32];

fn staged_pitch(k: usize) -> usize {
    2 * (k.next_multiple_of(K_GRANULE) + K_GRANULE)
}

pub fn takes(product: &Product, caps: &Caps) -> bool {
    let Product { w, x, .. } = product;
    let fits_f16 = match w.dtype {
        DType::F16 => {
            Operand::new(w).is_ok_and(|w| w.access == Access::Vectors && w.pitch() < 1 << 24)
        }
        // Its exponents reach past f16's.
        DType::MXFP4 => false,
        dtype => dtype.is_block(),
    };
    caps.coopmat.is_some()
        && fits_f16
        && x.row_len().is_multiple_of(pack::UNIT)
        && !(product.precise || product.outer || x.is_empty())
        && u32::try_from(x.rows() * staged_pitch(x.row_len())).is_ok()
}

/// Appends the dispatch that stages `x`, and returns where it lies.
fn stage(
    kernel: &mut Kernel,
    prologue: Prologue,
    x: &Tensor,
    quantised: bool,
    caps: &Caps,
) -> Result<Side, Refusal> {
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
        .constants(operand.constants())
        .constants([
            kept as u32,
            quantised.into(),
            dtype_code(gain),
            glu.map_or(0, |(f, _)| f as u32),
        ])
        .read(x)
        .read_optional(gain.or(glu.map(|(_, up)| up)))
        .write(&span)
        .uints([k, operand.step(), pitch, x.rank() - 1])
        .float(eps);
    let (mut pitches, mut next_pitch) = (Vec::new(), pitch);
    for (back, &extent) in x.shape.iter().rev().enumerate().skip(1) {
        dispatch = dispatch.size(stride(x, back)).size(extent);
        pitches.push(if extent > 1 { next_pitch } else { 0 });
        next_pitch *= extent;
    }
    kernel.push(dispatch);
    Ok(Side { span, constants: HALVES, pitch: pitches.remove(0), step: 2, batch_pitches: pitches })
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
    /// `n` is the rows of x that share a matrix.
    ///
    /// Reading shared memory bounds the speed, so each subgroup takes as much as its registers
    /// hold. A result with too few such tiles is better split along K than cut smaller.
    fn new(n: usize, experts: bool, caps: &Caps) -> Self {
        // Experts are chosen unevenly, so theirs have room for twice the mean.
        let (tile, own) = match if experts { 2 * n } else { n } {
            _ if caps.software => ((64, 32), (32, 16)),
            ..=32 => ((128, 32), (32, 32)),
            33..=64 => ((128, 64), (32, 64)),
            _ => ((128, 128), (64, 64)),
        };
        Self { tile, own, step: 64 }
    }

    fn shared_bytes(&self, stages: usize) -> usize {
        (self.tile.0 + self.tile.1) * (stages * self.step * 2 + 16) + 8 * self.tile.1
    }

    /// With a shorter step, if K or the device's shared memory demands it.
    fn fitted(self, k: usize, caps: &Caps) -> Self {
        let fits = self.shared_bytes(1) <= caps.shared_bytes && k.is_multiple_of(self.step);
        if fits { self } else { Self { step: pack::UNIT, ..self } }
    }

    fn threads(&self, caps: &Caps) -> usize {
        self.tile.0 / self.own.0 * self.tile.1 / self.own.1 * caps.subgroup_size
    }
}

/// The kernel of products that share their x.
pub fn select(prologue: Prologue, products: &[Product], caps: &Caps) -> Selection {
    let (first, matrix) = (&products[0], caps.coopmat.ok_or(Refusal::NoKernel)?);
    let (quantised, matrices) = (first.w.dtype.is_block(), first.matrices());
    require(products.iter().all(|other| {
        (other.w.dtype.is_block(), &other.x, other.ids, other.matrices())
            == (quantised, &first.x, first.ids, matrices)
    }))?;
    let mut kernel = Kernel::default();
    let x = stage(&mut kernel, prologue, &first.x, quantised, caps)?;

    let n = first.result_rows().div_ceil(matrices);
    let all_m = matrices * products.iter().map(Product::m).sum::<usize>();
    let splits = |(tile_m, tile_n): (usize, usize)| {
        RESIDENT_GROUPS * caps.cores / (all_m.div_ceil(tile_m) * n.div_ceil(tile_n))
    };
    let tiling = Tiling::new(n, first.ids.is_some(), caps).fitted(first.k(), caps);
    let Tiling { tile, own, step } = tiling;
    let stages = if tiling.shared_bytes(2) <= caps.shared_bytes { 2 } else { 1 };
    let experts = ExpertTiles::sort(&mut kernel, first, tile.1, caps);
    for product in products {
        let problem = Problem::new(product, x.clone(), experts.clone())?;
        let addend = problem.addend.map(|addend| (addend.tensor.offset, addend.pitch));
        let (offset, pitch) = addend.unwrap_or((0, problem.m));
        let vectors = [problem.m, offset / 4, pitch].iter().all(|values| values % 4 == 0);
        if caps.coopmat2
            && !quantised
            && experts.is_none()
            && vectors
            && pitch == problem.m
            && pitch % 8 == 0
        {
            push_workgroup_tiles(&mut kernel, &problem, splits(WORKGROUP_TILE));
            continue;
        }
        let tiles =
            Tiles { shader: &shaders::MUL_MAT_COOPMAT, m: tile.0, n: tile.1, splits: splits(tile) };
        problem.push(&mut kernel, tiles, |dispatch| {
            dispatch
                .threads(tiling.threads(caps))
                .constants([step, stages, own.0, own.1].map(|size| size as u32))
                .constants(matrix.map(|size| size as u32))
                .constants([vectors.into()])
        });
    }
    Ok(kernel)
}

const WORKGROUP_TILE: (usize, usize) = (128, 128);

/// Appends a product with f16 weights on `VK_NV_cooperative_matrix2`.
fn push_workgroup_tiles(kernel: &mut Kernel, problem: &Problem, splits: usize) {
    let ((m, n), step) = (WORKGROUP_TILE, K_GRANULE);
    let whole = problem.m.is_multiple_of(m)
        && problem.n.is_multiple_of(n)
        && problem.k.is_multiple_of(SPLIT_GRANULE);
    let (clamps, unroll) = if whole { (false, SPLIT_GRANULE / step) } else { (true, 1) };
    let tiles = Tiles { shader: &shaders::MUL_MAT_COOPMAT2, m, n, splits };
    problem.push(kernel, tiles, |dispatch| {
        dispatch.constants([step as u32, clamps.into(), unroll as u32])
    });
}
