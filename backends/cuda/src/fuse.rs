//! Finds the groups of nodes that run as one kernel.
//!
//! A pattern proposes groups, and its `select` says whether there is a kernel for one. What that
//! kernel reads and writes decides the rest: whether it is legal, and which results need no memory.

use opdock_sdk::{Fusion, Matcher, Node, Refusal, Result, Routing};

use crate::driver::adapter::Caps;
use crate::kernels::*;
use crate::launch::{Kernel, Selection};

struct Pattern {
    /// The groups that begin with a node, the best first, each in running order.
    candidates: fn(&Matcher, usize) -> Vec<Vec<usize>>,
    /// It gets the nodes, and a bit for each whose result is needed.
    select: fn(&[&Node], u32, &Caps) -> Selection,
}

/// A group's tag is its pattern's index plus one, or 0 for a node alone. From this bit on, it says which
/// of the group's first nodes have results that other nodes need.
const NEEDED_AT: usize = 8;

/// The earlier ones are preferred.
const PATTERNS: &[Pattern] = &[
    Pattern {
        candidates: mul_mat::fused::candidates,
        select: |nodes, _, caps| mul_mat::fused::select(nodes, caps),
    },
    Pattern {
        candidates: mul_mat::fused::candidates,
        select: |nodes, _, caps| mul_mat::fused::select_with_norm(nodes, caps),
    },
    Pattern { candidates: rope::candidates, select: |nodes, _, caps| rope::select(nodes, caps) },
    Pattern {
        candidates: rows::gained_candidates,
        select: |nodes, needed, caps| rows::gained(nodes, needed & 1 == 1, caps),
    },
    Pattern {
        candidates: Routing::candidates,
        select: |nodes, _, caps| routing::select(nodes, caps),
    },
    Pattern {
        candidates: rows::residual_candidates,
        select: |nodes, _, caps| rows::with_residual(nodes, caps),
    },
    Pattern {
        candidates: training::loss_candidates,
        select: |nodes, _, caps| training::loss_with_gradient(nodes, caps),
    },
    Pattern { candidates: formula::candidates, select: formula::select },
];

/// The kernel of a group that [`prepare`] made.
pub fn select(nodes: &[&Node], tag: u32, caps: &Caps) -> Selection {
    match (tag % (1 << NEEDED_AT)).checked_sub(1) {
        None => crate::select::select(nodes[0], caps),
        Some(index) => {
            let pattern = PATTERNS.get(index as usize).ok_or(Refusal::NoKernel)?;
            (pattern.select)(nodes, tag >> NEEDED_AT, caps)?.checked()
        }
    }
}

/// The results of `group` that `kernel` never writes. It is `None` if one of those is needed, or
/// if the kernel reads a result before it has written it.
fn elided(matcher: &Matcher, group: &[usize], kernel: &Kernel) -> Option<Vec<u32>> {
    let mut elided = Vec::new();
    for result in group.iter().flat_map(|&node| &matcher.nodes()[node].outputs) {
        match kernel.first_access(result.storage) {
            Some(access) if access.writes => {}
            None if matcher.is_internal(result, group) => elided.push(result.storage),
            _ => return None,
        }
    }
    Some(elided)
}

/// Fuses the best group that begins with `start`, if there is one.
fn fuse_from(matcher: &mut Matcher, start: usize, caps: &Caps) {
    for (tag, pattern) in (1..).zip(PATTERNS) {
        for group in (pattern.candidates)(matcher, start) {
            let nodes: Vec<_> = group.iter().map(|&node| &matcher.nodes()[node]).collect();
            let needed = nodes
                .iter()
                .zip(NEEDED_AT..32)
                .filter(|(node, _)| !matcher.is_internal(node.output(), &group));
            let tag = needed.fold(tag, |tag, (_, bit)| tag | 1 << bit);
            if nodes.len() > 1
                && nodes.iter().all(|node| !node.output().is_empty())
                && let Ok(kernel) = select(&nodes, tag, caps)
                && let Some(elided) = elided(matcher, &group, &kernel)
                && matcher.fuse(Fusion::new(group, tag).with_elided(elided))
            {
                return;
            }
        }
    }
}

/// Orders and groups `nodes`, and says what scratch each group needs.
pub fn prepare(nodes: &[Node], caps: &Caps, fusing: bool) -> Result<Vec<Fusion>> {
    let mut matcher = Matcher::new(nodes);
    for start in 0..nodes.len() {
        if fusing && !matcher.is_fused(start) {
            fuse_from(&mut matcher, start, caps);
        }
    }
    let mut groups = matcher.finish();
    for group in &mut groups {
        let members: Vec<_> = group.nodes.iter().map(|&node| &nodes[node]).collect();
        group.scratch = select(&members, group.tag, caps)?.scratch_bytes;
        if let [_, _, ..] = members[..] {
            group.label = Vec::from_iter(members.iter().map(|node| node.op.as_str())).join("+");
        }
    }
    Ok(groups)
}
