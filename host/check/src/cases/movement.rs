//! Cases for the views, and for the ops that copy, convert and create values.

use opdock_ops::{DType, Op};

use super::{Draft, FLOATS, INF, INTEGERS, NAN, Suite, cache_dtypes, dtypes, weight_dtypes};
use crate::case::Role;
use crate::values::{Values, within};

/// Ties and limits of f16, bf16, f32 and the integers.
#[rustfmt::skip]
const CAST_EDGES: &[f64] = &[
    0.0, -0.0, NAN, INF, -INF, 0.9, -0.9, 2.5, -3.5, 257.0, 259.0, 2049.0, 2051.0, -2051.0,
    65504.0, 65519.0, 65520.0, -65520.0, 16777217.0, 16777219.0, 2147483520.0, 2147483648.0,
    -2147483648.0, -2147483904.0, 4294967296.0, 1099511627777.0, 9.223372036854776e18, -1e19,
    3.4028234e38, 3.39e38, 6.1e-5, 6e-8, 2.9802322387695312e-8, 3e-8, 8.940696716308594e-8, 1e-40,
    -1.5e-45,
];

pub(super) fn add(suite: &mut Suite) {
    for &dtype in DType::ALL {
        views(suite, dtype);
        copies(suite, dtype);
        DType::ALL.iter().for_each(|&to| cast(suite, dtype, to));
    }
    dtypes(|dtype| !dtype.is_block()).into_iter().for_each(|dtype| pad_and_fill(suite, dtype));
    arange(suite);
    weight_dtypes().into_iter().for_each(|dtype| get_rows(suite, dtype));
    cache_dtypes().into_iter().for_each(|dtype| set_rows(suite, dtype));
}

/// An axis of a tensor of this rank, counted from either end.
fn either_end(case: &mut Draft, axis: usize, rank: usize) -> i64 {
    axis as i64 - if case.rng.bool() { rank as i64 } else { 0 }
}

fn views(suite: &mut Suite, dtype: DType) {
    let count = if dtype.is_block() { 3 } else { 12 };
    let start = |case: &mut Draft| {
        let shape = case.shape(dtype, 2000);
        (case.input(dtype, &shape, Values::Bits), shape)
    };
    suite.add("reshape", count, |case| {
        let (x, shape) = start(case);
        let row = if case.rng.bool() { shape[shape.len() - 1] } else { dtype.block_len() };
        let x = case.op(Op::Reshape { x, shape: vec![-1, 1, row.max(dtype.block_len()) as i64] });
        case.call("cont", [x]);
    });
    suite.add("permute", count, |case| {
        let (x, shape) = start(case);
        let mut axes = Vec::from_iter(0..shape.len());
        case.rng.shuffle(&mut axes[..shape.len() - usize::from(dtype.is_block())]);
        let axes = axes.iter().map(|&axis| either_end(case, axis, shape.len())).collect();
        let x = case.op(Op::Permute { x, axes });
        case.call("cont", [x]);
    });
    suite.add("slice", count, |case| {
        let (x, shape) = start(case);
        let axis = case.rng.usize(..shape.len());
        let steps = case.ty(x).steps(axis) as i64;
        let step = if axis + 1 == shape.len() { dtype.block_len() as i64 } else { 1 };
        let start = step * case.rng.i64(0..=steps / 2);
        let stop = step * case.pick(&[-1, steps / 2 + 1, steps + 3]);
        let axis = either_end(case, axis, shape.len());
        let x = case.op(Op::Slice { x, axis, start, stop });
        case.call("cont", [x]);
    });
}

fn copies(suite: &mut Suite, dtype: DType) {
    let count = if dtype.is_block() { 10 } else { 50 };
    suite.add("cont", count, |case| {
        let most = if case.one_in(20) { 200_000 } else { 4000 };
        let shape = case.shape_or_scalar(dtype, most);
        let x = case.input(dtype, &shape, Values::Bits);
        case.call("cont", [x]);
    });
    suite.add("concat", count, |case| {
        let mut shape = case.shape(dtype, 1000);
        let a = case.input(dtype, &shape, Values::Bits);
        let axis = case.rng.usize(..shape.len());
        let is_last = axis + 1 == shape.len();
        shape[axis] = if is_last { case.row(dtype, 70) } else { case.extent_or_empty(5) };
        let (b, axis) =
            (case.input(dtype, &shape, Values::Bits), either_end(case, axis, shape.len()));
        case.op(Op::Concat { a, b, axis });
    });
    suite.add("repeat", count, |case| {
        let mut shape = case.shape_or_scalar(dtype, 200);
        let x = case.input(dtype, &shape, Values::Bits);
        if shape.len() < 4 && case.rng.bool() {
            shape.insert(0, 1);
        }
        shape.iter_mut().rev().take(4).for_each(|extent| *extent *= case.extent_or_empty(3));
        case.op(Op::Repeat { x, shape });
    });
}

/// Values whose conversion to `dtype` has one right answer, rounding ties included.
fn convertible_to(case: &mut Draft, dtype: DType) -> Values {
    if dtype == DType::Q1_0 {
        // The sum of these is exact in any order.
        return case.pick(&[Values::Integers(100), Values::Among(&[0.0, -0.0, 0.25, -1.5])]);
    }
    if !dtype.is_block() {
        return case.pick(&[within(4.0), within(1e5), Values::Among(CAST_EDGES), Values::Bits]);
    }
    case.pick(&[
        within(1.0),
        within(300.0),
        within(1e-3),
        Values::Uniform(1.0, 2.0),
        Values::Integers(16),
        Values::Among(&[127.0, -127.0, 0.5, 1.5, -2.5, 0.0]),
        Values::Among(&[0.0]),
    ])
}

