//! The CUDA kernels of opdock, as text: the plugin compiles them for the device that it finds.
//!
//! `include/common.cuh` gives the calling convention that they share.
//!
//! Its Rust items are internal to opdock, and may change in any release.

#![forbid(unsafe_code)]

/// A file of CUDA C++.
#[derive(Clone, Copy, Debug)]
pub struct Source {
    /// Its path in this package.
    pub path: &'static str,
    /// What it holds.
    pub text: &'static str,
}

macro_rules! sources {
    ($($path:literal),* $(,)?) => {
        &[$(Source { path: $path, text: include_str!($path) }),*]
    };
}

/// The files that each define a kernel.
pub const KERNELS: &[Source] = sources![
    "add_id.cu",
    "arange.cu",
    "convert.cu",
    "copy.cu",
    "cross_entropy.cu",
    "elementwise.cu",
    "flash_attn/back.cu",
    "flash_attn/back_stage.cu",
    "flash_attn/back_tensor.cu",
    "flash_attn/plain.cu",
    "flash_attn/tensor.cu",
    "formula.cu",
    "gated_delta_net.cu",
    "get_rows_back.cu",
    "images.cu",
    "labels.cu",
    "mul_mat/column_scales.cu",
    "mul_mat/direct.cu",
    "mul_mat/dots.cu",
    "mul_mat/matvec.cu",
    "mul_mat/mix.cu",
    "mul_mat/pack.cu",
    "mul_mat/pack_floats.cu",
    "mul_mat/packed_rows.cu",
    "mul_mat/sort_experts.cu",
    "mul_mat/stage_columns.cu",
    "mul_mat/stage_input.cu",
    "mul_mat/sum_splits.cu",
    "mul_mat/tensor_tiles.cu",
    "mul_mat/tiled.cu",
    "rms_norm.cu",
    "rope.cu",
    "routing.cu",
    "rows.cu",
    "sort.cu",
    "ssm_conv.cu",
    "sum.cu",
    "update.cu",
];

/// The files that kernels include: by path, or by name alone if they lie in `include/`.
pub const HEADERS: &[Source] = sources![
    "flash_attn/query.cuh",
    "flash_attn/range.cuh",
    "flash_attn/staged.cuh",
    "include/blocks.cuh",
    "include/common.cuh",
    "include/functions.cuh",
    "include/hopper.cuh",
    "include/math.cuh",
    "include/packed.cuh",
    "include/ptx.cuh",
    "include/short_math.cuh",
    "mul_mat/batches.cuh",
    "mul_mat/input.cuh",
    "mul_mat/one_row.cuh",
];
