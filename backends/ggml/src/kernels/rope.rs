//! Rotary embeddings, and their gradient.

use opdock_sdk::ops::RopePairs;
use opdock_sdk::{Op, Refusal, Tensor};

use crate::builder::Builder;
use crate::library::RawTensor;
use crate::tables::Table;

/// `GGML_ROPE_TYPE_NEOX`
const HALVES: i32 = 2;

pub fn rope<'a>(b: &mut Builder<'a>, op: Op<&Tensor>) -> Result<RawTensor, Refusal> {
    let turn =
        if matches!(op, Op::Rope { .. }) { Builder::rope_ext } else { Builder::rope_ext_back };
    let (Op::Rope { x, positions, factors, base, pairs, dims, freq_scale }
    | Op::RopeBack { grad: x, positions, factors, base, pairs, dims, freq_scale }) = op
    else {
        return Err(Refusal::NoKernel);
    };
    let dims = dims.unwrap_or(x.row_len());
    if dims == 0 || !x.row_len().is_multiple_of(2) {
        return Err(Refusal::because("ggml needs a row of whole pairs, and some to turn"));
    }
    // The CPU gets each angle from the one before, so the rounding errors add up.
    b.reduce_precision();
    let shape = [1, 1, 1, positions.len()];
    let bounds = i32::MIN.into()..i64::from(i32::MAX) + 1;
    let positions = b.table(&Table::Ids { ids: positions.clone(), bounds }, shape);
    let (x, factors) = (b.shaped(x)?, factors.map(|factors| b.shaped(factors)).transpose()?);
    let mode = if pairs == RopePairs::Halves { HALVES } else { 0 };
    // With no ramp, YaRN's context and its two bounds do nothing.
    turn(b, x, positions, factors, dims as i32, mode, 4096, base, freq_scale, 0.0, 1.0, 32.0, 1.0)
}
