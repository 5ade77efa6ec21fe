//! `im2col` and `pool_2d` with their gradients, and `upscale`.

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
    Ok(launch(function, x, None, window, out).into())
}

fn launch(
    function: &str,
    x: &Tensor,
    grad: Option<&Tensor>,
    window: Window,
    out: &Tensor,
) -> Launch {
    let scale = |axis: usize| x.shape[axis] as f32 / out.shape[axis] as f32;
    with_window(Launch::over("images", out.len()), window)
        .needs_cache()
        .constant("FUNCTION", function)
        .view("x", x)
        .view("grad", grad)
        .sizes("windows", grad.map_or(&[0; 2], |grad| &grad.shape[2..]))
        .written_view("out", out)
        .sizes("shape", &x.shape)
        .sizes("out_shape", &out.shape)
        .float("scale_down", scale(2))
        .float("scale_across", scale(3))
}

pub fn pool_2d(x: &Tensor, mode: PoolMode, window: Window, out: &Tensor) -> Selection {
    over_windows(if mode == PoolMode::Max { "max_pool" } else { "mean_pool" }, x, window, out)
}

pub fn pool_2d_back(
    [grad, x]: [&Tensor; 2],
    mode: PoolMode,
    window: Window,
    out: &Tensor,
) -> Selection {
    let function = if mode == PoolMode::Max { "max_pool_back" } else { "mean_pool_back" };
    Ok(launch(function, x, Some(grad), window, out).into())
}

pub fn upscale(x: &Tensor, mode: UpscaleMode, out: &Tensor) -> Selection {
    let function = if mode == UpscaleMode::Nearest { "nearest" } else { "bilinear" };
    over_windows(function, x, Window::default(), out)
}
