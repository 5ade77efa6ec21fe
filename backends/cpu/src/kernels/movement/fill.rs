//! `fill` and `arange`: values from nothing.

use half::{bf16, f16};
use opdock_sdk::{DType, Refusal, Tensor};

use crate::kernels::Kernel;
use crate::kernels::tiles::Tiles;
use crate::pool::{BadIndex, Tasks};
use crate::program::Program;
use crate::scratch::Scratch;
use crate::simd::Simd;
use crate::view::View;

/// Adds `fill`.
pub fn fill(value: f64, out: &Tensor, program: &mut Program) -> Result<(), Refusal> {
    push(program.view(out), value, program);
    Ok(())
}

/// Adds `arange`.
pub fn arange(start: f64, step: f64, out: &Tensor, program: &mut Program) -> Result<(), Refusal> {
    let (out, tiles) = (program.view(out), Tiles::new(1, out.len()));
    program.push(Fill { values: Values::Ramp { start, step }, out, tiles });
    Ok(())
}

/// Adds a step that sets every value of a plain view, unless it has none.
pub fn push(out: View, value: f64, program: &mut Program) {
    if !out.is_empty() {
        let views = View::coalesce([out]);
        let (tiles, [out]) = (Tiles::over(&views), views);
        program.push(Fill { values: Values::Constant(value), out, tiles });
    }
}

#[derive(Clone, Copy)]
enum Values {
    Constant(f64),
    Ramp { start: f64, step: f64 },
}

struct Fill {
    values: Values,
    out: View,
    tiles: Tiles,
}

// SAFETY: a task writes its own tile of `out`, and reads nothing.
unsafe impl Kernel for Fill {
    fn tasks(&self) -> usize {
        self.tiles.count()
    }

    #[inline(always)]
    fn run<S: Simd>(&self, _: S, tasks: &mut Tasks, _: Scratch) -> Result<(), BadIndex> {
        for (row, columns) in self.tiles.spans(tasks) {
            let out = self.out.row(row).span(&columns);
            match (self.values, out.dtype()) {
                (Values::Constant(value), DType::I32) => out.fill(value as i32),
                (Values::Constant(value), DType::I64) => out.fill(value as i64),
                (Values::Constant(value), DType::F16) => out.fill(f16::from_f32(value as f32)),
                (Values::Constant(value), DType::BF16) => out.fill(bf16::from_f32(value as f32)),
                (Values::Constant(value), _) => out.fill(value as f32),
                (Values::Ramp { start, step }, _) => {
                    for (index, column) in columns.enumerate() {
                        out.set(index, (start + column as f64 * step) as f32);
                    }
                }
            }
        }
        Ok(())
    }
}
