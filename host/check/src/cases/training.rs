//! Cases for the gradients that have ops of their own, the loss, and the optimisers.

use opdock_ops::{DType, IGNORED_LABEL, Op, PoolMode, RopePairs, TensorType};

use super::{Draft, FLOATS, INF, NAN, Suite};
use crate::case::{Id, Role};
use crate::layout::Layout;
use crate::values::{Values, within};

pub(super) fn add(suite: &mut Suite) {
    for dtype in FLOATS {
        rows(suite, dtype);
        rope_back(suite, dtype);
        sums(suite, dtype);
        pool_2d_back(suite, dtype);
        flash_attn_back(suite, dtype);
        packed_sequences(suite, dtype);
        cross_entropy(suite, dtype);
        optimisers(suite, dtype);
    }
}

fn rows(suite: &mut Suite, dtype: DType) {
    let norm = |case: &mut Draft, shape: &[usize]| {
        let values = case.pick(&[within(1.0), within(30.0), within(1e-3), Values::Spiked(&[NAN])]);
        let (grad, x) = (case.input(dtype, shape, within(1.0)), case.floats(shape, values));
        let eps = case.pick(&[1e-6, 1e-5, 0.1]);
        case.op(Op::RmsNormBack { grad, x, eps });
    };
    let soft_max = |case: &mut Draft, shape: &[usize]| {
        let share = 2.0 / shape[shape.len() - 1].clamp(1, 1000) as f64;
        let grad = case.input(dtype, shape, within(1.0));
        let (y, scale) =
            (case.floats(shape, Values::Uniform(0.0, share)), case.pick(&[1.0, 0.125]));
        case.op(Op::SoftMaxBack { grad, y, scale });
    };
    for (op, write) in
        [("rms_norm_back", &norm as &dyn Fn(&mut Draft, &[usize])), ("soft_max_back", &soft_max)]
    {
        suite.add(op, 40, |case| {
            let shape = case.shape(dtype, 8000);
            write(case, &shape);
        });
        for shape in [[1, 200_000], [70_001, 1]] {
            suite.add(op, 1, |case| write(case, &shape));
        }
    }
}

fn rope_back(suite: &mut Suite, dtype: DType) {
    suite.add("rope_back", 30, |case| {
        let any = 2 * case.extent(60);
        let shape = [case.extent_or_empty(70), case.extent(9), case.pick(&[64, 128, any])];
        let (grad, last) = (case.input(dtype, &shape, within(1.0)), case.pick(&[4, 600, 4096]));
        let (positions, half) = (case.ids(&shape[..1], last), case.size(1..=shape[2] / 2));
        let dims = case.one_in(4).then_some(2 * half);
        let count = dims.unwrap_or(shape[2]) / 2;
        let factors = case.maybe(|case| case.floats(&[count], Values::Uniform(1.0, 8.0)));
        let pairs = case.pick(&[RopePairs::Adjacent, RopePairs::Halves]);
        let (base, freq_scale) = (case.pick(&[1e4, 5e5]), case.pick(&[1.0, 0.25]));
        case.op(Op::RopeBack { grad, positions, factors, base, pairs, dims, freq_scale });
    });
}

/// Small integers, whose sums must be exact, half the time.
fn addends(case: &mut Draft, dtype: DType, shape: &[usize]) -> Id {
    let is_exact = case.rng.bool();
    if is_exact {
        case.exactly();
    }
    case.input(dtype, shape, if is_exact { Values::Integers(9) } else { within(1.0) })
}

