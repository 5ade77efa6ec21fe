//! `ssm_conv`. Vectors run across channels, as the result's rows do, so a task first gathers its
//! tile of `x` and its taps with the channels last.

use opdock_sdk::{Refusal, Tensor};

use crate::kernels::Kernel;
use crate::kernels::tiles::Tiles;
use crate::pool::{BadIndex, Tasks};
use crate::program::Program;
use crate::scratch::Scratch;
use crate::simd::{Floats, LANES, Simd};
use crate::view::View;

/// A tile's tokens and channels.
const TOKENS: usize = 64;
const CHANNELS: usize = 4 * LANES;

type Channels = [f32; CHANNELS];

/// Adds the op.
pub fn select(inputs: [&Tensor; 2], out: &Tensor, program: &mut Program) -> Result<(), Refusal> {
    let [x, taps] = inputs.map(|input| program.view(input).swap_axes(0, 1));
    let tiles = Tiles::shaped(out.shape[0], out.shape[1], (TOKENS, CHANNELS));
    program.push(SsmConv { x, taps, out: program.view(out), tiles });
    Ok(())
}

struct SsmConv {
    /// `[T+W−1, C]`.
    x: View,
    /// `[W, C]`.
    taps: View,
    out: View,
    tiles: Tiles,
}

// SAFETY: a task writes its own tile of `out`, which overlaps no input.
unsafe impl Kernel for SsmConv {
    fn tasks(&self) -> usize {
        self.tiles.count()
    }

    fn scratch(&self) -> usize {
        Scratch::bytes::<Channels>(TOKENS + 2 * self.taps.shape[0])
    }

    #[inline(always)]
    fn run<S: Simd>(&self, s: S, tasks: &mut Tasks, mut scratch: Scratch) -> Result<(), BadIndex> {
        let span = self.taps.shape[0];
        let taps: &mut [Channels] = scratch.take(span);
        let x: &mut [Channels] = scratch.take(TOKENS + span);
        for task in tasks {
            let (tokens, channels) = self.tiles.get(task);
            let (first, width) = (channels.start, channels.len());
            for (index, tap) in taps.iter_mut().enumerate() {
                self.taps.row(index).read(s, first, &mut tap[..width]);
            }
            for (token, values) in (tokens.start..tokens.end + span - 1).zip(&mut *x) {
                self.x.row(token).read(s, first, &mut values[..width]);
            }
            for (token, window) in tokens.zip(x.windows(span)) {
                let mut sums = [0.0; CHANNELS];
                for at in (0..width).step_by(LANES) {
                    let mut sum = s.zero();
                    for (values, tap) in window.iter().zip(&*taps) {
                        sum = s.load(&values[at..]).mul_add(s.load(&tap[at..]), sum);
                    }
                    s.store(sum, &mut sums[at..]);
                }
                self.out.row(token).write(s, first, &sums[..width]);
            }
        }
        Ok(())
    }
}
