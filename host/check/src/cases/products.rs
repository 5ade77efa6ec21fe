//! Cases for matrix products, and for the experts' biases.

use opdock_ops::{DType, Op, TensorType};

use super::{Draft, F16_LIMITS, F16_SUBNORMALS, FLOATS, NAN, NOT_FINITE, Suite, weight_dtypes};
use crate::case::{Id, Role};
use crate::layout::Layout;
use crate::values::{Values, within};

pub(super) fn add(suite: &mut Suite) {
    for dtype in weight_dtypes() {
        mul_mat(suite, dtype);
        out_prod(suite, dtype);
        mul_mat_id(suite, dtype);
        wide_accumulator(suite, dtype);
        linear_layer(suite, dtype);
    }
    low_rank(suite);
    [DType::F32, DType::BF16, DType::MXFP4].into_iter().for_each(|dtype| past_f16(suite, dtype));
    out_prod_grid(suite);
    FLOATS.into_iter().for_each(|dtype| add_id(suite, dtype));
}

/// Values for the two sides of a product whose first side has this dtype. A third of the time they
/// are small integers, and the result must be exact: a mean error would let a dropped term pass.
pub(super) fn factors(case: &mut Draft, dtype: DType, eight_bit: Values) -> [Values; 2] {
    if case.one_in(3) {
        case.exactly();
        return [
            Values::Integers(4),
            if dtype.is_block() { eight_bit } else { Values::Integers(4) },
        ];
    }
    match case.size(0..=24) {
        0 => [within(1.0), Values::Among(F16_LIMITS)],
        1 => [within(1.0), Values::Spiked(if dtype.is_block() { &[NAN] } else { NOT_FINITE })],
        2 if dtype.is_float() => [Values::Among(F16_SUBNORMALS), within(1.0)],
        3 => [within(1.0), Values::Among(&[0.0])],
        4 => [within(0.05), within(30.0)],
        _ => [within(1.0), within(1.0)],
    }
}

/// Batch axes for the two sides; each of the second's is a multiple of the first's.
fn batches(case: &mut Draft) -> [Vec<usize>; 2] {
    let first: Vec<_> = (0..case.size(1..=2)).map(|_| case.extent_or_empty(3)).collect();
    let mut second: Vec<_> = first.iter().map(|extent| extent * case.size(1..=4)).collect();
    if case.one_in(5) {
        second.insert(0, 2);
    }
    [if case.one_in(5) { Vec::new() } else { first }, second]
}

/// The other side of a product: mostly f32.
fn other_side(case: &mut Draft, shape: &[usize], values: Values) -> Id {
    if case.rng.bool() { case.input(DType::F32, shape, values) } else { case.floats(shape, values) }
}

