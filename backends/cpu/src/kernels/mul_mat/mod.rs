//! Matrix products: `mul_mat`, `mul_mat_id`, `out_prod` and `conv_2d`, alone or fused.
//!
//! They differ only in where the weights come from (`weights`, with its kinds) and in
//! which rows meet which batch (`routing`). One driver, `product`, runs them all.

#[cfg(target_arch = "x86_64")]
mod amx;
mod conv;
mod dots;
pub mod float;
mod formats;
mod input;
mod integer;
pub mod packed;
#[cfg(target_arch = "x86_64")]
mod pairs;
mod panel;
mod product;
mod quantize;
mod routing;
mod weights;

use opdock_sdk::{DType, Refusal, Tensor};

use self::conv::Patches;
pub use self::conv::Window;
use self::float::Float;
use self::formats::{Format, WithFormat, with_format};
use self::input::{Input, Norm};
use self::integer::Integer;
use self::product::{Product, Target};
use self::routing::Routing;
use self::weights::Weights;
use crate::grid::Grid;
use crate::program::Program;
use crate::simd::{Simd, WithSimd};
use crate::view::View;

/// The weights of a `mul_mat` or `mul_mat_id`.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub w: &'a Tensor,
    pub precise: bool,
}

/// One result: `matrix·x`, times `silu(gate·x)`, plus `addend`.
#[derive(Clone, Copy)]
pub struct Output<'a> {
    pub matrix: Matrix<'a>,
    pub gate: Option<Matrix<'a>>,
    /// Dense f32: one row of `out`, or all of them.
    pub addend: Option<&'a Tensor>,
    pub out: &'a Tensor,
}

/// Products that share an input. Their weights have the same batch extents.
pub struct Products<'a> {
    pub x: &'a Tensor,
    /// If present, x first goes through `rms_norm` with this `eps`, and is multiplied by this row.
    pub norm: Option<(f32, &'a Tensor)>,
    /// The experts of `mul_mat_id`.
    pub ids: Option<&'a Tensor>,
    /// The shape of the first product's own result. A fused result may be a reshape of its rows.
    pub shape: &'a [usize],
    pub outputs: Vec<Output<'a>>,
}

impl<'a> Products<'a> {
    /// One product, with nothing fused.
    pub fn single(
        matrix: Matrix<'a>,
        x: &'a Tensor,
        ids: Option<&'a Tensor>,
        out: &'a Tensor,
    ) -> Self {
        Self {
            x,
            norm: None,
            ids,
            shape: &out.shape,
            outputs: vec![Output { matrix, gate: None, addend: None, out }],
        }
    }

    /// Adds the steps.
    pub fn select(&self, program: &mut Program) -> Result<(), Refusal> {
        let Output { matrix: Matrix { w, .. }, out, .. } = self.outputs[0];
        let (repeats, routing) = match self.ids {
            Some(ids) => (
                out.rows() / self.x.rows(),
                Routing::experts(program.view(ids), w.shape[0], program),
            ),
            None => (1, by_batches(w, self.shape)),
        };
        let weights = |matrix: Matrix| matrix.weights(routing.sharing(), program);
        let targets = self.outputs.iter().map(|output| {
            Ok(Target {
                weights: weights(output.matrix)?,
                gate: output.gate.map(weights).transpose()?,
                addend: output
                    .addend
                    .map(|addend| Grid::dense(&program.view(addend).broadcast(&output.out.shape))),
                out: Grid::dense(&program.view(output.out)),
            })
        });
        let targets = targets.collect::<Result<_, Refusal>>()?;
        let norm = self.norm.map(|(eps, gain)| Norm { eps, gain: program.view(gain) });
        let input = Input { x: program.view(self.x), norm };
        Product::push(input, repeats, routing, targets, program);
        Ok(())
    }
}

/// Selects `out_prod`, which is a `mul_mat` of both inputs transposed.
pub fn out_prod(
    a: &Tensor,
    b: &Tensor,
    out: &Tensor,
    program: &mut Program,
) -> Result<(), Refusal> {
    let transposed = |view: View| view.swap_axes(view.rank() - 2, view.rank() - 1);
    let source = if a.has_contiguous_rows() || a.dtype.is_block() {
        float::Source::Columns(program.view(a))
    } else {
        float::Source::Rows(transposed(program.view(a)))
    };
    push_floats(
        source,
        transposed(program.view(b)),
        by_batches(a, &out.shape),
        program.view(out),
        program,
    );
    Ok(())
}

