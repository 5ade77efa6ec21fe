//! `im2col` and its transpose, `pool_2d` and `upscale`.

use opdock_sdk::Tensor;
use opdock_sdk::ops::{PoolMode, UpscaleMode};

use crate::launch::{Launch, Params, Selection};

/// The kernel, the stride, the padding and the dilation of a sliding window, each `[h, w]`.
pub type Window = [[usize; 2]; 4];

pub fn with_window(launch: Launch, window: Window) -> Launch {
    let fields = ["kernel", "stride", "padding", "dilation"].into_iter().zip(window);
    fields.fold(launch, |launch, (name, pair)| launch.uints(name, &pair))
}

/// `function` is a name in images.cu.
pub fn over_windows(function: &str, x: &Tensor, window: Window, out: &Tensor) -> Selection {
    let scale = |axis: usize| x.shape[axis] as f32 / out.shape[axis] as f32;
    Ok(with_window(Launch::over("images", out.len()), window)
        .needs_cache()
        .constant("FUNCTION", function)
        .view("x", x)
        .written_view("out", out)
        .sizes("shape", &x.shape)
        .sizes("out_shape", &out.shape)
        .float("scale_down", scale(2))
        .float("scale_across", scale(3))
        .into())
}

pub fn pool_2d(x: &Tensor, mode: PoolMode, window: Window, out: &Tensor) -> Selection {
    over_windows(if mode == PoolMode::Max { "max_pool" } else { "mean_pool" }, x, window, out)
}

pub fn upscale(x: &Tensor, mode: UpscaleMode, out: &Tensor) -> Selection {
    let function = if mode == UpscaleMode::Nearest { "nearest" } else { "bilinear" };
    over_windows(function, x, Window::default(), out)
}