fn mul_mat(suite: &mut Suite, dtype: DType) {
    let write = |case: &mut Draft, [w_batch, x_batch]: [Vec<usize>; 2], [m, n, k]: [usize; 3]| {
        let [w, x] = factors(case, dtype, Values::EightBit);
        let w = case.weights(dtype, &[w_batch, vec![m, k]].concat(), w);
        let (x, precise) = (other_side(case, &[x_batch, vec![n, k]].concat(), x), case.one_in(8));
        case.op(Op::MulMat { w, x, precise });
    };
    let mut add = |count, sizes: &dyn Fn(&mut Draft) -> [usize; 3]| {
        let count = if dtype.is_float() { 2 * count } else { count };
        suite.add("mul_mat", count, |case| {
            let sizes = sizes(case);
            write(case, Default::default(), sizes);
        });
    };
    // A few tokens; tiles with ragged edges; several tiles each way; long rows; empty extents.
    add(40, &|case| [case.extent(300), case.size(1..=9), case.row(dtype, 1100)]);
    add(40, &|case| [case.extent(140), case.extent(140), case.row(dtype, 520)]);
    add(3, &|case| [128 + case.extent(200), 64 + case.extent(200), case.row(dtype, 300)]);
    add(8, &|case| [case.extent(40), case.extent(40), 4096 - case.row(dtype, 1024)]);
    add(2, &|case| {
        let mut sizes = [5, 3, dtype.block_len()];
        sizes[case.size(0..=2)] = 0;
        sizes
    });
    suite.add("mul_mat", if dtype.is_float() { 70 } else { 20 }, |case| {
        let (batches, sizes) =
            (batches(case), [case.extent(24), case.extent(20), case.row(dtype, 100)]);
        write(case, batches, sizes);
    });
    for ratio in 1..=4 {
        // Dividing 3 into 6 reads other matrices than the remainder would.
        suite.add("mul_mat", 1, |case| {
            let sizes = [case.extent(20), case.extent(12), case.row(dtype, 70)];
            write(case, [vec![3], vec![3 * ratio]], sizes);
        });
    }
    let long = 200_000 / dtype.block_len() * dtype.block_len();
    let tall =
        [(!dtype.is_block() || dtype == DType::Q4_0).then_some([70_001, 1, dtype.block_len()])];
    for [m, n, k] in tall.into_iter().flatten().chain([[2, 2, long]]) {
        suite.add("mul_mat", 1, |case| {
            let (w, x) = (case.weights(dtype, &[m, k], within(1.0)), case.activations(&[n, k]));
            case.call("mul_mat", [w, x]);
        });
    }
    for n in [1, 4, 40] {
        suite.add("mul_mat", 1, |case| {
            let w = case.dense(Role::Constant, dtype, &[33, 4096], Values::Integers(4));
            let x = case.dense(Role::Input, DType::F32, &[n, 4096], Values::EightBit);
            case.call("mul_mat", [w, x]);
            case.exactly();
        });
    }
}

/// 4,096 products of 8 by 8 come to 262,144, which is past f16's range.
fn wide_accumulator(suite: &mut Suite, dtype: DType) {
    let eights = |case: &mut Draft, role, dtype, shape: &[usize]| {
        case.dense(role, dtype, shape, Values::List(vec![8.0]))
    };
    if dtype.is_block() && !dtype.is_encodable() {
        return;
    }
    for (n, role) in
        [(1, Role::Constant), (1, Role::Input), (33, Role::Constant), (33, Role::Input)]
    {
        let other = if dtype.is_float() && role == Role::Input { dtype } else { DType::F32 };
        for op in ["mul_mat", "out_prod"] {
            let m = if op == "mul_mat" { 32 } else { dtype.block_len().max(32) };
            let shape = |rows| if op == "mul_mat" { [rows, 4096] } else { [4096, rows] };
            suite.add(op, usize::from(op == "mul_mat" || dtype.is_float()), |case| {
                let (w, x) = (
                    eights(case, role, dtype, &shape(m)),
                    eights(case, Role::Input, other, &shape(n)),
                );
                case.call(op, [w, x]);
                if dtype.is_float() {
                    case.exactly();
                }
            });
        }
    }
}

/// Weights that f16 cannot hold, which a device must not round to it on the way to its matrix units.
fn past_f16(suite: &mut Suite, dtype: DType) {
    for bound in [1e-20, 1e-7, 1e5, 1e20] {
        for op in ["mul_mat", "mul_mat_id", "out_prod"] {
            suite.add(op, 1, |case| {
                let (m, n, k) = (32 * case.size(1..=5), case.size(33..=70), 32 * case.size(1..=6));
                let (w, x): (&[_], &[_]) = match op {
                    "mul_mat" => (&[m, k], &[n, k]),
                    "mul_mat_id" => (&[2, m, k], &[n, 1, k]),
                    _ => (&[k, m], &[k, n]),
                };
                let (w, x) =
                    (case.dense(Role::Constant, dtype, w, within(bound)), case.activations(x));
                if op == "mul_mat_id" {
                    let ids = routes(case, n, 1, 2);
                    case.call(op, [w, x, ids]);
                } else {
                    case.call(op, [w, x]);
                }
            });
        }
    }
}

/// A dense gradient, as tiny as real ones are: f16 holds it only over a scale.
fn gradient(case: &mut Draft, shape: [usize; 2]) -> Id {
    case.dense(Role::Input, DType::F32, &shape, within(1e-8))
}

