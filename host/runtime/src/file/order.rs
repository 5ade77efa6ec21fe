//! Puts a file's nodes after those that they read, and otherwise keeps them in the file's order.

use std::collections::HashMap;

use super::{FileNode, GraphFile, resolve};
use crate::error::invalid;
use crate::{Error, Result};

#[derive(Clone, Copy, PartialEq)]
enum Mark {
    Unseen,
    OnPath,
    Sorted,
}

pub(super) fn sort(file: &GraphFile) -> Result<Vec<FileNode>> {
    let nodes = &file.nodes;
    // Each name, with the index of its node unless it is an input.
    let mut producers: HashMap<_, _> =
        file.inputs.iter().map(|input| (input.name.as_str(), None)).collect();
    for (index, node) in nodes.iter().enumerate() {
        if producers.insert(node.name.as_str(), Some(index)).is_some() {
            return Err(node.error("an input or another node already has this name"));
        }
    }

    // A depth-first search with its own stack, since a chain may be of any length.
    let mut marks = vec![Mark::Unseen; nodes.len()];
    let mut sorted = Vec::with_capacity(nodes.len());
    for root in 0..nodes.len() {
        let unread = |index: usize| (index, nodes[index].inputs.iter().flatten());
        let mut path = Vec::from_iter((marks[root] == Mark::Unseen).then(|| unread(root)));
        while let Some((index, inputs)) = path.last_mut() {
            let node = &nodes[*index];
            let Some(name) = inputs.next() else {
                marks[*index] = Mark::Sorted;
                sorted.push(node.clone());
                path.pop();
                continue;
            };
            marks[*index] = Mark::OnPath;
            let (Some(producer), _) =
                resolve(&producers, name).map_err(|cause| node.error(cause))?
            else {
                continue;
            };
            match marks[producer] {
                Mark::Sorted => {}
                Mark::Unseen => path.push(unread(producer)),
                Mark::OnPath => {
                    let members =
                        path.iter().map(|(index, _)| *index).skip_while(|&index| index != producer);
                    return Err(cycle(
                        &members.map(|index| nodes[index].name.as_str()).collect::<Vec<_>>(),
                    ));
                }
            }
        }
    }
    Ok(sorted)
}

/// Each of `members` reads the next, and the last reads the first.
fn cycle(members: &[&str]) -> Error {
    const SHOWN: usize = 8;

    let mut steps: Vec<_> = members.iter().take(SHOWN).map(|name| format!("{name:?}")).collect();
    if members.len() > SHOWN {
        steps.push(format!("{} more", members.len() - SHOWN));
    }
    invalid!("the nodes form a cycle: {} reads {:?}", steps.join(" reads "), members[0])
}
