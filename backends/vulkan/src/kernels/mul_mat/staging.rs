//! Stages an operand of the cooperative-matrix tiers as the scaled rows of f16 that
//! shaders/vulkan/mul_mat/halves.glsl describes.

use opdock_sdk::{Refusal, Tensor};
use opdock_shaders as shaders;

use super::Prologue;
use super::problem::Side;
use crate::dispatch::{Dispatch, Kernel, Span};
use crate::driver::adapter::Caps;
use crate::kernels::columns::{Columns, Reduction};
use crate::kernels::operand::{F16_VECTORS, Operand, dtype_code, stride};

/// A staged row is padded to a multiple of this many values, and as many again hold its scale.
pub const K_GRANULE: usize = 64;

pub fn staged_pitch(k: usize) -> usize {
    2 * (k.next_multiple_of(K_GRANULE) + K_GRANULE)
}

/// Appends the dispatches that stage the columns of `x`, and returns where they lie.
fn stage_columns(kernel: &mut Kernel, x: &Columns, caps: &Caps) -> Span {
    let (largest, pitch) = (kernel.scratch(4 * x.columns), staged_pitch(x.rows));
    let span = kernel.scratch(x.columns * pitch);
    x.reduce(kernel, Reduction::Largest, &largest, caps);
    let squares = x.rows.div_ceil(K_GRANULE) * x.columns.div_ceil(K_GRANULE);
    kernel.push(
        Dispatch::new(&shaders::MUL_MAT_STAGE_COLUMNS, squares)
            .constants([x.dtype.code()])
            .read(&x.span)
            .read(largest)
            .write(&span)
            .uints([x.pitch, x.rows, x.columns, pitch]),
    );
    span
}

/// Appends the dispatch that stages the rows of `x`, and returns where it lies.
fn stage_rows(
    kernel: &mut Kernel,
    prologue: Prologue,
    x: &Tensor,
    swaps_middles: bool,
    caps: &Caps,
) -> Result<Span, Refusal> {
    let (operand, k) = (Operand::new(x)?, x.row_len());
    let (gain, eps, glu) = match prologue {
        Prologue::None => (None, 0.0, None),
        Prologue::Norm { gain, eps } => (Some(gain), eps, None),
        Prologue::Glu { f, up } => (None, 0.0, Some((f, up))),
    };
    let pitch = staged_pitch(k);
    let span = kernel.scratch(x.rows() * pitch);
    let threads =
        k.div_ceil(16).next_power_of_two().clamp(Dispatch::THREADS, caps.max_threads.min(512));
    let kept = k.div_ceil(8 * threads).next_power_of_two().min(4);
    let mut dispatch = Dispatch::new(&shaders::MUL_MAT_STAGE_INPUT, x.rows())
        .threads(threads)
        .constants(operand.activation_constants())
        .constants([
            kept as u32,
            swaps_middles.into(),
            dtype_code(gain),
            glu.map_or(0, |(f, _)| f as u32),
        ])
        .read(x)
        .read_optional(gain.or(glu.map(|(_, up)| up)))
        .write(&span)
        .uints([k, operand.step(), pitch, x.rank() - 1, operand.form()])
        .float(eps);
    for (back, &extent) in x.shape.iter().rev().enumerate().skip(1) {
        dispatch = dispatch.size(stride(x, back)).size(extent);
    }
    kernel.push(dispatch);
    Ok(span)
}

/// Stages `x` by the way that it lies in memory.
pub fn stage(
    kernel: &mut Kernel,
    prologue: Prologue,
    x: &Tensor,
    swaps_middles: bool,
    caps: &Caps,
) -> Result<Side, Refusal> {
    let span = match (prologue, Columns::of_transposed(x, &x.strides, x.into())) {
        (Prologue::None, Some(columns)) if !swaps_middles => stage_columns(kernel, &columns, caps),
        _ => stage_rows(kernel, prologue, x, swaps_middles, caps)?,
    };
    let (mut pitches, mut next_pitch) = (Vec::new(), staged_pitch(x.row_len()));
    for &extent in x.outer_shape().iter().rev() {
        pitches.push(if extent > 1 { next_pitch } else { 0 });
        next_pitch *= extent;
    }
    let pitch = pitches.remove(0);
    Ok(Side { span, constants: F16_VECTORS, form: 0, pitch, step: 2, batch_pitches: pitches })
}