fn sums(suite: &mut Suite, dtype: DType) {
    suite.add("get_rows_back", 40, |case| {
        let most = case.pick(&[4, 40, 3000]);
        let (rows, picks) =
            (case.extent(most), [case.outer(2, 6), vec![case.extent_or_empty(200)]].concat());
        let shape = [&picks[..], &[case.extent(if rows > 40 { 70 } else { 1200 })]].concat();
        let (grad, ids) = (addends(case, dtype, &shape), case.ids(&picks, rows));
        case.op(Op::GetRowsBack { grad, ids, rows });
    });
    suite.add("get_rows_back", 3, |case| {
        let (grad, ids) =
            (case.input(dtype, &[5, 33], within(1.0)), case.bad_ids(&[5], vec![1.0; 5], 7));
        case.op(Op::GetRowsBack { grad, ids, rows: 7 });
    });
    suite.add("repeat_back", 60, |case| {
        let tile = case.shape_or_scalar(dtype, 600);
        let mut whole = tile.clone();
        for _ in 0..case.size(0..=2).min(whole.len()) {
            let axis = case.size(0..=whole.len() - 1);
            whole[axis] *= case.extent_or_empty(7);
        }
        let in_front = if whole.len() < 7 { case.outer(2, 12) } else { Vec::new() };
        let grad = addends(case, dtype, &[in_front, whole].concat());
        case.op(Op::RepeatBack { grad, shape: tile });
    });
    // A gain's gradient, a row's, and a scalar's.
    for shape in [&[300][..], &[700, 1], &[]] {
        suite.add("repeat_back", 1, |case| {
            let grad = addends(case, dtype, &[700, 300]);
            case.op(Op::RepeatBack { grad, shape: shape.to_vec() });
        });
    }
    suite.add("repeat_back", 3, |case| {
        let shape = [case.size(1000..=5000), 4 * case.size(4..=50)];
        let grad = case.dense(Role::Input, dtype, &shape, Values::Integers(9));
        case.op(Op::RepeatBack { grad, shape: shape[1..].to_vec() });
        case.exactly();
    });
}

fn pool_2d_back(suite: &mut Suite, dtype: DType) {
    suite.add("pool_2d_back", 40, |case| {
        let [kernel, stride] = [4, 3].map(|most| [case.size(1..=most), case.size(1..=most)]);
        let padding = kernel.map(|extent| case.size(0..=extent / 2));
        let [h, w] = kernel.map(|extent| case.extent(24).max(extent));
        let windows = |axis: usize, extent: usize| {
            (extent + 2 * padding[axis] - kernel[axis]) / stride[axis] + 1
        };
        let (n, c) = (case.extent_or_empty(3), case.extent(6));
        let grad = case.input(dtype, &[n, c, windows(0, h), windows(1, w)], within(1.0));
        let values = case.pick(&[
            within(1.0),
            Values::Integers(1),
            Values::Among(&[-INF]),
            Values::Spiked(&[NAN]),
        ]);
        let (x, mode) =
            (case.floats(&[n, c, h, w], values), case.pick(&[PoolMode::Max, PoolMode::Avg]));
        case.op(Op::Pool2dBack { grad, x, mode, kernel, stride, padding });
    });
}

fn flash_attn_back(suite: &mut Suite, dtype: DType) {
    suite.add("flash_attn_back", 50, |case| {
        let (groups, odd) = (case.size(1..=2), case.extent(100));
        let (heads, depth) =
            (groups * case.pick(&[1, 1, 2, 3]), case.pick(&[32, 64, 64, 64, 128, 256, odd]));
        let width = if case.one_in(5) { case.extent(100) } else { depth };
        let most = if depth > 64 { 70 } else { 140 };
        let tokens = case.extent_or_empty(most);
        let keys = if case.rng.bool() { tokens } else { case.extent_or_empty(most) };
        let [q_dtype, v_dtype, grad_dtype] = [DType::F32, dtype, DType::F32]
            .map(|usual| if case.one_in(4) { case.float() } else { usual });
        let by_token = case.rng.bool();
        let mut operand = |dtype, shape: [usize; 3], values| {
            let layout = Layout::Strided { margins: vec![0; 3], order: vec![1, 0, 2] };
            match by_token {
                true => case.leaf(Role::Input, TensorType::new(dtype, shape), values, layout),
                false => case.input(dtype, &shape, values),
            }
        };
        let q = operand(q_dtype, [heads, tokens, depth], within(3.0));
        let k = operand(dtype, [groups, keys, depth], within(1.0));
        let v = operand(v_dtype, [groups, keys, width], within(1.0));
        let grad = case.input(grad_dtype, &[tokens, heads, width], within(1.0));

        // Causal in one sequence or in two, or anything, which may be empty.
        let kind = case.size(0..=3);
        let spans = Vec::from_iter((0..tokens).map(|t| match kind {
            0 => [0, keys],
            1 => [0, keys.min(t + 1)],
            2 => [if 2 * t < tokens { 0 } else { keys.min(tokens / 2) }, keys.min(t + 1)],
            _ => [case.size(0..=keys / 2), case.size(0..=keys)],
        }));
        let ranges =
            (kind > 0).then(|| case.indices(&[tokens, 2], Values::indices(spans.concat())));
        let mask =
            case.one_in(4).then(|| case.floats(&[tokens, keys], Values::Among(&[0.0, -1.0, -INF])));
        let sums =
            spans.iter().flat_map(|&[start, end]| vec![end.saturating_sub(start) as f64; heads]);
        let sums = Vec::from_iter(sums.map(|count| count.ln() + 0.5 + case.rng.f64()));
        let lse = case.input(DType::F32, &[tokens, heads], Values::List(sums));
        let delta = case.input(DType::F32, &[tokens, heads], within(1.0));
        let softcap = if case.one_in(5) { case.pick(&[1.5, 30.0]) } else { 0.0 };
        let (scale, precise) = ((depth as f32).powf(-0.5), case.one_in(8));
        case.op(Op::FlashAttnBack {
            grad,
            q,
            k,
            v,
            lse,
            delta,
            mask,
            ranges,
            scale,
            softcap,
            precise,
        });
    });
}

