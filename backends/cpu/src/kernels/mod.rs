//! The kernels, a family to a file or folder. Each has a `select` that adds its steps to a
//! [`Program`](crate::program::Program).

pub mod elementwise;
pub mod flash_attn;
pub mod images;
pub mod movement;
pub mod mul_mat;
pub mod recurrent;
pub mod rope;
pub mod rows;
pub mod streaming;
pub mod tiles;
pub mod training;

use crate::pool::{BadIndex, Tasks};
use crate::scratch::Scratch;
use crate::simd::Simd;

/// One step: tasks that may run in any order, on any threads.
///
/// What a task computes may not depend on the thread that runs it, or on how many there are.
///
/// # Safety
/// No task writes bytes that another task of the step reads or writes.
pub unsafe trait Kernel: Send + Sync + 'static {
    /// Whether it depends on how the level multiplies bytes.
    const MULTIPLIES_BYTES: bool = false;

    /// How many tasks there are. A good one takes a few microseconds or more.
    fn tasks(&self) -> usize;

    /// Bytes of [`Scratch`] that each thread needs.
    fn scratch(&self) -> usize {
        0
    }

    /// The addresses of the weights that a task reads. A thread that has to wait before this step
    /// spends the time fetching those of its first tasks.
    fn constants(&self, _task: usize) -> Vec<std::ops::Range<usize>> {
        Vec::new()
    }

    /// Does this thread's tasks. Mark it `#[inline(always)]`, so that it is compiled for `S`.
    fn run<S: Simd>(&self, s: S, tasks: &mut Tasks, scratch: Scratch) -> Result<(), BadIndex>;
}
