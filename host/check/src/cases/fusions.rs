//! The patterns that a plugin may fuse, up to a whole layer of a model.
//!
//! Each comes with none of its intermediates read back, with all, and with some: a fused kernel
//! must write the ones that are wanted. Each also comes in variants that only look fusable.

use opdock_ops::{DType, Op, RopePairs, Unary};

use super::attention::any_rope;
use super::products::routes;
use super::{Draft, Suite, cache_dtypes, weight_dtypes};
use crate::case::{Id, Role};
use crate::values::{Values, within};

type Pattern = fn(&mut Draft, usize);

/// The name, the number of cases for each way of reading, and what writes one for some tokens.
const PATTERNS: [(&str, usize, Pattern); 15] = [
    ("fused_norm", 40, norm_and_gain),
    ("fused_rope", 60, rope_into_cache),
    ("fused_bias", 60, product_and_bias),
    ("fused_glu", 50, gate_and_up),
    ("fused_qkv", 35, shared_input),
    ("fused_siblings", 12, sum_of_siblings),
    ("fused_experts", 35, experts),
    ("fused_routing", 50, routing),
    ("fused_embedding", 25, tied_embedding),
    ("fused_attention", 30, attention_block),
    ("fused_feed_forward", 25, feed_forward_block),
    ("fused_layer", 15, layer),
    ("fused_sums", 20, sum_of_products),
    ("fused_descent", 15, super::training::gradient_and_step),
    ("fused_loss", 15, super::training::loss_and_gradient),
];

pub(super) fn add(suite: &mut Suite) {
    for (name, count, pattern) in PATTERNS {
        for (share, count) in [(0.0, 2 * count), (1.0, count / 2), (0.3, count)] {
            suite.add(name, count, |case| {
                let tokens = match case.size(0..=15) {
                    0..6 => 1,
                    6..11 => case.size(2..=9),
                    11..15 => case.size(10..=70),
                    _ => case.size(100..=135),
                };
                pattern(case, tokens);
                case.read_intermediates(share);
            });
        }
    }
}

/// A weight's dtype, and a row length of up to about `most` that suits it.
fn weight_format(case: &mut Draft, most: usize) -> (DType, usize) {
    use DType::*;
    let common = [F32, F16, F16, BF16, Q8_0, Q4_0, Q5_0, Q4_K, Q6_K];
    let dtype = if case.one_in(4) { case.pick(&weight_dtypes()) } else { case.pick(&common) };
    (dtype, (32 * case.size(1..=most / 32)).next_multiple_of(dtype.block_len()))
}

/// Weights that keep a product's values about as large as its input's. They are mostly constant.
fn matrix(case: &mut Draft, dtype: DType, shape: &[usize]) -> Id {
    let role = if case.one_in(8) { Role::Input } else { Role::Constant };
    case.dense(role, dtype, shape, within((3.0 / shape[shape.len() - 1] as f64).sqrt()))
}

/// `x` times new weights of `rows` rows: of `dtype`, or as in mixed files, now and then of another.
fn project(case: &mut Draft, dtype: DType, x: Id, rows: usize) -> Id {
    let columns = case.ty(x).row_len();
    let other = case.pick(&[DType::F16, DType::Q8_0, DType::Q6_K]);
    let fits = |dtype: DType| columns.is_multiple_of(dtype.block_len());
    let dtype = if case.one_in(8) && fits(other) { other } else { dtype };
    let w = matrix(case, dtype, &[rows, columns]);
    case.call("mul_mat", [w, x])
}

/// An op whose two inputs commute, with them in either order.
fn commuted(case: &mut Draft, op: &str, a: Id, b: Id) -> Id {
    if case.one_in(4) { case.call(op, [b, a]) } else { case.call(op, [a, b]) }
}

fn normalise(case: &mut Draft, x: Id) -> Id {
    let shape = [case.ty(x).row_len()];
    let gain = case.dense(Role::Constant, DType::F32, &shape, Values::Uniform(0.5, 1.5));
    let x = case.op(Op::RmsNorm { x, eps: 1e-5 });
    commuted(case, "mul", x, gain)
}

