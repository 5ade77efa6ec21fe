//! The cooperative-matrix tiers of the tiled product. x is staged as f16 once, for all the
//! products that read it: see shaders/vulkan/mul_mat/halves.glsl.

use opdock_sdk::{DType, Refusal, Tensor};
use opdock_shaders as shaders;

use super::problem::{ExpertTiles, Problem, SPLIT_GRANULE, Side, Tiles};
use super::{Product, Prologue};
use crate::dispatch::{Dispatch, Kernel};
use crate::driver::adapter::Caps;
use crate::kernels::operand::{Access, Operand, dtype_code, stride};
use crate::pack;
use crate::settings::tune;

/// A staged row is padded to a multiple of this many values, and as many again hold its scale.
const K_GRANULE: usize = 64;
const HALVES: [u32; 2] = [DType::F16.code(), Access::Vectors as u32];

fn staged_pitch(k: usize) -> usize {
    2 * (k.next_multiple_of(K_GRANULE) + K_GRANULE)
}

pub fn takes(product: &Product, caps: &Caps) -> bool {
    let Product { w, x, .. } = product;
    let fits_f16 = match w.dtype {
        DType::F16 => Operand::new(w).is_ok_and(|w| w.access == Access::Vectors),
        // Its exponents reach past f16's.
        DType::MXFP4 => false,
        dtype => dtype.is_block(),
    };
    caps.coopmat.is_some()
        && fits_f16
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
    let threads = k
        .div_ceil(8 * tune("KEPT", 2))
        .next_power_of_two()
        .clamp(Dispatch::THREADS, caps.max_threads.min(512));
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

impl Tiling {
    /// `n` is the rows of x that share a matrix, and `all_m` the rows of all matrices in the stage.
    fn new(all_m: usize, n: usize, experts: bool, caps: &Caps) -> Self {
        let count = |(tile_m, tile_n): (usize, usize)| all_m.div_ceil(tile_m) * n.div_ceil(tile_n);
        let tuned = |p: &str, d: [usize; 5]| {
            let t = |name: &str, i: usize| tune(&format!("{p}{name}"), d[i]);
            Self { tile: (t("M", 0), t("N", 1)), own: (t("OM", 2), t("ON", 3)), step: t("K", 4) }
        };
        if caps.software {
            return Self { tile: (64, 32), own: (32, 16), step: 32 };
        }
        if experts && n <= 48 {
            tuned("E", [128, 32, 32, 32, 64])
        } else if n <= 32 {
            tuned("S", [64, 32, 32, 16, 64])
        } else if n > 64 && count((128, 128)) * 4 >= caps.cores * tune("BIG", 3) {
            tuned("L", [128, 128, 64, 32, 64])
        } else {
            tuned("M", [128, 64, 32, 32, 64])
        }
    }

    fn shared_bytes(&self, stages: usize) -> usize {
        (self.tile.0 + self.tile.1) * (stages * self.step * 2 + 16) + 8 * self.tile.1
    }

    /// With fewer, larger shares where the device's workgroups or shared memory are small.
    fn fitted(mut self, caps: &Caps) -> Self {
        if self.shared_bytes(1) > caps.shared_bytes {
            self.step = 32;
        }
        while self.threads(caps) > caps.max_threads {
            self.own.1 *= 2;
        }
        self
    }

    fn threads(&self, caps: &Caps) -> usize {
        self.tile.0 / self.own.0 * self.tile.1 / self.own.1 * caps.subgroup_size
    }
}

/// Appends `products`, which share their x.
pub fn push(
    kernel: &mut Kernel,
    prologue: Prologue,
    products: &[Product],
    caps: &Caps,
) -> Result<(), Refusal> {
    let (first, matrix) = (&products[0], caps.coopmat.ok_or(Refusal::NoKernel)?);
    let quantised = first.w.dtype.is_block();
    let alike = |other: &Product| {
        (other.w.dtype.is_block(), &other.x, other.ids) == (quantised, &first.x, first.ids)
            && (first.ids.is_none() || other.w.shape[0] == first.w.shape[0])
    };
    if !products.iter().all(alike) {
        return Err(Refusal::because("these products need x staged in different ways"));
    }
    let x = stage(kernel, prologue, &first.x, quantised, caps)?;

    let matrices =
        if first.ids.is_some() { first.w.shape[0].max(1) } else { first.result_rows() / first.n() };
    let n = first.result_rows().div_ceil(matrices);
    let all_m = matrices * products.iter().map(Product::m).sum::<usize>();
    let tiling = Tiling::new(all_m, n, first.ids.is_some(), caps).fitted(caps);
    let Tiling { tile, own, step } = tiling;
    let experts = first
        .ids
        .map(|ids| ExpertTiles::sort(kernel, first.node, ids, first.w.shape[0], tile.1, caps));
    let stages = if tiling.shared_bytes(2) <= caps.shared_bytes { tune("STAGES", 2) } else { 1 };
    for product in products {
        let mut problem = Problem::new(product, x.clone(), experts.clone())?;
        let aligned = |bytes: usize| bytes.is_multiple_of(16);
        let vectors = aligned(4 * problem.m)
            && problem
                .addend
                .is_none_or(|addend| aligned(addend.tensor.offset) && aligned(4 * addend.pitch));
        let unpacks = quantised
            && matrices == 1
            && n >= tune("UNPACK", 256)
            && problem.m * problem.k <= 1 << 27;
        let dense_addend = problem.addend.is_none_or(|addend| addend.pitch == problem.m);
        if caps.coopmat2
            && experts.is_none()
            && (unpacks || !quantised)
            && n > 32
            && vectors
            && dense_addend
            && problem.m.is_multiple_of(8)
        {
            if unpacks {
                problem.w = unpack(kernel, &problem);
            }
            push_workgroup_tiles(kernel, &problem, all_m, caps);
            continue;
        }
        let spare = tune("SPARE", 1) * caps.cores / (all_m.div_ceil(tile.0) * n.div_ceil(tile.1));
        let tiles = Tiles { shader: &shaders::MUL_MAT_COOPMAT, m: tile.0, n: tile.1, spare };
        problem.push(kernel, tiles, |dispatch| {
            dispatch
                .threads(tiling.threads(caps))
                .constants([step, stages, own.0, own.1].map(|size| size as u32))
                .constants(matrix.map(|size| size as u32))
                .constants([vectors.into()])
        });
    }
    Ok(())
}

/// Appends the dispatch that decodes the one matrix of w into scratch, and returns where it lies.
fn unpack(kernel: &mut Kernel, problem: &Problem) -> Side {
    let Problem { w, m, k, .. } = problem;
    let span = kernel.scratch(2 * m * k);
    let units_in_group = Dispatch::THREADS / pack::BAND_ROWS;
    kernel.push(
        Dispatch::new(
            &shaders::MUL_MAT_UNPACK,
            m.div_ceil(pack::BAND_ROWS) * (k / pack::UNIT).div_ceil(units_in_group),
        )
        .constants(w.constants)
        .read(&w.span)
        .write(&span)
        .uints([*m, *k, w.pitch]),
    );
    Side { span, constants: HALVES, pitch: 2 * k, step: 2, batch_pitches: Vec::new() }
}

/// Appends a product with f16 weights on `VK_NV_cooperative_matrix2`.
fn push_workgroup_tiles(kernel: &mut Kernel, problem: &Problem, all_m: usize, caps: &Caps) {
    let count = |(m, n): (usize, usize)| all_m.div_ceil(m) * problem.n.div_ceil(n);
    let (m, n, step, threads) =
        if problem.n > 64 && count((256, 128)) * 4 >= caps.cores * tune("WBIG", 3) {
            (tune("WLM", 256), tune("WLN", 128), tune("WLK", 32), tune("WLT", 256))
        } else if problem.n > 64 && count((128, 128)) * 4 >= caps.cores * tune("WMID", 3) {
            (tune("WMM", 128), tune("WMN", 128), tune("WMK", 64), tune("WMT", 256))
        } else {
            (tune("WSM", 128), tune("WSN", 64), tune("WSK", 64), tune("WST", 128))
        };
    let whole = problem.m.is_multiple_of(m)
        && problem.n.is_multiple_of(n)
        && problem.k.is_multiple_of(SPLIT_GRANULE);
    let (clamp, unroll) = if whole { (0, tune("WU", SPLIT_GRANULE) / step) } else { (1, 1) };
    let tiles =
        Tiles { shader: &shaders::MUL_MAT_COOPMAT2, m, n, spare: caps.cores / count((m, n)) };
    problem.push(kernel, tiles, |dispatch| {
        dispatch.threads(threads).constants([step as u32, clamp, unroll as u32])
    });
}