fn cast(suite: &mut Suite, from: DType, to: DType) {
    let count = match (from.is_block(), to.is_block()) {
        (false, false) => 20,
        _ if from == to => 2,
        (true, false) if to.is_float() => 8,
        (false, true) if from.is_float() && to.is_encodable() => 14,
        _ => return,
    };
    suite.add("cast", count, |case| {
        let most = if case.one_in(30) { 200_000 } else { 3000 };
        let shape = case.shape_or_scalar(if to.is_block() { to } else { from }, most);
        let values = match from.is_block() {
            true => case.pick(&[Values::Bits, within(1.0)]),
            false => convertible_to(case, to),
        };
        let x = case.input(from, &shape, values);
        case.op(Op::Cast { x, dtype: to });
    });
    suite.add("cast", usize::from(!from.is_block() && !to.is_block()), |case| {
        let x =
            case.dense(Role::Input, from, &[CAST_EDGES.len()], Values::List(CAST_EDGES.to_vec()));
        case.op(Op::Cast { x, dtype: to });
    });
}

fn pad_and_fill(suite: &mut Suite, dtype: DType) {
    suite.add("pad", 40, |case| {
        let shape = case.shape_or_scalar(dtype, 500);
        let x = case.input(dtype, &shape, Values::Bits);
        let most = if shape.len() > 4 { 1 } else { 3 };
        let mut counts = || shape.iter().map(|_| case.pick(&[0, 0, 1, most])).collect();
        let (before, after) = (counts(), counts());
        case.op(Op::Pad { x, before, after });
    });
    for &value in CAST_EDGES {
        suite.add("fill", 1, |case| {
            let shape = case.shape_or_scalar(dtype, 3000);
            case.op(Op::Fill { shape, value, dtype });
        });
    }
}

fn arange(suite: &mut Suite) {
    suite.add("arange", 70, |case| {
        let (start, step) =
            (case.pick(&[0.0, -7.0, 0.3, 1e6]), case.pick(&[1.0, -2.0, 0.1, -1e-3]));
        let most = if case.one_in(10) { 200_000 } else { 2000 };
        let len = case.extent_or_empty(most) as f64 - case.pick(&[0.0, 0.5]);
        if start == 0.0 && step == 1.0 {
            case.exactly();
        }
        case.op(Op::Arange { start, stop: start + len * step, step });
    });
}

fn get_rows(suite: &mut Suite, dtype: DType) {
    suite.add("get_rows", 30, |case| {
        let (batch, rows) = (case.outer(2, 6), case.extent(40));
        let batch = if case.rng.bool() { batch } else { Vec::new() };
        let shape = [&batch[..], &[rows, case.row(dtype, 600)]].concat();
        let values = case.pick(&[Values::Bits, within(1.0)]);
        let table = case.weights(dtype, &shape, values);
        let picks = [batch, vec![case.extent_or_empty(30)]].concat();
        let ids = case.ids(&picks, rows);
        case.call("get_rows", [table, ids]);
    });
    suite.add("get_rows", 4, |case| {
        let (shape, picks) = ([case.size(2..=20), case.row(dtype, 300)], case.extent(9));
        let table = case.weights(dtype, &shape, within(1.0));
        let ids = match case.one_in(4) {
            // Only `set_rows` skips this id.
            true => case.indices(&[picks], Values::List(vec![-1.0, 0.0])),
            false => case.bad_ids(&[picks], vec![1.0; picks], shape[0]),
        };
        case.call("get_rows", [table, ids]);
    });
    suite.add("get_rows", usize::from(dtype.is_float()), |case| {
        let (shape, picks) = case.pick(&[([2, 200_000], 2), ([5, 1], 70_001)]);
        let (table, ids) =
            (case.weights(dtype, &shape, Values::Bits), case.ids(&[picks], shape[0]));
        case.call("get_rows", [table, ids]);
    });
}

fn set_rows(suite: &mut Suite, dtype: DType) {
    let operands = |case: &mut Draft, from: DType, count: usize| {
        let (rows, columns) = (count + case.extent(20), case.row(dtype, 400));
        let (dst, values) =
            (case.updated(dtype, &[rows, columns], within(1.0)), convertible_to(case, dtype));
        (dst, case.input(from, &[count, columns], values), rows)
    };
    for from in FLOATS {
        suite.add("set_rows", if from == DType::F32 { 30 } else { 10 }, |case| {
            let count = case.extent_or_empty(40);
            let (dst, src, rows) = operands(case, from, count);
            let mut ids = case.distinct(count, rows);
            if case.rng.bool() {
                ids.iter_mut().filter(|_| case.one_in(3)).for_each(|id| *id = -1.0);
            }
            let ids = case.indices(&[count], Values::List(ids));
            case.call("set_rows", [dst, src, ids]);
        });
    }
    suite.add("set_rows", 6, |case| {
        let count = case.extent(9);
        let (dst, src, rows) = operands(case, DType::F32, count);
        let valid = case.distinct(count, rows);
        let ids = case.bad_ids(&[count], valid, rows);
        case.call("set_rows", [dst, src, ids]);
    });
    // Two updates of one state, which overlap, with a reader of each version.
    suite.add("state_versions", 8, |case| {
        let (rows, columns, index) =
            (case.size(4..=12), case.row(dtype, 200), case.pick(&INTEGERS));
        let mut version = case.dense(Role::State, dtype, &[rows, columns], within(1.0));
        let all = case.dense(Role::Input, index, &[rows], Values::indices(0..rows));
        for _ in 0..2 {
            case.call("get_rows", [version, all]);
            let src = case.input(DType::F32, &[3, columns], Values::Integers(50));
            let ids = Values::List(case.distinct(3, 4));
            let ids = case.indices(&[3], ids);
            version = case.call("set_rows", [version, src, ids]);
        }
    });
}