/// What a backward pass sums: squares or products, over all, along rows or down columns.
fn sum_of_products(case: &mut Draft, tokens: usize) {
    let rows = tokens * case.pick(&[1, 9]);
    let shape = [rows, case.pick(&[64, 64, 200, 33])];
    let a = hidden(case, rows, shape[1]);
    let terms = match case.size(0..=3) {
        0 => case.call("sqr", [a]),
        kind => {
            let b = if kind == 1 { operand_for(case, a) } else { case.activations(&shape) };
            commuted(case, "mul", a, b)
        }
    };
    let grad = match case.size(0..=5) {
        0 => case.op(Op::Permute { x: terms, axes: vec![1, 0] }),
        1 => case.reshape(terms, &[tokens, rows / tokens, shape[1]]),
        _ => terms,
    };
    match case.size(0..=2) {
        0 => case.call("sum", [grad]),
        1 => case.call("sum_rows", [grad]),
        _ => case.op(Op::RepeatBack { grad, shape: vec![case.ty(grad).row_len()] }),
    };
}

/// An input for products, half the time by way of a norm.
fn hidden(case: &mut Draft, tokens: usize, width: usize) -> Id {
    let x = match case.one_in(6) {
        true => case.input(DType::F32, &[tokens, width], within(1.0)),
        false => case.activations(&[tokens, width]),
    };
    if case.rng.bool() { normalise(case, x) } else { x }
}

/// What is added to, or multiplies, `x`: one row, a tensor like it, or whatever broadcasts.
fn operand_for(case: &mut Draft, x: Id) -> Id {
    let shape = case.ty(x).shape.clone();
    match case.size(0..=4) {
        0 | 1 => case.dense(Role::Constant, DType::F32, &shape[shape.len() - 1..], within(1.0)),
        2 | 3 => case.activations(&shape),
        _ => {
            let shape = case.broadcastable(&shape);
            case.floats(&shape, Values::Uniform(0.5, 1.0))
        }
    }
}

/// Products of one input, one of which is the other's addend.
fn sum_of_siblings(case: &mut Draft, tokens: usize) {
    let ((dtype, width), rows) = (weight_format(case, 512), 16 * case.size(1..=32));
    let x = hidden(case, tokens, width);
    let [first, second] = [(); 2].map(|()| project(case, dtype, x, rows));
    let operands = if case.rng.bool() { [first, second] } else { [second, first] };
    case.call("add", operands);
}

fn norm_and_gain(case: &mut Draft, tokens: usize) {
    let shape = [tokens, 16 + case.extent(if tokens < 10 { 5000 } else { 300 })];
    let mut x = case.floats(&shape, within(2.0));
    if case.one_in(3) {
        let residual = case.activations(&shape);
        x = case.call("add", [residual, x]);
    }
    let norm =
        if case.one_in(6) { Op::Norm { x, eps: 1e-5 } } else { Op::RmsNorm { x, eps: 1e-6 } };
    x = case.op(norm);
    let gain = if case.one_in(12) { x } else { operand_for(case, x) };
    let gained = case.call("mul", [x, gain]);
    if case.one_in(5) {
        case.call("add", [gained, x]);
    }
}

/// The rows of a cache that `tokens` tokens go to, from `first` on; padding at the end has id −1.
fn cache_rows(case: &mut Draft, first: usize, tokens: usize, padding: usize) -> Id {
    let id = |t: usize| if t + padding < tokens { (first + t) as f64 } else { -1.0 };
    case.dense(Role::Input, DType::I32, &[tokens], Values::List((0..tokens).map(id).collect()))
}

fn cache_dtype(case: &mut Draft, columns: usize) -> DType {
    let any = case.pick(&cache_dtypes());
    let dtype = case.pick(&[DType::F16, DType::F16, DType::F16, DType::F32, DType::Q8_0, any]);
    if columns.is_multiple_of(dtype.block_len()) { dtype } else { DType::F16 }
}