/// Attention's gradient as training has it: causal sequences end to end, over several tiles, and a
/// `grad` that f16 holds only over a scale.
fn packed_sequences(suite: &mut Suite, dtype: DType) {
    for (depth, size) in [(64, 1e-8), (128, 1e-8), (64, 1e6)] {
        suite.add("flash_attn_back", 1, |case| {
            let (groups, heads, len) = (2, 6, case.size(70..=130));
            let tokens = len * case.size(2..=3);
            let [q, k, v] =
                [(DType::F32, heads), (dtype, groups), (dtype, groups)].map(|(dtype, n)| {
                    let by_token = case.dense(Role::Input, dtype, &[tokens, n, depth], within(1.5));
                    case.swap_outer(by_token)
                });
            let grad = case.dense(Role::Input, DType::F32, &[tokens, heads, depth], within(size));
            let delta = case.dense(Role::Input, DType::F32, &[tokens, heads], within(size));
            let sums = (0..tokens * heads).map(|i| ((i / heads % len + 1) as f64).ln() + 0.3);
            let lse =
                case.dense(Role::Input, DType::F32, &[tokens, heads], Values::List(sums.collect()));
            let spans = Values::indices((0..tokens).flat_map(|t| [t - t % len, t + 1]));
            let ranges = Some(case.dense(Role::Input, DType::I32, &[tokens, 2], spans));
            let (mask, scale, softcap, precise) = (None, (depth as f32).powf(-0.5), 0.0, false);
            case.op(Op::FlashAttnBack {
                grad,
                q,
                k,
                v,
                lse,
                delta,
                mask,
                ranges,
                scale,
                softcap,
                precise,
            });
        });
    }
}

fn cross_entropy(suite: &mut Suite, dtype: DType) {
    for op in ["cross_entropy_loss", "cross_entropy_loss_back"] {
        let apply = |case: &mut Draft, logits: Id, labels: Id| {
            if op == "cross_entropy_loss" {
                return case.call(op, [logits, labels]);
            }
            let grad = case.input(DType::F32, &[1], Values::Uniform(0.5, 2.0));
            case.call(op, [grad, logits, labels])
        };
        let write = |case: &mut Draft, [rows, classes]: [usize; 2]| {
            let values = case.pick(&[within(1.0), within(20.0), Values::Uniform(-300.0, -280.0)]);
            let (logits, ignored) = (
                case.input(dtype, &[rows, classes], values),
                case.pick(&[0.0, 0.3, 0.3, 0.9, 1.0]),
            );
            let label = |_| {
                if case.rng.f64() < ignored {
                    IGNORED_LABEL as f64
                } else {
                    case.rng.usize(..classes) as f64
                }
            };
            let labels = Values::List((0..rows).map(label).collect());
            let labels = case.indices(&[rows], labels);
            apply(case, logits, labels);
        };
        suite.add(op, 35, |case| {
            let shape = [case.extent_or_empty(40), case.extent(1500)];
            write(case, shape);
        });
        for shape in [[2, 200_000], [70_001, 2], [5, 16_001]] {
            suite.add(op, 1, |case| write(case, shape));
        }
        suite.add(op, 3, |case| {
            let logits = case.input(dtype, &[4, 9], within(1.0));
            let labels = case.bad_ids(&[4], vec![2.0; 4], 9);
            apply(case, logits, labels);
        });
    }
}

