//! Seeded random inputs that a graph can run on: floats of about unit size, and indices in range.

use std::collections::BTreeSet;

use anyhow::Result;
use fastrand::Rng;
use opdock::{Array, Graph, Op, TensorType, Value};

/// The bound on integers that index nothing, such as positions.
const FREE_BOUND: usize = 128;

/// For each value, the nodes that read it.
pub fn readers(graph: &Graph) -> Vec<Vec<usize>> {
    let mut readers = vec![Vec::new(); graph.values().len()];
    for (index, node) in graph.nodes().iter().enumerate() {
        node.inputs.iter().flatten().for_each(|input| readers[input.index()].push(index));
    }
    readers
}

/// Values for the input `value` of `graph`, which has these [`readers`].
pub fn array(
    graph: &Graph,
    readers: &[Vec<usize>],
    value: Value,
    ty: &TensorType,
    random: &mut Rng,
) -> Result<Array> {
    if !ty.dtype.is_int() {
        return Ok(Array::random(ty.clone(), random.u64(..))?);
    }
    let (mut array, integer) =
        (Array::zeros(ty.clone())?, integers(graph, readers, value, random)?);
    for (index, bytes) in array.as_bytes_mut().chunks_exact_mut(ty.dtype.block_bytes()).enumerate()
    {
        bytes.copy_from_slice(&integer(index).to_le_bytes()[..bytes.len()]);
    }
    Ok(array)
}

/// The integer at each position, such that every op that reads `value` accepts it.
fn integers(
    graph: &Graph,
    readers: &[Vec<usize>],
    value: Value,
    random: &mut Rng,
) -> Result<Box<dyn Fn(usize) -> i64>> {
    let mut forms = vec![value];
    let mut bound = None;
    let mut waiting = BTreeSet::from_iter(&readers[value.index()]);
    while let Some(&index) = waiting.pop_first() {
        let node = &graph.nodes()[index];
        let is_ours = |input: Value| forms.binary_search(&input).is_ok();
        let shape = |tensor| graph.ty(tensor).map(|ty| &ty.shape);
        let Ok(op) = node.op() else {
            // What a plugin's own op does with an integer is not known, but 0 is in any range.
            return Ok(Box::new(|_| 0));
        };
        let limit = match op {
            Op::GetRows { table, .. } => shape(table)?[shape(table)?.len() - 2],
            Op::GetRowsBack { rows, .. } => rows,
            Op::CrossEntropyLoss { logits, .. } | Op::CrossEntropyLossBack { logits, .. } => {
                shape(logits)?[1]
            }
            Op::OptStepAdamw { .. } => return Ok(Box::new(|_| 1)),
            Op::SetRows { dst: rows, ids, .. }
            | Op::MulMatId { w: rows, ids, .. }
            | Op::AddId { bias: rows, ids, .. }
                if is_ours(ids) =>
            {
                shape(rows)?[0]
            }
            Op::GatedDeltaNet { state, slots: Some(slots), .. } if is_ours(slots) => {
                shape(state)?[0]
            }
            Op::GatedDeltaNet { q, .. } => {
                let run = shape(q)?[0] / graph.ty(value)?.len().max(1);
                return Ok(Box::new(move |_| run as i64));
            }
            // Causal ranges, with the queries as the last of the keys.
            Op::FlashAttn { q, k, .. } | Op::FlashAttnBack { q, k, .. } => {
                let earlier = shape(k)?[1] as i64 - shape(q)?[1] as i64;
                return Ok(Box::new(move |at| {
                    if at % 2 == 0 { 0 } else { (earlier + at as i64 / 2 + 1).max(0) }
                }));
            }
            _ => {
                for &output in &node.outputs {
                    if graph.ty(output)?.dtype.is_int() {
                        forms.push(output);
                        waiting.extend(&readers[output.index()]);
                    }
                }
                continue;
            }
        };
        bound = Some(limit.min(bound.unwrap_or(limit)));
    }
    // A step with no factor in common with the bound visits every index before it repeats one.
    let bound = bound.unwrap_or(FREE_BOUND).clamp(1, i32::MAX as usize);
    let step = [7919, 104_729, 1_299_709]
        .into_iter()
        .find(|prime| !bound.is_multiple_of(*prime))
        .unwrap_or(1);
    let start = random.usize(..bound);
    Ok(Box::new(move |at| ((start + at % bound * step) % bound) as i64))
}
