//! Walks a case's nodes with the oracle, and judges what a device made of them.
//!
//! Where a tensor was read back, the nodes after it start from the device's values, so each node
//! answers only for its own error. Where it was not, its allowance passes on to its readers.

use std::collections::HashMap;

use crate::case::{Case, Id, Node};
use crate::compare::compare;
use crate::oracle::{self, Answer, Array, BadIndex};
use crate::tolerance::{self, F32, REDUCED, Scale, Tolerance};
use crate::{Failure, Verdict};

/// What became of a run: the case's outputs, or the device's error.
pub(crate) type Run = Result<HashMap<Id, Array>, String>;

/// Judges a run that started from `data`. `is_reduced` tells the nodes that the device claimed
/// with reduced precision.
pub(crate) fn judge(
    case: &Case,
    data: Vec<(Id, Array)>,
    mut run: Run,
    is_reduced: impl Fn(&Node) -> bool,
) -> Verdict {
    if case.own.is_some() && case.nodes.is_empty() && run.is_ok() {
        let why = "it kept within its tensors, but has no decomposition to be compared with";
        return Verdict::Unsupported(format!("{}: {why}", case.group));
    }
    let mut known: HashMap<Id, Array> = data.into_iter().collect();
    let mut noise = vec![0.0; case.types.len()];
    for node in &case.nodes {
        let blamed = case.own.as_ref().unwrap_or(node);
        let failed = |error| Verdict::Failed(Failure { op: blamed.op.to_owned(), error });
        let op = node.bind(|id| &known[&id]);
        let answers = match oracle::evaluate(&op, &case.result_types(node)) {
            Ok(answers) => answers,
            Err(BadIndex) => {
                return refused(blamed, &run).map_or_else(failed, |()| Verdict::Passed);
            }
        };
        let inherited = node.inputs.iter().flatten().map(|&id| noise[id]).sum();
        let mut results = Vec::new();
        for (result, (&id, answer)) in node.results.iter().zip(answers).enumerate() {
            let own = tolerance::of(&op, result, &answer.stored.shape);
            let tolerance = adjust(own, case, &answer, inherited, is_reduced(blamed));
            match run.as_mut().ok().and_then(|outputs| outputs.remove(&id)) {
                Some(got) => match compare(&got, &answer, &tolerance) {
                    Ok(()) => results.push((id, got)),
                    Err(error) => return failed(format!("t{id} from {}: {error}", blamed.op)),
                },
                None => {
                    if let Tolerance::Within(limit, _) = tolerance {
                        noise[id] = limit + tolerance::rounding_to(answer.stored.dtype);
                    }
                    results.push((id, answer.stored));
                }
            }
        }
        known.extend(results);
    }
    run.map_or_else(|error| Verdict::failed(case, error), |_| Verdict::Passed)
}

/// A bad index must have failed the run, with an error that names the node.
fn refused(node: &Node, run: &Run) -> Result<(), String> {
    match run {
        Err(error) if error.contains(&format!("{:?}", node.name())) => Ok(()),
        Err(error) => Err(format!("the error for a bad index does not name the node: {error}")),
        Ok(_) => Err(format!("an index of {} is out of range, but the run did not fail", node.op)),
    }
}

/// Fits an op's own tolerance to its place in a case.
fn adjust(
    own: Tolerance,
    case: &Case,
    answer: &Answer,
    inherited: f64,
    reduced: bool,
) -> Tolerance {
    let floor = if reduced { REDUCED } else { F32 };
    // A fused kernel may keep a value unrounded, or reorder a sum, across nodes.
    let fusable = case.nodes.len() > 1;
    // Inherited error is spread over the tensor, however small some of its values or rows are.
    let overall = || Scale::Row(answer.unrounded.as_deref().map_or(0.0, tolerance::rms));
    match own {
        Tolerance::Bits if inherited == 0.0 || answer.stored.dtype.is_int() => Tolerance::Bits,
        Tolerance::Bits => Tolerance::Within(inherited, overall()),
        _ if case.exact && !reduced => Tolerance::Exact,
        Tolerance::Exact if !fusable && !reduced => Tolerance::Exact,
        Tolerance::Exact => Tolerance::Within(floor + inherited, overall()),
        Tolerance::Within(limit, Scale::Each(_)) if inherited > 0.0 => {
            Tolerance::Within(limit.max(floor) + inherited, overall())
        }
        Tolerance::Within(limit, scale) => Tolerance::Within(limit.max(floor) + inherited, scale),
    }
}
