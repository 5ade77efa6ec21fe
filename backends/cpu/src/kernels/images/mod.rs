//! The ops on `[N,C,H,W]` images, and the geometry of their sliding windows.

pub mod im2col;
pub mod pool;
pub mod pool_back;
pub mod upscale;

use std::ops::Range;

/// How a window slides along one axis of an image.
#[derive(Clone, Copy)]
pub struct Slide {
    kernel: usize,
    stride: usize,
    padding: usize,
    dilation: usize,
}

impl Slide {
    /// The slides down and across, from the ops' `[h, w]` attributes.
    pub fn both(
        kernel: [usize; 2],
        stride: [usize; 2],
        padding: [usize; 2],
        dilation: [usize; 2],
    ) -> [Self; 2] {
        [0, 1].map(|axis| Self {
            kernel: kernel[axis],
            stride: stride[axis],
            padding: padding[axis],
            dilation: dilation[axis],
        })
    }

    /// Where a window's tap falls. In the padding before the image it wraps to a huge number.
    #[inline(always)]
    fn pixel(self, window: usize, tap: usize) -> usize {
        (window * self.stride + tap * self.dilation).wrapping_sub(self.padding)
    }

    /// Which of `windows` have this tap inside an image of `extent` pixels.
    #[inline]
    fn windows_inside(self, tap: usize, extent: usize, windows: Range<usize>) -> Range<usize> {
        let first_at = |pixel: usize| {
            let window = (pixel + self.padding).saturating_sub(tap * self.dilation);
            window.div_ceil(self.stride).clamp(windows.start, windows.end)
        };
        first_at(0)..first_at(extent)
    }

    /// The window, if any of the first `windows`, that has this tap on `pixel`.
    #[inline]
    fn window_on(self, pixel: usize, tap: usize, windows: usize) -> Option<usize> {
        let start = (pixel + self.padding).checked_sub(tap * self.dilation)?;
        Some(start / self.stride)
            .filter(|&window| window * self.stride == start && window < windows)
    }
}
