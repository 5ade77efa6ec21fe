//! How far each op's result may be from the oracle's. docs/check.md has the same in a table.
//!
//! A value's error is measured against a scale: its own size, or the size of what was added up to
//! make it if that is larger, since cancellation is no fault of the kernel. A limit bounds the
//! mean of the squares of those errors.

use opdock_ops::{Binary, DType, Op, PoolMode, Unary, UpscaleMode};

use crate::oracle::{Array, elementwise};

/// f32 arithmetic: a few units in the last place.
pub(crate) const F32: f64 = 1e-12;
/// A product whose other side is rounded to f16.
const F16: f64 = 2e-7;
/// A product whose other side is rounded to bf16.
const BF16: f64 = 1.5e-5;
/// A product whose other side is quantised to 8 bits.
const EIGHT_BITS: f64 = 1e-4;
/// Any arithmetic on a device that claims only reduced precision.
pub(crate) const REDUCED: f64 = 1e-4;
/// No allowance takes a limit past this.
pub(crate) const CEILING: f64 = 5e-4;

/// What a result is held to.
#[derive(Clone, Debug)]
pub(crate) enum Tolerance {
    /// The oracle's bits, except that any NaN will do for another.
    Bits,
    /// The oracle's value, rounded to f32 and then stored. A zero may have either sign.
    Exact,
    /// A limit on the mean square of the scaled errors.
    Within(f64, Scale),
}

/// The least scale of a value's error.
#[derive(Clone, Debug)]
pub(crate) enum Scale {
    /// One for each value.
    Each(Vec<f64>),
    /// The root mean square of the value's row, and at least this.
    Row(f64),
}

/// The root mean square of the finite values.
pub(crate) fn rms(values: &[f64]) -> f64 {
    let finite = || values.iter().filter(|x| x.is_finite());
    (finite().map(|x| x * x).sum::<f64>() / finite().count().max(1) as f64).sqrt()
}

/// The size of a tensor's values, from a sample of its rows.
fn typical(x: &Array) -> f64 {
    let rows = (0..x.rows()).step_by(x.rows() / 64 + 1);
    rms(&Vec::from_iter(rows.flat_map(|row| x.row(row))))
}

fn peak(x: &Array) -> f64 {
    x.values().iter().filter(|x| x.is_finite()).fold(0.0, |peak, x| x.abs().max(peak))
}

/// Adding up `terms` f32 values in the worst order: one after another.
fn summing(terms: usize) -> f64 {
    F32 * (terms as f64 / 512.0).max(1.0)
}

/// What an argument of this size, rounded to f32, does to the limit of an exponential or a sine.
fn magnified(argument: f64) -> f64 {
    (argument / 4.0).powi(2).max(1.0)
}

/// The noise of rounding, or of quantising, to suit `dtype`.
pub(crate) fn rounding_to(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => F16,
        DType::BF16 => BF16,
        _ if dtype.is_block() => EIGHT_BITS,
        _ => 0.0,
    }
}

/// The coarsest shortcut that these factors permit.
fn shortcut(factors: &[&Array], precise: bool) -> f64 {
    let permitted = factors.iter().filter(|_| !precise);
    permitted.map(|factor| rounding_to(factor.dtype)).fold(0.0, f64::max)
}

fn product(a: &Array, b: &Array, terms: usize, precise: bool) -> Tolerance {
    let size = (terms as f64).sqrt() * typical(a) * typical(b);
    // The step of 8 bits follows the largest value, and a GLU's results have a long tail.
    let tail = if a.dtype.is_block() { (peak(b) / typical(b)).powi(2) / 10.0 } else { 1.0 };
    Tolerance::Within(summing(terms) + tail.max(1.0) * shortcut(&[a, b], precise), Scale::Row(size))
}

fn sum(x: &Array, terms: usize, divisor: usize) -> Tolerance {
    let size = (terms as f64).sqrt() * typical(x) / divisor.max(1) as f64;
    Tolerance::Within(summing(terms), Scale::Row(size))
}

