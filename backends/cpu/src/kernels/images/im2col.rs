//! `im2col` and its transpose. Both see the columns as `[N,OH,C·KH·KW,OW]`, where a row is one tap
//! of a row of windows, and so lies along a row of the image.

use std::ops::Range;

use bytemuck::Pod;
use opdock_sdk::{DType, Refusal, Tensor};

use super::Slide;
use crate::kernels::Kernel;
use crate::kernels::tiles::Tiles;
use crate::pool::{BadIndex, Tasks};
use crate::program::Program;
use crate::scratch::Scratch;
use crate::simd::Simd;
use crate::view::View;

/// The windows that a task fills side by side; each keeps a cache line open.
const WINDOWS: usize = 64;

/// Adds `im2col`.
pub fn select(
    x: &Tensor,
    slides: [Slide; 2],
    out: &Tensor,
    program: &mut Program,
) -> Result<(), Refusal> {
    let tiles = Tiles::shaped(out.shape[0] * out.shape[1], out.shape[2], (1, WINDOWS));
    let (image, taps) = (program.view(x), program.view(out).swap_axes(2, 3));
    program.push(Unfold { image, taps, slides, tiles });
    Ok(())
}

/// Adds `im2col_back`.
pub fn select_back(
    columns: &Tensor,
    slides: [Slide; 2],
    out: &Tensor,
    program: &mut Program,
) -> Result<(), Refusal> {
    let tiles = Tiles::whole_rows(out.rows(), out.row_len() * slides[0].kernel * slides[1].kernel);
    let (image, taps) = (program.view(out), program.view(columns).swap_axes(2, 3));
    program.push(Fold { image, taps, slides, tiles });
    Ok(())
}

struct Unfold {
    image: View,
    taps: View,
    slides: [Slide; 2],
    /// Each row is a row of windows.
    tiles: Tiles,
}

impl Unfold {
    /// Fills some windows of one row. `T` has the size of a value.
    #[inline(never)]
    fn fill<T: Pod>(&self, batch: usize, window_row: usize, windows: Range<usize>) {
        let [down, across] = self.slides;
        let (height, width) = (self.image.shape[2], self.image.shape[3]);
        let mut tap = 0;
        for channel in 0..self.image.shape[1] {
            for y in (0..down.kernel).map(|tap_y| down.pixel(window_row, tap_y)) {
                let pixels = (y < height).then(|| self.image.row_at([batch, channel, y]));
                for tap_x in 0..across.kernel {
                    let out = self.taps.row_at([batch, window_row, tap]);
                    for window in windows.clone() {
                        let x = across.pixel(window, tap_x);
                        let pixels = pixels.filter(|_| x < width);
                        out.set(window, pixels.map_or(T::zeroed(), |pixels| pixels.get(x)));
                    }
                    tap += 1;
                }
            }
        }
    }
}

// SAFETY: a task writes its own windows, which do not overlap the image.
unsafe impl Kernel for Unfold {
    fn tasks(&self) -> usize {
        self.tiles.count()
    }

    #[inline(always)]
    fn run<S: Simd>(&self, _: S, tasks: &mut Tasks, _: Scratch) -> Result<(), BadIndex> {
        for (row, windows) in self.tiles.spans(tasks) {
            let (batch, window_row) = (row / self.taps.shape[1], row % self.taps.shape[1]);
            match self.image.dtype {
                DType::F32 => self.fill::<u32>(batch, window_row, windows),
                _ => self.fill::<u16>(batch, window_row, windows),
            }
        }
        Ok(())
    }
}

/// Each row of the image gathers the taps that fell on it, so no two tasks add to one pixel.
struct Fold {
    image: View,
    taps: View,
    slides: [Slide; 2],
    /// Rows count through `[N,H,C]`: neighbouring channels share the columns' cache lines.
    tiles: Tiles,
}

// SAFETY: a task writes its own rows of the image, which does not overlap the columns.
unsafe impl Kernel for Fold {
    fn tasks(&self) -> usize {
        self.tiles.count()
    }

    fn scratch(&self) -> usize {
        Scratch::bytes::<f64>(self.image.row_len()) + Scratch::bytes::<f32>(self.taps.row_len())
    }

    #[inline(always)]
    fn run<S: Simd>(&self, s: S, tasks: &mut Tasks, mut scratch: Scratch) -> Result<(), BadIndex> {
        let [down, across] = self.slides;
        let [channels, height, width] = [1, 2, 3].map(|axis| self.image.shape[axis]);
        let (window_rows, windows) = (self.taps.shape[1], self.taps.row_len());
        let (sums, buffer) = (scratch.take::<f64>(width), scratch.take(windows));
        for row in self.tiles.rows(tasks) {
            let (batch, y, channel) =
                (row / channels / height, row / channels % height, row % channels);
            sums.fill(0.0);
            for tap_y in 0..down.kernel {
                let Some(window_row) = down.window_on(y, tap_y, window_rows) else { continue };
                for tap_x in 0..across.kernel {
                    let tap = (channel * down.kernel + tap_y) * across.kernel + tap_x;
                    let inside = across.windows_inside(tap_x, width, 0..windows);
                    let values = self.taps.row_at([batch, window_row, tap]).span(&inside);
                    for (window, &value) in inside.zip(values.all_floats(s, buffer)) {
                        sums[across.pixel(window, tap_x)] += f64::from(value);
                    }
                }
            }
            let out = self.image.row_at([batch, channel, y]);
            for (x, &sum) in sums.iter().enumerate() {
                out.set(x, sum as f32);
            }
        }
        Ok(())
    }
}
