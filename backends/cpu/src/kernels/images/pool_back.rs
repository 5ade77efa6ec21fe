//! `pool_2d_back`, a plane to a task: each window hands its gradient to its pixels.

use opdock_sdk::ops::PoolMode;
use opdock_sdk::{Refusal, Tensor};

use super::Slide;
use crate::kernels::Kernel;
use crate::kernels::tiles::Tiles;
use crate::pool::{BadIndex, Tasks};
use crate::program::Program;
use crate::scratch::Scratch;
use crate::simd::Simd;
use crate::view::View;

/// Adds `pool_2d_back`.
pub fn select(
    [grad, x]: [&Tensor; 2],
    mode: PoolMode,
    slides: [Slide; 2],
    out: &Tensor,
    program: &mut Program,
) -> Result<(), Refusal> {
    let (planes, area) = (x.shape[0] * x.shape[1], x.shape[2] * x.shape[3]);
    let out = program.view(out).reshape([planes, area]).ok_or(Refusal::Strides)?;
    let tiles = Tiles::whole_rows(planes, 4 * area);
    program.push(PoolBack {
        grad: program.view(grad),
        x: program.view(x),
        out,
        mode,
        slides,
        tiles,
    });
    Ok(())
}

struct PoolBack {
    grad: View,
    x: View,
    /// A plane to a row.
    out: View,
    mode: PoolMode,
    slides: [Slide; 2],
    tiles: Tiles,
}

impl PoolBack {
    fn spread(&self, plane: usize, out: &mut [f32]) {
        let ([down, across], height, width) = (self.slides, self.x.shape[2], self.x.shape[3]);
        let pixel = |(y, x): (usize, usize)| self.x.row(plane * height + y).float(x);
        let inside = |slide: Slide, window, extent| {
            (0..slide.kernel)
                .map(move |tap| slide.pixel(window, tap))
                .filter(move |&at| at < extent)
        };
        out.fill(0.0);
        for top in 0..self.grad.shape[2] {
            let grads = self.grad.row(plane * self.grad.shape[2] + top);
            for left in 0..grads.len() {
                let row = |y| inside(across, left, width).map(move |x| (y, x));
                let (window, grad) = (inside(down, top, height).flat_map(row), grads.float(left));
                if self.mode == PoolMode::Avg {
                    let share = grad / (down.kernel * across.kernel) as f32;
                    window.for_each(|(y, x)| out[y * width + x] += share);
                    continue;
                }
                let better = |best, at| {
                    if pixel(at) > pixel(best) || pixel(at).is_nan() { at } else { best }
                };
                if let Some((y, x)) = window.reduce(better) {
                    out[y * width + x] += grad;
                }
            }
        }
    }
}

// SAFETY: a task writes its own planes of `out`, which overlaps no input.
unsafe impl Kernel for PoolBack {
    fn tasks(&self) -> usize {
        self.tiles.count()
    }

    fn run<S: Simd>(&self, _: S, tasks: &mut Tasks, _: Scratch) -> Result<(), BadIndex> {
        for plane in self.tiles.rows(tasks) {
            // SAFETY: the plane is this task's.
            let out = unsafe { self.out.row(plane).as_mut_slice() };
            self.spread(plane, out.expect("results are dense"));
        }
        Ok(())
    }
}
