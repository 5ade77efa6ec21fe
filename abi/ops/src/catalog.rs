//! Every op, declared once. `declare.rs` explains the notation; the shape rules are in `rules/`.
//!
//! A released op's meaning and defaults never change, nor do its variant of `Op` and its method.

use crate::attr::AttrType;
use crate::declare::{declare, required, schema};
use crate::rules::{self, Window};
use crate::{AttrSchema, Attrs, DType, InputSchema, OpError, Schema, TensorType, Update};
use crate::{PoolMode, RopePairs, UpscaleMode};

/// The label of a row that `cross_entropy_loss` leaves out.
pub const IGNORED_LABEL: i64 = -100;

declare! {
    unary {
        /// The magnitude of x.
        Abs abs;
        /// −1, 0 or 1.
        Sgn sgn;
        /// −x.
        Neg neg;
        /// 1 where x > 0, else 0.
        Step step;
        /// max(x, 0).
        Relu relu;
        /// x where x > 0, else exp(x) − 1.
        Elu elu;
        /// The hyperbolic tangent.
        Tanh tanh;
        /// 1 / (1 + exp(−x)).
        Sigmoid sigmoid;
        /// x·sigmoid(x).
        Silu silu;
        /// log(1 + exp(x)), without overflow.
        Softplus softplus;
        /// eˣ.
        Exp exp;
        /// The natural logarithm.
        Log log;
        /// x².
        Sqr sqr;
        /// √x.
        Sqrt sqrt;
        /// The sine, of radians.
        Sin sin;
        /// The cosine, of radians.
        Cos cos;
        /// Rounds down.
        Floor floor;
        /// Rounds up.
        Ceil ceil;
        /// Rounds to the nearest integer, halves away from zero.
        Round round;
        /// Rounds towards zero.
        Trunc trunc;
        /// The tanh form: x/2·(1 + tanh(√(2/π)·(x + 0.044715x³))).
        Gelu gelu;
        /// The exact form: x/2·(1 + erf(x/√2)).
        GeluErf gelu_erf;
        /// x·sigmoid(1.702x).
        GeluQuick gelu_quick;
        /// clamp((x + 3)/6, 0, 1).
        Hardsigmoid hardsigmoid;
        /// x·hardsigmoid(x).
        Hardswish hardswish;
        /// x where x > 0, else slope·x.
        LeakyRelu leaky_relu {slope: f32};
        /// min(max(x, `min`), `max`).
        Clamp clamp {min: f32, max: f32};
        /// x·scale + bias.
        Scale scale {scale: f32; bias: f32 = 0.0};
    }
    binary {
        /// a + b.
        Add add (a, b);
        /// a − b.
        Sub sub (a, b);
        /// a·b.
        Mul mul (a, b);
        /// a / b.
        Div div (a, b);
        /// The larger; NaN if either is.
        Maximum maximum (a, b);
        /// silu(gate)·up.
        Swiglu swiglu (gate, up);
        /// gelu(gate)·up.
        Geglu geglu (gate, up);
        /// relu(gate)·up.
        Reglu reglu (gate, up);
        /// The gradient of `silu` with respect to x: grad·s·(1 + x·(1 − s)), where s = sigmoid(x).
        SiluBack silu_back (grad, x);
    }
    views {
        /// The same values in another shape; one extent may be −1. Blocks stay whole.
        Reshape reshape (x) {shape: Vec<i64>} => rules::reshape(x, &shape);
        /// Axis i of the result is axis `axes[i]` of x. A block format's last axis stays last.
        Permute permute (x) {axes: Vec<i64>} => rules::permute(x, &axes);
        /// NumPy's `start:stop` along one axis. Blocks stay whole.
        Slice slice (x) {axis: i64, start: i64, stop: i64} => rules::slice(x, axis, start, stop);
    }
    movement {
        /// Converts among floats and integers, from any block format to a float, and from a float
        /// to `q4_0 q4_1 q5_0 q5_1 q8_0` (rounding as the `gguf` package does) or `q1_0`
        /// (d = the mean magnitude; the bit is set where x ≥ 0). To an integer it truncates and
        /// saturates, and NaN gives 0.
        Cast cast (x) {dtype: DType} => rules::cast(x, dtype);
        /// A dense copy, of any dtype.
        Cont cont (x) {} => Ok(vec![x.clone()]);
        /// Joins two tensors of one dtype along an axis.
        Concat concat (a, b) {axis: i64} => rules::concat(a, b, axis);
        /// Tiles x up to `shape`, which may have more axes, in front.
        Repeat repeat (x) {shape: Vec<usize>} => rules::repeat(x, shape);
        /// Adds zeros: a count before and after each axis. Floats and integers.
        Pad pad (x) {before: Vec<usize>, after: Vec<usize>} => rules::pad(x, &before, &after);
        /// A float or integer tensor of one value, converted as by `cast`.
        Fill fill () {shape: Vec<usize>, value: f64, dtype: DType} => rules::fill(shape, dtype);
        /// f32 values start + i·step, as many as NumPy gives.
        Arange arange () {start: f64, stop: f64, step: f64} => rules::arange(start, stop, step);
        /// `table[…,R,C]`, `ids[…,N]` → f32 `[…,N,C]`, from any float or block dtype.
        GetRows get_rows (table, ids) {} => rules::get_rows(table, ids);
        /// `dst[R,C]`, `src[N,C]`, `ids[N]` → `dst`, those rows replaced and converted as by
        /// `cast`. An id of −1 is skipped; equal ids leave that row unspecified. In place where
        /// `dst` is state.
        SetRows set_rows (dst, src, ids) {} updates [0 -> 0] => rules::set_rows(dst, src, ids);
    }
    rows {
        /// The sum of each row: f32 `[…,1]`.
        SumRows sum_rows (x) {} => rules::reduce_rows(x);
        /// The largest value of each row, which may not be empty: f32 `[…,1]`.
        MaxRows max_rows (x) {} => rules::filled_rows(x).and(rules::reduce_rows(x));
        /// The mean of each row, NaN for an empty one: f32 `[…,1]`.
        Mean mean (x) {} => rules::reduce_rows(x);
        /// The sum of all values: f32 `[1]`.
        Sum sum (x) {} => rules::sum(x);
        /// The inclusive running sum along each row.
        Cumsum cumsum (x) {} => rules::map_rows(x);
        /// The index of each row's largest value, the first of equals: i32 `[…]`. A row may not
        /// be empty.
        Argmax argmax (x) {} => rules::argmax(x);
        /// The i32 indices that sort each row, equals in index order.
        Argsort argsort (x) {; descending: bool = false} => rules::top_k(x, x.row_len());
        /// The i32 indices of each row's k largest values, largest first, equals in index order.
        TopK top_k (x) {k: usize} => rules::top_k(x, k);
        /// (x − mean) / √(variance + eps) in each row, with no gain.
        Norm norm (x) {eps: f32} => rules::norm(x, eps);
        /// x / √(mean(x²) + eps) in each row, with no gain.
        RmsNorm rms_norm (x) {eps: f32} => rules::norm(x, eps);
        /// x / max(‖x‖, eps) in each row.
        L2Norm l2_norm (x) {eps: f32} => rules::norm(x, eps);
        /// `norm` over each group of channels of `x[N,C,H,W]`; `groups` divides C.
        GroupNorm group_norm (x) {groups: usize, eps: f32} => rules::group_norm(x, groups, eps);
        /// The softmax of each row of x·scale + mask; the mask broadcasts to x. A row that is all
        /// −∞ gives zeros.
        SoftMax soft_max (x; mask) {; scale: f32 = 1.0} => rules::soft_max(x, mask);
    }
    products {
        /// `w[…,M,K]`, `x[…,N,K]` → f32 `[…,N,M]`. w has any float or block dtype.
        MulMat mul_mat (w, x) {; precise: bool = false} => rules::mul_mat(w, x);
        /// `a[…,K,M]`, `b[…,K,N]` → f32 `[…,N,M]`, the sum over K of outer products. a has any
        /// float or block dtype.
        OutProd out_prod (a, b) {; precise: bool = false} => rules::out_prod(a, b);
        /// `w[E,M,K]`, `x[T,U or 1,K]`, `ids[T,U]` → f32 `[T,U,M]`: each row times the expert
        /// that its id names.
        MulMatId mul_mat_id (w, x, ids) {; precise: bool = false} => rules::mul_mat_id(w, x, ids);
        /// `x[T,U,M]`, `bias[E,M]`, `ids[T,U]`: adds each expert's bias.
        AddId add_id (x, bias, ids) {} => rules::add_id(x, bias, ids);
    }
    attention {
        /// `x[T,H,D]`, `positions[T]`, `factors[dims/2]`. Pair i, (a, b), becomes
        /// (a·cos − b·sin, a·sin + b·cos) of position·freq_scale·base^(−2i/dims) / `factors[i]`.
        /// `"halves"` pairs i with i + dims/2. `dims` is even, and D unless given; values past it
        /// pass through.
        Rope rope (x, positions; factors)
            {base: f32; pairs: RopePairs = RopePairs::Adjacent, dims: Option<usize> = None,
             freq_scale: f32 = 1.0}
            => rules::rope(x, positions, factors, base, dims);
        /// `q[H,T,D]`, `k[G,S,D]`, `v[G,S,Dv]`, `mask[T,S]`, `ranges[T,2]`, `sinks[H]` → f32
        /// `[T,H,Dv]`. A score is s = scale·q·k, or softcap·tanh(s/softcap), plus the mask. Query t
        /// sees keys from `ranges[t,0]` up to, not including, `ranges[t,1]`; both lie in 0..=S. A
        /// key outside the range, or masked by −∞, has no effect, NaN or not; a query that sees
        /// none gives zeros. A sink is one more score, with no value. K and V have any two float or
        /// block dtypes. `lse` adds a second result, f32 `[T,H]`: the log-sum-exp of the scores,
        /// the sink included, and −∞ where there are none.
        FlashAttn flash_attn (q, k, v; mask, ranges, sinks)
            {scale: f32; softcap: f32 = 0.0, lse: bool = false, precise: bool = false}
            => rules::flash_attn([q, k, v], mask, ranges, sinks, lse);
    }
    recurrent {
        /// `q[T,H,D]`, `k[T,H,D]`, `v[T,H,Dv]`, `g[T,H]`, `beta[T,H]`, f32 `state[H,D,Dv]`. For
        /// each t: S ← S·exp(g); S ← S + k ⊗ beta·(v − Sᵀk); out = Sᵀq/√D. The results are f32
        /// `[T,H,Dv]` and the new state, in place where `state` is state. With `slots[B]`, the
        /// tokens are B equal runs, `state` is `[N,H,D,Dv]`, and run b uses slot `slots[b]`; slots
        /// differ, and −1 skips the run. With `lengths[B]` (B = 1 without slots), only the first
        /// `lengths[b]` tokens of run b count, 0..=T/B. A skipped token gives zeros and leaves the
        /// state alone.
        GatedDeltaNet gated_delta_net (q, k, v, g, beta, state; slots, lengths) {} updates [5 -> 1]
            => rules::gated_delta_net([q, k, v, g, beta, state], slots, lengths);
        /// `x[C,T+W−1]`, `w[C,W]` → f32 `[T,C]`: a depthwise convolution, with no flip.
        SsmConv ssm_conv (x, w) {} => rules::ssm_conv(x, w);
    }
    images {
        /// `x[N,C,H,W]` → `[N,OH,OW,C·KH·KW]`: each window as a row.
        Im2col im2col (x)
            {kernel: [usize; 2], stride: [usize; 2], padding: [usize; 2], dilation: [usize; 2]}
            => rules::im2col(x, Window { kernel, stride, padding, dilation });
        /// The transpose of `im2col`: `columns[N,OH,OW,C·KH·KW]` → f32 `[N,C,H,W]`, where `size` is
        /// `[H, W]`.
        Im2colBack im2col_back (columns)
            {size: [usize; 2], kernel: [usize; 2], stride: [usize; 2], padding: [usize; 2],
             dilation: [usize; 2]}
            => rules::im2col_back(columns, size, Window { kernel, stride, padding, dilation });
        /// `w[O,C,KH,KW]`, `x[N,C,H,W]` → f32 `[N,O,OH,OW]`. A product, with no flip.
        Conv2d conv_2d (w, x)
            {stride: [usize; 2], padding: [usize; 2], dilation: [usize; 2]; precise: bool = false}
            => rules::conv_2d(w, x, stride, padding, dilation);
        /// `x[N,C,H,W]` → `[N,C,OH,OW]`. Padding is at most half the kernel; `"max"` ignores it, and
        /// `"avg"` counts it as zeros.
        Pool2d pool_2d (x)
            {mode: PoolMode, kernel: [usize; 2], stride: [usize; 2], padding: [usize; 2]}
            => rules::pool_2d(x, Window { kernel, stride, padding, dilation: [1, 1] });
        /// Resizes `x[N,C,H,W]` to `size`, up or down. With scale = H / OH rounded to f32,
        /// `"nearest"` reads row floor(i·scale), and `"bilinear"` interpolates at
        /// max((i + ½)·scale − ½, 0); columns likewise.
        Upscale upscale (x) {size: [usize; 2], mode: UpscaleMode} => rules::upscale(x, size);
    }
    training {
        /// The gradient of `rms_norm` with respect to x, which has grad's shape.
        RmsNormBack rms_norm_back (grad, x) {eps: f32}
            => rules::rows_back(grad, "x", x).and(rules::norm(grad, eps));
        /// The gradient of `soft_max` with respect to x, from its result: scale·y·(grad − grad·y).
        SoftMaxBack soft_max_back (grad, y) {; scale: f32 = 1.0} => rules::rows_back(grad, "y", y);
        /// The gradient of `rope` with respect to x: grad, turned back by the same angles.
        RopeBack rope_back (grad, positions; factors)
            {base: f32; pairs: RopePairs = RopePairs::Adjacent, dims: Option<usize> = None,
             freq_scale: f32 = 1.0}
            => rules::rope(grad, positions, factors, base, dims);
        /// `grad[…,N,C]`, `ids[…,N]` → f32 `[…,rows,C]`: each row is the sum of those with its id.
        GetRowsBack get_rows_back (grad, ids) {rows: usize} => rules::get_rows_back(grad, ids, rows);
        /// f32 of `shape`, which tiles grad: the sum of the tiles. It also undoes a broadcast.
        RepeatBack repeat_back (grad) {shape: Vec<usize>} => rules::repeat_back(grad, shape);
        /// The gradient of `pool_2d` with respect to x, in f32. With `"max"`, a window's goes to its
        /// first largest value, or to its last NaN.
        Pool2dBack pool_2d_back (grad, x)
            {mode: PoolMode, kernel: [usize; 2], stride: [usize; 2], padding: [usize; 2]}
            => rules::pool_2d_back(grad, x, Window { kernel, stride, padding, dilation: [1, 1] });
        /// The gradients of `flash_attn` with respect to q, k and v, token by token: f32 `[T,H,D]`,
        /// `[S,G,D]` and `[S,G,Dv]`. `grad[T,H,Dv]` is its result's, and f32 `lse[T,H]` is its second
        /// result. f32 `delta[T,H]` is the dot product of grad and the result, less the gradient of
        /// lse. A visible key has the weight p = exp(score − lse), and its score the gradient
        /// p·(grad·v − delta). K and V are floats, and their hidden rows must be finite.
        FlashAttnBack flash_attn_back (grad, q, k, v, lse, delta; mask, ranges)
            {scale: f32; softcap: f32 = 0.0, precise: bool = false}
            => rules::flash_attn_back([grad, q, k, v, lse, delta], mask, ranges);
        /// `logits[N,V]`, `labels[N]` → f32 `[1]`: the mean of −log softmax at the label, over the
        /// rows whose label is not −100; 0 if there are none.
        CrossEntropyLoss cross_entropy_loss (logits, labels) {}
            => rules::cross_entropy_loss(logits, labels);
        /// Its gradient with respect to the logits, in f32, from f32 `grad[1]`. A row whose label is
        /// −100 gets zeros.
        CrossEntropyLossBack cross_entropy_loss_back (grad, logits, labels) {}
            => rules::cross_entropy_loss_back([grad, logits, labels]);
        /// param − rate·(factor·grad + weight_decay·param), in place where the f32 `param` is state.
        /// `rate` and `factor` are f32 `[1]`.
        OptStepSgd opt_step_sgd (param, grad, rate; factor) {; weight_decay: f32 = 0.0}
            updates [0 -> 0] => rules::opt_step_sgd([param, grad, rate], factor);
        /// A step of PyTorch's AdamW with the gradient factor·grad. The results are the new f32
        /// `param`, `mean` and `variance`, in place where those are state. `rate` and `factor` are f32
        /// `[1]`, and the integer `step[1]` counts from 1.
        OptStepAdamw opt_step_adamw (param, grad, mean, variance, rate, step; factor)
            {; beta1: f64 = 0.9, beta2: f64 = 0.999, eps: f32 = 1e-8, weight_decay: f32 = 0.01}
            updates [0 -> 0, 2 -> 1, 3 -> 2]
            => rules::opt_step_adamw([param, grad, mean, variance, rate, step], factor, [beta1, beta2]);
    }
}
