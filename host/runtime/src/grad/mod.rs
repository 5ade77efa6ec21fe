//! Reverse-mode differentiation. It appends ordinary nodes to a graph, so the backward pass is
//! planned like any other work.
//!
//! The nodes are visited from the last to the first. Each op's rule, in the file of its family,
//! either gives its inputs their gradients, or builds a *stand-in* of simpler ops, which is then
//! differentiated in its place. What the rules do not read of a stand-in is never run.

mod attention;
mod elementwise;
mod images;
mod movement;
mod products;
mod recurrent;
mod rows;
mod tape;

use self::tape::Tape;
use crate::error::invalid;
use crate::{DType, Graph, GraphNode, Op, OwnOp, Result, Value};

/// What a rule has done.
enum Rule {
    /// It gave the inputs their gradients.
    Given,
    /// It built these results again, from simpler ops.
    StandIn(Vec<Value>),
    /// The op has no gradient, for this reason.
    Refused(&'static str),
}

const IS_FLAT: Rule = Rule::Refused("its result moves only in steps");
const IS_GRADIENT: Rule = Rule::Refused("it belongs to a backward pass or an optimiser");

impl Graph {
    /// Adds the gradient of `loss`, which is one float, with respect to each value in `of`. A
    /// gradient is f32, and has its value's shape; it is zeros where the loss does not depend on
    /// that value.
    ///
    /// None flows through ids and positions. It is an error for one to reach a rounding op, or an
    /// op of a backward pass.
    pub fn gradients(&mut self, loss: Value, of: &[Value]) -> Result<Vec<Value>> {
        let mut found = vec![None; of.len()];
        backward(self, loss, of, &[], &mut |_, index, gradient| {
            found[index] = Some(gradient);
            Ok(())
        })?;
        let or_zeros = |(found, &value): (Option<Value>, _)| match found {
            Some(gradient) => Ok(gradient),
            None => self.fill(self.ty(value)?.shape.to_vec(), 0.0, DType::F32),
        };
        found.into_iter().zip(of).map(or_zeros).collect()
    }
}

/// Adds the backward pass, and calls `finish` as soon as the gradient of `of[index]` is whole, so
/// that it need not be kept. The pass computes the `recomputed` values anew where it reads them.
/// Gives the loss, as the pass computes it if it is among those.
pub(crate) fn backward(
    graph: &mut Graph,
    loss: Value,
    of: &[Value],
    recomputed: &[Value],
    finish: &mut dyn FnMut(&mut Graph, usize, Value) -> Result<()>,
) -> Result<Value> {
    // An input's type is not checked until it is used.
    for &value in of.iter().chain([&loss]) {
        let name = graph.name(value)?;
        graph.ty(value)?.validate().map_err(|cause| invalid!("{name:?}: {cause}"))?;
    }
    let ty = graph.ty(loss)?.clone();
    if !ty.dtype.is_float() || ty.len() != 1 {
        return Err(invalid!("the loss {:?} is {ty}, but must be one float", graph.name(loss)?));
    }
    for &value in of {
        if !graph.ty(value)?.dtype.is_float() {
            let (name, ty) = (graph.name(value)?, graph.ty(value)?);
            return Err(invalid!("{name:?} is {ty}, and only floats have gradients"));
        }
    }
    let mut first_reader = vec![graph.nodes().len(); graph.values().len()];
    for (index, node) in graph.nodes().iter().enumerate().rev() {
        node.inputs.iter().flatten().for_each(|input| first_reader[input.index()] = index);
    }
    let mut waiting = Vec::from_iter(0..of.len());
    waiting.sort_by_key(|&index| first_reader[of[index].index()]);

    let count = graph.nodes().len();
    let mut tape = Tape::new(graph, of, recomputed)?;
    tape.give(loss, |tape| tape.fill(ty.shape.to_vec(), 1.0, DType::F32))?;
    for node in (0..=count).rev() {
        if node < count {
            differentiate(&mut tape, node)?;
        }
        while let Some(index) = waiting.pop_if(|&mut index| first_reader[of[index].index()] >= node)
        {
            if let Some(gradient) = tape.gradient(of[index]) {
                finish(&mut tape, index, gradient)?;
            }
        }
    }
    tape.forward(loss)
}

/// Passes the gradients of a node's results on to its inputs.
fn differentiate(tape: &mut Tape, index: usize) -> Result<()> {
    let node = &tape.nodes()[index];
    let gradients = Vec::from_iter(node.outputs.iter().map(|&result| tape.gradient(result)));
    let is_wanted = node.inputs.iter().flatten().any(|&input| tape.is_active(input));
    if !is_wanted || gradients.iter().all(Option::is_none) {
        return Ok(());
    }
    let (node, first_new) = (node.clone(), tape.nodes().len());
    tape.start_scope(&format!("{}.grad", node.name));
    let rule = match OwnOp::find(tape.own_ops(), node.schema.name)?.cloned() {
        Some(own) => (own.decompose(tape, &node.inputs, &node.attrs)?)
            .map_or(Rule::Refused("its plugin gives no decomposition"), Rule::StandIn),
        None => standard_rule(tape, &node, &gradients)?,
    };
    match rule {
        Rule::Given => Ok(()),
        Rule::StandIn(results) => {
            let added = first_new..tape.nodes().len();
            tape.adopt(added.clone(), node.outputs[0]);
            for (result, gradient) in results.into_iter().zip(gradients) {
                gradient.map_or(Ok(()), |gradient| tape.give(result, |_| Ok(gradient)))?;
            }
            added.rev().try_for_each(|index| differentiate(tape, index))
        }
        Rule::Refused(why) => {
            Err(invalid!("{} {:?} has no gradient: {why}", node.schema.name, node.name))
        }
    }
}

fn standard_rule(tape: &mut Tape, node: &GraphNode, gradients: &[Option<Value>]) -> Result<Rule> {
    let (op, y) = (node.op()?, node.outputs[0]);
    let g = match gradients[0] {
        Some(g) => g,
        None => tape.zeros_like(y)?,
    };
    match (&op, node.schema.family) {
        (&Op::Unary { f, x }, _) => elementwise::unary(tape, f, x, y, g),
        (&Op::Binary { f, a, b }, _) => elementwise::binary(tape, f, [a, b], y, g),
        (Op::CrossEntropyLoss { .. }, _) | (_, "rows") => rows::rule(tape, op, y, g),
        (_, "views" | "movement") => movement::rule(tape, op, g),
        (_, "products") => products::rule(tape, op, g),
        (_, "attention") => attention::rule(tape, op, y, g, gradients.get(1).copied().flatten()),
        (_, "recurrent") => recurrent::rule(tape, op),
        (_, "images") => images::rule(tape, op, y, g),
        _ => Ok(IS_GRADIENT),
    }
}
