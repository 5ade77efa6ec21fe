//! The parameters of the tiled kernels: the host's side of shaders/vulkan/mul_mat/tile.glsl.

use opdock_sdk::{Refusal, Tensor};
use opdock_shaders::{self as shaders, Shader};

use super::{Addend, Product};
use crate::dispatch::{Dispatch, Kernel, Span};
use crate::driver::adapter::Caps;
use crate::kernels::operand::{Operand, stride};

const MAX_BATCH_AXES: usize = 6;
/// A split of K is usually a multiple of this, and so of every kernel's step.
pub const SPLIT_GRANULE: usize = 256;
/// Lavapipe ends a thread's loops after 65,535 rounds in all, and a GPU would sit mostly idle.
pub const MAX_SPLIT_LEN: usize = 1 << 15;

/// One operand's place in memory.
#[derive(Clone)]
pub struct Side {
    pub span: Span,
    /// Its dtype and access, as constants and as a parameter.
    pub constants: [u32; 2],
    pub form: usize,
    pub pitch: usize,
    pub step: usize,
    /// For each batch axis, the innermost first.
    pub batch_pitches: Vec<usize>,
}

impl Side {
    pub fn of(tensor: &Tensor) -> Result<Self, Refusal> {
        let operand = Operand::new(tensor)?;
        Ok(Self {
            span: tensor.into(),
            constants: operand.constants(),
            form: operand.form(),
            pitch: operand.pitch(),
            step: operand.step(),
            batch_pitches: (2..tensor.rank()).map(|back| operand.matrix_pitch(back)).collect(),
        })
    }
}

/// The tiles of `mul_mat_id`, as sort_experts.comp lists them.
#[derive(Clone)]
pub struct ExpertTiles {
    tiles: Span,
    slots: Span,
    count: usize,
}

impl ExpertTiles {
    /// Appends the dispatch that lists them, if the product has experts.
    pub fn sort(
        kernel: &mut Kernel,
        product: &Product,
        tile_n: usize,
        caps: &Caps,
    ) -> Option<Self> {
        let (ids, experts) = (product.ids?, product.w.shape[0]);
        let count = ids.len() / tile_n + experts;
        let (tiles, slots) = (kernel.scratch(16 * count), kernel.scratch(4 * ids.len()));
        kernel.push(
            Dispatch::new(&shaders::MUL_MAT_SORT_EXPERTS, experts.max(1))
                .threads(caps.max_threads)
                .constants([ids.dtype.code()])
                .read(ids)
                .write(&tiles)
                .write(&slots)
                .uints([ids.len(), ids.row_len(), experts, stride(ids, 1), stride(ids, 0), tile_n])
                .blames(product.node),
        );
        Some(Self { tiles, slots, count: if experts == 0 { 0 } else { count } })
    }
}

/// out[n][m] = Σ x[n][k] · w[m][k], in batches.
pub struct Problem<'a> {
    pub w: Side,
    pub x: Side,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// Each batch axis, the innermost first: its extent, and how many batches share a matrix of w.
    pub batch_axes: Vec<(usize, usize)>,
    pub experts: Option<ExpertTiles>,
    pub addend: Option<Addend<'a>>,
    pub out: &'a Tensor,
}

/// A shader that includes tile.glsl, with its tile.
pub struct Tiles {
    pub shader: &'static Shader,
    pub m: usize,
    pub n: usize,
    /// Splitting K this many ways would fill the device.
    pub splits: usize,
    /// A split is a multiple of this, and at least two.
    pub granule: usize,
}

impl Tiles {
    pub fn new(shader: &'static Shader, (m, n): (usize, usize), splits: usize) -> Self {
        Self { shader, m, n, splits, granule: SPLIT_GRANULE }
    }
}

