//! Merges nodes into groups, and keeps a running order that is valid for the merged graph.

use std::ops::Deref;

use rustc_hash::FxHashSet;

use super::{Dataflow, Fusion};
use crate::Node;

/// How far [`Matcher::siblings`] looks.
const REACH: usize = 16;
/// A merge looks at every step between its nodes. Up to this many are near.
const NEAR: usize = 256;
/// The steps that all other merges together may look at, so that matching takes linear time.
const FAR_EFFORT: usize = 1 << 23;

/// Builds the answer to [`prepare`](crate::Prepare::prepare). It derefs to the [`Dataflow`].
///
/// ```
/// # use opdock_sdk::{Fusion, Matcher, Node};
/// fn prepare(nodes: &[Node]) -> Vec<Fusion> {
///     let mut matcher = Matcher::new(nodes);
///     for start in 0..nodes.len() {
///         if let Some(group) = matcher.chain(start, ["rms_norm", "mul"]) {
///             let elided = matcher.internal_storages(&group);
///             matcher.fuse(Fusion::new(group, 1).with_elided(elided));
///         }
///     }
///     matcher.finish()
/// }
/// ```
pub struct Matcher<'a> {
    flow: Dataflow<'a>,
    /// The running order. A merge leaves some slots empty.
    slots: Vec<Option<Fusion>>,
    slot_of: Vec<usize>,
    fused: Vec<bool>,
    effort_left: usize,
}

impl<'a> Deref for Matcher<'a> {
    type Target = Dataflow<'a>;

    fn deref(&self) -> &Dataflow<'a> {
        &self.flow
    }
}

impl<'a> Matcher<'a> {
    /// Starts with each node alone, in its given place, with tag 0.
    pub fn new(nodes: &'a [Node]) -> Self {
        Self {
            flow: Dataflow::new(nodes),
            slots: (0..nodes.len()).map(|node| Some(Fusion::new([node], 0))).collect(),
            slot_of: (0..nodes.len()).collect(),
            fused: vec![false; nodes.len()],
            effort_left: FAR_EFFORT,
        }
    }

    /// Whether [`fuse`](Self::fuse) has taken this node.
    pub fn is_fused(&self, node: usize) -> bool {
        self.fused[node]
    }

    /// The node's [sole reader](Dataflow::sole_reader), if it has this op and is not yet fused.
    pub fn next(&self, node: usize, op: &str) -> Option<usize> {
        self.sole_reader(node).filter(|&reader| self.is_free(reader, op))
    }

    /// Unfused nodes with these ops, from `start` on, each the sole reader of the one before.
    /// Which input carries the link, and in which shape, is for the caller to check.
    pub fn chain<const N: usize>(&self, start: usize, ops: [&str; N]) -> Option<[usize; N]> {
        let mut chain = [start; N];
        for link in 1..N {
            chain[link] = self.next(chain[link - 1], ops[link])?;
        }
        self.is_free(start, ops.first()?).then_some(chain)
    }

    /// The unfused nodes, `node` among them, that have its op and the very same tensor as `input`.
    /// So that matching takes linear time, it looks only at that tensor's 16 users on either side.
    pub fn siblings(&self, node: usize, input: usize) -> Vec<usize> {
        let nodes = self.nodes();
        let Some(Some(shared)) = nodes[node].inputs.get(input) else { return Vec::new() };
        let is_sibling = |&other: &usize| {
            self.is_free(other, &nodes[node].op)
                && nodes[other].inputs[input].as_ref() == Some(shared)
                && self.producer(other, input) == self.producer(node, input)
        };
        let users = self.users(shared);
        let place = users.partition_point(|&user| user < node);
        let near = &users[place.saturating_sub(REACH)..users.len().min(place + REACH + 1)];
        near.iter().copied().filter(is_sibling).collect()
    }

    /// Makes one step of the fusion's nodes, moving other nodes out of its way. It changes nothing
    /// and returns `false` if a node is fused already, or some other node must run between them.
    /// In a huge graph it also does so for nodes that are far apart, after thousands of such tries.
    pub fn fuse(&mut self, fusion: Fusion) -> bool {
        if fusion.nodes.iter().any(|&node| self.fused[node]) {
            return false;
        }
        let members: FxHashSet<_> = fusion.nodes.iter().map(|&node| self.slot_of[node]).collect();
        let (Some(&first), Some(&last)) = (members.iter().min(), members.iter().max()) else {
            return false;
        };
        if last - first > NEAR {
            let Some(left) = self.effort_left.checked_sub(last - first) else { return false };
            self.effort_left = left;
        }
        // The steps among the members that depend on one of them move behind the new step.
        let mut dependants = FxHashSet::default();
        for slot in first..=last {
            let nodes = self.slots[slot].iter().flat_map(|step| &step.nodes);
            let mut needs =
                nodes.flat_map(|&node| self.predecessors(node)).map(|&node| self.slot_of[node]);
            if members.contains(&slot) {
                if needs.any(|need| dependants.contains(&need)) {
                    return false;
                }
            } else if needs.any(|need| members.contains(&need) || dependants.contains(&need)) {
                dependants.insert(slot);
            }
        }
        fusion.nodes.iter().for_each(|&node| self.fused[node] = true);
        let (mut before, mut after) = (Vec::new(), vec![fusion]);
        for slot in first..=last {
            let step = self.slots[slot].take().filter(|_| !members.contains(&slot));
            if dependants.contains(&slot) { &mut after } else { &mut before }.extend(step);
        }
        for (slot, step) in (first..).zip(before.into_iter().chain(after)) {
            step.nodes.iter().for_each(|&node| self.slot_of[node] = slot);
            self.slots[slot] = Some(step);
        }
        true
    }

    /// Every group, in running order. The caller may still set their scratch and labels.
    pub fn finish(self) -> Vec<Fusion> {
        self.slots.into_iter().flatten().collect()
    }

    fn is_free(&self, node: usize, op: &str) -> bool {
        !self.fused[node] && self.nodes()[node].op == op
    }
}

#[cfg(test)]
mod tests {
    use opdock_ops::{Attrs, DType, TensorType};

    use super::*;
    use crate::Tensor;

    #[test]
    fn far_merges_end_with_the_effort_and_near_ones_go_on() {
        const SPAN: usize = 4096;
        let tensor = |storage| Tensor::dense(TensorType::new(DType::F32, [1]), storage);
        let independent = |index| Node {
            op: "neg".into(),
            name: String::new(),
            inputs: vec![Some(tensor(0))],
            outputs: vec![tensor(index as u32 + 1)],
            attrs: Attrs::new(),
        };
        let nodes: Vec<_> = (0..SPAN + 4).map(independent).collect();
        let mut matcher = Matcher::new(&nodes);
        matcher.effort_left = SPAN + NEAR;
        assert!(matcher.fuse(Fusion::new([0, SPAN], 1)));
        assert!(!matcher.fuse(Fusion::new([1, SPAN + 1], 1)));
        matcher.effort_left = 0;
        assert!(matcher.fuse(Fusion::new([SPAN + 2, SPAN + 3], 1)));
        let mut run: Vec<_> = matcher.finish().into_iter().flat_map(|step| step.nodes).collect();
        run.sort_unstable();
        assert!(run.into_iter().eq(0..nodes.len()), "each node runs once");
    }
}