/// Stores the tokens of `x` in a new cache of `rows` rows. State is always read back.
fn remember(case: &mut Draft, dtype: DType, rows: usize, x: Id, ids: Id) -> Id {
    let shape = [case.ty(x).shape[0], case.ty(x).shape[1..].iter().product()];
    let cache = case.dense(Role::State, dtype, &[rows, shape[1]], within(1.0));
    let x = if case.ty(x).rank() == 2 { x } else { case.reshape(x, &shape) };
    let cache = case.call("set_rows", [cache, x, ids]);
    case.read(cache)
}

fn rope_into_cache(case: &mut Draft, tokens: usize) {
    let (heads, depth) = (case.size(1..=4), case.pick(&[32, 64, 64, 80, 128, 256]));
    let mut x = match case.one_in(4) {
        true => case.input(DType::F32, &[tokens, heads, depth], within(1.0)),
        false => case.activations(&[tokens, heads, depth]),
    };
    let has_norm = case.rng.bool();
    if has_norm {
        x = normalise(case, x);
    }
    x = any_rope(case, x, 50);
    if has_norm && case.one_in(3) {
        return;
    }
    let (rows, padding) = (tokens + 5, case.size(0..=tokens / 2));
    let ids = match case.one_in(15) {
        true => case.bad_ids(&[tokens], vec![-1.0; tokens], rows),
        false => cache_rows(case, 3, tokens, padding),
    };
    let dtype = cache_dtype(case, heads * depth);
    remember(case, dtype, rows, x, ids);
}

fn product_and_bias(case: &mut Draft, tokens: usize) {
    let ((dtype, width), rows) = (weight_format(case, 320), 15 + case.extent(150));
    let x = hidden(case, tokens, width);
    let mut y = project(case, dtype, x, rows);
    for _ in 0..case.pick(&[1, 1, 1, 2]) {
        let addend = if case.one_in(15) { y } else { operand_for(case, y) };
        let f32_only = case.ty(addend).dtype == DType::F32;
        y = if f32_only { commuted(case, "add", y, addend) } else { case.call("add", [y, addend]) };
    }
}

/// A GLU as one op, or as an activation and a product.
fn glu(case: &mut Draft, gate: Id, up: Id) -> Id {
    let op = case.pick(&["swiglu", "swiglu", "swiglu", "geglu", "reglu", "silu"]);
    if op != "silu" {
        return case.call(op, [gate, up]);
    }
    let gate = case.call(op, [gate]);
    commuted(case, "mul", gate, up)
}

fn gated(case: &mut Draft, dtype: DType, x: Id, rows: usize) -> Id {
    let mut pair = [0; 2].map(|_| project(case, dtype, x, rows));
    case.rng.shuffle(&mut pair);
    glu(case, pair[0], pair[1])
}

fn gate_and_up(case: &mut Draft, tokens: usize) {
    let ((dtype, width), rows) = (weight_format(case, 256), 31 + case.extent(130));
    let x = hidden(case, tokens, width);
    match case.size(0..=9) {
        // Two inputs.
        0 => {
            let other = case.activations(&[tokens, width]);
            let [gate, up] = [x, other].map(|x| project(case, dtype, x, rows));
            glu(case, gate, up)
        }
        // One matrix for both.
        1 => {
            let (x, rows) = (project(case, dtype, x, 2 * rows), rows as i64);
            let [gate, up] =
                [0, rows].map(|start| case.op(Op::Slice { x, axis: 1, start, stop: start + rows }));
            glu(case, gate, up)
        }
        _ => gated(case, dtype, x, rows),
    };
}

fn shared_input(case: &mut Draft, tokens: usize) {
    let (dtype, width) = weight_format(case, 256);
    let x = hidden(case, tokens, width);
    let has_biases = case.one_in(3);
    for _ in 0..case.pick(&[2, 3, 3, 3, 5]) {
        let rows = 15 + case.extent(100);
        let y = project(case, dtype, x, rows);
        if has_biases {
            let bias = operand_for(case, y);
            case.call("add", [y, bias]);
        }
    }
}