/// Subtracting the mean of a run of `len` values cancels as much as the values exceed their spread.
fn centring(x: &Array, len: usize, eps: f32) -> Tolerance {
    let scales = |run: &[f64]| {
        let mean = run.iter().sum::<f64>() / len as f64;
        let spread = rms(&Vec::from_iter(run.iter().map(|x| x - mean)));
        std::iter::repeat_n(rms(run) / spread.hypot(f64::from(eps).sqrt()), len)
    };
    let scales = x.values().chunks(len.max(1)).flat_map(scales).collect();
    Tolerance::Within(summing(len), Scale::Each(scales))
}

fn unary(f: Unary, x: &Array) -> Tolerance {
    use Unary::*;
    let scale = |x: f64| match f {
        // Past f16's range, an argument's own rounding is a sizeable part of a turn.
        Sin | Cos if x.abs() > 65536.0 => x.abs(),
        Sigmoid | Softplus | Hardsigmoid | Log | Cos => 1.0,
        Exp | Sqrt => 0.0,
        Scale { bias, .. } => f64::from(bias).abs(),
        _ => x.abs().min(1.0),
    };
    match f {
        Abs | Sgn | Neg | Step | Relu | Sqr | Floor | Ceil | Round | Trunc => Tolerance::Exact,
        LeakyRelu { .. } | Clamp { .. } => Tolerance::Exact,
        _ => Tolerance::Within(F32, self::Scale::Each(x.values().into_iter().map(scale).collect())),
    }
}

fn binary(f: Binary, a: &Array, b: &Array, shape: &[usize]) -> Tolerance {
    use Binary::*;
    let scale = |a: f64, b: f64| match f {
        Div => 0.0,
        SiluBack => a.abs(),
        _ => a.abs().min(1.0) * b.abs(),
    };
    match f {
        Add | Sub | Mul | Maximum | Reglu => Tolerance::Exact,
        _ => Tolerance::Within(F32, Scale::Each(elementwise::broadcast(a, b, shape, scale))),
    }
}

