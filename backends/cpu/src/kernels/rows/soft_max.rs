//! `soft_max`, in three passes over a row of `f32`: scores, exponentials, division.

use opdock_sdk::{DType, Refusal, Tensor};

use super::sums::total;
use super::{RowOp, Workspace, each_row};
use crate::kernels::tiles::{PIECE, steps};
use crate::program::Program;
use crate::simd::math::exp;
use crate::simd::{Floats, LANES, Simd};
use crate::view::{Row, View};

/// Below this, eˣ rounds to zero.
const UNDERFLOW: f32 = -104.0;

/// Adds `soft_max`.
pub fn select(
    x: &Tensor,
    mask: Option<&Tensor>,
    scale: f32,
    out: &Tensor,
    program: &mut Program,
) -> Result<(), Refusal> {
    let mask = mask.map(|mask| program.view(mask).broadcast(&x.shape));
    let staged = if out.dtype == DType::F32 { 0 } else { out.row_len() };
    each_row(SoftMax { mask, scale, staged }, program.view(x), program.view(out), program)
}

struct SoftMax {
    mask: Option<View>,
    scale: f32,
    /// The length of the row in scratch; 0 where the result itself can hold the scores.
    staged: usize,
}

impl SoftMax {
    #[inline(always)]
    fn write_scores<S: Simd>(
        &self,
        s: S,
        index: usize,
        x: Row,
        buffer: &mut [f32],
        out: &mut [f32],
    ) {
        let (mask, scale) = (self.mask.as_ref().map(|mask| mask.row(index)), s.splat(self.scale));
        for piece in steps(0..x.len(), PIECE) {
            let (values, scores) = (x.span(&piece).all_floats(s, buffer), &mut out[piece.clone()]);
            if let Some(mask) = mask {
                mask.read(s, piece.start, scores);
            }
            for (scores, values) in scores.chunks_mut(LANES).zip(values.chunks(LANES)) {
                let offsets = if mask.is_some() { s.load(scores) } else { s.zero() };
                s.store(s.load(values).mul_add(scale, offsets), scores);
            }
        }
    }
}

/// Replaces each score with exp(score − the largest). Gives the largest, and their sum.
#[inline(always)]
pub fn exponentials<S: Simd>(s: S, scores: &mut [f32]) -> (f32, f64) {
    // The least finite number, so that −∞ minus the largest score is never NaN.
    let mut largest = s.splat(f32::MIN);
    for scores in scores.chunks(LANES) {
        largest = s.load_or(scores, f32::MIN).max(largest);
    }
    let (largest, limit) = (s.splat(largest.max_lane()), s.splat(UNDERFLOW));
    for scores in scores.chunks_mut(LANES) {
        // Masked scores are common, and an underflow in `exp` is slow on some processors.
        let gap = s.load(scores) - largest;
        let weight = exp(s, gap.if_less(limit, s.zero(), gap));
        s.store(gap.if_less(limit, s.zero(), weight), scores);
    }
    (largest.max_lane(), total(scores, |weight| weight))
}

/// Replaces scores with their softmax, or with zeros if they are all −∞.
#[inline(always)]
pub fn soft_max<S: Simd>(s: S, scores: &mut [f32]) {
    let (_, sum) = exponentials(s, scores);
    let factor = if sum == 0.0 { 0.0 } else { (1.0 / sum) as f32 };
    for weight in scores {
        *weight *= factor;
    }
}

impl RowOp for SoftMax {
    fn scratch(&self) -> usize {
        self.staged * size_of::<f32>()
    }

    #[inline(always)]
    fn apply<S: Simd>(&self, s: S, index: usize, x: Row, out: Row, work: &mut Workspace) {
        out.produce(
            s,
            bytemuck::cast_slice_mut(work.extra),
            #[inline(always)]
            |scores| {
                self.write_scores(s, index, x, work.piece, scores);
                soft_max(s, scores);
            },
        );
    }
}
