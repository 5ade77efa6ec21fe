//! Cases for the ops on `[N,C,H,W]` images.

use opdock_ops::{DType, Op, PoolMode, UpscaleMode};

use super::products::factors;
use super::{Draft, F16_LIMITS, FLOATS, INF, NOT_FINITE, Suite};
use crate::values::{Values, within};

/// A random window, and an image that it fits; each field is `[h, w]`.
struct Geometry {
    kernel: [usize; 2],
    stride: [usize; 2],
    padding: [usize; 2],
    dilation: [usize; 2],
    size: [usize; 2],
}

impl Geometry {
    fn new(case: &mut Draft) -> Self {
        let kernel = [0; 2].map(|_| case.pick(&[1, 2, 3, 3, 5]));
        let [stride, dilation] = [[0; 2]; 2].map(|pair| pair.map(|_| case.pick(&[1, 1, 2, 3])));
        let padding = [0; 2].map(|_| case.pick(&[0, 0, 1, 3]));
        let size = [0, 1].map(|axis| {
            let reach: usize = dilation[axis] * (kernel[axis] - 1) + 1;
            reach.saturating_sub(2 * padding[axis]).max(1) + case.extent(20) - 1
        });
        Self { kernel, stride, padding, dilation, size }
    }

    fn image(&self, case: &mut Draft, channels: usize) -> [usize; 4] {
        [case.extent_or_empty(3), case.extent(channels), self.size[0], self.size[1]]
    }

    fn positions(&self, axis: usize) -> usize {
        let reach = self.dilation[axis] * (self.kernel[axis] - 1) + 1;
        (self.size[axis] + 2 * self.padding[axis] - reach) / self.stride[axis] + 1
    }
}

pub(super) fn add(suite: &mut Suite) {
    for dtype in FLOATS {
        windows(suite, dtype);
        resampling(suite, dtype);
    }
}

fn windows(suite: &mut Suite, dtype: DType) {
    suite.add("im2col", 55, |case| {
        let geometry @ Geometry { kernel, stride, padding, dilation, .. } = Geometry::new(case);
        let shape = geometry.image(case, 6);
        let x = case.input(dtype, &shape, Values::Bits);
        case.op(Op::Im2col { x, kernel, stride, padding, dilation });
    });
    suite.add("im2col_back", 55, |case| {
        let geometry @ Geometry { kernel, stride, padding, dilation, size } = Geometry::new(case);
        let [n, channels, ..] = geometry.image(case, 6);
        let shape =
            [n, geometry.positions(0), geometry.positions(1), channels * kernel[0] * kernel[1]];
        let [_, values] = factors(case, dtype, within(1.0));
        let columns = case.input(dtype, &shape, values);
        case.op(Op::Im2colBack { columns, size, kernel, stride, padding, dilation });
    });
    suite.add("conv_2d", 70, |case| {
        let geometry @ Geometry { kernel, stride, padding, dilation, .. } = Geometry::new(case);
        let (shape, [w, x]) = (geometry.image(case, 20), factors(case, dtype, within(1.0)));
        let filters = case.extent_or_empty(40);
        let w = case.weights(dtype, &[filters, shape[1], kernel[0], kernel[1]], w);
        let (x, precise) = (case.floats(&shape, x), case.one_in(8));
        case.op(Op::Conv2d { w, x, stride, padding, dilation, precise });
    });
}

fn resampling(suite: &mut Suite, dtype: DType) {
    suite.add("pool_2d", 70, |case| {
        let geometry @ Geometry { kernel, stride, .. } = Geometry::new(case);
        let padding = kernel.map(|extent| case.size(0..=extent / 2));
        let [n, c, h, w] = geometry.image(case, 6);
        let values = case.pick(&[
            within(1.0),
            within(1.0),
            Values::Uniform(-2.0, -1.0),
            Values::Spiked(NOT_FINITE),
            Values::Among(F16_LIMITS),
            Values::Among(&[-INF]),
        ]);
        let x = case.input(dtype, &[n, c, h.max(kernel[0]), w.max(kernel[1])], values);
        let mode = case.pick(&[PoolMode::Max, PoolMode::Avg]);
        case.op(Op::Pool2d { x, mode, kernel, stride, padding });
    });
    suite.add("upscale", 70, |case| {
        let shape = [case.extent_or_empty(2), case.extent(4), case.extent(30), case.extent(30)];
        let size =
            [2, 3].map(|axis| if case.one_in(3) { 2 * shape[axis] } else { case.extent(70) });
        let mode = case.pick(&[UpscaleMode::Nearest, UpscaleMode::Bilinear]);
        let values = if mode == UpscaleMode::Nearest { Values::Bits } else { within(1.0) };
        let x = case.input(dtype, &shape, values);
        case.op(Op::Upscale { x, size, mode });
    });
}
