//! The ops on `[N,C,H,W]` images.

use opdock_ops::{PoolMode, TensorType, UpscaleMode};

use super::array::{position, tabulate};
use super::{Array, each_index, maximum};

/// A sliding window; each field is `[h, w]`.
pub(super) struct Window {
    pub kernel: [usize; 2],
    pub stride: [usize; 2],
    pub padding: [usize; 2],
    pub dilation: [usize; 2],
}

impl Window {
    fn taps(&self) -> usize {
        self.kernel[0] * self.kernel[1]
    }

    /// The position in `image` that one tap of the window at `[y, x]` reads; `None` in the padding.
    fn pixel(&self, image: &TensorType, [n, c, y, x]: [usize; 4], tap: usize) -> Option<usize> {
        let along = |axis: usize, at: usize, tap: usize| {
            let padded = at * self.stride[axis] + tap * self.dilation[axis];
            padded.checked_sub(self.padding[axis]).filter(|&at| at < image.shape[2 + axis])
        };
        let (y, x) = (along(0, y, tap / self.kernel[1])?, along(1, x, tap % self.kernel[1])?);
        Some(position(&image.shape, [n, c, y, x]))
    }

    /// The same for a value of `[N,OH,OW,C·KH·KW]`.
    fn source(&self, image: &TensorType, [n, y, x, column]: [usize; 4]) -> Option<usize> {
        self.pixel(image, [n, column / self.taps(), y, x], column % self.taps())
    }
}

pub(super) fn im2col(image: &Array, window: Window, ty: &TensorType) -> Vec<f64> {
    let pixels = image.values();
    tabulate(&ty.shape, |index| window.source(image, index).map_or(0.0, |at| pixels[at]))
}

pub(super) fn im2col_back(columns: &Array, window: Window, ty: &TensorType) -> Vec<f64> {
    let (values, mut image) = (columns.values(), vec![0.0; ty.len()]);
    each_index(&columns.shape, |index| {
        let index = [index[0], index[1], index[2], index[3]];
        if let Some(at) = window.source(ty, index) {
            image[at] += values[position(&columns.shape, index)];
        }
    });
    image
}

pub(super) fn conv_2d(w: &Array, image: &Array, window: Window, ty: &TensorType) -> Vec<f64> {
    let (weights, pixels, channels) = (w.values(), image.values(), w.shape[1]);
    tabulate(&ty.shape, |[n, filter, y, x]| {
        let mut sum = 0.0;
        for c in 0..channels {
            for tap in 0..window.taps() {
                let pixel = window.pixel(image, [n, c, y, x], tap).map_or(0.0, |at| pixels[at]);
                sum += weights[(filter * channels + c) * window.taps() + tap] * pixel;
            }
        }
        sum
    })
}

pub(super) fn pool_2d(image: &Array, mode: PoolMode, window: Window, ty: &TensorType) -> Vec<f64> {
    let pixels = image.values();
    tabulate(&ty.shape, |index| {
        let inside = (0..window.taps()).filter_map(|tap| window.pixel(image, index, tap));
        let inside = inside.map(|at| pixels[at]);
        match mode {
            PoolMode::Max => inside.fold(f64::NEG_INFINITY, maximum),
            PoolMode::Avg => inside.sum::<f64>() / window.taps() as f64,
        }
    })
}

pub(super) fn pool_2d_back(
    grad: &Array,
    image: &Array,
    mode: PoolMode,
    window: Window,
) -> Vec<f64> {
    let (grads, pixels, mut sums) = (grad.values(), image.values(), vec![0.0; image.len()]);
    each_index(&grad.shape, |index| {
        let index = [index[0], index[1], index[2], index[3]];
        let inside = (0..window.taps()).filter_map(|tap| window.pixel(image, index, tap));
        let grad = grads[position(&grad.shape, index)];
        let winner = |best: usize, at: usize| {
            if pixels[at].is_nan() || pixels[at] > pixels[best] { at } else { best }
        };
        match mode {
            PoolMode::Max => inside.reduce(winner).into_iter().for_each(|at| sums[at] += grad),
            PoolMode::Avg => inside.for_each(|at| sums[at] += grad / window.taps() as f64),
        }
    });
    sums
}

pub(super) fn upscale(image: &Array, mode: UpscaleMode, ty: &TensorType) -> Vec<f64> {
    let pixels = image.values();
    let scale = |axis: usize| image.shape[axis] as f32 / ty.shape[axis] as f32;
    tabulate(&ty.shape, |[n, c, y, x]| {
        let pixel = |y: usize, x: usize| {
            let index = [n, c, y.min(image.shape[2] - 1), x.min(image.shape[3] - 1)];
            pixels[position(&image.shape, index)]
        };
        if mode == UpscaleMode::Nearest {
            return pixel((y as f32 * scale(2)) as usize, (x as f32 * scale(3)) as usize);
        }
        let centre = |at: usize, axis| ((at as f64 + 0.5) * f64::from(scale(axis)) - 0.5).max(0.0);
        let between = |at: f64, value: &dyn Fn(usize) -> f64| {
            (1.0 - at.fract()) * value(at as usize) + at.fract() * value(at as usize + 1)
        };
        between(centre(y, 2), &|y| between(centre(x, 3), &|x| pixel(y, x)))
    })
}
