//! The ops that copy, convert and create values. Most are one [`Transfer`] between two views.

mod fill;
mod indexed;
mod transfer;

pub use fill::{arange, fill};
pub use indexed::{SKIPPED, get_rows, set_rows};
use opdock_sdk::ops::axis_index;
use opdock_sdk::{Refusal, Tensor};
use transfer::Transfer;

use crate::program::Program;

/// Adds `cast` or `cont`.
pub fn cast(x: &Tensor, out: &Tensor, program: &mut Program) -> Result<(), Refusal> {
    Transfer::push(program.view(x), program.view(out), program);
    Ok(())
}

/// Adds `concat`.
pub fn concat(
    [a, b]: [&Tensor; 2],
    axis: i64,
    out: &Tensor,
    program: &mut Program,
) -> Result<(), Refusal> {
    let (axis, out) = (axis_index(axis, out.rank())?, program.view(out));
    let seam = a.shape[axis];
    Transfer::push(program.view(a), out.slice(axis, 0..seam), program);
    Transfer::push(program.view(b), out.slice(axis, seam..out.shape[axis]), program);
    Ok(())
}

/// Adds `repeat`: `x` is broadcast over the tiles of the result.
pub fn repeat(x: &Tensor, out: &Tensor, program: &mut Program) -> Result<(), Refusal> {
    let mut tile = vec![1; out.rank() - x.rank()];
    tile.extend(&x.shape);
    let out = program.view(out).tiled(&tile);
    let x = program.view(x).broadcast(&tile).tiled(&tile).broadcast(&out.shape);
    Transfer::push(x, out, program);
    Ok(())
}

/// Adds `pad`: the margins are peeled off and zeroed, axis by axis, and `x` fills what is left.
pub fn pad(
    x: &Tensor,
    before: &[usize],
    out: &Tensor,
    program: &mut Program,
) -> Result<(), Refusal> {
    let mut inside = program.view(out);
    for (axis, &start) in before.iter().enumerate() {
        let end = start + x.shape[axis];
        fill::push(inside.slice(axis, 0..start), 0.0, program);
        fill::push(inside.slice(axis, end..out.shape[axis]), 0.0, program);
        inside = inside.slice(axis, start..end);
    }
    Transfer::push(program.view(x), inside, program);
    Ok(())
}
