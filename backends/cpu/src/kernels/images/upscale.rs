//! `upscale`. Where each column reads from is worked out once for each thread.

use bytemuck::{Pod, Zeroable};
use opdock_sdk::ops::UpscaleMode;
use opdock_sdk::{DType, Refusal, Tensor};

use crate::kernels::Kernel;
use crate::kernels::tiles::Tiles;
use crate::pool::{BadIndex, Tasks};
use crate::program::Program;
use crate::scratch::Scratch;
use crate::simd::Simd;
use crate::view::{Row, View};

/// Adds `upscale`.
pub fn select(
    x: &Tensor,
    mode: UpscaleMode,
    out: &Tensor,
    program: &mut Program,
) -> Result<(), Refusal> {
    let tiles = Tiles::whole_rows(out.rows(), out.row_len());
    program.push(Upscale { x: program.view(x), out: program.view(out), mode, tiles });
    Ok(())
}

/// The two pixels that a result lies between, along one axis, and their weights.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Source {
    pixels: [usize; 2],
    weights: [f32; 2],
}

struct Upscale {
    x: View,
    out: View,
    mode: UpscaleMode,
    tiles: Tiles,
}

impl Upscale {
    fn source(&self, axis: usize, index: usize) -> Source {
        let last = self.x.shape[axis] - 1;
        let scale = self.x.shape[axis] as f32 / self.out.shape[axis] as f32;
        let place = match self.mode {
            UpscaleMode::Nearest => f64::from(index as f32 * scale),
            _ => ((index as f64 + 0.5) * f64::from(scale) - 0.5).max(0.0),
        };
        let before = last.min(place as usize);
        let past = (place - before as f64).min(1.0);
        Source {
            pixels: [before, last.min(before + 1)],
            weights: [(1.0 - past) as f32, past as f32],
        }
    }
}

/// Copies each column's nearest pixel. `T` has the size of a value.
fn pick<T: Pod>(pixels: Row, columns: &[Source], out: Row) {
    for (index, column) in columns.iter().enumerate() {
        out.set(index, pixels.get::<T>(column.pixels[0]));
    }
}

// SAFETY: a task writes its own rows of `out`, which does not overlap `x`.
unsafe impl Kernel for Upscale {
    fn tasks(&self) -> usize {
        self.tiles.count()
    }

    fn scratch(&self) -> usize {
        let (width, out_width) = (self.x.row_len(), self.out.row_len());
        Scratch::bytes::<Source>(out_width)
            + Scratch::bytes::<f32>(out_width)
            + 3 * Scratch::bytes::<f32>(width)
    }

    #[inline(always)]
    fn run<S: Simd>(&self, s: S, tasks: &mut Tasks, mut scratch: Scratch) -> Result<(), BadIndex> {
        let (height, width) = (self.x.shape[2], self.x.shape[3]);
        let (out_height, out_width) = (self.out.shape[2], self.out.shape[3]);
        let (columns, buffer) = (scratch.take::<Source>(out_width), scratch.take(out_width));
        let [upper_buffer, lower_buffer, between] = [(); 3].map(|()| scratch.take(width));
        for (index, column) in columns.iter_mut().enumerate() {
            *column = self.source(3, index);
        }
        for row in self.tiles.rows(tasks) {
            let (down, out) = (self.source(2, row % out_height), self.out.row(row));
            let [upper, lower] = down.pixels.map(|y| self.x.row(row / out_height * height + y));
            match (self.mode, out.dtype()) {
                (UpscaleMode::Nearest, DType::F32) => pick::<u32>(upper, columns, out),
                (UpscaleMode::Nearest, _) => pick::<u16>(upper, columns, out),
                _ => {
                    let (upper, lower) =
                        (upper.all_floats(s, upper_buffer), lower.all_floats(s, lower_buffer));
                    for (value, (upper, lower)) in between.iter_mut().zip(upper.iter().zip(lower)) {
                        *value = upper * down.weights[0] + lower * down.weights[1];
                    }
                    out.produce(s, buffer, |out| {
                        for (out, Source { pixels, weights }) in out.iter_mut().zip(&*columns) {
                            *out =
                                between[pixels[0]] * weights[0] + between[pixels[1]] * weights[1];
                        }
                    });
                }
            }
        }
        Ok(())
    }
}