fn transposed(case: &mut Draft, x: Id) -> Id {
    case.op(Op::Permute { x, axes: vec![1, 0] })
}

/// The three products of a linear layer in training, over several tiles each way.
fn linear_layer(suite: &mut Suite, dtype: DType) {
    let sizes = |case: &mut Draft| {
        let width = (8 * case.size(17..=40)).next_multiple_of(dtype.block_len().max(32));
        [case.size(130..=200), 4 * case.size(33..=80), width]
    };
    // One copy of the weights serves both directions.
    for role in [Role::Constant, Role::Input] {
        suite.add("out_prod", 1, |case| {
            let [tokens, m, k] = sizes(case);
            let w = case.dense(role, dtype, &[m, k], within(0.05));
            let (x, dy) = (gradient(case, [tokens, k]), gradient(case, [tokens, m]));
            case.call("mul_mat", [w, x]);
            let dy = transposed(case, dy);
            case.call("out_prod", [w, dy]);
        });
    }
    // So many rows share the first input that converting it just once may pay.
    for bound in [0.05, 1e-9, 1e9].into_iter().filter(|_| dtype == DType::BF16) {
        for (op, batch) in [("mul_mat", 1), ("mul_mat", 2), ("out_prod", 1), ("out_prod", 2)] {
            suite.add(op, 1, |case| {
                let (m, n, k) =
                    (4 * case.size(10..=40), case.size(513..=600), 32 * case.size(1..=5));
                let shape =
                    |rows| if op == "mul_mat" { [batch, rows, k] } else { [batch, k, rows] };
                let w = case.dense(Role::Input, dtype, &shape(m), within(bound));
                let x = case.dense(Role::Input, DType::F32, &shape(n), within(1e-8));
                case.call(op, [w, x]);
            });
        }
    }
    // The weights' gradient sums over enough tokens to be split. Its columns differ in size.
    let uneven = [1.0, -300.0, 1e-9, 0.5, -2e6, 1.5, 0.03, -1.0];
    for is_uneven in [false, true].into_iter().filter(|_| dtype.is_float()) {
        suite.add("out_prod", 2, |case| {
            let ([_, m, k], tokens) = (sizes(case), case.size(1030..=1300));
            let values = match is_uneven && dtype != DType::F16 {
                true => Values::List(uneven.to_vec()),
                false => within(1.0),
            };
            let x = case.dense(Role::Input, dtype, &[tokens, k], values);
            let sizes = (0..7 * m).map(|i| 1e-8 * uneven[i % m % 8] * (case.rng.f64() - 0.5));
            let values = if is_uneven { Values::List(sizes.collect()) } else { within(1e-8) };
            let dy = case.dense(Role::Input, DType::F32, &[tokens, m], values);
            case.call("out_prod", [x, dy]);
        });
    }
}

/// The f32 products of a low-rank adapter, where each of the three extents in turn is the rank.
fn low_rank(suite: &mut Suite) {
    for (rank, axis) in [8, 16].into_iter().flat_map(|rank| (0..3).map(move |axis| (rank, axis))) {
        for form in 0..3 {
            suite.add(if form == 0 { "mul_mat" } else { "out_prod" }, 1, |case| {
                let mut sizes = [0; 3].map(|_| 8 * case.size(30..=70));
                sizes[axis] = rank;
                let [m, n, k] = sizes;
                let w = case.activations(&if form == 0 { [m, k] } else { [k, m] });
                let x = gradient(case, if form == 2 { [k, n] } else { [n, k] });
                let x = if form == 1 { transposed(case, x) } else { x };
                case.call(if form == 0 { "mul_mat" } else { "out_prod" }, [w, x]);
            });
        }
    }
}

fn out_prod(suite: &mut Suite, dtype: DType) {
    suite.add("out_prod", if dtype.is_float() { 110 } else { 24 }, |case| {
        let batched = case.rng.bool();
        let [a_batch, b_batch] = if batched { batches(case) } else { Default::default() };
        let most = if batched { 20 } else { 140 };
        let (m, n, k) =
            (case.row(dtype, most), case.extent_or_empty(most), case.extent_or_empty(2 * most));
        // These survive quantising along either axis.
        let [a, b] = factors(case, dtype, Values::Among(&[-127.0, 0.0, 127.0]));
        let a = case.weights(dtype, &[a_batch, vec![k, m]].concat(), a);
        let (b, precise) = (other_side(case, &[b_batch, vec![k, n]].concat(), b), case.one_in(8));
        case.op(Op::OutProd { a, b, precise });
    });
}

