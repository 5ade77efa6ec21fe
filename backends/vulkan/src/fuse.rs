//! Finds the groups of nodes that run as one kernel.

use opdock_sdk::{Fusion, Matcher, Node, Result};

use crate::dispatch::Selection;
use crate::driver::adapter::Caps;

/// The kernel of a group that [`prepare`] made.
pub fn select(nodes: &[&Node], _tag: u32, caps: &Caps) -> Selection {
    crate::select::select(nodes[0], caps)
}

/// Orders and groups `nodes`, and says what scratch each group needs.
pub fn prepare(nodes: &[Node], caps: &Caps, _fusing: bool) -> Result<Vec<Fusion>> {
    let mut groups = Matcher::new(nodes).finish();
    for group in &mut groups {
        group.scratch = select(&[&nodes[group.nodes[0]]], group.tag, caps)?.scratch_bytes;
    }
    Ok(groups)
}
