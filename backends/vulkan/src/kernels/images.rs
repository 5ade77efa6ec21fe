//! `im2col` and `pool_2d` with their gradients, and `upscale`.

use opdock_sdk::ops::{PoolMode, UpscaleMode};
use opdock_sdk::{Refusal, Tensor};
use opdock_shaders::{self as shaders, Shader};

use crate::dispatch::{Dispatch, Selection};
use crate::driver::adapter::Caps;
use crate::driver::quirks::admit_loop;

/// The kernel, the stride, the padding and the dilation of a sliding window, each `[h, w]`.
pub type Window = [[usize; 2]; 4];

/// A dispatch with the parameters of images.glsl. `threads` counts them along each axis.
fn over_images(
    shader: &'static Shader,
    x: &Tensor,
    out: &Tensor,
    threads: &[usize],
    window: Window,
) -> Result<Dispatch, Refusal> {
    const LONGEST_AXIS: usize = 1 << 30;
    if x.shape.iter().chain(&out.shape).any(|&extent| extent > LONGEST_AXIS) {
        return Err(Refusal::because("an axis of an image may hold at most 2^30 values"));
    }
    let reversed = |extents: &[usize]| extents.iter().rev().copied().collect::<Vec<_>>();
    let groups = threads.iter().product::<usize>().div_ceil(Dispatch::THREADS);
    let huge = u32::try_from(groups * Dispatch::THREADS).is_err();
    let scale = |axis: usize| x.shape[axis] as f32 / out.shape[axis] as f32;
    Ok(Dispatch::new(shader, groups)
        .constants([x.dtype.code(), huge.into()])
        .read(x)
        .write(out)
        .sizes(reversed(&x.strides))
        .uints([&x.shape, &out.shape, threads].into_iter().flat_map(reversed))
        .uints(window.into_iter().flat_map(|[down, across]| [across, down]))
        .float(scale(3))
        .float(scale(2)))
}

fn area([[height, width], ..]: Window) -> usize {
    height * width
}

pub fn im2col(x: &Tensor, window: Window, out: &Tensor) -> Selection {
    /// The windows that share one thread's divisions.
    const RUN: usize = 8;
    let mut threads = out.shape.clone();
    threads[2] = threads[2].div_ceil(RUN);
    Ok(over_images(&shaders::IMAGES_IM2COL, x, out, &threads, window)?
        .constants([RUN as u32])
        .into())
}

pub fn im2col_back(columns: &Tensor, window: Window, out: &Tensor, caps: &Caps) -> Selection {
    let [kernel, stride, _, dilation] = window;
    let over_a_pixel =
        |i: usize| (kernel[i] * dilation[i]).div_ceil(stride[i]).min(columns.shape[1 + i]);
    admit_loop((over_a_pixel(0) + 1) * (over_a_pixel(1) + 1), caps)?;
    Ok(over_images(&shaders::IMAGES_IM2COL_BACK, columns, out, &out.shape, window)?.into())
}

pub fn pool_2d(x: &Tensor, mode: PoolMode, window: Window, out: &Tensor, caps: &Caps) -> Selection {
    let [[height, width], ..] = window;
    let lanes =
        if 2 * width > caps.subgroup_size && area(window) >= 64 { caps.subgroup_size } else { 1 };
    admit_loop((height + 1) * (width.div_ceil(lanes) + 1), caps)?;
    let mut threads = out.shape.clone();
    threads[3] *= lanes;
    Ok(over_images(&shaders::IMAGES_POOL, x, out, &threads, window)?
        .constants([(mode == PoolMode::Avg).into(), lanes as u32])
        .operations(out.len() * area(window))
        .into())
}

pub fn pool_2d_back(
    [grad, x]: [&Tensor; 2],
    mode: PoolMode,
    window: Window,
    out: &Tensor,
    caps: &Caps,
) -> Selection {
    let [[height, width], [down, across], ..] = window;
    let windows = (height.div_ceil(down) + 1) * (width.div_ceil(across) + 1);
    let turns = windows * if mode == PoolMode::Max { (height + 1) * (width + 1) } else { 1 };
    admit_loop(turns, caps)?;
    Ok(over_images(&shaders::IMAGES_POOL_BACK, x, out, &out.shape, window)?
        .constants([(mode == PoolMode::Avg).into(), grad.dtype.code()])
        .operations(out.len() * turns)
        .read(grad)
        .sizes(grad.strides.iter().rev().copied())
        .uints([grad.shape[3], grad.shape[2]])
        .into())
}

pub fn upscale(x: &Tensor, mode: UpscaleMode, out: &Tensor) -> Selection {
    let dispatch = over_images(&shaders::IMAGES_UPSCALE, x, out, &out.shape, Window::default())?;
    Ok(dispatch.constants([(mode == UpscaleMode::Bilinear).into()]).into())
}
