//! Lets independent splits overlap. A split on the CPU occupies the calling thread, while one on
//! another device only has to be started; so that one goes first wherever it can.

use opdock_sdk::{DeviceKind, Node};
use rustc_hash::FxHashSet;

use super::place::Choice;
use crate::workspace::Member;

pub fn overlap(nodes: &mut Vec<Node>, choices: &mut Vec<Choice>, members: &[Member]) {
    if choices.iter().all(|choice| choice.device == choices[0].device) {
        return;
    }
    let lengths: Vec<_> =
        choices.chunk_by(|a, b| a.device == b.device).map(<[Choice]>::len).collect();
    let mut tasks = std::mem::take(nodes).into_iter().zip(std::mem::take(choices));
    // The CPU's tasks that are being held back, and the storages that they touch and write.
    let (mut ordered, mut held) = (Vec::new(), Vec::new());
    let (mut touched, mut written) = (FxHashSet::default(), FxHashSet::default());
    for length in lengths {
        let run: Vec<(Node, Choice)> = tasks.by_ref().take(length).collect();
        let reads = || run.iter().flat_map(|(node, _)| node.tensors()).map(|tensor| tensor.storage);
        let writes = || run.iter().flat_map(|(node, _)| &node.outputs).map(|tensor| tensor.storage);
        if members[run[0].1.device].is(DeviceKind::Cpu) {
            touched.extend(reads());
            written.extend(writes());
            held.extend(run);
            continue;
        }
        if reads().any(|id| written.contains(&id)) || writes().any(|id| touched.contains(&id)) {
            ordered.append(&mut held);
            (touched, written) = Default::default();
        }
        ordered.extend(run);
    }
    (*nodes, *choices) = ordered.into_iter().chain(held).unzip();
}
