//! `norm`, `rms_norm`, `l2_norm` and `group_norm`: each is (x − centre)·scale over some rows.

use std::ops::Range;

use opdock_sdk::{Refusal, Tensor};

use super::sums::row_total;
use crate::kernels::Kernel;
use crate::kernels::tiles::{PIECE, Tiles, steps};
use crate::pool::{BadIndex, Tasks};
use crate::program::Program;
use crate::scratch::Scratch;
use crate::simd::Simd;
use crate::view::View;

/// What a row is divided by.
#[derive(Clone, Copy, PartialEq)]
pub enum Norm {
    /// Its standard deviation, after the mean is taken away.
    Standard,
    /// Its root mean square.
    Rms,
    /// Its length.
    L2,
}

impl Norm {
    /// The factor for `count` values whose squares, about their centre, sum to `squares`.
    #[inline]
    pub fn scale(self, squares: f64, count: usize, eps: f32) -> f64 {
        let eps = f64::from(eps);
        1.0 / match self {
            Self::Standard | Self::Rms => (squares / count as f64 + eps).sqrt(),
            Self::L2 if squares.sqrt() < eps => eps,
            Self::L2 => squares.sqrt(),
        }
    }
}

/// Adds `norm`, `rms_norm` or `l2_norm`.
pub fn select(
    norm: Norm,
    x: &Tensor,
    eps: f32,
    out: &Tensor,
    program: &mut Program,
) -> Result<(), Refusal> {
    program.push(Normalize::new(norm, eps, [program.view(x), program.view(out)], x.rows()));
    Ok(())
}

/// Adds `group_norm`.
pub fn group_norm(
    x: &Tensor,
    groups: usize,
    eps: f32,
    out: &Tensor,
    program: &mut Program,
) -> Result<(), Refusal> {
    let (views, groups) = ([program.view(x), program.view(out)], x.shape[0] * groups);
    let views = match views.each_ref().map(|view| view.reshape([groups, x.len() / groups])) {
        [Some(x), Some(out)] => [x, out],
        _ => views,
    };
    program.push(Normalize::new(Norm::Standard, eps, views, groups));
    Ok(())
}

struct Normalize {
    norm: Norm,
    eps: f32,
    x: View,
    out: View,
    /// The consecutive rows that are normalised together.
    group_rows: usize,
    groups: Tiles,
}

impl Normalize {
    fn new(norm: Norm, eps: f32, [x, out]: [View; 2], groups: usize) -> Self {
        let (group_rows, groups) = (x.rows() / groups, Tiles::whole_rows(groups, x.len() / groups));
        Self { norm, eps, x, out, group_rows, groups }
    }

    #[inline(always)]
    fn total<S: Simd>(
        &self,
        s: S,
        rows: Range<usize>,
        buffer: &mut [f32],
        term: impl Fn(f64) -> f64,
    ) -> f64 {
        let mut sum = 0.0;
        for row in rows {
            sum += row_total(s, self.x.row(row), buffer, &term);
        }
        sum
    }
}

/// Writes (x − centre)·scale, in `f64` unless `f32` loses nothing.
#[inline(always)]
pub fn rescale(values: &[f32], centre: f64, scale: f64, out: &mut [f32]) {
    if centre == 0.0 && (scale as f32).is_normal() {
        for (out, value) in out.iter_mut().zip(values) {
            *out = value * scale as f32;
        }
    } else {
        for (out, &value) in out.iter_mut().zip(values) {
            *out = ((f64::from(value) - centre) * scale) as f32;
        }
    }
}

// SAFETY: a task writes its own groups' rows of `out`, which does not overlap `x`.
unsafe impl Kernel for Normalize {
    fn tasks(&self) -> usize {
        self.groups.count()
    }

    fn scratch(&self) -> usize {
        2 * Scratch::bytes::<f32>(PIECE)
    }

    #[inline(always)]
    fn run<S: Simd>(&self, s: S, tasks: &mut Tasks, mut scratch: Scratch) -> Result<(), BadIndex> {
        let (input, output) = (scratch.take(PIECE), scratch.take(PIECE));
        let count = self.group_rows * self.x.row_len();
        for group in self.groups.rows(tasks) {
            let rows = group * self.group_rows..(group + 1) * self.group_rows;
            let (centre, squares) = if self.norm == Norm::Standard {
                let mean = self.total(s, rows.clone(), input, |x| x) / count as f64;
                (mean, self.total(s, rows.clone(), input, |x| (x - mean) * (x - mean)))
            } else {
                (0.0, self.total(s, rows.clone(), input, |x| x * x))
            };
            let scale = self.norm.scale(squares, count, self.eps);
            for row in rows {
                let (x, out) = (self.x.row(row), self.out.row(row));
                for piece in steps(0..x.len(), PIECE) {
                    let values = x.span(&piece).all_floats(s, input);
                    out.span(&piece).produce(s, output, |out| rescale(values, centre, scale, out));
                }
            }
        }
        Ok(())
    }
}
