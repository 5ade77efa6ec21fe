//! Takes a graph that the validator accepted as far as it goes: written and read again, planned, run.

use opdock::file::{self, GraphFile};
use opdock::{Array, DType, Data, Graph, Origin, Registry, TensorType, Value};

use super::choices::Choices;
use super::{Depth, on};

/// The most values in a tensor of a graph that is run.
pub(super) const SMALL: usize = 1 << 12;

pub(super) fn exercise(
    registry: &Registry,
    graph: &Graph,
    outputs: &[Value],
    choices: &mut Choices,
) -> Depth {
    check_round_trip(graph, outputs);
    let device = choices.pick(&registry.devices());
    let guard = choices.once_in(2);
    let workspace = registry.workspace(&on(device.id()).with_guard(guard)).expect("it opens");
    let Ok(plan) = workspace.plan(graph, outputs.iter().copied()) else { return Depth::Built };
    assert!(plan.to_string().chars().all(|c| c == '\n' || !c.is_control()), "{plan:?}");

    let ty = |value| graph.ty(value).expect("it is this graph's");
    if !graph.values().map(ty).all(|ty| ty.validate().is_ok() && ty.len() <= SMALL) {
        return Depth::Planned;
    }
    let Ok(mut session) = plan.compile() else { return Depth::Planned };
    let mut run = session.start();
    for value in graph.values().filter(|&value| matches!(graph.origin(value), Ok(Origin::Input))) {
        // An input that no output needs may be refused.
        let _ = run.write(value, &filled(ty(value), choices));
    }
    // An index out of range fails here or later, whichever the device prefers.
    let results = run.execute().and_then(|()| {
        outputs.iter().map(|&output| run.get(output)).collect::<opdock::Result<Vec<_>>>()
    });
    let Ok(results) = results else { return Depth::Planned };
    for (result, &output) in results.iter().zip(outputs) {
        assert_eq!((result.ty(), result.as_bytes().len()), (ty(output), ty(output).bytes()));
    }
    if guard {
        run.check_guards().expect("no kernel writes outside its tensors");
    }
    Depth::Ran
}

/// Indices that are mostly in range, or one repeated byte.
fn filled(ty: &TensorType, choices: &mut Choices) -> Array {
    let indices = [(); 3].map(|()| choices.integer(&[0, 0, 0, 1, 1, 2, -1]));
    let indices = indices.into_iter().cycle().take(ty.len());
    let bytes = match ty.dtype {
        DType::I32 => indices.flat_map(|index| (index as i32).to_le_bytes()).collect(),
        DType::I64 => indices.flat_map(i64::to_le_bytes).collect(),
        _ => vec![choices.pick(&[0x3c, 0, 0xff, 0xbc]); ty.bytes()],
    };
    Array::from_bytes(ty.clone(), bytes).expect("they fill it")
}

/// A graph that can be written as a file reads back with the same results.
fn check_round_trip(graph: &Graph, outputs: &[Value]) {
    let types = |graph: &Graph, values: &[Value]| {
        Vec::from_iter(values.iter().map(|&value| graph.ty(value).expect("it has one").clone()))
    };
    let is_plain = |value| {
        let is_resident = !matches!(graph.origin(value), Ok(Origin::Input | Origin::Node(_)));
        graph.ty(value).is_ok_and(|ty| ty.validate().is_ok() && (!is_resident || ty.len() <= SMALL))
    };
    if !graph.values().all(is_plain) {
        return;
    }
    let Ok(text) = file::write(graph, outputs) else { return };
    let again = text
        .parse::<GraphFile>()
        .and_then(|file| file.build(Graph::new(), |input| Array::zeros(input.ty.clone())))
        .unwrap_or_else(|error| panic!("{error}\n{text}"));
    assert_eq!(types(&again.graph, &again.outputs), types(graph, outputs), "{text}");
}
