//! The one kernel behind every unary and binary op, and `add_id`.
//!
//! Rows that are dense and of one dtype go from memory to memory through registers. Any others
//! are gathered into `f32`, a piece at a time, and take the same loop from there.

mod binary;
#[cfg(test)]
mod tests;
mod unary;

use bytemuck::{cast_slice, cast_slice_mut};
use half::{bf16, f16};
use opdock_sdk::{Binary, DType, Refusal, Tensor, Unary};

use super::Kernel;
use super::streaming::{self, Stream};
use super::tiles::{PIECE, Tiles, steps};
use crate::pool::{BadIndex, Tasks};
use crate::program::Program;
use crate::scratch::Scratch;
use crate::simd::{Element, LANES, Portable, Simd};
use crate::view::{Row, View};

/// A function of `N` floats.
pub trait Function<const N: usize>: Copy + Send + Sync + 'static {
    /// Applies the function to whole vectors. Gives `false` for one that this plugin lacks.
    fn apply_vectors<S: Simd, E: Element>(
        self,
        s: S,
        inputs: [&[[E; LANES]]; N],
        out: &mut [[E; LANES]],
    ) -> bool;

    /// Applies the function to slices as long as `out`.
    #[inline(always)]
    fn apply<S: Simd, E: Element>(self, s: S, inputs: [&[E]; N], out: &mut [E]) {
        let ((vectors, rest), mut whole) = (out.as_chunks_mut(), [&[][..]; N]);
        for index in 0..N {
            whole[index] = inputs[index].as_chunks().0;
        }
        self.apply_vectors(s, whole, vectors);
        if !rest.is_empty() {
            apply_short(s, self, inputs, rest);
        }
    }
}

/// Applies the function to as many of the inputs' last values as `out` holds.
#[inline(never)]
fn apply_short<S: Simd, E: Element, const N: usize>(
    s: S,
    function: impl Function<N>,
    inputs: [&[E]; N],
    out: &mut [E],
) {
    let (mut padded, mut result) = ([[[E::default(); LANES]]; N], [[E::default(); LANES]]);
    for ([padded], input) in padded.iter_mut().zip(inputs) {
        padded[..out.len()].copy_from_slice(&input[input.len() - out.len()..]);
    }
    function.apply_vectors(s, padded.each_ref().map(|vector| &vector[..]), &mut result);
    out.copy_from_slice(&result[0][..out.len()]);
}

/// Refuses a function from a later catalog than this plugin's.
fn admit<const N: usize>(function: impl Function<N>) -> Result<(), Refusal> {
    let known = function.apply_vectors::<_, f32>(Portable, [&[]; N], &mut []);
    known.then_some(()).ok_or(Refusal::NoKernel)
}

/// Adds a unary op.
pub fn unary(f: Unary, x: &Tensor, out: &Tensor, program: &mut Program) -> Result<(), Refusal> {
    admit(f)?;
    let views = View::coalesce([program.view(x), program.view(out)]);
    let (tiles, [x, out]) = (streaming::tiles(&views), views);
    program.push(Elementwise { function: f, inputs: [x], out, tiles });
    Ok(())
}

/// Adds a binary op.
pub fn binary(
    f: Binary,
    inputs: [&Tensor; 2],
    out: &Tensor,
    program: &mut Program,
) -> Result<(), Refusal> {
    admit(f)?;
    let [a, b] = inputs.map(|input| program.view(input).broadcast(&out.shape));
    let views = View::coalesce([a, b, program.view(out)]);
    let (tiles, [a, b, out]) = (streaming::tiles(&views), views);
    program.push(Elementwise { function: f, inputs: [a, b], out, tiles });
    Ok(())
}

/// Adds `add_id`.
pub fn add_id(inputs: [&Tensor; 3], out: &Tensor, program: &mut Program) -> Result<(), Refusal> {
    let ([x, bias, ids], out) = (inputs.map(|input| program.view(input)), program.view(out));
    program.push(AddId { tiles: Tiles::new(out.rows(), out.row_len()), x, bias, ids, out });
    Ok(())
}

/// A piece of `f32` for each input and for the result.
struct Staging<'a, const N: usize> {
    inputs: &'a mut [[f32; PIECE]; N],
    out: &'a mut [f32],
    /// Whether dense results are [streamed](streaming).
    streams: bool,
}

impl<'a, const N: usize> Staging<'a, N> {
    const BYTES: usize = Scratch::bytes::<f32>((N + 1) * PIECE);