/// Selects `conv_2d`.
pub fn conv_2d(
    w: &Tensor,
    x: &Tensor,
    window: Window,
    out: &Tensor,
    program: &mut Program,
) -> Result<(), Refusal> {
    let (&[images, filters, out_height, out_width], &[_, channels, height, width]) =
        (&out.shape[..], &w.shape[..])
    else {
        return Err(Refusal::NoKernel);
    };
    let rows =
        program.view(w).reshape([filters, channels * height * width]).ok_or(Refusal::Strides)?;
    let out = program
        .view(out)
        .reshape([images, filters, out_height * out_width])
        .ok_or(Refusal::Strides)?;
    let patches = Patches { images: program.view(x), window, kernel: [height, width], out_width };
    let routing = Routing::batches(&[images], &[images], filters);
    push_floats(float::Source::Patches(patches), rows, routing, out, program);
    Ok(())
}

fn by_batches(weights: &Tensor, out: &[usize]) -> Routing {
    let batch_axes = out.len() - 2;
    Routing::batches(&weights.shape[..weights.rank() - 2], &out[..batch_axes], out[batch_axes])
}

fn push_floats(source: float::Source, x: View, routing: Routing, out: View, program: &mut Program) {
    let weights = program.target.level.dispatch(source);
    let target = Target { weights, gate: None, addend: None, out: Grid::dense(&out) };
    Product::push(Input { x, norm: None }, 1, routing, vec![target], program);
}

impl Matrix<'_> {
    /// The weights as the level best multiplies them by about this many tokens.
    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
    fn weights(self, tokens: usize, program: &Program) -> Result<Box<dyn Weights>, Refusal> {
        let (w, level) = (self.w, program.target.level);
        let panels = (w.layout != 0).then(|| packed::panels(w, program));
        if w.dtype.is_block() && !self.precise && w.has_contiguous_rows() {
            let source = panels
                .map_or_else(|| integer::Source::Plain(program.view(w)), integer::Source::Packed);
            let weights =
                level.dispatch(Quantised(w.dtype, source)).ok_or(Refusal::DType(w.dtype))?;
            #[cfg(target_arch = "x86_64")]
            if let crate::simd::Level::Avx512 { s, amx: Some(amx), .. } = level
                && let weights::Encoding::Bytes(rounding) = weights.tiling().encoding
                // With a scale for every 16 values, the tiles lose to the vectors.
                && !rounding.short_groups
            {
                return Ok(Box::new(amx::OnTiles { s, amx, rounding, weights }));
            }
            return Ok(weights);
        }
        #[cfg(target_arch = "x86_64")]
        if let crate::simd::Level::Avx512 { s, bf16: Some(bf16), amx } = level
            && (w.dtype == DType::BF16 && !self.precise)
            && tokens > float::pass_tokens::<crate::simd::Avx512>()
            && let Some(panels) = panels
        {
            return Ok(Box::new(pairs::Pairs { s, bf16, amx, panels }));
        }
        let rows = || float::Source::Rows(program.view(w));
        Ok(level
            .dispatch(panels.map_or_else(rows, |panels| float::Source::Packed(panels, w.dtype))))
    }
}

impl WithSimd for float::Source {
    type Output = Box<dyn Weights>;

    fn with<S: Simd>(self, s: S) -> Self::Output {
        Box::new(Float { s, source: self })
    }
}

/// Quantised weights on their way to a level, and then to a format.
struct Quantised<T>(T, integer::Source);

impl WithSimd for Quantised<DType> {
    type Output = Option<Box<dyn Weights>>;
    const MULTIPLIES_BYTES: bool = true;

    fn with<S: Simd>(self, s: S) -> Self::Output {
        with_format(self.0, Quantised(s, self.1))
    }
}

impl<S: Simd> WithFormat for Quantised<S> {
    type Output = Box<dyn Weights>;

    fn with<F: Format>(self) -> Self::Output {
        Box::new(Integer::<S, F>::new(self.0, self.1))
    }
}