/// The tolerance for one of an op's results, which has this shape, when its inputs are exact.
pub(crate) fn of(op: &Op<&Array>, result: usize, shape: &[usize]) -> Tolerance {
    let within = |limit, least| Tolerance::Within(limit, Scale::Row(least));
    match *op {
        Op::Unary { f, x } => unary(f, x),
        Op::Binary { f, a, b } => binary(f, a, b, shape),
        Op::MaxRows { .. } | Op::AddId { .. } => Tolerance::Exact,
        Op::Arange { start, .. } => within(F32, start.abs()),

        Op::SumRows { x } | Op::Cumsum { x } => sum(x, x.row_len(), 1),
        Op::Mean { x } => sum(x, x.row_len(), x.row_len()),
        Op::Sum { x } => sum(x, x.len(), 1),
        Op::Norm { x, eps } => centring(x, x.row_len(), eps),
        Op::GroupNorm { x, groups, eps } => {
            centring(x, x.shape[1..].iter().product::<usize>() / groups, eps)
        }
        Op::RmsNorm { x, .. } | Op::L2Norm { x, .. } => within(summing(x.row_len()), 0.0),
        Op::SoftMax { x, scale, .. } => {
            within(summing(x.row_len()) * magnified(peak(x) * f64::from(scale)), 0.0)
        }

        Op::MulMat { w, x, precise } | Op::MulMatId { w, x, precise, .. } => {
            product(w, x, w.row_len(), precise)
        }
        Op::OutProd { a, b, precise } => product(a, b, a.shape[a.rank() - 2], precise),
        Op::Conv2d { w, x, precise, .. } => product(w, x, w.shape[1..].iter().product(), precise),
        Op::SsmConv { x, w } => product(w, x, w.row_len(), true),

        Op::Rope { positions, freq_scale, .. } | Op::RopeBack { positions, freq_scale, .. } => {
            within(F32 * magnified(peak(positions) * f64::from(freq_scale)), 0.0)
        }
        Op::FlashAttn { q, k, v, scale, precise, .. } => {
            let (keys, depth) = (k.shape[1], k.row_len() as f64);
            let score = f64::from(scale) * depth.sqrt() * typical(q) * typical(k);
            // Two products, and the first one's error is in the exponent.
            let products = 4.0 * (summing(keys) + shortcut(&[q, k, v], precise));
            let mean_value = typical(v) / (keys.max(1) as f64).sqrt();
            within(products * score.powi(2).max(1.0), if result == 0 { mean_value } else { 1.0 })
        }
        Op::GatedDeltaNet { q, k, v, state, .. } => {
            let memory = typical(state).max(typical(k) * typical(v));
            within(F32, if result == 0 { memory * typical(q) } else { memory })
        }

        Op::Im2colBack { columns, kernel: [h, w], .. } => sum(columns, h * w, 1),
        Op::Pool2d { mode: PoolMode::Max, .. } => Tolerance::Exact,
        Op::Pool2d { x, kernel: [h, w], .. } => sum(x, h * w, h * w),
        Op::Upscale { x, mode: UpscaleMode::Bilinear, .. } => {
            within(F32 * magnified(x.shape[2].max(x.shape[3]) as f64 / 2.0), typical(x))
        }

        Op::RmsNormBack { grad, x, eps } => {
            let scales = |row| {
                let root = rms(&x.row(row)).hypot(f64::from(eps).sqrt());
                std::iter::repeat_n(rms(&grad.row(row)) / root, x.row_len())
            };
            Tolerance::Within(
                summing(x.row_len()),
                Scale::Each((0..x.rows()).flat_map(scales).collect()),
            )
        }
        Op::SoftMaxBack { grad, y, scale } => {
            within(summing(y.row_len()), f64::from(scale).abs() * typical(y) * typical(grad))
        }
        Op::GetRowsBack { grad, ids, rows } => sum(grad, ids.row_len().div_ceil(rows.max(1)), 1),
        Op::RepeatBack { grad, .. } => {
            sum(grad, grad.len() / shape.iter().product::<usize>().max(1), 1)
        }
        Op::Pool2dBack { grad, mode: PoolMode::Max, .. } => sum(grad, 1, 1),
        Op::Pool2dBack { grad, kernel: [h, w], .. } => sum(grad, h * w, h * w),
        Op::FlashAttnBack { grad, q, k, v, delta, scale, precise, .. } => {
            let (scale, keys) = (f64::from(scale), k.shape[1].max(1));
            let score = scale * (k.row_len() as f64).sqrt() * typical(q) * typical(k);
            let pull =
                ((v.row_len() as f64).sqrt() * typical(grad) * typical(v)).hypot(typical(delta));
            let queries = q.rows() / k.shape[0].max(1);
            let (terms, term) = match result {
                0 => (keys, scale * pull * typical(k)),
                1 => (queries, scale * pull * typical(q)),
                _ => (queries, typical(grad)),
            };
            // As in the forward op; each term has a weight of about one in `keys`.
            let products = 4.0 * (summing(terms) + shortcut(&[grad, q, k, v], precise));
            within(products * score.powi(2).max(1.0), term * (terms as f64).sqrt() / keys as f64)
        }
        Op::CrossEntropyLoss { logits, .. } => {
            within(summing(logits.row_len().max(logits.rows())), 1.0)
        }
        Op::CrossEntropyLossBack { grad, logits, .. } => {
            let least = peak(grad) / logits.rows() as f64 / (logits.row_len() as f64).sqrt();
            within(summing(logits.row_len()) * magnified(peak(logits)), least)
        }
        Op::OptStepSgd { param, .. } => within(F32, typical(param)),
        Op::OptStepAdamw { param, mean, variance, .. } => {
            within(F32, typical([param, mean, variance][result]))
        }

        // Views, movement and indices; also the strictest start for a new op.
        _ => Tolerance::Bits,
    }
}