    fn new(mut scratch: Scratch<'a>, out: &View) -> Self {
        Self {
            inputs: &mut scratch.take(1)[0],
            out: scratch.take(PIECE),
            streams: streaming::suits(out),
        }
    }

    /// Applies the function to rows of one length, and of any float dtypes and strides.
    #[inline(always)]
    fn apply<S: Simd>(&mut self, s: S, function: impl Function<N>, inputs: [Row; N], out: Row) {
        let done = inputs.iter().all(|input| input.dtype() == out.dtype())
            && match out.dtype() {
                DType::F32 => self.apply_dense::<S, f32>(s, function, inputs, out),
                DType::F16 if !S::IS_PORTABLE => {
                    self.apply_dense::<S, f16>(s, function, inputs, out)
                }
                DType::BF16 if !S::IS_PORTABLE => {
                    self.apply_dense::<S, bf16>(s, function, inputs, out)
                }
                _ => false,
            };
        if done {
            return;
        }
        for piece in steps(0..out.len(), PIECE) {
            let mut values = [&[][..]; N];
            for (index, buffer) in self.inputs.iter_mut().enumerate() {
                values[index] = inputs[index].span(&piece).all_floats(s, buffer);
            }
            out.span(&piece).produce(s, self.out, |out| function.apply(s, values, out));
        }
    }

    /// Applies the function with no conversion, or gives `false` if some row has gaps.
    #[inline(always)]
    fn apply_dense<S: Simd, E: Element>(
        &mut self,
        s: S,
        function: impl Function<N>,
        inputs: [Row; N],
        out: Row,
    ) -> bool {
        let mut values = [&[][..]; N];
        for index in 0..N {
            let Some(slice) = inputs[index].as_slice::<E>() else { return false };
            values[index] = slice;
        }
        // SAFETY: the row is this task's to write, and no input overlaps it.
        let Some(out) = (unsafe { out.as_mut_slice::<E>() }) else { return false };
        if !self.streams {
            function.apply(s, values, out);
            return true;
        }
        let bursts = streaming::bursts(out);
        let (mut stream, buffer) = (Stream(cast_slice_mut(out)), cast_slice_mut(self.out));
        for burst in bursts {
            let (results, mut parts) = (&mut buffer[..burst.len()], values);
            for part in &mut parts {
                *part = &part[burst.clone()];
                streaming::read_ahead(part);
            }
            function.apply(s, parts, results);
            stream.write(s, cast_slice(results));
        }
        true
    }
}

struct Elementwise<F, const N: usize> {
    function: F,
    inputs: [View; N],
    out: View,
    tiles: Tiles,
}

// SAFETY: a task writes its own tile of `out`, which overlaps no input.
unsafe impl<F: Function<N>, const N: usize> Kernel for Elementwise<F, N> {
    fn tasks(&self) -> usize {
        self.tiles.count()
    }

    fn scratch(&self) -> usize {
        Staging::<N>::BYTES
    }

    #[inline(always)]
    fn run<S: Simd>(&self, s: S, tasks: &mut Tasks, scratch: Scratch) -> Result<(), BadIndex> {
        let mut staging = Staging::new(scratch, &self.out);
        for (row, columns) in self.tiles.spans(tasks) {
            let out = self.out.row(row).span(&columns);
            let mut inputs = [out; N];
            for (input, view) in inputs.iter_mut().zip(&self.inputs) {
                *input = view.row(row).span(&columns);
            }
            staging.apply(s, self.function, inputs, out);
        }
        Ok(())
    }
}

struct AddId {
    x: View,
    bias: View,
    ids: View,
    out: View,
    tiles: Tiles,
}

// SAFETY: a task writes its own tile of `out`, which overlaps no input.
unsafe impl Kernel for AddId {
    fn tasks(&self) -> usize {
        self.tiles.count()
    }

    fn scratch(&self) -> usize {
        Staging::<2>::BYTES
    }

    #[inline(always)]
    fn run<S: Simd>(&self, s: S, tasks: &mut Tasks, scratch: Scratch) -> Result<(), BadIndex> {
        let (mut staging, used) = (Staging::new(scratch, &self.out), self.ids.row_len());
        for (row, columns) in self.tiles.spans(tasks) {
            let expert = self.ids.row(row / used).index(row % used, self.bias.shape[0])?;
            let inputs = [self.x.row(row).span(&columns), self.bias.row(expert).span(&columns)];
            staging.apply(s, Binary::Add, inputs, self.out.row(row).span(&columns));
        }
        Ok(())
    }
}
