//! Cases for the recurrent ops.

use opdock_ops::{DType, Op};

use super::products::factors;
use super::{Draft, FLOATS, Suite};
use crate::case::Id;
use crate::values::{Values, within};

pub(super) fn add(suite: &mut Suite) {
    for dtype in FLOATS {
        gated_delta_net(suite, dtype);
        suite.add("ssm_conv", 50, |case| {
            let (channels, taps) = (case.extent_or_empty(300), case.pick(&[1, 2, 3, 4, 4, 4, 9]));
            let ([w, x], tokens) = (factors(case, dtype, within(1.0)), case.extent_or_empty(70));
            let (x, w_dtype) = (case.input(dtype, &[channels, tokens + taps - 1], x), case.float());
            let w = case.weights(w_dtype, &[channels, taps], w);
            case.call("ssm_conv", [x, w]);
        });
    }
}

/// Adds the op over `tokens`, with a state of `count` slots if it has `slots`.
fn recur(
    case: &mut Draft,
    dtype: DType,
    tokens: usize,
    slots: Option<(Id, usize)>,
    lengths: Option<Id>,
) {
    let any = [case.extent(40), case.extent(70)];
    let [depth, width] = case.pick(&[any, any, any, [32, 32], [64, 64], [128, 128]]);
    let heads = case.extent(if depth > 40 { 2 } else { 5 });
    let q = case.input(dtype, &[tokens, heads, depth], within(1.0));
    // Keys no longer than 1 keep the recurrence stable.
    let k = case.input(dtype, &[tokens, heads, depth], within((depth as f64).powf(-0.5)));
    let v = case.floats(&[tokens, heads, width], within(1.0));
    let g = case.floats(&[tokens, heads], Values::Uniform(-1.0, 0.0));
    let beta = case.floats(&[tokens, heads], Values::Uniform(0.0, 1.0));
    let shape =
        Vec::from_iter(slots.map(|(_, count)| count).into_iter().chain([heads, depth, width]));
    let (state, slots) = (case.updated(DType::F32, &shape, within(0.3)), slots.map(|(id, _)| id));
    case.op(Op::GatedDeltaNet { q, k, v, g, beta, state, slots, lengths });
}

fn gated_delta_net(suite: &mut Suite, dtype: DType) {
    const OP: &str = "gated_delta_net";
    suite.add(OP, 35, |case| {
        let tokens = case.extent_or_empty(70);
        let lengths = case.one_in(4).then(|| case.ids(&[1], tokens + 1));
        recur(case, dtype, tokens, None, lengths);
    });
    suite.add(OP, 25, |case| {
        let (runs, len) = (case.extent(4), case.extent(12));
        let count = runs + case.size(0..=2);
        let mut slots = case.distinct(runs, count);
        if case.rng.bool() {
            slots[case.rng.usize(..runs)] = -1.0;
        }
        let slots = case.indices(&[runs], Values::List(slots));
        let lengths = case.maybe(|case| case.ids(&[runs], len + 1));
        recur(case, dtype, runs * len, Some((slots, count)), lengths);
    });
    suite.add(OP, 4, |case| {
        let slots = case.bad_ids(&[2], vec![0.0, 1.0], 3);
        recur(case, dtype, 4, Some((slots, 3)), None);
    });
    suite.add(OP, 4, |case| {
        let lengths = case.bad_ids(&[1], vec![0.0], 5);
        recur(case, dtype, 4, None, Some(lengths));
    });
}
