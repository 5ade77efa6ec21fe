//! The gradients of `rms_norm` and `soft_max`. Each needs one dot product of a row with its
//! gradient, and is then a·grad + b·other, or other·(a·grad + b).

use opdock_sdk::{Refusal, Tensor};

use super::norm::Norm;
use super::sums::total;
use super::{RowOp, Workspace, each_row};
use crate::program::Program;
use crate::simd::{LANES, Simd};
use crate::view::{Row, View};

/// The forward op.
#[derive(Clone, Copy)]
pub enum Forward {
    RmsNorm { eps: f32 },
    SoftMax { scale: f32 },
}

/// Adds `rms_norm_back` or `soft_max_back`.
pub fn select(
    forward: Forward,
    [grad, other]: [&Tensor; 2],
    out: &Tensor,
    program: &mut Program,
) -> Result<(), Refusal> {
    let op = Back { forward, other: program.view(other) };
    each_row(op, program.view(grad), program.view(out), program)
}

struct Back {
    forward: Forward,
    /// The norm's input, or the softmax's result.
    other: View,
}

#[inline(always)]
fn dot(a: &[f32], b: &[f32]) -> f64 {
    let mut sums = [0.0; LANES];
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    for (a, b) in a.iter().zip(b) {
        for lane in 0..LANES {
            sums[lane] += f64::from(a[lane]) * f64::from(b[lane]);
        }
    }
    let rest = a_rest.iter().zip(b_rest).map(|(&a, &b)| f64::from(a) * f64::from(b));
    sums.into_iter().chain(rest).sum()
}

impl RowOp for Back {
    fn scratch(&self) -> usize {
        3 * self.other.row_len() * size_of::<f32>()
    }

    #[inline(always)]
    fn apply<S: Simd>(&self, s: S, index: usize, grad: Row, out: Row, work: &mut Workspace) {
        let len = grad.len();
        let (grads, rest) = bytemuck::cast_slice_mut(work.extra).split_at_mut(len);
        let (others, staged) = rest.split_at_mut(len);
        let (grads, others) =
            (grad.all_floats(s, grads), self.other.row(index).all_floats(s, others));
        let along = dot(grads, others);
        out.produce(
            s,
            staged,
            #[inline(always)]
            |out| {
                let pairs = out.iter_mut().zip(grads.iter().zip(others));
                match self.forward {
                    Forward::RmsNorm { eps } => {
                        let scale = Norm::Rms.scale(total(others, |x| x * x), len, eps);
                        let pull = along * scale * scale / len as f64;
                        for (out, (&grad, &x)) in pairs {
                            *out = (scale * (f64::from(grad) - f64::from(x) * pull)) as f32;
                        }
                    }
                    Forward::SoftMax { scale } => {
                        for (out, (&grad, &y)) in pairs {
                            *out = (f64::from(grad) - along) as f32 * y * scale;
                        }
                    }
                }
            },
        );
    }
}
