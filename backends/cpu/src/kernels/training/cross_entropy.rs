//! `cross_entropy_loss` and its gradient. Neither keeps probabilities: the loss has a row of
//! scratch for each thread, and the gradient works in its result.

use opdock_sdk::ops::IGNORED_LABEL;
use opdock_sdk::{DType, Refusal, Tensor, TensorType};

use crate::kernels::Kernel;
use crate::kernels::rows::soft_max::{exponentials, soft_max};
use crate::kernels::tiles::Tiles;
use crate::pool::{BadIndex, Tasks};
use crate::program::Program;
use crate::scratch::Scratch;
use crate::simd::Simd;
use crate::view::View;

/// Adds `cross_entropy_loss`: a step for the rows' losses, and one for their mean.
pub fn loss(operands: [&Tensor; 2], out: &Tensor, program: &mut Program) -> Result<(), Refusal> {
    let rows = Rows::new(operands, program);
    let losses = program.temporary(TensorType::new(DType::F32, [rows.labels.len()]));
    program.push(Losses { rows: rows.clone(), out: losses.clone() });
    program.push(Mean { rows, losses, out: program.view(out) });
    Ok(())
}

/// Adds `cross_entropy_loss_back`.
pub fn back(
    [grad, logits, labels]: [&Tensor; 3],
    out: &Tensor,
    program: &mut Program,
) -> Result<(), Refusal> {
    let rows = Rows::new([logits, labels], program);
    program.push(Back { rows, grad: program.view(grad), out: program.view(out) });
    Ok(())
}

#[derive(Clone)]
struct Rows {
    logits: View,
    labels: View,
    tiles: Tiles,
}

impl Rows {
    fn new([logits, labels]: [&Tensor; 2], program: &Program) -> Self {
        let tiles = Tiles::whole_rows(logits.rows(), logits.row_len());
        Self { logits: program.view(logits), labels: program.view(labels), tiles }
    }

    /// `None` for a row that does not count.
    fn label(&self, row: usize) -> Result<Option<usize>, BadIndex> {
        let labels = self.labels.row(0);
        let counts = labels.int(row) != IGNORED_LABEL;
        counts.then(|| labels.index(row, self.logits.row_len())).transpose()
    }

    /// The rows that count, and at least 1.
    fn divisor(&self) -> f64 {
        let labels = self.labels.row(0);
        (0..labels.len()).filter(|&row| labels.int(row) != IGNORED_LABEL).count().max(1) as f64
    }
}

struct Losses {
    rows: Rows,
    out: View,
}

// SAFETY: a task writes its own rows' losses.
unsafe impl Kernel for Losses {
    fn tasks(&self) -> usize {
        self.rows.tiles.count()
    }

    fn scratch(&self) -> usize {
        Scratch::bytes::<f32>(self.rows.logits.row_len())
    }

    #[inline(always)]
    fn run<S: Simd>(&self, s: S, tasks: &mut Tasks, mut scratch: Scratch) -> Result<(), BadIndex> {
        let scores = scratch.take(self.rows.logits.row_len());
        for row in self.rows.tiles.rows(tasks) {
            let mut loss = 0.0;
            if let Some(label) = self.rows.label(row)? {
                self.rows.logits.row(row).read(s, 0, scores);
                let chosen = f64::from(scores[label]);
                let (largest, sum) = exponentials(s, scores);
                loss = f64::from(largest) - chosen + sum.ln();
            }
            self.out.row(0).set(row, loss as f32);
        }
        Ok(())
    }
}

struct Mean {
    rows: Rows,
    losses: View,
    out: View,
}

// SAFETY: there is one task.
unsafe impl Kernel for Mean {
    fn tasks(&self) -> usize {
        1
    }

    fn run<S: Simd>(&self, _: S, tasks: &mut Tasks, _: Scratch) -> Result<(), BadIndex> {
        for _ in tasks {
            let losses = self.losses.row(0);
            let sum = (0..losses.len()).fold(0.0, |sum, row| sum + f64::from(losses.float(row)));
            self.out.row(0).set(0, (sum / self.rows.divisor()) as f32);
        }
        Ok(())
    }
}

struct Back {
    rows: Rows,
    grad: View,
    out: View,
}

// SAFETY: a task writes its own rows of `out`, which overlaps no input.
unsafe impl Kernel for Back {
    fn tasks(&self) -> usize {
        self.rows.tiles.count()
    }

    #[inline(always)]
    fn run<S: Simd>(&self, s: S, tasks: &mut Tasks, _: Scratch) -> Result<(), BadIndex> {
        let mut weight = None;
        for row in self.rows.tiles.rows(tasks) {
            // SAFETY: the row is this task's.
            let out =
                unsafe { self.out.row(row).as_mut_slice::<f32>() }.expect("results are dense");
            let Some(label) = self.rows.label(row)? else {
                out.fill(0.0);
                continue;
            };
            let weight = *weight.get_or_insert_with(|| {
                (f64::from(self.grad.row(0).float(0)) / self.rows.divisor()) as f32
            });
            self.rows.logits.row(row).read(s, 0, out);
            soft_max(s, out);
            out[label] -= 1.0;
            out.iter_mut().for_each(|value| *value *= weight);
        }
        Ok(())
    }
}
