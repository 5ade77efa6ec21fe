//! Products in f32 of weights that are not packed, with any strides: dots.cu for a few rows of x,
//! mix.cu for a short `out_prod`, and tiled.cu for the rest.

use opdock_sdk::ops::MAX_RANK;
use opdock_sdk::{DType, Tensor};

use super::{Norm, Product, sum_splits};
use crate::driver::adapter::Caps;
use crate::kernels::images::{Window, with_window};
use crate::kernels::{matrix_view, row_view, stride};
use crate::launch::{Fields, Kernel, Launch, Params, Selection, View, require};

/// The most rows of x, in a batch, for dots.cu and mix.cu.
const FEW_ROWS: usize = 8;
/// The longest K of mix.cu.
const SHORT: usize = 16;
/// The short side of tiled.cu's narrow tiles, which suit the factors of a low rank.
const NARROW: usize = 16;

/// An axis of the result's batches: `ratio` of them share a matrix of w.
fn batch_axis(extent: usize, ratio: usize, [w_stride, x_stride]: [usize; 2]) -> Fields {
    Fields::default()
        .size("extent", extent)
        .size("ratio", ratio)
        .size("w_stride", w_stride)
        .size("x_stride", x_stride)
}

/// Adds what batches.cuh reads. The innermost axis comes first.
fn with_batches(launch: Launch, mut axes: Vec<Fields>) -> Launch {
    let rank = axes.len();
    axes.resize(rank.max(1), batch_axis(1, 1, [0; 2]));
    launch.uint("batch_rank", rank).array("batch_axes", MAX_RANK - 2, axes)
}

fn batch_axes(product: &Product) -> Vec<Fields> {
    let Product { w, x, ids, .. } = product;
    if let Some(ids) = ids {
        return [1, 2].map(|back| batch_axis(ids.shape[2 - back], 1, [0, stride(x, back)])).into();
    }
    let extent = |tensor: &Tensor, back| tensor.shape.iter().rev().nth(back).copied().unwrap_or(1);
    let axis = |back| {
        batch_axis(
            extent(x, back),
            extent(x, back) / extent(w, back),
            [stride(w, back), stride(x, back)],
        )
    };
    (2..x.rank()).map(axis).collect()
}

/// The rows of the result in one batch. Each choice of an expert is a batch.
fn batch_rows(product: &Product) -> usize {
    let x = &product.x;
    if product.ids.is_some() { 1 } else { x.shape[x.rank() - 2 + usize::from(product.outer)] }
}

fn with_operands(launch: Launch, product: &Product) -> Launch {
    with_batches(launch, batch_axes(product))
        .view("w", matrix_view(product.w))
        .view("x", matrix_view(&product.x))
        .uint("m", product.m())
        .uint("n", batch_rows(product))
        .uint("k", product.k())
        .operations((2 * product.out.len()).saturating_mul(product.k()))
}

fn dots(norm: Option<Norm>, product: &Product) -> Launch {
    let Product { w, x, ids, epilogue, out, .. } = product;
    let n = batch_rows(product);
    let rows = if n == 1 { 1 } else { 4 };
    let threads = product.k().div_ceil(8).next_power_of_two().clamp(32, 256);
    with_operands(Launch::new("mul_mat/dots", out.len() / n * n.div_ceil(rows), threads), product)
        .constant("BOUNDS", 256)
        .dtype("W", w.dtype)
        .constant("ROWS", rows)
        .constant("X_IS_F32", x.dtype == DType::F32 && w.dtype.is_float())
        .constant("NORMALISES", norm.is_some())
        .blames(product.node)
        .view("gain", norm.map(|norm| row_view(norm.gain)).unwrap_or_default())
        .float("eps", norm.map_or(0.0, |norm| norm.eps))
        .view("experts", *ids)
        .size("expert_count", w.shape[0])
        .size("expert_stride", stride(w, 2))
        .view("addend", epilogue.addend.clone())
        .write_optional("normalised", norm.and_then(|norm| norm.result))
        .write("out", *out)
}