/// M = 256, with every combination of: N and K in {1, 16}, two batch extents in {1, 3}, their
/// repeats in {1, 2}, the second input plain or transposed, and the first f32 or f16.
fn out_prod_grid(suite: &mut Suite) {
    for point in 0..256 {
        let choose = |bit: usize, choices: [usize; 2]| choices[point >> bit & 1];
        let (n, k) = (choose(0, [1, 16]), choose(1, [1, 16]));
        let batch = [choose(2, [1, 3]), choose(3, [1, 3])];
        let b_shape = [batch[0] * choose(4, [1, 2]), batch[1] * choose(5, [1, 2]), k, n];
        let transposed = Layout::Strided { margins: vec![0; 4], order: vec![0, 1, 3, 2] };
        let layout = [Layout::Dense, transposed][choose(6, [0, 1])].clone();
        let dtype = FLOATS[choose(7, [0, 1])];
        suite.add("out_prod", 1, |case| {
            let a = case.dense(Role::Input, dtype, &[batch[0], batch[1], k, 256], within(1.0));
            let b = TensorType::new(DType::F32, b_shape);
            let b = case.leaf(Role::Input, b, within(1.0), layout.clone());
            case.call("out_prod", [a, b]);
        });
    }
}

/// For each token, `used` experts: different ones as a router picks them, any, or all the last.
pub(super) fn routes(case: &mut Draft, tokens: usize, used: usize, experts: usize) -> Id {
    let ids = match case.size(0..=7) {
        0 => return case.ids(&[tokens, used], experts),
        1 => vec![experts as f64 - 1.0],
        _ => (0..tokens).flat_map(|_| case.distinct(used, experts)).collect(),
    };
    case.indices(&[tokens, used], Values::List(ids))
}

fn mul_mat_id(suite: &mut Suite, dtype: DType) {
    let write = |case: &mut Draft, is_bad: bool| {
        let experts = if case.one_in(10) { 128 } else { case.extent(9) };
        let (used, tokens) =
            (case.extent(experts.min(8)), case.extent_or_empty(130).max(is_bad.into()));
        let (m, k) = (case.extent(if experts > 9 { 9 } else { 80 }), case.row(dtype, 300));
        let [w, x] = factors(case, dtype, Values::EightBit);
        let (w, rows) = (case.weights(dtype, &[experts, m, k], w), case.pick(&[1, used]));
        let x = other_side(case, &[tokens, rows, k], x);
        let ids = match is_bad {
            true => case.bad_ids(&[tokens, used], vec![0.0; tokens * used], experts),
            false => routes(case, tokens, used, experts),
        };
        let precise = case.one_in(8);
        case.op(Op::MulMatId { w, x, ids, precise });
    };
    suite.add("mul_mat_id", if dtype.is_float() { 70 } else { 35 }, |case| write(case, false));
    suite.add("mul_mat_id", 4, |case| write(case, true));
}

fn add_id(suite: &mut Suite, dtype: DType) {
    for (count, is_bad) in [(45, false), (6, true)] {
        suite.add("add_id", count, |case| {
            let (experts, m) = (case.size(4..=33), case.extent(300));
            let (used, tokens) = (case.extent(4), case.extent_or_empty(20).max(is_bad.into()));
            let values = case.pick(&[within(2.0), within(2.0), Values::Spiked(NOT_FINITE)]);
            let (x, bias_dtype) = (case.input(dtype, &[tokens, used, m], values), case.float());
            let bias = case.weights(bias_dtype, &[experts, m], within(1.0));
            let ids = match is_bad {
                true => case.bad_ids(&[tokens, used], vec![0.0; tokens * used], experts),
                false => routes(case, tokens, used, experts),
            };
            case.call("add_id", [x, bias, ids]);
        });
    }
}
