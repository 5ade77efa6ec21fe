//! `pool_2d`, a row of results at a time: first down the window's rows, then across.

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

/// Adds `pool_2d`.
pub fn select(
    x: &Tensor,
    mode: PoolMode,
    slides: [Slide; 2],
    out: &Tensor,
    program: &mut Program,
) -> Result<(), Refusal> {
    let tiles = Tiles::whole_rows(out.rows(), x.row_len() * slides[0].kernel);
    program.push(Pool { x: program.view(x), out: program.view(out), mode, slides, tiles });
    Ok(())
}

struct Pool {
    x: View,
    out: View,
    mode: PoolMode,
    slides: [Slide; 2],
    tiles: Tiles,
}

impl Pool {
    /// Folds each window with `combine`, starting from `neutral`, and multiplies by `factor`.
    #[inline(always)]
    fn reduce<S: Simd>(
        &self,
        s: S,
        tasks: &mut Tasks,
        mut scratch: Scratch,
        [neutral, factor]: [f64; 2],
        combine: impl Fn(f64, f64) -> f64,
    ) {
        let [down, across] = self.slides;
        let (height, width) = (self.x.shape[2], self.x.shape[3]);
        let (window_rows, windows) = (self.out.shape[2], self.out.shape[3]);
        let (columns, totals) = (scratch.take::<f64>(width), scratch.take::<f64>(windows));
        let buffer = scratch.take(width.max(windows));
        for row in self.tiles.rows(tasks) {
            let (plane, window_row) = (row / window_rows, row % window_rows);
            columns.fill(neutral);
            for y in (0..down.kernel).map(|tap| down.pixel(window_row, tap)).filter(|&y| y < height)
            {
                let pixels = self.x.row(plane * height + y).all_floats(s, buffer);
                for (column, &pixel) in columns.iter_mut().zip(pixels) {
                    *column = combine(*column, pixel.into());
                }
            }
            totals.fill(neutral);
            for tap in 0..across.kernel {
                for window in across.windows_inside(tap, width, 0..windows) {
                    totals[window] = combine(totals[window], columns[across.pixel(window, tap)]);
                }
            }
            self.out.row(row).produce(s, buffer, |out| {
                for (out, total) in out.iter_mut().zip(&*totals) {
                    *out = (total * factor) as f32;
                }
            });
        }
    }
}

// SAFETY: a task writes its own rows of `out`, which does not overlap `x`.
unsafe impl Kernel for Pool {
    fn tasks(&self) -> usize {
        self.tiles.count()
    }

    fn scratch(&self) -> usize {
        3 * Scratch::bytes::<f64>(self.x.row_len().max(self.out.row_len()))
    }

    #[inline(always)]
    fn run<S: Simd>(&self, s: S, tasks: &mut Tasks, scratch: Scratch) -> Result<(), BadIndex> {
        if self.mode == PoolMode::Max {
            let larger = |best: f64, x: f64| if (x > best) | x.is_nan() { x } else { best };
            self.reduce(s, tasks, scratch, [f64::NEG_INFINITY, 1.0], larger);
        } else {
            let area = self.slides[0].kernel * self.slides[1].kernel;
            self.reduce(s, tasks, scratch, [0.0, 1.0 / area as f64], |sum, x| sum + x);
        }
        Ok(())
    }
}
