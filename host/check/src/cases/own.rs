//! Cases for a plugin's own ops. The device runs the op, and the oracle its decomposition.

use std::collections::HashMap;

use opdock::file::Operands;
use opdock::{Graph, OwnOp, Result, Value};

use super::model::{copy, values_for};
use super::{Draft, Suite};
use crate::Case;
use crate::case::Node;
use crate::values::{Values, within};

/// How many draws of values and layouts each example gets.
const DRAWS: usize = 24;

/// Cases for each example of these ops. It is an error if an example or a decomposition is not valid.
pub fn of_own_ops(ops: &[OwnOp], seed: u64) -> Result<Vec<Case>> {
    let mut examples = Vec::new();
    for op in ops {
        for operands in op.examples()? {
            examples.push(Example::new(op, operands)?);
        }
    }
    Ok(Suite::collect(seed, |suite| {
        for example in &examples {
            suite.add(example.op.schema().name, DRAWS, |case| example.write(case));
        }
    }))
}

struct Example<'a> {
    op: &'a OwnOp,
    /// The own node, then its decomposition.
    graph: Graph,
    /// The results of the decomposition, if there is one.
    expected: Option<Vec<Value>>,
}

impl<'a> Example<'a> {
    fn new(op: &'a OwnOp, Operands { inputs, attrs }: Operands) -> Result<Self> {
        let mut graph = Graph::with_own_ops(vec![op.clone()]);
        let inputs = inputs.into_iter().map(|ty| ty.map(|ty| graph.input("", ty.dtype, ty.shape)));
        let inputs = Vec::from_iter(inputs);
        graph.node(op.schema().name, &inputs, &attrs)?;
        Ok(Self { op, expected: op.decompose(&mut graph, &inputs, &attrs)?, graph })
    }

    fn write(&self, case: &mut Draft) {
        let (own, steps) = self.graph.nodes().split_first().expect("the own node comes first");
        let ty = |value| self.graph.ty(value).expect("the value is the graph's");
        let mut ids = HashMap::new();
        for &input in own.inputs.iter().flatten() {
            let reader = steps.iter().find(|step| step.inputs.contains(&Some(input)));
            let values = match reader.and_then(|step| step.op().ok()) {
                _ if !ty(input).dtype.is_int() => within(case.pick(&[0.1, 2.0, 30.0])),
                Some(op) => values_for(&self.graph, &op, input),
                None => Values::indices((0..ty(input).len()).map(|_| 0)),
            };
            ids.insert(input, case.input(ty(input).dtype, &ty(input).shape, values));
        }
        copy(case, &self.graph, steps, &mut ids);
        let results = match &self.expected {
            Some(expected) => expected.iter().map(|value| ids[value]).collect(),
            None => own.outputs.iter().map(|&value| case.tensor(ty(value).clone())).collect(),
        };
        let inputs = own.inputs.iter().map(|input| input.map(|value| ids[&value])).collect();
        case.stand_in(Node {
            op: self.op.schema().name,
            inputs,
            attrs: own.attrs.clone(),
            results,
        });
    }
}