fn experts(case: &mut Draft, tokens: usize) {
    let ((dtype, width), rows) = (weight_format(case, 128), 31 + case.extent(40));
    let (count, used) = (case.size(4..=8), case.extent(3));
    let (x, ids) = (case.activations(&[tokens, 1, width]), routes(case, tokens, used, count));
    let (has_glu, has_biases) = case.pick(&[(false, true), (true, false), (true, true)]);
    let product = |case: &mut Draft| {
        let w = matrix(case, dtype, &[count, rows, width]);
        let y = case.call("mul_mat_id", [w, x, ids]);
        if !has_biases {
            return y;
        }
        let bias = case.dense(Role::Constant, DType::F32, &[count, rows], within(1.0));
        let ids = if case.one_in(8) { routes(case, tokens, used, count) } else { ids };
        case.call("add_id", [y, bias, ids])
    };
    let mut y = product(case);
    if has_glu {
        let up = product(case);
        y = glu(case, y, up);
    }
    if case.rng.bool() {
        let weights =
            case.dense(Role::Input, DType::F32, &[tokens, used, 1], Values::Uniform(0.5, 1.0));
        case.call("mul", [y, weights]);
    }
}

/// Scores, a bias, `top_k`, the chosen scores, normalised and scaled. The logits are well apart and
/// the biases whole, so that rounding cannot change the choice.
fn routing(case: &mut Draft, tokens: usize) {
    let count = case.pick(&[4, 8, 32, 60, 64, 128, 256]);
    let k = case.size(1..=count.min(8));
    let logits = case.dense(Role::Input, DType::F32, &[tokens, count], Values::Distinct);
    let scoring = case.pick(&["soft_max", "soft_max", "sigmoid", "late"]);
    let scores = if scoring == "late" { logits } else { case.call(scoring, [logits]) };
    let mut ranked = scores;
    if scoring != "late" && case.one_in(3) {
        let bias = case.dense(Role::Constant, DType::F32, &[count], Values::Integers(1));
        ranked = case.call("add", [scores, bias]);
    }
    let ids = case.op(Op::TopK { x: ranked, k });
    let table = case.reshape(scores, &[tokens, count, 1]);
    let mut weights = case.call("get_rows", [table, ids]);
    weights = case.reshape(weights, &[tokens, k]);
    if scoring == "late" {
        weights = case.call("soft_max", [weights]);
    } else if !case.one_in(4) {
        let mut total = case.call("sum_rows", [weights]);
        if case.one_in(3) {
            total =
                case.op(Op::Unary { f: Unary::Clamp { min: 6e-5, max: f32::INFINITY }, x: total });
        }
        weights = case.call("div", [weights, total]);
    }
    if case.rng.bool() {
        case.op(Op::Unary { f: Unary::Scale { scale: 2.5, bias: 0.0 }, x: weights });
    }
    case.read(ids);
}

/// One constant that `get_rows` and `mul_mat` both read, as a plugin may have packed it.
fn tied_embedding(case: &mut Draft, tokens: usize) {
    let ((dtype, width), vocabulary) = (weight_format(case, 256), 30 + case.extent(300));
    let table = case.dense(Role::Constant, dtype, &[vocabulary, width], within(0.2));
    let ids = match case.one_in(15) {
        true => case.bad_ids(&[tokens], vec![0.0; tokens], vocabulary),
        false => case.ids(&[tokens], vocabulary),
    };
    let mut x = case.call("get_rows", [table, ids]);
    if case.rng.bool() {
        let wanted = case.ids(&[1], tokens);
        x = case.call("get_rows", [x, wanted]);
    }
    x = normalise(case, x);
    case.call("mul_mat", [table, x]);
}