fn optimisers(suite: &mut Suite, dtype: DType) {
    for op in ["opt_step_sgd", "opt_step_adamw"] {
        suite.add(op, 30, |case| {
            let most = case.pick(&[3000, 3000, 70_000]);
            let shape = case.shape_or_scalar(dtype, most);
            let param = case.updated(DType::F32, &shape, within(1.0));
            let grad = case.input(dtype, &shape, within(1.0));
            let rate = case.input(DType::F32, &[1], Values::Uniform(0.01, 0.5));
            let factor = case.maybe(|case| case.input(DType::F32, &[1], Values::Uniform(0.1, 1.0)));
            let weight_decay = case.pick(&[0.0, 0.01, 0.3]);
            if op == "opt_step_sgd" {
                case.op(Op::OptStepSgd { param, grad, rate, factor, weight_decay });
                return;
            }
            let mean = case.updated(DType::F32, &shape, within(0.5));
            let variance = case.updated(DType::F32, &shape, Values::Uniform(0.01, 0.3));
            let count = case.pick(&[1, 2, 10, 1000, 1_000_000]);
            let step = case.indices(&[1], Values::indices([count]));
            let ([beta1, beta2], eps) =
                (case.pick(&[[0.9, 0.999], [0.8, 0.95], [0.0, 0.5]]), case.pick(&[1e-8, 0.01]));
            case.op(Op::OptStepAdamw {
                param,
                grad,
                mean,
                variance,
                rate,
                step,
                factor,
                beta1,
                beta2,
                eps,
                weight_decay,
            });
        });
    }
}

/// A weight's gradient, and the step that takes it.
pub(super) fn gradient_and_step(case: &mut Draft, tokens: usize) {
    let terms = tokens * case.pick(&[1, 16]);
    let [columns, rows] = [(); 2].map(|()| case.pick(&[64, 128, 200, 33]));
    let dtype = case.pick(&[DType::BF16, DType::BF16, DType::F16, DType::F32]);
    let a = case.dense(Role::Input, dtype, &[terms, columns], within((terms as f64).powf(-0.5)));
    let b = case.activations(&[terms, rows]);
    let grad = case.call("out_prod", [a, b]);
    let shape = case.ty(grad).shape.clone();
    let param = case.updated(DType::F32, &shape, within(0.1));
    let rate = case.input(DType::F32, &[1], Values::Uniform(-1.0, -0.5));
    let factor = case.maybe(|case| case.input(DType::F32, &[1], Values::Uniform(0.5, 1.0)));
    let weight_decay = case.pick(&[0.0, 0.0, 0.3]);
    case.op(Op::OptStepSgd { param, grad, rate, factor, weight_decay });
}

/// The loss and its gradient; now and then of other labels, which only looks fusable.
pub(super) fn loss_and_gradient(case: &mut Draft, tokens: usize) {
    let classes = case.extent(3000);
    let logits = case.floats(&[tokens, classes], within(8.0));
    let labels = |case: &mut Draft| {
        let label = |_| match case.one_in(4) {
            true => IGNORED_LABEL as f64,
            false => case.rng.usize(..classes) as f64,
        };
        let labels = Values::List((0..tokens).map(label).collect());
        case.indices(&[tokens], labels)
    };
    let first = labels(case);
    let second = if case.one_in(5) { labels(case) } else { first };
    let grad = case.input(DType::F32, &[1], Values::Uniform(0.5, 2.0));
    case.call("cross_entropy_loss", [logits, first]);
    case.call("cross_entropy_loss_back", [grad, logits, second]);
}
