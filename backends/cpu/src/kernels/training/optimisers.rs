//! `opt_step_sgd` and `opt_step_adamw`: one pass over a parameter, its gradient and its moments.

use opdock_sdk::{Node, Op, Refusal};

use crate::kernels::Kernel;
use crate::kernels::tiles::{PIECE, Tiles, steps};
use crate::pool::{BadIndex, Tasks};
use crate::program::Program;
use crate::scratch::Scratch;
use crate::simd::Simd;
use crate::view::{Row, View};

/// Adds either op.
pub fn select(node: &Node, program: &mut Program) -> Result<(), Refusal> {
    let view = |tensor| program.view(tensor);
    let (grad, rate, factor, weight_decay, adam) = match node.op()? {
        Op::OptStepSgd { grad, rate, factor, weight_decay, .. } => {
            (grad, rate, factor, weight_decay, None)
        }
        Op::OptStepAdamw {
            grad,
            mean,
            variance,
            rate,
            step,
            factor,
            beta1,
            beta2,
            eps,
            weight_decay,
            ..
        } => {
            let (moments, step) = ([mean, variance].map(view), view(step));
            (
                grad,
                rate,
                factor,
                weight_decay,
                Some(Adam { moments, step, betas: [beta1, beta2], eps }),
            )
        }
        _ => return Err(Refusal::NoKernel),
    };
    let (param, grad, rate, factor) =
        (view(node.output()), view(grad), view(rate), factor.map(view));
    let tiles = Tiles::new(param.rows(), param.row_len());
    program.push(Update { param, grad, rate, factor, weight_decay, adam, tiles });
    Ok(())
}

struct Adam {
    /// The running means of the gradient and of its square.
    moments: [View; 2],
    step: View,
    betas: [f64; 2],
    eps: f32,
}

struct Update {
    param: View,
    grad: View,
    rate: View,
    factor: Option<View>,
    weight_decay: f32,
    adam: Option<Adam>,
    tiles: Tiles,
}

/// # Safety
/// The values are the calling task's, which holds no other slice of them.
unsafe fn updated<'a>(values: Row) -> &'a mut [f32] {
    // SAFETY: the caller's promise.
    unsafe { values.as_mut_slice() }.expect("what an op updates is dense")
}

// SAFETY: a task reads and writes its own tile of the parameter and the moments.
unsafe impl Kernel for Update {
    fn tasks(&self) -> usize {
        self.tiles.count()
    }

    fn scratch(&self) -> usize {
        Scratch::bytes::<f32>(PIECE)
    }

    #[inline(always)]
    fn run<S: Simd>(&self, s: S, tasks: &mut Tasks, mut scratch: Scratch) -> Result<(), BadIndex> {
        let (buffer, mut spans) = (scratch.take(PIECE), self.tiles.spans(tasks).peekable());
        // Only a thread that holds a task may read the step's inputs.
        if spans.peek().is_none() {
            return Ok(());
        }
        let rate = self.rate.row(0).float(0);
        let factor = self.factor.as_ref().map_or(1.0, |factor| factor.row(0).float(0));
        let kept = (1.0 - f64::from(rate) * f64::from(self.weight_decay)) as f32;
        let corrections = self.adam.as_ref().map_or([1.0; 2], |adam| {
            adam.betas.map(|beta| 1.0 - beta.powf(adam.step.row(0).int(0) as f64))
        });
        let (stride, boost) =
            ((f64::from(rate) / corrections[0]) as f32, corrections[1].sqrt().recip() as f32);
        for (row, columns) in spans {
            for piece in steps(columns, PIECE) {
                let grads = self.grad.row(row).span(&piece).all_floats(s, buffer);
                // SAFETY: the piece is in this task's tile, and the three tensors are apart.
                let own = |view: &View| unsafe { updated(view.row(row).span(&piece)) };
                let pairs = own(&self.param).iter_mut().zip(grads);
                let Some(Adam { moments: [means, variances], betas, eps, .. }) = &self.adam else {
                    pairs.for_each(|(param, grad)| *param = *param * kept - rate * (grad * factor));
                    continue;
                };
                let (old, new) =
                    (betas.map(|beta| beta as f32), betas.map(|beta| (1.0 - beta) as f32));
                let moments = own(means).iter_mut().zip(own(variances));
                for ((param, grad), (mean, variance)) in pairs.zip(moments) {
                    let grad = grad * factor;
                    *mean = old[0] * *mean + new[0] * grad;
                    *variance = old[1] * *variance + new[1] * grad * grad;
                    *param = *param * kept - stride * *mean / (variance.sqrt() * boost + eps);
                }
            }
        }
        Ok(())
    }
}