/// A model's attention over a cache that is partly filled, with its residual.
fn self_attention(case: &mut Draft, dtype: DType, input: Id) -> Id {
    let (tokens, width) = (case.ty(input).shape[0], case.ty(input).row_len());
    let (groups, depth) = (case.size(1..=2), case.pick(&[32, 64, 64, 128]));
    let heads = (groups * case.size(1..=3)).next_multiple_of(dtype.block_len().div_ceil(depth));
    let (past, padding) =
        (case.extent(if tokens < 10 { 300 } else { 30 }) - 1, case.size(0..=tokens / 3));
    let rows = past + tokens + case.size(0..=9);
    let ids = cache_rows(case, past, tokens, padding);
    let positions =
        case.dense(Role::Input, DType::I32, &[tokens], Values::indices(past..past + tokens));
    let span = |t: usize| [0, if t + padding < tokens { past + t + 1 } else { 0 }];
    let ranges = case.dense(
        Role::Input,
        DType::I32,
        &[tokens, 2],
        Values::indices((0..tokens).flat_map(span)),
    );

    let x = normalise(case, input);
    let [q, k, v] = [heads, groups, groups].map(|count| project(case, dtype, x, count * depth));
    let (has_norms, pairs) = (case.one_in(4), case.pick(&[RopePairs::Adjacent, RopePairs::Halves]));
    let factors = case
        .one_in(4)
        .then(|| case.dense(Role::Constant, DType::F32, &[depth / 2], Values::Uniform(1.0, 8.0)));
    let [q, k] = [(q, heads), (k, groups)].map(|(x, count)| {
        let x = case.reshape(x, &[tokens, count, depth]);
        let x = if has_norms { normalise(case, x) } else { x };
        case.op(Op::Rope { x, positions, factors, base: 1e5, pairs, dims: None, freq_scale: 1.0 })
    });
    let k_dtype = cache_dtype(case, depth);
    let v_dtype = if case.one_in(5) { cache_dtype(case, depth) } else { k_dtype };
    let caches = [(k, k_dtype), (v, v_dtype)].map(|(x, dtype)| remember(case, dtype, rows, x, ids));
    let [k, v] = caches.map(|cache| case.reshape(cache, &[rows, groups, depth]));
    let [q, k, v] = [q, k, v].map(|x| case.swap_outer(x));
    let (mask, ranges, sinks, scale) = (None, Some(ranges), None, (depth as f32).powf(-0.5));
    let (softcap, lse, precise) = (0.0, false, false);
    let y = case.op(Op::FlashAttn { q, k, v, mask, ranges, sinks, scale, softcap, lse, precise });
    let y = case.reshape(y, &[tokens, heads * depth]);
    let y = project(case, dtype, y, width);
    commuted(case, "add", y, input)
}

fn feed_forward(case: &mut Draft, dtype: DType, input: Id) -> Id {
    let inner = (32 * case.size(1..=6)).next_multiple_of(dtype.block_len());
    let x = normalise(case, input);
    let x = gated(case, dtype, x, inner);
    let y = project(case, dtype, x, case.ty(input).row_len());
    commuted(case, "add", y, input)
}

/// A weight dtype, and a residual stream that is large enough to keep the blocks' errors in bounds.
fn stream(case: &mut Draft, tokens: usize) -> (DType, Id) {
    let (dtype, width) = weight_format(case, 160);
    (dtype, case.dense(Role::Input, DType::F32, &[tokens, width], within(2.0)))
}

fn attention_block(case: &mut Draft, tokens: usize) {
    let (dtype, x) = stream(case, tokens);
    self_attention(case, dtype, x);
}

fn feed_forward_block(case: &mut Draft, tokens: usize) {
    let (dtype, x) = stream(case, tokens);
    feed_forward(case, dtype, x);
}

fn layer(case: &mut Draft, tokens: usize) {
    let (dtype, x) = stream(case, tokens);
    let x = self_attention(case, dtype, x);
    feed_forward(case, dtype, x);
}