impl<'a> Problem<'a> {
    /// `x` is the product's own, or a copy of the same shape.
    pub fn new(
        product: &Product<'a>,
        x: Side,
        experts: Option<ExpertTiles>,
    ) -> Result<Self, Refusal> {
        let batch = |tensor: &Tensor| Vec::from_iter(tensor.shape.iter().rev().skip(2).copied());
        let w_extents = batch(product.w).into_iter().chain(std::iter::repeat(1));
        let batch_axes = match product.ids {
            Some(ids) => vec![(ids.row_len(), 1)],
            None => batch(&product.x).into_iter().zip(w_extents).map(|(x, w)| (x, x / w)).collect(),
        };
        let (m, n, k) = (product.m(), product.n(), product.k());
        let (addend, out) = (product.epilogue.addend, product.out);
        Ok(Self { w: Side::of(product.w)?, x, m, n, k, batch_axes, experts, addend, out })
    }

    pub fn batches(&self) -> usize {
        self.out.len() / self.m / self.n
    }

    /// Appends the product. `finish` adds what its shader needs beyond tile.glsl.
    pub fn push(
        &self,
        kernel: &mut Kernel,
        tiles: Tiles,
        finish: impl FnOnce(Dispatch) -> Dispatch,
    ) {
        let Self { w, x, m, n, k, experts, out, .. } = self;
        // A large result fills the device without splits, and their sum knows no experts.
        let per_expert = self.addend.is_some_and(|addend| addend.per_expert);
        let most_splits =
            if out.len() < 1 << 24 && !per_expert { k / (2 * tiles.granule) } else { 1 };
        let split_len = k
            .div_ceil(tiles.splits.min(most_splits).max(k.div_ceil(MAX_SPLIT_LEN)).max(1))
            .max(1)
            .next_multiple_of(tiles.granule);
        let splits = k.div_ceil(split_len).max(1);
        let partials = (splits > 1).then(|| kernel.scratch(splits * out.bytes()));
        let addend = self.addend.filter(|_| partials.is_none());

        let pitch = addend.map_or(0, |addend| addend.pitch);
        let (row_pitch, expert_pitch) = if per_expert { (0, pitch) } else { (pitch, 0) };
        let n_tiles = experts.as_ref().map_or(n.div_ceil(tiles.n), |experts| experts.count);
        let mut dispatch =
            Dispatch::new(tiles.shader, splits * self.batches() * m.div_ceil(tiles.m) * n_tiles)
                .constants(w.constants)
                .constants([tiles.m as u32, tiles.n as u32])
                .read(&w.span)
                .read(&x.span)
                .write(partials.clone().unwrap_or((*out).into()))
                .read_optional(addend.map(|addend| addend.tensor))
                .read_optional(experts.as_ref().map(|experts| &experts.tiles))
                .read_optional(experts.as_ref().map(|experts| &experts.slots))
                .uints([*m, *n, *k, w.pitch, w.step, x.pitch, x.step, row_pitch])
                .uints([n_tiles, self.batches(), split_len, self.batch_axes.len(), expert_pitch])
                .uint(x.form)
                .operations((2 * out.len()).saturating_mul(*k));
        for axis in 0..MAX_BATCH_AXES {
            let (extent, ratio) = self.batch_axes.get(axis).copied().unwrap_or((1, 1));
            let pitches = [w, x].map(|side| side.batch_pitches.get(axis).copied().unwrap_or(0));
            dispatch = dispatch.sizes(pitches).uints([extent, ratio]);
        }
        kernel.push(finish(dispatch));

        if let Some(partials) = partials {
            kernel.push(
                Dispatch::new(
                    &shaders::MUL_MAT_SUM_SPLITS,
                    out.len().div_ceil(4 * Dispatch::THREADS),
                )
                .read(partials)
                .read_optional(self.addend.map(|addend| addend.tensor))
                .write(*out)
                .uints([
                    out.len(),
                    splits,
                    *m,
                    self.addend.map_or(0, |addend| addend.pitch),
                ]),
            );
        }
    }
}
