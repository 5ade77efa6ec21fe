//! What the suite must hold, whatever the seed.

use std::collections::HashSet;

use opdock_check::{Case, cases};
use opdock_ops::{DType, Op, SCHEMAS};

const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

#[test]
fn there_are_over_20_000_distinct_cases_for_any_seed() {
    for seed in [0, 1, u64::MAX] {
        let cases = cases::all(seed, false);
        let graphs: HashSet<_> = cases.iter().map(Case::to_string).collect();
        let ids: HashSet<_> = cases.iter().map(Case::id).collect();
        assert_eq!((graphs.len(), ids.len()), (cases.len(), cases.len()));

        // They differ in more than their values: in ops, attributes, dtypes or shapes.
        let outline = |case: &Case| format!("{:?} {:?}", case.types, case.nodes);
        let outlines = cases.iter().map(outline).collect::<HashSet<_>>().len();
        assert!(outlines >= 20_000, "seed {seed} gives {outlines}");
    }
}

#[test]
fn every_op_meets_every_dtype_that_it_takes() {
    let cases = cases::all(0, false);
    // The op, one of its operands, and that operand's dtype. The result follows the inputs.
    let mut met = HashSet::new();
    for (case, node) in
        cases.iter().flat_map(|case| case.nodes.iter().map(move |node| (case, node)))
    {
        let operands = node.inputs.iter().copied().chain([Some(node.results[0])]).enumerate();
        met.extend(
            operands.filter_map(|(place, id)| Some((node.op, place, case.types[id?].dtype))),
        );
    }

    let mut missing = Vec::new();
    for schema in SCHEMAS {
        let inputs = schema.inputs.iter().map(|input| input.name);
        for (place, name) in inputs.chain(["result"]).enumerate() {
            let takes = |dtype: DType| match (schema.name, name) {
                (_, "ids" | "positions" | "ranges" | "slots" | "lengths") => dtype.is_int(),
                (_, "labels" | "step") => dtype.is_int(),
                (_, "lse" | "delta" | "param" | "mean" | "variance" | "rate" | "factor")
                | ("cross_entropy_loss_back", "grad") => dtype == DType::F32,
                ("reshape" | "permute" | "slice" | "cast" | "cont" | "concat" | "repeat", _) => {
                    true
                }
                ("pad" | "fill", _) => !dtype.is_block(),
                ("set_rows", "dst") => dtype.is_float() || dtype.is_encodable(),
                ("mul_mat" | "mul_mat_id", "w") | ("out_prod", "a") | (_, "table") => {
                    !dtype.is_int()
                }
                ("flash_attn", "k" | "v") => !dtype.is_int(),
                ("arange", _) | (_, "state") => dtype == DType::F32,
                (_, "result") => false,
                _ => FLOATS.contains(&dtype),
            };
            let wanted = DType::ALL
                .iter()
                .filter(|&&dtype| takes(dtype))
                .map(|&dtype| (schema.name, place, dtype));
            missing.extend(wanted.filter(|operand| !met.contains(operand)));
        }
    }
    assert_eq!(missing, []);
}

#[test]
fn the_out_prod_grid_is_whole() {
    let mut points = HashSet::new();
    for case in cases::all(0, false).iter().filter(|case| case.group == "out_prod") {
        if let Op::OutProd { a, b, .. } = case.nodes[0].bind(|id| &case.types[id])
            && let (&[a0, a1, 1 | 16, 256], &[b0, b1, _, 1 | 16]) = (&a.shape[..], &b.shape[..])
            && [a0, a1].iter().all(|extent| [1, 3].contains(extent))
            && b0 / a0 <= 2
            && b1 / a1 <= 2
            && FLOATS[..2].contains(&a.dtype)
        {
            points.insert((
                a.clone(),
                b.shape.clone(),
                case.to_string().contains("order [0, 1, 3, 2]"),
            ));
        }
    }
    assert_eq!(points.len(), 256);
}

#[test]
fn a_seed_decides_the_cases_and_their_values() {
    let [first, again, other] =
        [5, 5, 6].map(|seed| cases::sample(cases::all(seed, false), 300, seed));
    let whole = |cases: &[Case]| {
        let small = cases.iter().filter(|case| case.group != "large");
        Vec::from_iter(small.map(|case| (case.id(), case.to_string(), case.data(0))))
    };
    assert!(whole(&first) == whole(&again));
    assert!(whole(&first) != whole(&other));
    assert!(SCHEMAS.iter().all(|schema| first.iter().any(|case| case.group == schema.name)));
}
