//! Cases for the ops that work on each row as a whole.

use opdock_ops::{DType, Op};

use super::{Draft, F16_LIMITS, F16_SUBNORMALS, FLOATS, INF, NAN, NOT_FINITE, Suite};
use crate::case::Id;
use crate::values::{Values, within};

const SUMS: [&str; 4] = ["sum_rows", "mean", "sum", "cumsum"];
const NORMS: [&str; 3] = ["norm", "rms_norm", "l2_norm"];
const ORDERS: [&str; 4] = ["max_rows", "argmax", "argsort", "top_k"];

pub(super) fn add(suite: &mut Suite) {
    let ordinary = [within(1.0), within(3.0), Values::Uniform(0.0, 2.0)];
    let extreme = [
        Values::Spiked(NOT_FINITE),
        Values::Spiked(&[NAN]),
        Values::Among(F16_LIMITS),
        Values::Among(F16_SUBNORMALS),
    ];
    let with = |more: &[Values]| [&ordinary[..], &ordinary, &extreme, more].concat();
    let sums = with(&[Values::Integers(9), Values::Integers(9)]);
    // Far from zero, a variance taken as E[x²] − E[x]² cancels.
    let norms = with(&[Values::Uniform(99.0, 101.0), Values::Among(&[0.0]), within(1e-3)]);
    let orders = with(&[
        Values::Integers(1),
        Values::Integers(5),
        Values::Integers(100),
        Values::Uniform(-9.0, -1.0),
        Values::Among(&[-INF]),
        Values::Among(&[-INF, INF, NAN, -NAN, 0.0, -0.0, 1.0]),
        Values::Among(&[0.0, -0.0, 1e-40, -1e-40, 2e-40]),
        Values::Bits,
    ]);
    let scores =
        with(&[within(20.0), Values::Uniform(-300.0, -280.0), Values::Among(&[-INF, -INF, 1.0])]);
    for dtype in FLOATS {
        SUMS.iter().for_each(|op| rows(suite, op, dtype, 55, &sums));
        NORMS.iter().for_each(|op| rows(suite, op, dtype, 70, &norms));
        ORDERS.iter().for_each(|op| rows(suite, op, dtype, 80, &orders));
        rows(suite, "soft_max", dtype, 130, &scores);
        group_norm(suite, dtype, &norms);
        tied_top_k(suite, dtype);
    }
}

fn rows(suite: &mut Suite, op: &'static str, dtype: DType, count: usize, values: &[Values]) {
    let write = |case: &mut Draft, mut shape: Vec<usize>, values: &[Values]| {
        let last = shape.len() - 1;
        shape[last] = shape[last].max(matches!(op, "max_rows" | "argmax").into());
        let values = case.pick(values);
        if matches!(values, Values::Integers(_)) && SUMS.contains(&op) && op != "mean" {
            case.exactly();
        }
        let x = case.input(dtype, &shape, values);
        apply(case, op, x);
    };
    suite.add(op, count, |case| {
        let most = if case.one_in(8) { 40_000 } else { 4000 };
        let shape = case.shape(dtype, most);
        write(case, shape, values);
    });
    for shape in [[1, 200_000], [2, 70_001], [70_001, 1], [3, 1]] {
        suite.add(op, 1, |case| write(case, shape.to_vec(), &values[..2]));
    }
    suite.add(op, 1, |case| write(case, vec![200_000], &values[6..]));
}

fn apply(case: &mut Draft, op: &str, x: Id) -> Id {
    let (shape, len) = (case.ty(x).shape.clone(), case.ty(x).row_len());
    let eps = case.pick(&[1e-6, 1e-5, 0.1]);
    let op = match op {
        "norm" => Op::Norm { x, eps },
        "rms_norm" => Op::RmsNorm { x, eps },
        "l2_norm" => Op::L2Norm { x, eps },
        "argsort" => Op::Argsort { x, descending: case.rng.bool() },
        "top_k" => {
            let any = case.extent_or_empty(len);
            Op::TopK { x, k: case.pick(&[1, 8, 40, any, any, len]).min(len) }
        }
        "soft_max" => {
            let mask = case.maybe(|case| {
                let shape = case.broadcastable(&shape);
                let values =
                    case.pick(&[within(2.0), Values::Among(&[0.0, -INF]), Values::Among(&[-INF])]);
                case.floats(&shape, values)
            });
            Op::SoftMax { x, mask, scale: case.pick(&[1.0, 1.0, 0.125, 1.7, -0.5]) }
        }
        _ => return case.call(op, [x]),
    };
    case.op(op)
}

fn group_norm(suite: &mut Suite, dtype: DType, values: &[Values]) {
    suite.add("group_norm", 50, |case| {
        let (groups, side) = (case.extent(8), if case.one_in(12) { 64 } else { 12 });
        let shape = [
            case.extent_or_empty(3),
            groups * case.extent(4),
            case.extent(side),
            case.extent(side),
        ];
        let (values, eps) = (case.pick(values), case.pick(&[1e-5, 0.1]));
        let x = case.input(dtype, &shape, values);
        case.op(Op::GroupNorm { x, groups, eps });
    });
}

/// The k-th value is tied many times over, and larger values come after the ties.
fn tied_top_k(suite: &mut Suite, dtype: DType) {
    for (len, k) in [(9, 4), (100, 8), (1500, 40), (5000, 300), (200_000, 40)] {
        suite.add("top_k", 1, |case| {
            let mut row = vec![1.0; len];
            (0..k / 2).for_each(|i| row[len - 1 - 2 * i] = (2 + i % 5) as f64);
            let x = case.input(dtype, &[len], Values::List(row));
            case.op(Op::TopK { x, k });
        });
    }
}
