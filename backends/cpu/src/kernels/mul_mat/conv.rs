//! A convolution as a product: the images' windows are the matrix, and the filters the tokens.
//!
//! So the windows are gathered a chunk at a time into a thread's scratch, never all at once, and
//! the result comes out as `[N, O, OH·OW]` with no transposing.

use std::ops::Range;

use crate::scratch::Line;
use crate::simd::{LANES, Simd};
use crate::view::View;

/// A convolution's geometry. Each pair is `[h, w]`.
#[derive(Clone, Copy)]
pub struct Window {
    pub stride: [usize; 2],
    pub padding: [usize; 2],
    pub dilation: [usize; 2],
}

/// The matrix `[N, OH·OW, C·KH·KW]` of the windows of `images[N,C,H,W]`.
pub struct Patches {
    pub images: View,
    pub window: Window,
    pub kernel: [usize; 2],
    pub out_width: usize,
}

impl Patches {
    /// Fills `out` with up to sixteen `pixels`' windows from `first_k` on, a pixel in each lane.
    pub fn unpack<S: Simd>(
        &self,
        s: S,
        image: usize,
        pixels: Range<usize>,
        first_k: usize,
        out: &mut [Line],
    ) {
        let Window { stride, padding, dilation } = self.window;
        let (height, width) = (self.images.shape[2], self.images.shape[3]);
        out.fill(Line([0.0; LANES]));
        // The pixels fall into runs, one for each row of the result that they touch.
        let mut pixel = pixels.start;
        while pixel < pixels.end {
            let (out_y, out_x) = (pixel / self.out_width, pixel % self.out_width);
            let (lane, run) =
                (pixel - pixels.start, (pixels.end - pixel).min(self.out_width - out_x));
            let (taps, tap) = (first_k / self.kernel[1], first_k % self.kernel[1]);
            let (mut channel, mut tap) = (taps / self.kernel[0], [taps % self.kernel[0], tap]);
            for line in &mut *out {
                // A place in the padding wraps around to a huge one.
                let y = (out_y * stride[0] + tap[0] * dilation[0]).wrapping_sub(padding[0]);
                let x = (out_x * stride[1] + tap[1] * dilation[1]).wrapping_sub(padding[1]);
                if y < height {
                    let (row, lanes) =
                        (self.images.row_at([image, channel, y]), &mut line.0[lane..lane + run]);
                    if stride[1] == 1 && run == LANES && x < width && x + run <= width {
                        row.read(s, x, lanes);
                    } else {
                        for (index, lane) in lanes.iter_mut().enumerate() {
                            let x = x.wrapping_add(index * stride[1]);
                            if x < width {
                                *lane = row.float(x);
                            }
                        }
                    }
                }
                tap[1] += 1;
                if tap[1] == self.kernel[1] {
                    tap = [tap[0] + 1, 0];
                    if tap[0] == self.kernel[0] {
                        (channel, tap) = (channel + 1, [0, 0]);
                    }
                }
            }
            pixel += run;
        }
    }
}
