//! Cases for the unary and binary families.

use opdock_ops::{DType, Op, SCHEMAS, Unary};

use super::{Draft, F16_LIMITS, F16_SUBNORMALS, FLOATS, INF, NAN, Suite};
use crate::case::Id;
use crate::values::{Values, within};

/// Where formulas break: zeros, halves, the ends of `exp`'s range and of each dtype's.
#[rustfmt::skip]
const EDGES: &[f64] = &[
    0.0, -0.0, NAN, INF, -INF, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -2.5, 3.0, -3.0, 0.49999997,
    1e-4, -1e-4, 6e-8, -3e-6, 1e-20, 11.0, 11.1, -17.0, 20.0, 45.0, -45.0, 88.0, 90.0, -90.0,
    255.9, 256.0, 1000.5, 65504.0, -65504.0, 8388609.0, -8388607.5, 3e9, 1e30, -1e30,
];
const F32_SUBNORMALS: &[f64] = &[1e-40, -1e-40, 1.5e-45, 1e-38, -1.1e-38];

pub(super) fn add(suite: &mut Suite) {
    for schema in SCHEMAS {
        for dtype in FLOATS {
            match schema.family {
                "unary" => unary(suite, schema.name, dtype),
                "binary" => FLOATS.iter().for_each(|&b| binary(suite, schema.name, [dtype, b])),
                _ => {}
            }
        }
    }
}

fn apply(case: &mut Draft, op: &str, x: Id) -> Id {
    let f = match op {
        "leaky_relu" => Unary::LeakyRelu { slope: case.pick(&[0.01, 0.2, -0.5, 1.5]) },
        "clamp" => Unary::Clamp {
            min: case.pick(&[-1.0, 0.0, 0.3, f32::NEG_INFINITY]),
            max: case.pick(&[0.1, 2.7, f32::INFINITY]),
        },
        "scale" => Unary::Scale {
            scale: case.pick(&[0.125, -1.7, 3.0]),
            bias: case.pick(&[0.0, 0.0, 1.0, -0.3]),
        },
        _ => return case.call(op, [x]),
    };
    case.op(Op::Unary { f, x })
}

fn unary(suite: &mut Suite, op: &'static str, dtype: DType) {
    let mut add = |count, shape: &dyn Fn(&mut Draft) -> Vec<usize>, values: &[Values]| {
        suite.add(op, count, |case| {
            let (shape, values) = (shape(case), case.pick(values));
            let x = case.input(dtype, &shape, values);
            apply(case, op, x);
        });
    };
    let bounds = [1e-3, 1.0, 4.0, 4.0, 12.0, if op == "exp" { 20.0 } else { 300.0 }];
    let spreads = match op {
        "log" | "sqrt" => bounds.map(|bound| Values::Uniform(0.0, bound)),
        _ => bounds.map(within),
    };
    add(56, &|case| case.shape_or_scalar(dtype, 3000), &spreads);
    add(1, &|case| case.pick(&[vec![200_000], vec![70_001, 1], vec![3, 129, 257]]), &spreads);
    add(1, &|_| vec![EDGES.len()], &[Values::List(EDGES.to_vec())]);
    for pool in [EDGES, F16_SUBNORMALS, F32_SUBNORMALS] {
        add(2, &|case| vec![case.extent(5), 40 + case.extent(40)], &[Values::Among(pool)]);
    }
}

fn binary(suite: &mut Suite, op: &'static str, dtypes: [DType; 2]) {
    let apply = |case: &mut Draft, shapes: [&[usize]; 2], [a, b]: [Values; 2]| {
        let a = case.input(dtypes[0], shapes[0], a);
        let b = case.input(dtypes[1], shapes[1], b);
        case.call(op, [a, b]);
    };
    suite.add(op, if dtypes[0] == dtypes[1] { 70 } else { 25 }, |case| {
        let whole = case.shape_or_scalar(DType::F32, 3000);
        let parts = [case.broadcastable(&whole), case.broadcastable(&whole)];
        let shapes: [&[usize]; 2] = match case.size(0..=5) {
            0 | 1 => [&whole, &whole],
            2 | 3 => [&whole, &parts[1]],
            4 => [&parts[0], &whole],
            _ => [&parts[0], &parts[1]],
        };
        apply(case, shapes, [within(5.0), within(3.0)]);
    });
    suite.add(op, usize::from(dtypes[0] == dtypes[1]), |case| {
        let (a, b) = case.pick(&[([1, 200_000], [1, 200_000]), ([70_001, 2], [1, 2])]);
        apply(case, [&a, &b], [within(5.0), within(3.0)]);
    });
    suite.add(op, 1, |case| {
        let shape = [case.extent(4), case.extent(300)];
        let x = case.input(dtypes[0], &shape, within(3.0));
        case.call(op, [x, x]);
    });

    // A column against a row pairs each value with each. An activation that underflows, times an
    // infinity, has no one right answer, so those ops meet the edges one side at a time.
    let edges = || Values::List(EDGES.to_vec());
    let mut pairs = vec![[edges(), within(2.0)], [within(2.0), edges()]];
    pairs.extend([F16_LIMITS, F16_SUBNORMALS].map(|pool| [pool; 2].map(Values::Among)));
    if matches!(op, "add" | "sub" | "mul" | "div" | "maximum") {
        pairs.push([edges(), edges()]);
    }
    for values in pairs {
        suite.add(op, 1, |case| apply(case, [&[EDGES.len(), 1], &[EDGES.len()]], values.clone()));
    }
}
