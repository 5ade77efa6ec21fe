//! Products that read a bf16 w and an f32 x where they lie: the host's side of
//! shaders/cuda/mul_mat/direct.cu. In training both change with every step, and staging them can take
//! longer than the product.

use opdock_sdk::{DType, Refusal, Tensor};

use super::{Product, sum_splits, tensor_tiles};
use crate::driver::adapter::Caps;
use crate::driver::boxes::Boxes;
use crate::kernels::walk::WIDEST;
use crate::launch::{Kernel, Launch, Params, Selection, Span, View, require};
use crate::pack::STEP;

const TILE_N: usize = 128;
/// The bytes that a core, and a core's share of the whole second-level cache, deliver in a clock.
const CORE_BYTES: usize = 48;
const SHARED_BYTES: usize = 30;

/// How a side's memory runs `across` K or along it, in boxes for tiles of so many `rows`.
fn boxes(product: &Product, side: &Tensor, rows: usize) -> Option<(Boxes, bool)> {
    let (&[outer, inner], &[outer_stride, inner_stride]) = (&side.shape[..], &side.strides[..])
    else {
        return None;
    };
    let size = side.dtype.block_bytes();
    let (extents, pitch, across) = match [outer_stride, inner_stride] {
        [pitch, step] if step == size => ([inner, outer], pitch, product.outer),
        [step, pitch] if step == size => ([outer, inner], pitch, !product.outer),
        _ => return None,
    };
    let is_addressable = [side.offset, pitch].iter().all(|bytes| bytes.is_multiple_of(WIDEST))
        && (size * extents[0]..1 << 40).contains(&pitch);
    let rows = if across { STEP } else { rows };
    is_addressable.then_some((Boxes { dtype: side.dtype, extents, pitch, rows }, across))
}

fn takes(product: &Product) -> bool {
    let Product { w, x, ids, epilogue, out, .. } = product;
    (w.dtype, w.layout, x.dtype) == (DType::BF16, 0, DType::F32)
        && ids.is_none()
        && epilogue.glu.is_none()
        && !epilogue.stores_heads()
        && [w, &x].iter().all(|side| boxes(product, side, TILE_N).is_some())
        // Results come in pairs.
        && product.m().is_multiple_of(2)
        && epilogue.addend.is_aligned(8)
        && out.offset.is_multiple_of(8)
}

/// A weight's gradient sums over many tokens and mostly cancels, so its x is two bf16 values.
fn parts(product: &Product) -> usize {
    1 + usize::from(product.x_lies_in_columns())
}

#[derive(Clone, Copy)]
struct Tiling {
    m: usize,
    splits: usize,
}

impl Tiling {
    fn stage_bytes(&self) -> usize {
        STEP * (4 * TILE_N + 2 * self.m)
    }

    /// As many as fit, with room to align them and for their barriers.
    fn stages(&self, caps: &Caps) -> usize {
        (caps.shared_bytes - 2048) / self.stage_bytes()
    }

    fn tiles(&self, product: &Product) -> [usize; 2] {
        [product.m().div_ceil(self.m), product.result_rows().div_ceil(TILE_N)]
    }

    /// About how many clocks the products take.
    fn clocks(&self, products: &[Product], caps: &Caps) -> usize {
        let tiles = |product| self.tiles(product).iter().product::<usize>();
        let blocks = self.splits * products.iter().map(tiles).sum::<usize>();
        let delivered = CORE_BYTES.min(SHARED_BYTES * caps.cores / blocks.min(caps.cores));
        let step = (4 * self.m * parts(&products[0])).max(self.stage_bytes() / delivered) + 100;
        let block = products[0].k().div_ceil(STEP * self.splits) * step + 24 * self.m;
        4000 + blocks.div_ceil(caps.cores) * block + super::summing(products, self.splits, caps)
    }

    fn best(products: &[Product], caps: &Caps) -> Option<Self> {
        let most_splits = (products[0].k() / 256).clamp(1, 32);
        let tilings = [64, 128, 192, 256]
            .into_iter()
            .flat_map(|m| (1..=most_splits).map(move |splits| Self { m, splits }));
        tilings
            .filter(|tiling| tiling.stages(caps) >= 3)
            .min_by_key(|tiling| tiling.clocks(products, caps))
    }
}

/// About how many clocks the products take when their sides are rewritten first.
fn staged_clocks(products: &[Product], caps: &Caps) -> usize {
    let first = &products[0];
    let weights: usize = products.iter().map(|product| product.w.bytes()).sum();
    let rewriting = 5000 + (2 * weights + 3 * first.x.bytes() / 2) / (12 * caps.cores);
    parts(first) * rewriting + tensor_tiles::clocks(products, caps)
}

/// It refuses products that are faster on staged operands.
pub fn select(products: &[Product], caps: &Caps) -> Selection {
    require(caps.wgmma && products.iter().all(takes))?;
    let tiling = Tiling::best(products, caps)
        .filter(|tiling| tiling.clocks(products, caps) < staged_clocks(products, caps));
    let tiling = tiling.ok_or(Refusal::NoKernel)?;
    let (mut kernel, mut sums) = (Kernel::default(), Vec::new());
    for product in products {
        let sides = boxes(product, product.w, tiling.m).zip(boxes(product, &product.x, TILE_N));
        let ((w, w_across), (x, x_across)) = sides.expect("`takes` has found the boxes");
        let ([m_tiles, n_tiles], steps) = (tiling.tiles(product), product.k().div_ceil(STEP));
        let (split_steps, stages) = (steps.div_ceil(tiling.splits), tiling.stages(caps));
        let splits = steps.div_ceil(split_steps);
        let (mut addend, mut out): (View, Span) =
            (product.epilogue.addend.clone(), product.out.into());
        // It is the sum of the splits that takes a step of descent.
        require(splits > 1 || product.epilogue.descent.is_none())?;
        if splits > 1 {
            out = kernel.scratch(splits * product.out.bytes());
            let addend = std::mem::take(&mut addend);
            let sum = sum_splits(out.clone(), splits, addend, product.m(), product.out);
            sums.push(product.epilogue.descent.into_iter().fold(sum, |sum, step| step.after(sum)));
        }
        kernel.push(
            Launch::new(
                "mul_mat/direct",
                (m_tiles * n_tiles).min(caps.cores.div_ceil(splits)),
                384,
            )
            .times(splits)
            .shared(1024 + stages * (tiling.stage_bytes() + 16))
            .constant("BOUNDS", "384, 1")
            .constant("TILE_M", tiling.m)
            .constant("STAGES", stages)
            .constant("PARTS", parts(product))
            .constant("W_ACROSS", w_across)
            .constant("X_ACROSS", x_across)
            .boxes("w", product.w, w)
            .boxes("x", &product.x, x)
            .view("addend", addend)
            .write("out", out)
            .uint("m", product.m())
            .uint("n", product.result_rows())
            .uint("k", product.k())
            .uint("m_tiles", m_tiles)
            .uint("n_tiles", n_tiles)
            .uint("split_steps", split_steps)
            .operations(product.out.len().saturating_mul(product.k()) / 16),
        );
    }
    kernel.launches.extend(sums);
    Ok(kernel)
}