/// Runs tiled.cu, with K split as far as it takes to fill the device. `operands` adds the rest.
fn tiled(
    [m, n, k]: [usize; 3],
    addend: View,
    out: &Tensor,
    caps: &Caps,
    operands: impl FnOnce(Launch) -> Launch,
) -> Kernel {
    let [tile_m, tile_n] = match (m, n) {
        (65.., ..=NARROW) => [128, NARROW],
        (..=NARROW, 65..) => [NARROW, 128],
        _ => [64, 64],
    };
    let blocks = out.len() / (m * n) * m.div_ceil(tile_m) * n.div_ceil(tile_n);
    let split_len =
        k.div_ceil((2 * caps.cores / blocks).clamp(1, 64)).max(128).next_multiple_of(16);
    let splits = k.div_ceil(split_len).max(1);
    let launch = operands(Launch::new("mul_mat/tiled", blocks, 256))
        .times(splits)
        .needs_cache()
        .constant("BOUNDS", 256)
        .constant("TILE_M", tile_m)
        .constant("TILE_N", tile_n)
        .uint("split_len", split_len)
        .size("len", out.len());
    if splits == 1 {
        return launch.view("addend", addend).write("out", out).into();
    }
    let mut kernel = Kernel::default();
    let partials = kernel.scratch(splits * out.bytes());
    kernel.push(launch.view("addend", None).write("out", &partials));
    kernel.push(sum_splits(partials, splits, addend, m, out));
    kernel
}

pub fn select(norm: Option<Norm>, product: &Product, caps: &Caps) -> Selection {
    let Product { w, x, ids, outer, epilogue, out, .. } = product;
    let (n, k, is_f32) = (batch_rows(product), product.k(), [w.dtype, x.dtype] == [DType::F32; 2]);
    if !outer && n <= FEW_ROWS {
        require(ids.is_none() || norm.is_none_or(|norm| norm.result.is_none()))?;
        return Ok(dots(norm, product).into());
    }
    require(norm.is_none())?;
    if *outer && is_f32 && k <= SHORT && n <= FEW_ROWS {
        let launch = with_operands(Launch::over("mul_mat/mix", out.len()), product);
        return Ok(launch
            .view("addend", epilogue.addend.clone())
            .write("out", *out)
            .size("len", out.len())
            .into());
    }
    let runs_across = |side: &Tensor| *outer == (stride(side, 0) <= stride(side, 1));
    Ok(tiled([product.m(), n, k], epilogue.addend.clone(), out, caps, |launch| {
        with_operands(launch, product)
            .dtype("W", w.dtype)
            .constant("X_IS_F32", is_f32)
            .constant("OUTER", outer)
            .constant("W_ACROSS", runs_across(w))
            .constant("X_ACROSS", runs_across(x))
            .constant("CONVOLUTION", false)
    }))
}

/// The windows of each image take the place of w, so that pixels are the result's last axis.
pub fn conv_2d(
    filters: &Tensor,
    images: &Tensor,
    window: Window,
    out: &Tensor,
    caps: &Caps,
) -> Selection {
    let sizes @ [m, n, k] =
        [out.shape[2] * out.shape[3], out.shape[1], filters.shape[1..].iter().product()];
    Ok(tiled(sizes, View::default(), out, caps, |launch| {
        with_window(
            with_batches(launch, vec![batch_axis(out.shape[0], 1, [stride(images, 3), 0])]),
            window,
        )
        .dtype("W", images.dtype)
        .constant("OUTER", false)
        .constant("W_ACROSS", true)
        .constant("X_ACROSS", false)
        .constant("CONVOLUTION", true)
        .view("w", images)
        .view("x", filters)
        .sizes("size", &images.shape[2..])
        .uint("out_width", out.shape[3])
        .uint("m", m)
        .uint("n", n)
        .uint("k", k)
        .operations((2 * out.len()).saturating_mul(k))
    }))
}
