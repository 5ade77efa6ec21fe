//! The ops on images. Our pairs are `[h, w]`; ggml takes the width first.

use opdock_sdk::ops::{PoolMode, UpscaleMode};
use opdock_sdk::{DType, Refusal, Tensor};

use super::mul_mat::product;
use crate::builder::Builder;
use crate::library::RawTensor;

/// `GGML_SCALE_MODE_BILINEAR`
const BILINEAR: u32 = 1;

type Pair = [usize; 2];

/// `geometry` is the kernel, the stride, the padding and the dilation.
pub fn im2col(b: &mut Builder, x: &Tensor, geometry: [Pair; 4]) -> Result<RawTensor, Refusal> {
    let [height, width] = geometry[0];
    let [_, [sy, sx], [py, px], [dy, dx]] = geometry.map(|pair| pair.map(|size| size as i32));
    // ggml wants filters, with memory, though it reads only their shape.
    let filters = b.temporary(DType::F32, [1, x.shape[1], height, width]);
    let x = b.shaped(x)?;
    b.im2col(filters, x, sx, sy, px, py, dx, dy, true, DType::F32.code())
}

pub fn conv_2d(
    b: &mut Builder,
    w: &Tensor,
    x: &Tensor,
    [stride, padding, dilation]: [Pair; 3],
) -> Result<RawTensor, Refusal> {
    let windows = im2col(b, x, [[w.shape[2], w.shape[3]], stride, padding, dilation])?;
    let [images, height, width, terms] = windows.shape();
    let windows = b.reshape(windows, [1, images, height * width, terms]);
    let filters = b.floats(w, [1, 1, w.shape[0], terms])?;
    let by_pixel = product(b, filters, windows)?;
    b.transpose(by_pixel)
}

/// `geometry` is the kernel, the stride and the padding.
pub fn pool_2d(
    b: &mut Builder,
    x: &Tensor,
    mode: PoolMode,
    geometry: [Pair; 3],
) -> Result<RawTensor, Refusal> {
    let [[ky, kx], [sy, sx], [py, px]] = geometry.map(|pair| pair.map(|size| size as i32));
    let x = b.shaped(x)?;
    b.pool_2d(x, (mode == PoolMode::Avg).into(), kx, ky, sx, sy, px as f32, py as f32)
}

pub fn upscale(
    b: &mut Builder,
    x: &Tensor,
    size: Pair,
    mode: UpscaleMode,
) -> Result<RawTensor, Refusal> {
    let x = b.shaped(x)?;
    let [images, channels, height, width] = x.shape();
    if mode == UpscaleMode::Bilinear {
        b.reduce_precision();
        let [height, width] = size.map(|extent| extent as i64);
        return b.interpolate(x, width, height, channels as i64, images as i64, BILINEAR);
    }
    // ggml divides by the scale where we multiply by its inverse, and so picks other pixels.
    let nearest = |from: usize, to: usize| {
        (0..to).map(move |at| ((at as f32 * (from as f32 / to as f32)) as usize).min(from - 1))
    };
    let pixels =
        nearest(height, size[0]).flat_map(|y| nearest(width, size[1]).map(move |x| y * width + x));
    let pixels = b.literal_ids(pixels);
    let planes = b.reshape(x, [1, 1, images * channels, height * width]);
    let by_pixel = b.transpose(planes)?;
    let picked = b.get_rows(by_pixel, pixels)?;
    b.transpose(picked)
}
